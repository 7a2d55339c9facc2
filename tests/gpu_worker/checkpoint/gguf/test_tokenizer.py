"""A GGUF file's tokenizer gives the ids of the one that it was converted from."""

import json
import subprocess
import unicodedata

import gguf
import pytest
import tokenizers

from gpu_worker.checkpoint.gguf import tokenizer as rebuilding
from gpu_worker.checkpoint.gguf.file import open_gguf
from gpu_worker.checkpoint.gguf.tokenizer import ending_ids
from gpu_worker.checkpoint.gguf.tokenizer_folder import tokenizer_folder
from octavo_core.errors import StartupError
from octavo_core.text.tokenizer import Tokenizer, bundle_tokenizer
from tests.support import gguf_files
from tests.support.programs import ROOT, find_program
from tests.support.sentencepieces import train_sentencepiece
from tests.support.texts import smollm, smollm_folder

AWKWARD = [
    "",
    " ",
    "  two spaces,   three\tand a tab \n\n\n  indented\r\n",
    "I'LL say it's 12345678.90 + 3/4, don't you?!... camelCaseWord HTTPServer",
    "naïve café ½ ²³ ٣٤٥ Ǆ ſ straße",
    "日本語のテキスト、中文。한국어 नमस्ते दुनिया กำลังเรียน",
    "👩‍👩‍👧‍👦🦙 \u200b\u00a0\ufeff\x7f",
    "def f(x):\n        return x**2  # </div>\n\n\n/\n",
    " " * 41 + "x" + "=" * 70,
]
CONTROL, USER, NORMAL = gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED, gguf.TokenType.NORMAL


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def vocabulary_file(path, keys):
    config = {"model_type": "llama", "rope_theta": 1e4, "num_hidden_layers": 1, "head_dim": 2}
    keys = {k if "." in k else f"tokenizer.ggml.{k}": value for k, value in keys.items()}
    return open_gguf(gguf_files.write_gguf(path, config, (), keys=keys))


def small(path, tokens, **keys):
    """`tokens` gives the kinds of those that follow a, b and ab."""
    tokens = {"a": NORMAL, "b": NORMAL, "ab": NORMAL} | tokens
    usual = {"model": "gpt2", "pre": "gpt-2", "merges": ["a b"], "tokens": list(tokens)}
    return vocabulary_file(path, usual | {"token_type": list(map(int, tokens.values()))} | keys)


def rebuilt(file, chat_template=None):
    return Tokenizer(bundle_tokenizer(tokenizer_folder(file), chat_template))


def test_a_byte_level_one_is_its_original_whatever_the_padding(tmp_path):
    keys = gguf_files.tokenizer_keys(smollm_folder(), 49152 + 64)
    ours, original = rebuilt(vocabulary_file(tmp_path / "v.gguf", keys)), smollm()
    # transformers' class for it leaves out the step that cuts at digits.
    published = tokenizers.Tokenizer.from_file(str(smollm_folder() / "tokenizer.json"))
    for text in [*AWKWARD, "<|im_start|>user\n hi<|im_end|>\n[PAD49153]"]:
        assert ours.encode(text) == published.encode(text).ids
    assert ours.vocab_size == original.vocab_size
    assert all(ours.token_bytes(n) == original.token_bytes(n) for n in range(ours.vocab_size))
    assert ours.special_ids == original.special_ids
    assert ours.special_tokens == original.special_tokens


def test_a_sentencepiece_one_gives_that_librarys_ids(tmp_path):
    original, keys = train_sentencepiece(
        tmp_path, vocab_size=900, allow_whitespace_only_pieces=True
    )
    ours = rebuilt(vocabulary_file(tmp_path / "v.gguf", keys))
    for text in [*AWKWARD, (ROOT / "LICENSE").read_text()]:
        assert ours.encode(text) == original.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text


def test_the_file_says_what_goes_around_a_text_and_which_templates_there_are(tmp_path):
    templates = {"tokenizer.chat_template": "{{ bos_token }}", "tokenizer.chat_templates": ["rag"]}
    templates["tokenizer.chat_template.rag"] = "documents"
    tokens = {"<s:1>": CONTROL, "</s>": CONTROL, "<think>": USER}
    around = {"bos_token_id": 3, "eos_token_id": 4, "add_bos_token": True, "add_eos_token": True}
    file = small(tmp_path / "v.gguf", tokens, **around, **templates)
    ours = rebuilt(file)
    assert ours.encode("ab<think>a") == [3, 2, 5, 0, 4]
    assert ours.special_ids == {3, 4}
    settings = json.loads(bundle_tokenizer(tokenizer_folder(file)).partition(b"\n")[0])
    assert settings["templates"] == {"default": "{{ bos_token }}", "rag": "documents"}


@pytest.mark.parametrize(
    ("tokens", "endings"),
    [
        ({"<|end|>": CONTROL, "<|user|>": CONTROL, "</s>": NORMAL}, [0, 3]),
        ({"<|end|>": CONTROL, "<|call|>": CONTROL, "<|return|>": CONTROL}, [0, 4, 5]),
    ],
)
def test_the_end_of_a_turn_ends_a_reply(tmp_path, tokens, endings):
    assert ending_ids(small(tmp_path / "v.gguf", tokens, eos_token_id=0)) == endings


