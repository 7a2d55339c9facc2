"""Keeps a GGUF file's tokenizer as a folder in transformers' format, where all else expects it."""

import atexit
import hashlib
import shutil
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from gpu_worker.checkpoint.gguf import tokenizer
from gpu_worker.checkpoint.gguf.file import GGUFFile
from gpu_worker.platform.cache_folder import cache_folder

_CHECKSUM = "checksum"


def tokenizer_folder(file: GGUFFile) -> Path:
    """It is named for all that it depends on. One that is damaged is made again."""
    key = hashlib.sha256(file.read(0, file.header_bytes).data)
    key.update(Path(tokenizer.__file__).read_bytes() + version("tokenizers").encode())
    folder = cache_folder() / "gguf" / key.hexdigest()
    with suppress(OSError):
        if (folder / _CHECKSUM).read_bytes() == _checksum(folder):
            return folder
    files = tokenizer.tokenizer_files(file)
    try:
        return _write(folder, files)
    except OSError:  # a read-only home costs only time
        folder = Path(tempfile.mkdtemp(prefix="octavo-tokenizer-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return _write(folder, files)


def _write(folder: Path, files: dict[str, str]) -> Path:
    """Other workers may be writing the same, or reading it, so each file appears whole."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        for name, text in files.items():
            Path(drafts, name).write_bytes(text.encode())
        Path(drafts, _CHECKSUM).write_bytes(_checksum(Path(drafts)))
        for name in (*files, _CHECKSUM):
            Path(drafts, name).replace(folder / name)
    return folder


def _checksum(folder: Path) -> bytes:
    contents = (path.read_bytes() for path in sorted(folder.glob("*.json")))
    return hashlib.sha256(b"".join(contents)).digest()
