"""A caller's JSON schema, made ready for llguidance.

A reply that ends normally must validate, so whatever cannot be enforced is refused. llguidance
refuses most such keywords itself; this module adds those that it would only approximate.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from octavo_core.api import checks
from octavo_core.api.limits import MAX_GRAMMAR_CHARS
from octavo_core.errors import InvalidRequest

ANY_OBJECT = {"type": "object"}

_OPTIONS = {
    # Between two parts: a space, or a line break and an indent. With no bound, a model that is
    # unsure writes blanks until it runs out of tokens.
    "whitespace_pattern": r" |\n[ \t]{0,32}",
    # With a second way to spell a character, a known key could come again as an unknown one,
    # and with any value.
    "json_allowed_escapes": 'nrbtf\\"',
}
# Schema generators write these. They forbid nothing, yet llguidance would refuse them.
_HARMLESS = (("uniqueItems", False), ("propertyNames", {"type": "string"}))
# llguidance's own formats allow year 0, February 29 in any year and a 60th second in any minute.
_YEAR = "([1-9]...|0[1-9]..|00[1-9].|000[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_REAL_DAY = f"^({_YEAR}-(0[^2]|1.|02-([01]|2[0-8]))|(..{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_FORMAT_PATTERNS = {
    "date": (_REAL_DAY,),
    "time": ("^..:..:[0-5]",),
    "date-time": (_REAL_DAY, "^.{11}..:..:[0-5]"),
}
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")
_COMBINED = ("allOf", "anyOf", "oneOf")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_UNSPEAKABLE = re.compile(r"[\x00-\x07\x0b\x0e-\x1f]")  # these need a \u escape
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_EXACT_INTEGERS = 2**53 - 1  # llguidance holds numbers as doubles


class EnforceableSchema(NamedTuple):
    schema: dict[str, Any]
    dropped: tuple[str, ...]  # the field, then the path of a keyword in its schema


def with_options(schema: dict[str, Any]) -> dict[str, Any]:
    return schema | {"x-guidance": _OPTIONS}


def enforceable_schema(field: str, given: object, *, strict: bool = True) -> EnforceableSchema:
    if isinstance(given, str):
        given = checks.parse_json(field, checks.text(field, given, MAX_GRAMMAR_CHARS))
    schema = checks.JsonCopier(MAX_GRAMMAR_CHARS).object(field, {} if given is True else given)
    if "x-guidance" in schema:  # it could lift the bound on whitespace, or excuse keywords
        raise InvalidRequest(field, "x-guidance options are not supported")
    for part in _subschemas(schema):
        for keyword, value in _HARMLESS:
            if part.get(keyword) == value:
                del part[keyword]
        _narrow_wide_bounds(part)
        _narrow_format(part)
        if reason := _approximated(part):
            raise InvalidRequest(field, reason)
    return EnforceableSchema(schema, ())


def _subschemas(value: object) -> Iterator[dict[str, Any]]:
    if isinstance(value, list):
        for item in value:
            yield from _subschemas(item)
    elif isinstance(value, dict):
        yield value
        for keyword, inner in value.items():
            if keyword in _SCHEMAS or keyword in _COMBINED:
                yield from _subschemas(inner)
            elif keyword in _SCHEMAS_BY_NAME and isinstance(inner, dict):
                yield from _subschemas(list(inner.values()))


def _narrow_wide_bounds(schema: dict[str, Any]) -> None:
    """Bounds such as those of int64 are not exact as doubles. A narrower range is still valid."""
    for keyword, sign in _BOUNDS.items():
        bound = schema.get(keyword)
        if isinstance(bound, int) and sign * bound > _EXACT_INTEGERS:
            schema[keyword] = sign * _EXACT_INTEGERS


def _narrow_format(schema: dict[str, Any]) -> None:
    patterns, others = _FORMAT_PATTERNS.get(str(schema.get("format"))), schema.get("allOf", [])
    if patterns and isinstance(others, list):
        schema["allOf"] = [*others, *({"pattern": pattern} for pattern in patterns)]


def _approximated(schema: dict[str, Any]) -> str | None:
    for keyword in ("const", "enum", *_BOUNDS):
        for value in _scalars(schema.get(keyword)):
            if isinstance(value, int) and abs(value) > _EXACT_INTEGERS:
                return f"{keyword} cannot be enforced for an integer past 2**53 - 1"
            if isinstance(value, str) and _UNSPEAKABLE.search(value):
                return f"{keyword} cannot be enforced for a string with a control character"
    least, required = schema.get("minProperties"), schema.get("required")
    free_keys = schema.get("additionalProperties") is not False or "patternProperties" in schema
    distinct = 1 + (len(required) if isinstance(required, list) else 0)
    if free_keys and isinstance(least, int) and least > distinct:
        return "minProperties cannot be enforced here, since a key that is not named could repeat"
    return None


def _scalars(value: object) -> Iterator[object]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _scalars(item)
    else:
        yield value
