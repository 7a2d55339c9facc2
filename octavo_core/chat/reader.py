"""Reads a text that is still being written.

Each method is a generator that yields while its answer depends on text yet to come. A parser
built from them reads like one over a whole string, and cannot tell where the chunks were cut.
"""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Wait = Generator[None, None, T]
Sink = Callable[[str], None]


class Reader:
    """A cursor over the text. What it has passed is held until `release` hands it over."""

    def __init__(self) -> None:
        self._text = ""
        self._held = 0
        self._at = 0
        self._ended = False

    def extend(self, text: str, *, last: bool) -> None:
        self._text = self._text[self._held :] + text
        self._at -= self._held
        self._held = 0
        self._ended = last

    def release(self) -> str:
        passed = self._text[self._held : self._at]
        self._held = self._at
        return passed

    def peek(self) -> Wait[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def take_while(self, wanted: Callable[[str], bool]) -> Wait[str]:
        taken = []
        while (char := (yield from self.peek())) and wanted(char):
            taken.append(char)
            self._at += 1
        return "".join(taken)

    def skip_space(self) -> Wait[str]:
        """Passes any whitespace and returns the character that follows it."""
        yield from self.take_while(str.isspace)
        return (yield from self.peek())

    def accept(self, literal: str, *, or_cut_off: bool = False) -> Wait[bool]:
        """Passes any whitespace, and then `literal` if that is what comes next."""
        yield from self.skip_space()
        while literal.startswith(ahead := self._text[self._at : self._at + len(literal)]):
            if ahead == literal or (self._ended and or_cut_off):
                self._at += len(ahead)
                return True
            if self._ended:
                break
            yield
        return False

    def copy_until(self, markers: Sequence[str], sink: Sink) -> Wait[bool]:
        """Releases text to `sink` up to the first marker, and says whether there was one.

        The marker and the whitespace before it are passed but still held.
        """
        while True:
            ahead = self._text[self._at :]
            found = [(at, marker) for marker in markers if (at := ahead.find(marker)) >= 0]
            if found:
                at, marker = min(found)
                plain = len(ahead[:at].rstrip())
            elif self._ended or not markers:
                plain = len(ahead)
            else:
                plain = len(ahead[: _unfinished_marker(ahead, markers)].rstrip())
            self._at += plain
            sink(self.release())
            if found:
                self._at += at + len(marker) - plain
            if found or self._ended:
                return bool(found)
            yield

    def copy_json(self, sink: Sink) -> Wait[bool]:
        """Passes one JSON value, copying it to `sink`, and says whether it was complete.

        It follows only strings and brackets: what the model wrote is not ours to correct.
        """
        depth, quoted, escaped = 0, False, False
        while char := (yield from self.peek()):
            if quoted:
                quoted, escaped = escaped or char != '"', not escaped and char == "\\"
            elif char == "<":  # a closing tag, so the model has left out a bracket
                return False
            elif depth == 0 and char in ",}]":  # the end of a number or a constant
                return True
            else:
                quoted = char == '"'
                depth += (char in "{[") - (char in "}]")
            self._at += 1
            sink(char)
            if depth == 0 and not quoted and char in '"}]':
                return True
        return False


def _unfinished_marker(text: str, markers: Sequence[str]) -> int:
    """Where the longest ending of `text` starts that more text could turn into a marker."""
    start = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1)
        if at >= 0:
            start = min(start, at)
    return start
