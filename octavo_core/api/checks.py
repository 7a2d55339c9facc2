"""Checks of single values from a caller, who through `LLM` can pass any Python object.

Each returns the value in its plain type or raises `InvalidRequest` naming the field. None
quotes a string, since that could be a prompt.
"""

import json
import math
import re
from collections.abc import Iterator, KeysView, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

import numpy as np

from octavo_core.api.limits import INT32_MAX, MAX_JSON_DEPTH, MAX_JSON_VALUES
from octavo_core.errors import InvalidRequest
from octavo_core.protocol.request import Ints

TOO_DEEP = f"is nested more than {MAX_JSON_DEPTH} deep"


def alias_of(path: str, aliases: Mapping[str, str]) -> str:
    """A path such as `messages[2].role`, with its longest start that has an alias replaced."""
    ends = [len(path), *reversed([step.start() for step in re.finditer(r"[.\[]", path)])]
    return next((aliases[path[:end]] + path[end:] for end in ends if path[:end] in aliases), path)


@contextmanager
def aliased(aliases: Mapping[str, str]) -> Iterator[None]:
    """Make errors name a field by the alias that the caller used for it."""

    def rename(names: str) -> str:
        return " or ".join(alias_of(name, aliases) for name in names.split(" or "))

    try:
        yield
    except InvalidRequest as error:
        start, clash, other = error.reason.partition("cannot be combined with ")
        raise type(error)(rename(error.field), start + clash + rename(other)) from None


def wrong_type(field: str, wanted: str, value: object) -> InvalidRequest:
    return InvalidRequest(field, f"must be {wanted}, not {type(value).__name__}")


def boolean(field: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise wrong_type(field, "true or false", value)
    return bool(value)


def integer(field: str, value: object, least: int, most: int = INT32_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise wrong_type(field, "an integer", value)
    if not least <= int(value) <= most:
        given = f", not {value}" if abs(int(value)) < 10**30 else ""
        raise InvalidRequest(field, f"must be from {least} to {most}{given}")
    return int(value)


def number(field: str, value: Any, least: float, most: float) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number:
        raise wrong_type(field, "a number", value)
    if not least <= value <= most:  # NaN fails too
        raise InvalidRequest(field, f"must be a number from {least:g} to {most:g}")
    return float(value)


def text(field: str, value: object, most: int) -> str:
    if not isinstance(value, str):
        raise wrong_type(field, "a string", value)
    if len(value) > most:
        raise InvalidRequest(field, f"has {len(value)} characters; the limit is {most}")
    try:
        return value.encode().decode()  # also turns a subclass, such as an enum, into plain text
    except UnicodeEncodeError as error:
        reason = f"is not valid Unicode: a lone surrogate at character {error.start}"
        raise InvalidRequest(field, reason) from None


def sequence(field: str, value: object, most: int) -> list[Any]:
    listlike = isinstance(value, Sequence | KeysView) or (
        isinstance(value, np.ndarray) and value.ndim
    )
    if not listlike or isinstance(value, str | bytes | bytearray):
        raise wrong_type(field, "a list", value)
    items: Any = value
    if len(items) > most:
        raise InvalidRequest(field, f"has {len(items)} items; the limit is {most}")
    return items.tolist() if isinstance(items, np.ndarray) else list(items)


def token_ids(field: str, value: object, most: int, vocab_size: int) -> Ints:
    ids = sequence(field, value, most)
    for kind in set(map(type, ids)):
        if kind is bool or not issubclass(kind, Integral):
            raise InvalidRequest(field, f"token ids must be integers, not {kind.__name__}")
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        raise InvalidRequest(field, f"token ids must be from 0 to {vocab_size - 1}")
    return np.array(ids, np.int32)


def parse_json(field: str, source: str) -> Any:
    try:
        return json.loads(source)
    except RecursionError:
        raise InvalidRequest(field, TOO_DEEP) from None
    except ValueError as error:
        raise InvalidRequest(field, f"is not valid JSON ({error})") from None


class JsonCopier:
    """Copies values into plain JSON types, under one budget for all that it is given."""

    def __init__(self, most_chars: int) -> None:
        self._most_chars = most_chars
        self._chars = 0
        self._values = 0

    def object(self, field: str, value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise wrong_type(field, "an object", value)
        copied: dict[str, Any] = self.copy(field, value)
        return copied

    def copy(self, field: str, value: Any, depth: int = 0) -> Any:
        self._values += 1
        if self._values > MAX_JSON_VALUES:
            raise InvalidRequest(field, f"passes the limit of {MAX_JSON_VALUES} JSON values")
        if isinstance(value, str):
            return self._text(field, value)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, Integral):
            return int(value)
        if isinstance(value, Real):
            if not math.isfinite(value):
                raise InvalidRequest(field, "holds NaN or infinity")
            return float(value)
        if depth == MAX_JSON_DEPTH:
            raise InvalidRequest(field, TOO_DEEP)
        if isinstance(value, Mapping):
            return {self._text(field, k): self.copy(field, v, depth + 1) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.copy(field, item, depth + 1) for item in value]
        raise wrong_type(field, "made of JSON values", value)

    def _text(self, field: str, value: Any) -> str:
        plain = text(field, value, self._most_chars)
        self._chars += len(plain)
        if self._chars > self._most_chars:
            raise InvalidRequest(field, f"passes the limit of {self._most_chars} characters")
        return plain
