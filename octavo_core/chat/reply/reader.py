"""Reads a text that is still being written.

Each method is a generator that yields while its answer depends on text yet to come. A parser
built from them reads like one over a whole string, and cannot tell where the chunks were cut.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

from octavo_core.chat.reply.pattern import MAX_HOLE_CHARS, Pattern, words

T = TypeVar("T")
Wait = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")
_IN_JSON_STRING = re.compile(r'[^"\\]*')


class Reader:
    """A cursor over the text. What it has passed is held until `release` hands it over."""

    def __init__(self) -> None:
        self._earlier: list[str] = []  # held text that came before `_text`; a chunk never copies it
        self._text = ""
        self._offset = 0  # of `_text` in the whole
        self._held = 0
        self._at = 0
        self._ended = False

    def extend(self, text: str, *, last: bool) -> None:
        if self._held < self._at:
            self._earlier.append(self._text[self._held : self._at])
        self._text = self._text[self._at :] + text
        self._offset += self._at
        self._held = self._at = 0
        self._ended = last

    def release(self) -> str:
        passed = self._text[self._held : self._at]
        self._held = self._at
        if self._earlier:
            passed, self._earlier = "".join(self._earlier) + passed, []
        return passed

    @property
    def position(self) -> int:
        return self._offset + self._at

    def rewind(self, position: int) -> None:
        """Goes back into the text that is still held."""
        if position < self._offset:
            pieces = [self._text]
            while position < self._offset:
                pieces.append(self._earlier.pop())
                self._offset -= len(pieces[-1])
            self._text = "".join(reversed(pieces))
        self._at = position - self._offset

    def peek(self) -> Wait[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def take_one(self) -> Wait[str]:
        char = yield from self.peek()
        self._at += len(char)
        return char

    def take_some(self, run: re.Pattern[str]) -> str:
        """As much of a run of characters as has arrived."""
        found = run.match(self._text, self._at)
        taken = found[0] if found else ""
        self._at += len(taken)
        return taken

    def take(self, run: re.Pattern[str]) -> Wait[str]:
        taken = self.take_some(run)
        if self._at < len(self._text):
            return taken
        pieces = [taken]
        while self._at == len(self._text) and not self._ended:
            yield
            pieces.append(self.take_some(run))
        return "".join(pieces)

    def skip_space(self) -> Wait[str]:
        """Passes any whitespace and returns the character that follows it."""
        yield from self.take(_SPACE)
        return self._text[self._at : self._at + 1]

    def accept_here(self, literal: str, *, or_cut_off: bool = False) -> Wait[bool]:
        """Passes `literal` if that is what comes next."""
        while literal.startswith(ahead := self._text[self._at : self._at + len(literal)]):
            if ahead == literal or (self._ended and or_cut_off):
                self._at += len(ahead)
                return True
            if self._ended:
                break
            yield
        return False

    def accept(self, literal: str, *, or_cut_off: bool = False) -> Wait[bool]:
        """Passes any whitespace, and then `literal` if that is what comes next."""
        yield from self.skip_space()
        return (yield from self.accept_here(literal, or_cut_off=or_cut_off))

    def match(self, pattern: Pattern, *, or_cut_off: bool = False) -> Wait[dict[str, str] | None]:
        """Passes a pattern and returns what fills its holes, or else passes nothing.

        With `or_cut_off`, the text may end anywhere after the pattern's first word.
        """
        start, holes = self.position, {}
        for number, (word, chars) in enumerate(words(pattern)):
            yield from self.skip_space()
            if chars is None:
                fits = yield from self.accept_here(word, or_cut_off=or_cut_off and number > 0)
            else:
                holes[word] = text = (yield from self.take(chars)).rstrip()
                fits = 0 < len(text) <= MAX_HOLE_CHARS and text[0] != "/"
            if not fits:
                self.rewind(start)
                return None
        return holes

    def sees(self, pattern: Pattern) -> Wait[bool]:
        start = self.position
        found = yield from self.match(pattern)
        self.rewind(start)
        return found is not None

    def copy_until(self, markers: tuple[str, ...], sink: Sink, *, trim: bool) -> Wait[bool]:
        """Releases text to `sink`, stops before the first marker, and says whether there was one.

        With `trim`, the whitespace before the marker is passed but still held.
        """
        whole, or_begun = _searches(markers)
        while True:
            found = (whole if self._ended else or_begun).search(self._text, self._at)
            stop = found.start() if found else len(self._text)
            is_over = self._ended and not found
            passed = self._text[self._at : stop]
            if (
                plain := passed.rstrip() if trim and markers and not is_over else passed
            ) or is_over:
                self._at += len(plain)
                sink(self.release())
            self._at = stop
            if is_over or (found and found.lastgroup):
                return not is_over
            yield

    def copy_up_to(self, pattern: Pattern, marker: tuple[str, ...], sink: Sink) -> Wait[bool]:
        """Releases text to `sink` up to a pattern that begins with a marker, and drops that."""
        while (yield from self.copy_until(marker, sink, trim=False)):
            if (yield from self.match(pattern)) is not None:
                self.release()
                return True
            self._at += 1
            sink(self.release())
        return False

    def copy_json(self, sink: Sink) -> Wait[bool]:
        """Passes one JSON value, copying it to `sink`, and says whether it was complete.

        It follows only strings and brackets: what the model wrote is not ours to correct.
        """
        depth, quoted, escaped = 0, False, False
        while char := (yield from self.peek()):
            if quoted and not escaped and (plain := self.take_some(_IN_JSON_STRING)):
                sink(plain)
                continue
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


@lru_cache(maxsize=1024)
def _searches(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One finds a marker. The other also finds the beginning of one at the end of the text."""
    whole = f"(?P<whole>{'|'.join(map(re.escape, markers)) or '(?!)'})"
    begun = sorted({re.escape(each[:end]) for each in markers for end in range(1, len(each))})
    return re.compile(whole), re.compile(rf"{whole}|(?:{'|'.join(begun) or '(?!)'})\Z")
