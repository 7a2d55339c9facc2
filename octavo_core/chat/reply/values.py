"""From the text of an argument to JSON of the type that its schema asks for."""

import ast
import json
from contextlib import suppress

from pydantic_core import from_json

from octavo_core.chat.reply.schema import Schema, json_type

_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_EMPTY = {"array": "[]", "object": "{}"}


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def typed_json(text: str, schema: Schema, *, prefer_string: bool = True) -> str:
    """Text that is no value of the schema's types stays a string: it is the caller's to judge.

    With `prefer_string`, so does all but plain JSON, where the schema allows a string.
    """
    bare = text.strip()
    is_json = schema.is_enforced and not schema.is_text
    is_doubtful = prefer_string and schema.allows("string") and not is_json
    if not bare and not is_doubtful:
        return next((_EMPTY[kind] for kind in _EMPTY if kind in schema.types), '""')
    for read in (_as_json, _as_constant, _as_python):
        with suppress(ValueError, TypeError, LookupError, SyntaxError, MemoryError, RecursionError):
            value = read(bare)
            if isinstance(value, str) and not is_json:
                break
            if schema.types == {"integer"} and isinstance(value, float) and value.is_integer():
                return str(int(value))
            if schema.allows(json_type(value)):
                return bare if read is _as_json else to_json(value).encode().decode()
        if is_doubtful and bare not in ("None", "True", "False"):
            break
    return to_json(text)


def unescape(escape: str) -> str | None:
    """The character that follows a backslash in JSON or in Python."""
    with suppress(ValueError):
        if escape[:1] in ("x", "U"):
            return chr(int(escape[1:], 16)).encode().decode()
        return "'" if escape == "'" else str(from_json(f'"\\{escape}"'))
    return None


def _as_json(text: str) -> object:
    return from_json(text, allow_inf_nan=False)


def _as_constant(text: str) -> object:
    return _CONSTANTS[text.lower()]


def _as_python(text: str) -> object:
    """Some templates print a list or an object as Python does."""
    if not text.startswith(("[", "{")):
        raise ValueError
    return ast.literal_eval(text)
