"""The keywords of JSON Schema that constrain a value. Any other key is an annotation."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from octavo_core.structured.schema_numbers import BOUNDS, EXACT_INTEGERS

COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
UNENFORCEABLE = frozenset(
    {
        *("not", "if", "contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
    }
)

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_KEYWORDS_BY_TYPE = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": (*BOUNDS, "multipleOf"),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"),
    "object": ("properties", "required", "additionalProperties", "minProperties", "maxProperties"),
}
_TYPE_BY_KEYWORD = {each: kind for kind, all_of in _KEYWORDS_BY_TYPE.items() for each in all_of}
_UNSPEAKABLE = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")  # llguidance needs a \u escape for these


def is_schema(value: object) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(is_item, value))


def _are_named_schemas(value: object) -> bool:
    return isinstance(value, dict) and all(map(is_schema, value.values()))


# By keyword, whether a value is one that JSON Schema allows for it.
IS_VALID: dict[str, Callable[[Any], bool]] = {
    "type": lambda value: value in _TYPES or _list_of(_TYPES.__contains__)(value),
    "const": lambda value: True,
    "enum": lambda value: isinstance(value, list),
    "required": _list_of(_is_text),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "items": lambda value: is_schema(value) or _list_of(is_schema)(value),
    **dict.fromkeys(("$ref", "pattern", "format"), _is_text),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), _list_of(is_schema)),
    **dict.fromkeys(("additionalItems", "additionalProperties", "propertyNames"), is_schema),
    **dict.fromkeys(("properties", "patternProperties"), _are_named_schemas),
    **dict.fromkeys(("minimum", "maximum"), _is_number),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), lambda v: isinstance(v, int | float)),
    **dict.fromkeys(COUNTS, lambda value: _is_number(value) and value >= 0 and value % 1 == 0),
}


def may_be(kind: str, schema: dict[str, Any]) -> bool:
    kinds = schema.get("type", kind)
    return not IS_VALID["type"](kinds) or kind in ([kinds] if isinstance(kinds, str) else kinds)


def applies(keyword: str, schema: dict[str, Any]) -> bool:
    """A keyword says nothing about a value of another type, such as `required` about a string."""
    kind = _TYPE_BY_KEYWORD.get(keyword)
    return not kind or may_be(kind, schema) or (kind == "number" and may_be("integer", schema))


def forbids_everything(schema: object) -> bool:
    """Zod writes `{"not": {}}` for a value that must be absent."""
    return schema is False or (isinstance(schema, dict) and schema.get("not") in ({}, True))


def forbids_nothing(keyword: str, schema: dict[str, Any]) -> bool:
    """For a keyword that could not be enforced if it did."""
    value = schema[keyword]
    if keyword == "uniqueItems":
        return not value or schema.get("maxItems") in (0, 1)
    if keyword == "not":
        return value is False
    if keyword == "if":
        return "then" not in schema and "else" not in schema
    return keyword != "contains" and value in ({}, True)


def is_contradicted(keyword: str, schema: dict[str, Any]) -> bool:
    """Whether it plainly leaves no value, as an `enum` of strings does for an integer."""
    value = schema[keyword]
    if keyword in ("const", "enum"):
        values = [value] if keyword == "const" else value
        return not any(may_be(kind, schema) for each in values for kind in _kinds_of(each))
    other = schema.get(keyword.replace("min", "max"))
    return keyword.startswith("min") and isinstance(other, int | float) and value > other


def _kinds_of(value: Any) -> tuple[str, ...]:
    if _is_number(value):
        return ("number",) if value % 1 else ("number", "integer")
    return (
        {bool: "boolean", str: "string", list: "array", dict: "object"}.get(type(value), "null"),
    )


def why_inexact(keyword: str, value: Any) -> str | None:
    """Why llguidance would only approximate a keyword that it has."""
    if keyword in BOUNDS:
        value = None if BOUNDS[keyword] * value > 0 else value  # too wide a range can be narrowed
    elif keyword == "properties":
        value = list(value)
    elif keyword not in ("const", "enum", "required"):
        return None
    for each in _scalars(value):
        if isinstance(each, int | float) and abs(each) > EXACT_INTEGERS:
            return "for a number past 2**53 - 1"
        if isinstance(each, str) and _UNSPEAKABLE.search(each):
            return "for a string with a control character"
    return None


def _scalars(value: object) -> Iterator[object]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _scalars(item)
    else:
        yield value
