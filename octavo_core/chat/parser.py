"""Splits a model's reply, as it arrives, into reasoning, content and tool calls.

What has been streamed cannot be taken back. So text that may be a call is held until its name is
known and its arguments begin. From there on it is a call, even if it is cut off; before that, text
that goes wrong or ends is content, exactly as the model wrote it.
"""

import uuid
from collections.abc import Container

from pydantic_core import from_json

from octavo_core.api.events import Content, Event, Reasoning, ToolCall
from octavo_core.chat.reader import Reader, Wait
from octavo_core.chat.tool_formats import SHORT_ID_CHARS, ThinkTags, ToolFormat

ARGUMENT_KEYS = ("arguments", "parameters")
OTHER_CALL_KEYS = ("type", "id")


class MessageParser:
    """Without `parallel`, calls after the first are read and left out."""

    def __init__(
        self,
        think: ThinkTags | None,
        tools: ToolFormat | None,
        names: Container[str] = (),
        *,
        parallel: bool = True,
    ) -> None:
        self._names = names
        self._format = tools or ToolFormat()
        self._parallel = parallel
        self._reader = Reader()
        self._events: list[Event] = []
        self._call_index = -1
        # Of the current call, what no event has carried yet.
        self._call_name = ""
        self._arguments: list[str] = []
        self._has_content = False
        self._gap = ""  # keeps the content on either side of a call from running together
        self._steps = self._message(think)

    def feed(self, text: str, *, last: bool = False) -> list[Event]:
        """What this chunk adds to the message, in the order in which it was written."""
        self._events = []
        self._reader.extend(text, last=last)
        next(self._steps, None)
        self._emit_call(complete=False)
        return self._events

    def _message(self, think: ThinkTags | None) -> Wait[None]:
        if think:
            yield from self._reasoning(think)
        if self._format.unmarked:
            yield from self._calls(marked=False)
        while (yield from self._reader.copy_until(self._format.openers, self._add_content)):
            yield from self._calls(marked=True)

    def _reasoning(self, think: ThinkTags) -> Wait[None]:
        reader = self._reader
        if not (yield from reader.accept(think.opening)):
            return
        yield from reader.skip_space()
        reader.release()
        yield from reader.copy_until([think.closing], self._add_reasoning)
        yield from reader.skip_space()
        reader.release()

    def _calls(self, *, marked: bool) -> Wait[None]:
        """A run of calls. Whatever it leaves held in the reader becomes content."""
        reader = self._reader
        listed = yield from reader.accept("[")
        while True:
            if (yield from reader.skip_space()) == "{":
                found = yield from self._json_call(marked=marked)
            else:
                found = bool(self._format.infixes) and not listed and (yield from self._bare_call())
            if not found:
                return
            yield from reader.take_while(lambda char: char.isspace() or char in ",;")
            reader.release()
            if (yield from reader.peek()) != "{":
                break
        if listed:
            yield from reader.accept("]")
        yield from reader.accept(self._format.closer, or_cut_off=True)
        yield from reader.skip_space()
        reader.release()

    def _json_call(self, *, marked: bool) -> Wait[bool]:
        """{"name": ..., "arguments": ...}, with its keys in any order.

        Without a marker, it must name a tool and have arguments and no strange key: a reply may
        well be JSON of another kind.
        """
        reader = self._reader
        name = arguments = None
        begun = False
        more = yield from reader.accept("{")
        while more and (key := (yield from self._string())) and (yield from reader.accept(":")):
            if key == "name" and name is None:
                name = yield from self._string()
                if not name or not (marked or name in self._names):
                    return False
            elif key in ARGUMENT_KEYS and name and not begun:
                if not (yield from reader.skip_space()):
                    return False
                begun = True
                yield from self._stream_call(name)
            elif key in ARGUMENT_KEYS:
                arguments = yield from self._value()
            elif marked or begun or key in OTHER_CALL_KEYS:
                yield from self._value()
            else:
                return False
            more = yield from reader.accept(",")
        closed = yield from reader.accept("}")
        if not begun and closed and name and (marked or arguments is not None):
            begun = True
            self._begin_call(name)
            self._finish_call(arguments or "null")
        return begun

    def _bare_call(self) -> Wait[bool]:
        """name[ARGS]{...}, as newer Mistral models write it, perhaps with an id between."""
        reader = self._reader
        name = yield from reader.take_while(lambda char: char.isalnum() or char in "_-.")
        for infix in self._format.infixes if name else ():
            if (yield from reader.accept(infix)):
                yield from reader.take_while(str.isalnum)
        if not name or (yield from reader.skip_space()) != "{":
            return False
        yield from self._stream_call(name)
        return True

    def _stream_call(self, name: str) -> Wait[None]:
        self._begin_call(name)
        if (yield from self._reader.peek()) == "{":
            complete = yield from self._reader.copy_json(self._add_arguments)
            self._emit_call(complete=complete)
        elif arguments := (yield from self._value()):
            self._finish_call(arguments)
        else:
            self._emit_call(complete=False)

    def _value(self) -> Wait[str | None]:
        """The source of the next JSON value, or None if it is incomplete."""
        source: list[str] = []
        yield from self._reader.skip_space()
        complete = yield from self._reader.copy_json(source.append)
        return "".join(source).rstrip() if complete else None

    def _string(self) -> Wait[str | None]:
        if (yield from self._reader.skip_space()) != '"':
            return None
        return _unquote((yield from self._value()) or "")

    def _begin_call(self, name: str) -> None:
        self._call_index += 1
        self._call_name = name
        self._gap = "\n" if self._has_content else ""

    def _finish_call(self, arguments: str) -> None:
        # Some models write null for no arguments, or put the object inside a JSON string.
        self._add_arguments("{}" if arguments == "null" else _unquote(arguments) or arguments)
        self._emit_call(complete=True)

    def _add_arguments(self, text: str) -> None:
        self._reader.release()
        self._arguments.append(text)

    def _emit_call(self, *, complete: bool) -> None:
        name, arguments = self._call_name, "".join(self._arguments)
        self._call_name, self._arguments = "", []
        if (name or arguments or complete) and (self._parallel or self._call_index == 0):
            call_id = self._new_call_id() if name else ""
            self._events.append(ToolCall(self._call_index, call_id, name, arguments, complete))

    def _new_call_id(self) -> str:
        unique = uuid.uuid4().hex
        return unique[:SHORT_ID_CHARS] if self._format.short_ids else f"call_{unique}"

    def _add_reasoning(self, text: str) -> None:
        if text:
            self._events.append(Reasoning(text))

    def _add_content(self, text: str) -> None:
        if text:
            self._events.append(Content(self._gap + text))
            self._has_content, self._gap = True, ""


def _unquote(source: str) -> str | None:
    try:
        return str(from_json(source)) if source.startswith('"') else None
    except ValueError:
        return None
