"""Reads a run of tool calls."""

import re
from collections.abc import Mapping

from pydantic_core import from_json

from octavo_core.chat.reply.arguments import ArgumentReader
from octavo_core.chat.reply.event_log import EventLog
from octavo_core.chat.reply.format import CallSyntax, JsonObjects
from octavo_core.chat.reply.pattern import NAME, Pattern, words
from octavo_core.chat.reply.reader import Reader, Wait
from octavo_core.chat.reply.schema import ANY_VALUE, Schema

_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_CALL_KEYS = ("type", "id")
_BETWEEN_OBJECTS = re.compile(r"[\s,;]*")


class CallReader:
    def __init__(self, reader: Reader, log: EventLog, tools: Mapping[str, Schema]) -> None:
        self._reader = reader
        self._log = log
        self._tools = tools

    def read(self, syntax: CallSyntax) -> Wait[bool]:
        """Says whether there were calls. If not, what it has passed is no call in any syntax."""
        if syntax.objects:
            return (yield from self._objects(syntax.objects))
        if not (name := (yield from self._head(syntax, syntax.first))):
            return False
        while name:
            self._reader.release()
            self._log.begin_call(name)
            if syntax.keyed:
                name = yield from self._keyed_arguments(syntax, self._tools.get(name, ANY_VALUE))
                continue
            self._log.end_call(complete=(yield from self._reader.copy_json(self._add_arguments)))
            if not (name := (yield from self._head(syntax, syntax.next))):
                yield from self._close(syntax.last)
        return True

    def _head(self, syntax: CallSyntax, pattern: Pattern | None) -> Wait[str | None]:
        """Passes all before a call's arguments, if they do begin, and returns the call's name."""
        reader, start = self._reader, self._reader.position
        holes = (yield from reader.match(pattern)) if pattern else None
        if holes and (holes[NAME] in self._tools or not syntax.is_ambiguous):
            if syntax.keyed is None:
                begins = (yield from reader.skip_space()) == "{"
            else:
                begins = (yield from reader.sees(syntax.keyed.key)) or (
                    yield from reader.sees(_through_first_own_word(syntax))
                )
            if begins:
                return holes[NAME]
        reader.rewind(start)
        return None

    def _keyed_arguments(self, syntax: CallSyntax, schema: Schema) -> Wait[str | None]:
        """Reads to the end of the call, and returns the name of the next one."""
        assert syntax.keyed
        end_of_call = _through_first_own_word(syntax)
        arguments = ArgumentReader(self._reader, self._log.add_arguments, syntax.keyed, end_of_call)
        complete = yield from arguments.read(schema)
        self._reader.release()
        name = (yield from self._head(syntax, syntax.next)) if complete else None
        if not name:
            closing_words = yield from self._close(syntax.last)
            has_ended = not syntax.last.strip() or bool(closing_words - _key_words(syntax))
            complete = complete and has_ended
        if complete:
            self._log.add_arguments("}")
        self._log.end_call(complete=complete)
        return name

    def _close(self, pattern: Pattern) -> Wait[set[str]]:
        """Passes those words of the pattern that the model has written, and returns them."""
        reader, written = self._reader, set()
        for word, chars in words(pattern):
            yield from reader.skip_space()
            if chars:
                yield from reader.take(chars)
            elif (yield from reader.accept_here(word)):
                written.add(word)
            else:
                yield from reader.accept_here(word, or_cut_off=True)
        yield from reader.skip_space()
        reader.release()
        return written

    def _objects(self, form: JsonObjects) -> Wait[bool]:
        """One JSON object or several, in a list or not, whichever the template shows."""
        reader, start = self._reader, self._reader.position
        if (yield from reader.match(form.opener)) is None:
            return False
        listed = yield from reader.accept("[")
        if (yield from reader.skip_space()) != "{":
            reader.rewind(start)
            return False
        if not (yield from self._object(form)):
            if not form.opener:
                reader.rewind(start)
            return False
        while True:
            yield from reader.take(_BETWEEN_OBJECTS)
            reader.release()
            if (yield from reader.peek()) != "{":
                break
            if not (yield from self._object(form)):
                self._log.add_content(reader.release())
                return True
        yield from self._close("]" * listed + form.closer)
        return True

    def _object(self, form: JsonObjects) -> Wait[bool]:
        """{"name": ..., "arguments": ...}, with its keys in any order.

        Without a marker, it must name a tool and have arguments and no strange key: a reply may
        well be JSON of another kind.
        """
        reader, marked = self._reader, bool(form.opener)
        name = arguments = None
        begun = False
        more = yield from reader.accept("{")
        while more and (key := (yield from self._string())) and (yield from reader.accept(":")):
            holds_arguments = key == form.arguments_key or key in _ARGUMENT_KEYS
            if key == form.name_key and name is None:
                name = yield from self._string()
                if not name or not (marked or name in self._tools):
                    return False
            elif holds_arguments and name and not begun:
                if not (yield from reader.skip_space()):
                    return False
                begun = True
                yield from self._stream_call(name)
            elif holds_arguments:
                arguments = yield from self._value()
            elif marked or begun or key in _OTHER_CALL_KEYS or key.endswith("_id"):
                yield from self._value()
            else:
                return False
            more = yield from reader.accept(",")
        closed = yield from reader.accept("}")
        if not begun and closed and name and (marked or arguments is not None):
            begun = True
            self._log.begin_call(name)
            self._finish_call(arguments or "null")
        return begun

    def _stream_call(self, name: str) -> Wait[None]:
        self._log.begin_call(name)
        if (yield from self._reader.peek()) == "{":
            self._log.end_call(complete=(yield from self._reader.copy_json(self._add_arguments)))
        elif arguments := (yield from self._value()):
            self._finish_call(arguments)
        else:
            self._log.end_call(complete=False)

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

    def _finish_call(self, arguments: str) -> None:
        # Some models write null for no arguments, or put the object inside a JSON string.
        self._add_arguments("{}" if arguments == "null" else _unquote(arguments) or arguments)
        self._log.end_call(complete=True)

    def _add_arguments(self, text: str) -> None:
        self._reader.release()
        self._log.add_arguments(text)


def _key_words(syntax: CallSyntax) -> set[str]:
    return {word.text for word in words(syntax.keyed.key if syntax.keyed else "")}


def _through_first_own_word(syntax: CallSyntax) -> Pattern:
    """As much of the end of a call as tells it from another argument."""
    ending, shared = [word.text for word in words(syntax.last)], _key_words(syntax)
    own = next((at for at, word in enumerate(ending) if word not in shared), len(ending))
    return " ".join(ending[: own + 1])


def _unquote(source: str) -> str | None:
    try:
        return str(from_json(source)) if source.startswith('"') else None
    except ValueError:
        return None
