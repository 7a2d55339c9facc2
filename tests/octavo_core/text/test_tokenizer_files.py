"""Tokenizers and templates that come in other files than the usual ones."""

import base64
import json
import shutil

import pytest
import sentencepiece

from octavo_core.errors import StartupError
from octavo_core.text.tokenizer import Tokenizer, bundle_tokenizer
from tests.support.texts import smollm_folder

TEXT = "the paged cache holds the keys of the whole batch"


def templates_of(bundle):
    return json.loads(bundle.partition(b"\n")[0])["templates"]


def test_a_sentencepiece_model_alone_gives_its_own_ids(tmp_path):
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([TEXT] * 9),
            model_writer=file,
            model_type="bpe",
            vocab_size=300,
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    own = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    tokenizer = Tokenizer(bundle_tokenizer(tmp_path))
    for text in (TEXT, "the café"):
        assert tokenizer.encode(text, add_special_tokens=False) == own.encode(text)


def test_tekken_alone_has_its_special_tokens(tmp_path):
    specials = ["<unk>", "<s>", "</s>", "<pad>"]
    pieces = [*(bytes([byte]) for byte in range(256)), b"hi"]
    tekken = {
        "config": {"pattern": r"\w+|\W", "default_num_special_tokens": 4},
        "special_tokens": [{"rank": at, "token_str": text} for at, text in enumerate(specials)],
        "vocab": [{"token_bytes": base64.b64encode(piece).decode()} for piece in pieces],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    tokenizer = Tokenizer(bundle_tokenizer(tmp_path))
    assert (tokenizer.special_tokens["bos_token"], tokenizer.eos_ids) == ("<s>", (2,))
    assert tokenizer.encode("hi!") == tokenizer.encode("<s>hi!") == [1, 4 + 256, 4 + ord("!")]


def test_processors_template_is_kept_beside_the_tokenizers_only_if_it_differs(tmp_path):
    shutil.copyfile(smollm_folder() / "tokenizer.json", tmp_path / "tokenizer.json")
    (tmp_path / "chat_template.jinja").write_text("{{ 'text' }}")
    plain, file = bundle_tokenizer(tmp_path), tmp_path / "chat_template.json"
    file.write_text(json.dumps({"chat_template": "{{ 'text' }}"}))
    assert bundle_tokenizer(tmp_path) == plain
    file.write_text(json.dumps({"chat_template": "{{ 'images' }}"}))
    expected = {"default": "{{ 'text' }}", "processor": "{{ 'images' }}"}
    assert templates_of(bundle_tokenizer(tmp_path)) == expected
    assert templates_of(bundle_tokenizer(tmp_path, "{{ 'own' }}")) == {"default": "{{ 'own' }}"}


def test_a_template_that_only_the_processor_has_is_read(tmp_path):
    shutil.copyfile(smollm_folder() / "tokenizer.json", tmp_path / "tokenizer.json")
    file, source = tmp_path / "chat_template.json", "{{ messages[0].content }}"
    file.write_text(json.dumps({"chat_template": source}), encoding="utf-8-sig")
    assert templates_of(bundle_tokenizer(tmp_path)) == {"default": source}
    file.write_text("{}")
    with pytest.raises(StartupError, match=r"cannot be loaded: .*chat_template"):
        bundle_tokenizer(tmp_path)
