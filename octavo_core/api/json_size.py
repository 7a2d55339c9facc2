"""Measures JSON before it is parsed, since a parser holds the GIL until it has built it all.

A text of nothing but `[],` would take twenty times its size, and one emoji makes a string take
four bytes for each of its characters.
"""

import re
from collections.abc import Iterator

from octavo_core.api import limits
from octavo_core.errors import InvalidRequest

_SCAN_BYTES = 65_536
_UNFINISHED_ESCAPE = re.compile(rb"\\(u.{0,3})?\Z", re.DOTALL)
_WIDE_ESCAPE = re.compile(rb"\\u(?!00[0-7])")


def check_json_size(field: str, data: bytes | bytearray) -> None:
    """Of UTF-8. It blocks, and raises `InvalidRequest`."""
    if len(data) <= limits.MAX_BODY_PARTS:
        return
    commas = brackets = quotes = plain = 0
    wide = _WideStrings() if len(data) > limits.MAX_PLAIN_REQUEST_BYTES else None
    for spans in _split_at_quotes(data):
        unquoted = b"".join(spans[quotes % 2 :: 2])
        if wide:
            plain += wide.count(spans, quotes % 2)
        quotes += len(spans) - 1
        commas += unquoted.count(b",")
        brackets += unquoted.count(b"[") + unquoted.count(b"{")
        if (plain := plain + len(unquoted)) > (most := limits.MAX_PLAIN_REQUEST_BYTES):
            raise InvalidRequest(field, f"holds more than {most} bytes outside its ASCII strings")
        if commas >= (most := limits.MAX_BODY_VALUES):
            raise InvalidRequest(field, f"holds more than {most} JSON values")
        if brackets + quotes // 2 > (most := limits.MAX_BODY_PARTS):
            raise InvalidRequest(field, f"holds more than {most} JSON strings, arrays and objects")


def _split_at_quotes(data: bytes | bytearray) -> Iterator[list[bytes]]:
    """A piece at a time, with no escape cut in two."""
    carried = b""
    for start in range(0, len(data), _SCAN_BYTES):
        piece = (carried + data[start : start + _SCAN_BYTES]).replace(b"\\\\", b"_")
        unfinished = _UNFINISHED_ESCAPE.search(piece, max(0, len(piece) - 5))
        carried = unfinished[0] if unfinished else b""
        yield piece.removesuffix(carried).replace(b'\\"', b"_").split(b'"')


class _WideStrings:
    """Counts the bytes of the strings that are not ASCII, a `\\u` escape being one."""

    def __init__(self) -> None:
        # Of the string that is open.
        self._uncounted, self._is_wide = 0, False

    def count(self, spans: list[bytes], starts_inside: int) -> int:
        total = 0
        for place in range(1 - starts_inside, len(spans), 2):
            if place:
                self._uncounted, self._is_wide = 0, False
            span = spans[place]
            self._uncounted += len(span) - 5 * span.count(b"\\u")
            if self._is_wide or not span.isascii() or _WIDE_ESCAPE.search(span):
                total += self._uncounted
                self._uncounted, self._is_wide = 0, True
        return total
