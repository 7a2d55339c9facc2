"""A model's text files as editors save them.

Windows begins a file with a byte order mark, or writes it in UTF-16. transformers refuses such a
JSON file, and takes the mark of a template or a vocabulary for part of its text.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

_TEMPLATES = "additional_chat_templates"
_TEXTS = (".json", ".jinja", ".txt", "tiktoken.model")


def read_text(path: Path) -> str:
    return path.read_text(_encoding(path), errors="replace")


@contextmanager
def in_plain_utf8(folder: Path) -> Iterator[Path]:
    """The folder itself, or else one with copies of those files and links to the others."""
    files = [path for each in ("*", f"{_TEMPLATES}/*") for path in folder.glob(each)]
    files = [path for path in files if path.is_file() and os.access(path, os.R_OK)]
    marked = [path for path in files if path.name.endswith(_TEXTS) and _encoding(path) != "utf-8"]
    if not marked:
        yield folder
        return
    with TemporaryDirectory(prefix="octavo-model-") as plain:
        for path in files:
            (copy := plain / path.relative_to(folder)).parent.mkdir(exist_ok=True)
            if path in marked:
                copy.write_text(read_text(path), "utf-8")
            else:
                copy.symlink_to(path.absolute())
        yield Path(plain)


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))