@pytest.mark.parametrize(
    ("start", "end"), [("<start_of_turn>", "<end_of_turn>"), ("<|im_start|>", "<|im_end|>")]
)
def test_turn_markers_that_are_listed_as_text_are_special(tmp_path, start, end):
    file = small(tmp_path / "v.gguf", {start: NORMAL, end: NORMAL, "<b>": NORMAL})
    ours = rebuilt(file)
    assert ours.encode(f"{start}ab{end}") == [3, 2, 4]
    assert (ours.special_ids, ending_ids(file)) == ({3, 4}, [4])


@pytest.mark.parametrize("role", ["padding", "unknown", "bos"])
def test_a_role_that_names_a_letter_leaves_it_a_letter(tmp_path, role):
    ours = rebuilt(small(tmp_path / "v.gguf", {}, **{f"{role}_token_id": 0}))
    assert ours.encode("ab") == [2]
    assert ours.decode([0], skip_special_tokens=True) == "a"


def test_gemma_4_begins_with_bos_though_its_first_files_say_no(tmp_path):
    keys = {"model": "gemma4", "bos_token_id": 3, "add_bos_token": False, "add_space_prefix": False}
    assert rebuilt(small(tmp_path / "v.gguf", {"<bos>": CONTROL}, **keys)).encode("ab") == [3, 2]


@pytest.mark.parametrize(
    ("keys", "sentence"),
    [
        ({"pre": "bloom"}, "pre-tokenizer 'bloom'.* --tokenizer"),
        ({"pre": None}, "pre-tokenizer 'default'"),
        ({"model": "rwkv"}, "of the kind 'rwkv'"),
        ({"merges": None}, "no merges"),
        ({"merges": ["a c"]}, "damaged"),
        ({"token_type": [1]}, "3 tokens, and the kinds of 1"),
    ],
)
def test_one_that_cannot_be_rebuilt_is_refused(tmp_path, keys, sentence):
    with pytest.raises(StartupError, match=sentence):
        tokenizer_folder(small(tmp_path / "v.gguf", {}, **keys))


def test_it_is_rebuilt_once_unless_it_is_damaged_or_cannot_be_kept(tmp_path, monkeypatch):
    file = small(tmp_path / "v.gguf", {})
    definition = (folder := tokenizer_folder(file)) / "tokenizer.json"
    whole = definition.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(rebuilding, "tokenizer_files", None)
        assert tokenizer_folder(file) == folder
    definition.write_bytes(whole[:-9])
    assert tokenizer_folder(file) == folder and definition.read_bytes() == whole
    assert tokenizer_folder(small(tmp_path / "other.gguf", {"c": NORMAL})) != folder
    monkeypatch.setenv("XDG_CACHE_HOME", str(file.path))  # no folder can be made in it
    assert (tokenizer_folder(file) / "tokenizer.json").read_bytes() == whole


def llama_cpp_ids(path, text, tmp_path):
    (prompt := tmp_path / "prompt").write_bytes(text.encode())
    flags = ["--ids", "--no-escape", "--log-disable", "--model", path, "--file", prompt]
    return json.loads(subprocess.check_output([find_program("llama-tokenize"), *flags]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["llama-spm", "phi-3", "llama-bpe", "qwen2", "qwen35", "gemma-4", "gpt-2", "refact"]
)
def test_published_vocabularies_give_the_ids_of_llama_cpp(name, tmp_path):
    """llama.cpp keeps them, with texts and the ids that its own tests expect of them."""
    path = gguf_files.llama_cpp_source() / f"models/ggml-vocab-{name}.gguf"
    ours = rebuilt(open_gguf(path))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts, lines, strict=False):
        # Qwen3.5's own tokenizer composes accents, and the ids kept for it do not.
        if name != "qwen35" or unicodedata.is_normalized("NFC", text):
            assert ours.encode(text, add_special_tokens=False) == list(map(int, line.split())), text
    text = "".join(AWKWARD) + "<|user|>\n a<|im_start|>b<|eot_id|> c<|turn>d"
    text += "" if "qwen" in name else "</s> e"  # which llama.cpp alone makes special there
    assert ours.encode(text) == llama_cpp_ids(path, text, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("pre", ["dbrx", "tekken", "gpt-4o", "smollm", "granite-docling"])
def test_other_pre_tokenizers_cut_a_text_as_in_llama_cpp(pre, tmp_path):
    """On the start of Llama 3's vocabulary, whose tokens cross the others' cuts."""
    published = open_gguf(gguf_files.llama_cpp_source() / "models/ggml-vocab-llama-bpe.gguf")
    tokens = published.get("tokenizer.ggml.tokens")[:30_000]
    known = set(tokens)
    merges = published.get("tokenizer.ggml.merges")
    merges = [merge for merge in merges if {*merge.split(), merge.replace(" ", "")} <= known]
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": merges, "add_bos_token": False}
    file, text = vocabulary_file(tmp_path / "v.gguf", keys), "".join(AWKWARD)
    assert rebuilt(file).encode(text) == llama_cpp_ids(file.path, text, tmp_path)
