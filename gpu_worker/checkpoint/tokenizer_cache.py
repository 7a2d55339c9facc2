"""Keeps tokenizer bundles on disk, since making one means importing transformers for seconds."""

import hashlib
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from gpu_worker.checkpoint.fingerprint import hash_file
from gpu_worker.checkpoint.hub import TOKENIZER_FILES
from gpu_worker.platform.cache_folder import cache_folder
from octavo_core.errors import StartupError
from octavo_core.text import kimi_tokenizer, saved_files, tokenizer
from octavo_core.text.template import read_override

_CHECKSUM_BYTES = 32


def cached_bundle(
    folder: Path, chat_template: str | None = None, for_encoder: bool = False
) -> bytes:
    """What `bundle_tokenizer` gives. An entry that is damaged, or half written, is made again."""
    with suppress(OSError):  # a template's own text may be too long for a file's name
        if chat_template and Path(chat_template).is_fifo():  # making the key would drain it
            return tokenizer.bundle_tokenizer(folder, chat_template, for_encoder)
    try:
        entry = cache_folder() / "tokenizers" / _key(folder, chat_template, for_encoder)
    except OSError:  # some file cannot be read, and the tokenizer may not need it
        return tokenizer.bundle_tokenizer(folder, chat_template, for_encoder)
    with suppress(OSError):
        stored = entry.read_bytes()
        if hashlib.sha256(bundle := stored[_CHECKSUM_BYTES:]).digest() == stored[:_CHECKSUM_BYTES]:
            return bundle
    if bundle := tokenizer.bundle_tokenizer(folder, chat_template, for_encoder):
        with suppress(OSError):  # a read-only home costs only time
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.write_bytes(hashlib.sha256(bundle).digest() + bundle)
    return bundle


def _template_text(chat_template: str | None) -> str | None:
    with suppress(StartupError):  # it may be the name of one of the model's own
        return None if chat_template is None else read_override(chat_template)
    return None


def _key(folder: Path, chat_template: str | None, for_encoder: bool) -> str:
    """A digest of all that the bundle depends on: the files, the libraries and our own code."""
    files = sorted(path for each in TOKENIZER_FILES for path in folder.glob(each) if path.is_file())
    parts = (
        [(str(path.relative_to(folder)), hash_file(path)) for path in files],
        chat_template,
        _template_text(chat_template),
        for_encoder,
        version("transformers"),
        version("tokenizers"),
        [hash_file(Path(str(each.__file__))) for each in (tokenizer, kimi_tokenizer, saved_files)],
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()
