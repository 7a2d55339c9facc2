"""Where the references within one JSON schema lead."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

Path = tuple[str | int, ...]  # from the root of the schema


class References:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root

    def at(self, path: Path) -> Any:
        value: Any = self._root
        for step in path:
            value = value[step]
        return value

    def resolve(self, reference: object, origin: Path) -> Path | None:
        """None if it leads nowhere, or to another document."""
        if not isinstance(reference, str):
            return None
        document, _, fragment = reference.partition("#")
        path = self._named.get(_file_name(document)) if document else self._document_of(origin)
        if path is None or not fragment:
            return path
        if not fragment.startswith("/"):
            return self._named.get(f"#{fragment}")
        value = self.at(path)
        for escaped in unquote(fragment).split("/")[1:]:
            key = escaped.replace("~1", "/").replace("~0", "~")
            if isinstance(value, list) and key.isdecimal() and int(key[:9]) < len(value):
                path, value = (*path, int(key[:9])), value[int(key[:9])]
            elif isinstance(value, dict) and key in value:
                path, value = (*path, key), value[key]
            else:
                return None
        return path

    def _document_of(self, origin: Path) -> Path:
        """A part with an `$id` is a document of its own, and its pointers start from it."""
        ancestors = (origin[:length] for length in range(len(origin), 0, -1))
        return next((each for each in ancestors if each in self._documents), ())

    @cached_property
    def _documents(self) -> frozenset[Path]:
        return frozenset(path for name, path in self._named.items() if not name.startswith("#"))

    @cached_property
    def _named(self) -> dict[str, Path]:
        return dict(_names(self._root, ()))


def _names(value: object, path: Path) -> Iterator[tuple[str, Path]]:
    if isinstance(value, dict):
        if isinstance(name := value.get("$id"), str):
            yield name if name.startswith("#") else _file_name(name.rstrip("#")), path
        if isinstance(name := value.get("$anchor"), str):
            yield f"#{name}", path
    if isinstance(value, dict | list):
        for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _names(inner, (*path, step))


def _file_name(address: str) -> str:
    """The same whether the address is whole or relative."""
    return address.rpartition("/")[2]
