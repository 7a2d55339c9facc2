"""Writes patterns and free text as rules in llguidance's Lark.

Two facts shape the rules. A special token matches only by its id, never as text. And the lexer is
greedy and does not go back, so free text and the plain marker that ends it must be one terminal.
"""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Literal, NamedTuple

from octavo_core.api.limits import MAX_GRAMMAR_BYTES
from octavo_core.chat.reply.pattern import (
    HOLES,
    ID,
    INDEX,
    KEY,
    MARKER,
    Pattern,
    before_holes,
    leading_space,
    trailing_space,
)
from octavo_core.errors import InvalidRequest
from octavo_core.structured.grammar import lark_literal, quoted
from octavo_core.text.control_tokens import any_of
from octavo_core.text.tokenizer import Tokenizer

ANYTHING = "/(?s:.*)/"
BLANKS = r"/[ \n]{1,4}/"
_MAX_WORK = 16 * MAX_GRAMMAR_BYTES  # characters of rules, counting those that are made again
_FREE_HOLES = {
    ID: "/[a-zA-Z0-9_]{1,40}/",
    INDEX: "/[0-9]{1,4}/",
    KEY: "/[a-zA-Z_][a-zA-Z0-9_]{0,63}/",
}
_PARTS = re.compile(rf"([{''.join(HOLES)}]|\s+)")


class Lead(NamedTuple):
    """The start of a pattern, as far as tells it from free text."""

    text: str  # the special token, or else all of it
    is_token: bool
    rest: Pattern  # what follows a lead that is no token


class Rules:
    """Collects rules, and gives the same name to the same body."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tokens = _special_tokens(tokenizer)
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._work = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, attribute: str = "") -> str:
        return self._define("r", attribute, body)

    def terminal(self, body: str) -> str:
        return self._define("T", "", body)

    def define(self, name: str, body: str) -> None:
        """For a rule that may refer to itself."""
        self._count(body)
        self._lines.append(f"{name}: {body}")

    def _count(self, body: str) -> None:
        """Each argument has a copy of what it refers to, so a small schema can give huge rules."""
        self._work += len(body)
        if self._work > _MAX_WORK:
            reason = f"their grammar would take more than {MAX_GRAMMAR_BYTES} bytes"
            raise InvalidRequest("tools", reason)

    def _define(self, kind: str, attribute: str, body: str) -> str:
        if (key := f"{kind}{attribute}: {body}") not in self._names:
            self._names[key] = name = f"{kind}{len(self._names)}"
            self.define(name + attribute, body)
        else:
            self._count(body)
        return self._names[key]

    def pattern(
        self,
        pattern: Pattern,
        holes: Mapping[str, str] = {},
        *,
        after: str = "",
        keep: Literal["start", "end"] | None = None,
    ) -> str:
        """`holes` and `after`, free text that comes before, are expressions for terminals.

        Whitespace beside a tag may be left out, but not at the edge to `keep`: it pads a value.
        """
        holes = {**_FREE_HOLES, **holes}
        head = leading_space(pattern) if keep == "start" else ""
        tail = trailing_space(pattern) if keep == "end" else ""
        pieces = re.split(
            f"({self._tokens.pattern})", pattern[len(head) : len(pattern) - len(tail)]
        )
        written = []
        for at, piece in enumerate(pieces):
            if at % 2:
                written.append(lark_literal(piece, self._tokenizer))
                continue
            parts = [after, quoted(head) if head else ""] if at == 0 else []
            parts += _plain(piece, holes)
            parts += [quoted(tail)] if tail and at == len(pieces) - 1 else []
            if parts := list(filter(None, parts)):
                is_optional = len(parts) == 1 and parts[0].endswith("?")
                body = parts[0][:-1] if is_optional else " ".join(parts)
                written.append(self.terminal(body) + "?" * is_optional)
        return " ".join(written)

    def lead(self, pattern: Pattern) -> Lead:
        fixed = before_holes(pattern)
        if token := self._tokens.search(fixed):
            return Lead(token[0], True, "")
        marker = MARKER.search(fixed)
        end = len(fixed.rstrip())
        if marker and (space := re.search(r"\s", fixed[marker.end() :])):
            end = marker.end() + space.start()
        return Lead(fixed[:end].lstrip(), False, pattern[end:])

    def has_token(self, pattern: Pattern) -> bool:
        return bool(self._tokens.search(pattern))

    def text(self, without: Iterable[str], not_first: Iterable[str] = ()) -> str:
        """Text that holds none of some strings, and begins with none of some expressions.

        A terminal never matches nothing, so text that may be empty must be made optional.
        """
        forbidden = [*(f"{ANYTHING} {quoted(each)}" for each in dict.fromkeys(without)), *not_first]
        unless = f" & ~(({' | '.join(forbidden)}) {ANYTHING})" if forbidden else ""
        return self.terminal(f"/(?s:.+)/{unless}")

    def bounded_text(self, without: Iterable[str], least: int, most: int | None) -> str:
        """With a complement, the lexer would try every length to learn that a marker ends it."""
        parts = [f"/(?s:.{{{least},{most or ''}}})/", *map(_lacking, dict.fromkeys(without))]
        return self.terminal(" & ".join(parts))


def _lacking(marker: str) -> str:
    """Text without a marker or, if its first character recurs, without its start up to there."""
    first, *rest = (rf"\x{{{ord(char):x}}}" for char in marker[0] + marker[1:].split(marker[0])[0])
    if not rest:
        return f"/[^{first}]*/"
    # What follows each first character stops short of the rest, or departs from it.
    stems = ("".join(rest[:at]) + f"([^{first}{char}][^{first}]*)?" for at, char in enumerate(rest))
    return f"/[^{first}]*({first}({'|'.join(stems)}))*/"


def _plain(text: Pattern, holes: Mapping[str, str]) -> list[str]:
    parts = ["", *filter(None, _PARTS.split(text)), ""]
    written = []
    for before, part, after in zip(parts, parts[1:], parts[2:], strict=False):
        is_optional = part.isspace() and (before[-1:] in ("", ">") or after[:1] in ("", "<"))
        written.append(holes[part] if part in HOLES else quoted(part) + "?" * is_optional)
    return written


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


@lru_cache(maxsize=16)
def _special_tokens(tokenizer: Tokenizer) -> re.Pattern[str]:
    added = map(tokenizer.token_text, tokenizer.added_ids)
    return any_of(each for each in added if lark_literal(each, tokenizer).startswith("<["))
