"""The image files that `octavo chat` is given, as a terminal spells their paths."""

import os
import shlex
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from octavo_core.api.limits import MAX_IMAGE_BYTES
from octavo_core.errors import InvalidRequest


def typed_path(text: str) -> str:
    """As it stands, or with the quotes, backslashes or file:// of a file dropped on a terminal."""
    spellings = [text]
    with suppress(ValueError):  # a lone quote may be part of a name
        if len(words := shlex.split(text)) == 1:
            spellings += words
    if spellings[-1].startswith("file://"):
        spellings.append(unquote(spellings[-1].removeprefix("file://"), errors="surrogateescape"))
    return next(filter(_exists, spellings), spellings[-1])


def read_image(path: str) -> bytes:
    try:
        with _expanded(path).open("rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(path, f"cannot be read: {error.strerror}") from None
    except ValueError:
        raise InvalidRequest(path, "holds a character that no path can") from None
    if not 0 < len(data) <= MAX_IMAGE_BYTES:
        size = f"is larger than {MAX_IMAGE_BYTES >> 20} MiB" if data else "is empty"
        raise InvalidRequest(path, size)
    return data


def _exists(path: str) -> bool:
    return "\0" not in path and os.access(_expanded(path), os.F_OK)


def _expanded(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for an unknown user)
