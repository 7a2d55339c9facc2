"""Reads arguments that are not JSON, and writes them out as JSON while they arrive."""

import re

from octavo_core.api.limits import MAX_JSON_DEPTH
from octavo_core.chat.reply.format import KeyedArguments
from octavo_core.chat.reply.pattern import KEY, TYPE, Pattern, leading_space, trailing_space, words
from octavo_core.chat.reply.reader import Reader, Sink, Wait
from octavo_core.chat.reply.schema import ANY_VALUE, Schema
from octavo_core.chat.reply.values import to_json, typed_json, unescape

_BARE = re.compile(r"[^,:<(){}\[\]\n]*")  # a number, a constant or a key
_BARE_VALUE = re.compile(r"[^,<(){}\[\]\n]*")
_UNESCAPED = {quote: re.compile(rf"[^{quote}\\]*") for quote in "'\""}
_HEX_ESCAPE_DIGITS = {"x": 2, "u": 4, "U": 8}
_CLOSERS = {"[": "]", "(": ")", "{": "}"}


class ArgumentReader:
    """Each method says whether what it read was complete. `end_of_call` follows the arguments."""

    def __init__(
        self, reader: Reader, write: Sink, form: KeyedArguments, end_of_call: Pattern
    ) -> None:
        self._reader = reader
        self._write = write
        self._form = form
        self._end_of_call = end_of_call

    def read(self, schema: Schema) -> Wait[bool]:
        """Writes all but the closing brace, which is due only once the call is seen to end."""
        self._write("{")
        return (yield from self._entries(schema, is_list=False, depth=0))

    def _entries(self, schema: Schema, is_list: bool, depth: int) -> Wait[bool]:
        reader, form = self._reader, self._form
        comma = ""
        while holes := (yield from reader.match(form.key)):
            self._write(comma if is_list else f"{comma}{to_json(holes[KEY])}: ")
            inner = schema.items if is_list else schema.property(holes[KEY])
            yield from reader.accept_here(trailing_space(form.key))
            reader.release()
            if form.quote:
                complete = yield from self._literal_argument(inner)
            elif form.item_key and not inner.is_text and (yield from reader.sees(form.key)):
                complete = yield from self._nested(inner, depth + 1)
            else:
                complete = yield from self._text(inner, holes.get(TYPE))
            if not complete:
                return False
            yield from reader.match(form.separator)
            reader.release()
            comma = ", "
        return True

    def _nested(self, schema: Schema, depth: int) -> Wait[bool]:
        form = self._form
        if depth > MAX_JSON_DEPTH:
            return False
        is_list = "array" in schema.types
        if is_list == ("object" in schema.types):
            is_list = yield from self._reader.sees(form.key.replace(KEY, form.item_key))
        self._write("[" if is_list else "{")
        complete = yield from self._entries(schema, is_list, depth)
        if not complete or (yield from self._reader.match(form.end)) is None:
            return False
        self._write("]" if is_list else "}")
        return True

    def _text(self, schema: Schema, type_word: str | None) -> Wait[bool]:
        """A value with no quotes. It streams if it is known to be a string."""
        says_string = type_word is not None and ("string", type_word) in self._form.type_words
        if schema.is_enforced:
            is_string = schema.is_text and "null" not in schema.types
        else:
            is_string = schema.types == {"string"} or (says_string and schema.allows("string"))
        if is_string:
            self._write('"')
            complete = yield from self._copy_text(self._write_in_string)
            self._write('"' * complete)
            return complete
        pieces: list[str] = []
        is_json = schema.is_enforced and not schema.is_text
        if is_json and (yield from self._reader.skip_space()) in ("{", "[", '"'):
            yield from self._reader.copy_json(pieces.append)  # its strings may hold any marker
            self._reader.release()
        complete = yield from self._copy_text(pieces.append)
        text = "".join(pieces)
        self._write(typed_json(text, schema) if complete else text)
        return complete

    def _copy_text(self, sink: Sink) -> Wait[bool]:
        reader, form = self._reader, self._form
        if form.wrapper and (yield from reader.accept_here(form.wrapper[0])):
            reader.release()
            closer = form.wrapper[1]
            return (yield from reader.copy_up_to(closer + form.end, (closer,), sink))
        marker = words(form.end)[0].text
        markers = (leading_space(form.end) + marker, marker)
        return (yield from reader.copy_up_to(form.end, markers, sink))

    def _literal_argument(self, schema: Schema) -> Wait[bool]:
        quote = yield from self._opening_quote()
        is_json = schema.is_enforced and not schema.is_text and quote == '"'
        is_raw = quote == self._form.quote and not self._form.escapes and not is_json
        if not quote:
            complete = yield from self._literal(schema, depth=0)
        elif schema.allows("string"):
            complete = yield from self._quoted(quote, is_raw)
        else:  # a number or a list that the model has put in quotes
            pieces: list[str] = []
            complete = yield from self._string(quote, is_raw, pieces.append)
            self._write(typed_json("".join(pieces), schema) if complete else "".join(pieces))
        return complete and (yield from self._reader.match(self._form.end)) is not None

    def _literal(self, schema: Schema, depth: int) -> Wait[bool]:
        reader = self._reader
        if quote := (yield from self._opening_quote()):
            return (yield from self._quoted(quote, is_raw=quote not in _UNESCAPED))
        if (bracket := (yield from reader.peek())) in _CLOSERS:
            yield from reader.take_one()
            return depth < MAX_JSON_DEPTH and (yield from self._collection(bracket, depth + 1))
        text = (yield from reader.take(_BARE_VALUE)).strip()
        complete = bool(text and (yield from reader.peek()))
        self._write(typed_json(text, schema, prefer_string=False) if complete else text)
        return complete

    def _collection(self, bracket: str, depth: int) -> Wait[bool]:
        reader, is_object = self._reader, bracket == "{"
        self._write("{" if is_object else "[")
        comma = ""
        while not (yield from reader.accept(_CLOSERS[bracket])):
            if not (yield from reader.peek()):
                return False
            self._write(comma)
            if is_object and not (yield from self._key()):
                return False
            if not (yield from self._literal(ANY_VALUE, depth)):
                return False
            yield from reader.accept(",")
            comma = ", "
        self._write("}" if is_object else "]")
        return True

    def _key(self) -> Wait[bool]:
        if quote := (yield from self._opening_quote()):
            yield from self._quoted(quote, is_raw=quote not in _UNESCAPED)
        elif key := (yield from self._reader.take(_BARE)).strip():
            self._write(to_json(key)[: None if (yield from self._reader.peek()) else -1])
        if found := (yield from self._reader.accept(":")):
            self._write(": ")
        return found

    def _opening_quote(self) -> Wait[str]:
        for quote in (self._form.quote, '"', "'"):
            if (yield from self._reader.accept(quote)):
                self._reader.release()
                return quote
        return ""

    def _quoted(self, quote: str, is_raw: bool) -> Wait[bool]:
        self._write('"')
        complete = yield from self._string(quote, is_raw, self._write_in_string)
        self._write('"' * complete)
        return complete

    def _string(self, quote: str, is_raw: bool, sink: Sink) -> Wait[bool]:
        """The rest of a string. In a raw one, a quotation mark may be part of the text."""
        reader = self._reader
        if quote not in _UNESCAPED:
            return (yield from reader.copy_up_to(quote, (quote,), sink))
        if is_raw:
            while (yield from reader.copy_up_to(quote, (quote,), sink)):
                if (yield from self._ends_argument()):
                    return True
                sink(quote)
            return False
        while (char := (yield from reader.take_one())) not in (quote, ""):
            if char == "\\":
                sink((yield from self._escape()))
            else:
                sink(char + reader.take_some(_UNESCAPED[quote]))
        return bool(char)

    def _escape(self) -> Wait[str]:
        reader = self._reader
        kind = yield from reader.take_one()
        start, digits = reader.position, ""
        for _ in range(_HEX_ESCAPE_DIGITS.get(kind, 0)):
            digits += yield from reader.take_one()
        if kind == "u" and digits[:2].lower() in ("d8", "d9", "da", "db"):  # half of a pair
            for _ in range(6):
                digits += yield from reader.take_one()
        if (char := unescape(kind + digits)) is not None:
            return char
        reader.rewind(start)
        return "\\" + kind

    def _ends_argument(self) -> Wait[bool]:
        reader, form = self._reader, self._form
        for after in (form.separator + form.key, self._end_of_call):
            if (yield from reader.sees(form.end + after)):
                return True
        return False

    def _write_in_string(self, text: str) -> None:
        self._write(to_json(text)[1:-1])
