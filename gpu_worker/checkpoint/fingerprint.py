"""A digest of a model's config and weights that is the same on every machine.

A sample of the bytes would not do: a fine-tune may change a few rows, and replicas with one
fingerprint continue each other's streams. So every byte is hashed, but at most once. The hub's
cache already names each large file by its SHA-256, and digests of other files are remembered.
"""

import hashlib
import json
import logging
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from gpu_worker.checkpoint.config import Json
from gpu_worker.platform.cache_folder import cache_folder

logger = logging.getLogger(__name__)

SHA256 = re.compile("[0-9a-f]{64}")
WORTH_REMEMBERING = 64 << 20  # bytes; a smaller file hashes in a blink


def fingerprint(config: Json, weight_files: Sequence[Path]) -> str:
    with ThreadPoolExecutor(8) as pool:  # hashlib releases the GIL
        digests = sorted(pool.map(_file_digest, weight_files))
    return hashlib.sha256(json.dumps([config, digests], sort_keys=True).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    if digest := _hub_digest(path):
        return digest
    path = path.resolve()
    if path.stat().st_size < WORTH_REMEMBERING:
        return hash_file(path)
    note = _note_for(path)
    with suppress(OSError):
        if SHA256.fullmatch(digest := note.read_text()):
            return digest
    logger.info("Hashing %s, once, to identify the model.", path.name)
    digest = hash_file(path)
    with suppress(OSError):  # a read-only home costs only time
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest


def _hub_digest(path: Path) -> str | None:
    """Link by link: the hub's blob may lead on to a shared store, whose names are other hashes."""
    while not (path.parent.name == "blobs" and SHA256.fullmatch(path.name)):
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    return path.name


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _note_for(path: Path) -> Path:
    """Where this state of the file has its digest. Any write moves ctime, and so the note."""
    stat = path.stat()
    state = repr((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return cache_folder() / "digests" / hashlib.sha256(state.encode()).hexdigest()
