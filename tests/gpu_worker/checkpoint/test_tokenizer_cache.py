import os
import shutil

import pytest

from gpu_worker.checkpoint import tokenizer_cache
from gpu_worker.checkpoint.tokenizer_cache import cached_bundle
from octavo_core.errors import StartupError
from octavo_core.text import tokenizer
from octavo_core.text.tokenizer import bundle_tokenizer
from tests.support.checkpoints import edit_config
from tests.support.texts import write_sentencepiece


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer_cache, "cache_folder", lambda: tmp_path / "cache")
    (folder := tmp_path / "model").mkdir()
    write_sentencepiece(folder)
    return folder


def test_a_second_start_needs_no_transformers_wherever_the_files_lie(folder, tmp_path, monkeypatch):
    first = cached_bundle(folder)
    assert first == bundle_tokenizer(folder)
    monkeypatch.setattr(tokenizer, "bundle_tokenizer", None)
    assert cached_bundle(shutil.copytree(folder, tmp_path / "copy")) == first


def test_whatever_changes_the_bundle_misses_the_cache(folder, tmp_path):
    override, bundles = tmp_path / "override.jinja", [cached_bundle(folder)]

    def assert_fresh(template=None):
        bundles.append(cached_bundle(folder, template))
        assert bundles[-1] == bundle_tokenizer(folder, template)

    edit_config(folder, name="tokenizer_config.json", split_special_tokens=True)
    assert_fresh()
    (folder / "chat_template.jinja").write_text("a{{ messages }}")
    assert_fresh()
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("b{{ messages }}")
    assert_fresh()
    for text in ("c{{ messages }}", "d{{ messages }}"):
        override.write_text(text)
        assert_fresh(str(override))
    assert len(set(bundles)) == 6


def test_a_template_may_be_one_of_the_models_own_by_name(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "rag.jinja").write_text("b{{ messages }}")
    assert cached_bundle(folder, "rag") == bundle_tokenizer(folder, "b{{ messages }}")
    with pytest.raises(StartupError, match="neither a Jinja template nor a readable file"):
        cached_bundle(folder, "absent")


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b"", lambda b: b[:-1] + b"!"])
def test_a_damaged_entry_is_made_again(folder, tmp_path, damage):
    bundle = cached_bundle(folder)
    [entry] = (tmp_path / "cache" / "tokenizers").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached_bundle(folder) == bundle


def test_a_cache_that_cannot_be_written_costs_only_time(folder, tmp_path):
    (tmp_path / "cache").touch()
    assert cached_bundle(folder) == bundle_tokenizer(folder)


def test_a_template_from_a_pipe_is_read_once(folder):
    template, (out, into) = "e{{ messages }}", os.pipe()
    os.write(into, template.encode())
    os.close(into)
    piped = cached_bundle(folder, f"/dev/fd/{out}")
    os.close(out)
    assert piped == cached_bundle(folder, template) == bundle_tokenizer(folder, template)
