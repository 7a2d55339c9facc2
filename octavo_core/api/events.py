"""A chat reply as the parser reads it: reasoning, content and tool calls, in the order written."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Content:
    """Text for the user: what is neither reasoning, nor a call, nor a marker of either."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the model made or, in a stream, the next piece of one."""

    index: int  # among the calls of its choice
    id: str  # in a stream, only a call's first piece has its id and name
    name: str
    arguments: str  # JSON, as the model wrote it
    complete: bool  # the arguments end here. It is never true of a call that was cut off


Event = Reasoning | Content | ToolCall


def join_events(events: Iterable[Event]) -> list[Event]:
    """Join the neighbours that continue one text or one call."""
    joined: list[Event] = []
    for _, run in groupby(events, lambda e: e.index if isinstance(e, ToolCall) else type(e)):
        first, *_ = pieces = list(run)
        text = "".join(e.arguments if isinstance(e, ToolCall) else e.text for e in pieces)
        if isinstance(first, ToolCall) and isinstance(last := pieces[-1], ToolCall):
            joined.append(replace(first, arguments=text, complete=last.complete))
        elif not isinstance(first, ToolCall):
            joined.append(replace(first, text=text))
    return joined
