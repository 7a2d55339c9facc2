"""The description of how a model writes a reply. The parser and the grammars both follow it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from octavo_core.chat.reply.pattern import MARKER, NAME, Pattern, before_holes, squeezed

_OBJECT_START = re.compile(
    rf'(?P<opener>[^{{{NAME}]*?)\s*(?P<list>\[)?\s*\{{\s*(?:"\w+":\s*"[^"]*",\s*)*'
    rf'"(?P<name>\w+)":\s*"{NAME}",\s*"(?P<arguments>\w+)":\s*'
)
_OBJECT_END = re.compile(r"[^{}]*\}\s*\]?(?P<closer>[^}]*)")


@dataclass(frozen=True, kw_only=True)
class KeyedArguments:
    """Arguments that are not one JSON object, but each a key, a value and an end."""

    key: Pattern  # all that comes before a value
    end: Pattern = ""
    separator: Pattern = ""
    # Without a quote, a value is the text up to `end`, and only its schema tells its type.
    # With one, it is a literal as in Python or JavaScript.
    quote: str = ""
    escapes: bool = True  # a quoted string has backslash escapes
    type_words: tuple[tuple[str, str], ...] = ()  # for each JSON type, what fills the TYPE hole
    item_key: str = ""  # if set, objects are nested arguments, and so are lists, under this key
    wrapper: tuple[str, str] | None = None  # around text that could be taken for markup
    sorted_keys: bool = False


class JsonObjects(NamedTuple):
    """Calls of the form {"name": ..., "arguments": ...}, which models vary in many ways."""

    opener: Pattern
    closer: Pattern
    name_key: str
    arguments_key: str
    listed: bool


@dataclass(frozen=True)
class CallSyntax:
    """A run of calls is: first, arguments, (next, arguments)..., last."""

    first: Pattern
    next: Pattern | None  # None if a run has only one call
    last: Pattern
    keyed: KeyedArguments | None = None  # None: the arguments are a JSON object

    @cached_property
    def objects(self) -> JsonObjects | None:
        start, end = _OBJECT_START.fullmatch(self.first), _OBJECT_END.fullmatch(self.last)
        if self.keyed or not start or not end:
            return None
        opener, closer = start["opener"], end["closer"]
        between = squeezed((self.next or "").partition("}")[2].partition("{")[0])
        if between.strip(",;") not in ("", squeezed(closer + opener)):
            return None
        return JsonObjects(opener, closer, start["name"], start["arguments"], bool(start["list"]))

    @cached_property
    def opener(self) -> str:
        """The fixed text that announces the calls. If it is empty, they must begin the reply."""
        text = self.objects.opener if self.objects else before_holes(self.first)
        return text if text.strip('[{"\n ') else ""

    @cached_property
    def is_ambiguous(self) -> bool:
        """Whether ordinary text could look like this, so that only a tool's name makes a call."""
        return not ("<" in self.first or MARKER.search(self.first) or "```" in self.first)


@dataclass(frozen=True)
class ReasoningFormat:
    openings: tuple[Pattern, ...]
    closings: tuple[Pattern, ...]
    # Whether it may begin in the middle of the answer. Otherwise its markers are text there.
    anywhere: bool = False
    is_message: bool = False  # its closing starts the next message, and so ends every prompt too
    answer: tuple[Pattern, Pattern] | None = None  # around an answer that follows reasoning


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """Of several alternatives, the first is the one that the model was trained to write."""

    reasoning: ReasoningFormat | None = None
    calls: tuple[CallSyntax, ...] = ()
    openings: tuple[Pattern, ...] = ()  # before an answer
    endings: tuple[Pattern, ...] = ()  # after it, short of the EOS token
    separators: tuple[Pattern, ...] = ()  # between the messages of one reply

    def __or__(self, other: "ReplyFormat") -> "ReplyFormat":
        """The format that has the alternatives of both."""
        reasoning = self.reasoning or other.reasoning
        if self.reasoning and other.reasoning:
            reasoning = replace(
                self.reasoning,
                openings=distinct([*self.reasoning.openings, *other.reasoning.openings]),
                closings=distinct([*self.reasoning.closings, *other.reasoning.closings]),
                anywhere=self.reasoning.anywhere or other.reasoning.anywhere,
                is_message=self.reasoning.is_message or other.reasoning.is_message,
            )
        return ReplyFormat(
            reasoning=reasoning,
            calls=tuple(dict.fromkeys((*self.calls, *other.calls))),
            openings=distinct([*self.openings, *other.openings]),
            endings=distinct([*self.endings, *other.endings]),
            separators=distinct([*self.separators, *other.separators]),
        )

    def patterns(self) -> Iterator[Pattern]:
        yield from (*self.openings, *self.endings, *self.separators)
        if reasoning := self.reasoning:
            yield from (*reasoning.openings, *reasoning.closings, *(reasoning.answer or ()))
        for syntax in self.calls:
            yield from (syntax.first, syntax.next or "", syntax.last)
            if keyed := syntax.keyed:
                yield from (keyed.key, keyed.end, keyed.separator, keyed.quote)
                yield from keyed.wrapper or ()


def distinct(patterns: Iterable[Pattern]) -> tuple[Pattern, ...]:
    """Without those that are blank, or that differ from an earlier one only in whitespace."""
    found: dict[str, Pattern] = {}
    for pattern in patterns:
        if pattern.strip():
            found.setdefault(squeezed(pattern), pattern)
    return tuple(found.values())
