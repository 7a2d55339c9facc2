"""A chat reply as the parser reads it: reasoning, content and tool calls, in the order written."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any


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
    runs = groupby(events, lambda each: each.index if isinstance(each, ToolCall) else type(each))
    return [_join(list(run)) for _, run in runs]


def _join(run: Sequence[Any]) -> Event:
    first: Event = run[0]
    if isinstance(first, ToolCall):
        arguments = "".join(piece.arguments for piece in run)
        return replace(first, arguments=arguments, complete=run[-1].complete)
    return replace(first, text="".join(piece.text for piece in run))
