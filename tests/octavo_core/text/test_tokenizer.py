"""The tokenizer and the detokeniser against transformers, for both kinds of vocabulary."""

import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from octavo_core.errors import StartupError
from octavo_core.text.detokenizer import Detokenizer
from octavo_core.text.tokenizer import Tokenizer, bundle_tokenizer
from tests.support.fake_engine import smollm_bundle
from tests.support.texts import smollm, smollm_folder, write_sentencepiece

PIECES = ["hello", " world", " the", "ing", "  ", "\n", "é", "日本", "🙂", "</s>", "<|im_end|>"]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=12).map("".join)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def pair(request, tmp_path_factory):
    """Our tokenizer and transformers', from one folder."""
    folder = smollm_folder()
    if request.param == "sentencepiece":
        folder = write_sentencepiece(tmp_path_factory.mktemp("sentencepiece"))
    return Tokenizer(bundle_tokenizer(folder)), AutoTokenizer.from_pretrained(folder)


def stream(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer, tokenizer.special_ids)
    return [*map(detokenizer.feed, zip(ids)), detokenizer.flush()]


@given(text=texts, special=st.booleans())
def test_ids_equal_transformers(pair, text, special):
    ours, theirs = pair
    ids = ours.encode(text, special)
    assert ids == theirs.encode(text, add_special_tokens=special)
    assert ours.decode(ids) == theirs.decode(ids)


@given(text=texts)
def test_streamed_text_is_what_the_output_adds_to_the_prompt(pair, text):
    ours, theirs = pair
    prompt, output = ours.encode("hello"), ours.encode(text, add_special_tokens=False)
    whole = theirs.decode(prompt + output, skip_special_tokens=True)
    assert "hello" + "".join(stream(ours, output)) == whole


@given(ids=st.lists(st.integers(0, 300) | st.integers(0, 49151), max_size=20))
def test_any_ids_stream_to_the_text_of_the_whole(ids):
    assert "".join(stream(smollm(), ids)) == smollm().decode(ids, skip_special_tokens=True)


def test_every_token_has_the_text_that_transformers_gives_it(pair):
    ours, theirs = pair
    [*_, anchor] = ours.encode("hello")
    expected = theirs.batch_decode([[anchor, i] for i in range(ours.vocab_size)])
    stem = theirs.decode([anchor])
    assert [stem + ours.token_text(i) for i in range(ours.vocab_size)] == expected


def test_space_that_leads_the_output_is_kept(pair):
    ours, _ = pair
    assert stream(ours, ours.encode("hello world")[-1:]) == [" world", ""]


def test_split_character_is_held_until_it_is_complete(pair):
    ours, _ = pair
    ids = ours.encode("hello𓀀")[len(ours.encode("hello")) :]
    assert len(ids) > 1
    assert stream(ours, ids) == [""] * (len(ids) - 1) + ["𓀀", ""]
    assert stream(ours, ids[:-1]) == [""] * (len(ids) - 1) + ["\ufffd"]


def test_id_in_the_padding_of_a_models_vocabulary_adds_no_text():
    assert stream(smollm(), [smollm().vocab_size + 3]) == ["", ""]


def test_text_that_brings_its_own_bos_gets_no_second_one(tmp_path):
    tokenizer = Tokenizer(bundle_tokenizer(write_sentencepiece(tmp_path)))
    assert tokenizer.encode("hello").count(1) == 1
    assert tokenizer.encode("<s>hello").count(1) == 1
    assert tokenizer.encode("<s><s>hello", add_special_tokens=False).count(1) == 2
    assert tokenizer.eos_ids == (2,)


def test_padding_and_truncation_saved_in_the_file_are_not_applied(tmp_path):
    from tokenizers import Tokenizer as Backend

    path = str(write_sentencepiece(tmp_path) / "tokenizer.json")
    backend = Backend.from_file(path)
    backend.enable_truncation(4)
    backend.enable_padding(length=4)
    backend.save(path)
    tokenizer = Tokenizer(bundle_tokenizer(tmp_path))
    assert len(tokenizer.encode("hello")) == 2
    assert len(tokenizer.encode("hello" + " world" * 20)) == 22


def test_bundle_depends_on_the_files_and_not_on_their_place(tmp_path):
    for file in smollm_folder().glob("*.[jt][sx][ot]*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    assert bundle_tokenizer(tmp_path) == smollm_bundle()
    assert bundle_tokenizer(tmp_path, "{{ 1 }}") != smollm_bundle()


def test_folder_without_a_tokenizer_gives_an_empty_bundle(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert bundle_tokenizer(tmp_path) == b""
    with pytest.raises(StartupError, match="--chat-template needs a tokenizer"):
        bundle_tokenizer(tmp_path, "{{ 1 }}")


def test_damaged_tokenizer_is_one_sentence(tmp_path):
    (write_sentencepiece(tmp_path) / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(StartupError, match="cannot be loaded") as caught:
        bundle_tokenizer(tmp_path)
    assert "\n" not in str(caught.value)


def test_code_in_a_model_folder_is_never_run(tmp_path):
    write_sentencepiece(
        tmp_path, tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]}
    )
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(StartupError, match="custom code"):
        bundle_tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_reading_a_bundle_imports_neither_transformers_nor_torch():
    program = """
import sys, octavo_core.frontend.output_processor, octavo_core.text.tokenizer as t
assert t.Tokenizer(sys.stdin.buffer.read()).encode("hi")
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], input=smollm_bundle(), check=True)


def test_other_threads_run_while_a_long_text_is_tokenised():
    tokenizer, entered, finished = smollm(), threading.Event(), []

    def encode():
        entered.set()
        finished.append(tokenizer.encode("hello world " * 100_000))

    usual = sys.getswitchinterval()
    sys.setswitchinterval(600)  # now a thread loses the GIL only by giving it up
    try:
        thread = threading.Thread(target=encode)
        thread.start()
        entered.wait()
        ran_meanwhile = not finished
        thread.join()
    finally:
        sys.setswitchinterval(usual)
    assert ran_meanwhile
