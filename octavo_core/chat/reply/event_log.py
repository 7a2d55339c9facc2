"""Gathers what the parser finds in one chunk into as few events as keep its order."""

import uuid
from typing import Literal

from octavo_core.api.events import Content, Event, Reasoning, ToolCall

_SHORT_ID_CHARS = 9


class EventLog:
    """With `short_ids`, a call's id is nine letters and digits, as Mistral's templates insist."""

    def __init__(self, *, parallel: bool, short_ids: bool) -> None:
        self._parallel = parallel
        self._short_ids = short_ids
        self._events: list[Event] = []
        # What no event has carried yet: pieces of one kind, and a new call's name.
        self._kind: Literal["reasoning", "content", "arguments"] = "content"
        self._pieces: list[str] = []
        self._call_name = ""
        self._call_index = -1
        self._has_content = False
        self._gap = ""

    def take(self) -> list[Event]:
        self._flush()
        events, self._events = self._events, []
        return events

    def add_reasoning(self, text: str) -> None:
        self._add("reasoning", text)

    def add_content(self, text: str) -> None:
        if text:
            self._add("content", self._gap + text)
            self._has_content, self._gap = True, ""

    def separate(self) -> None:
        """Keeps the content on either side of this point from running together."""
        self._gap = "\n" if self._has_content else ""

    def begin_call(self, name: str) -> None:
        self._flush()
        self._kind, self._call_name = "arguments", name
        self._call_index += 1
        self.separate()

    def add_arguments(self, text: str) -> None:
        self._pieces.append(text)

    def end_call(self, *, complete: bool) -> None:
        self._flush(complete)

    def _add(self, kind: Literal["reasoning", "content"], text: str) -> None:
        if kind != self._kind:
            self._flush()
            self._kind = kind
        self._pieces.append(text)

    def _flush(self, complete: bool = False) -> None:
        name, text = self._call_name, "".join(self._pieces)
        self._call_name, self._pieces = "", []
        if self._kind != "arguments":
            if text:
                self._events.append(Content(text) if self._kind == "content" else Reasoning(text))
        elif (name or text or complete) and (self._parallel or self._call_index == 0):
            call_id = self._new_call_id() if name else ""
            self._events.append(ToolCall(self._call_index, call_id, name, text, complete))

    def _new_call_id(self) -> str:
        unique = uuid.uuid4().hex
        return unique[:_SHORT_ID_CHARS] if self._short_ids else f"call_{unique}"
