"""The keys that `propertyNames` allows a map, as a list or as a pattern."""

from typing import Any

from octavo_core.structured.schema_keywords import IS_VALID, UNENFORCEABLE, why_inexact
from octavo_core.structured.schema_refs import Path, References
from octavo_core.structured.schema_strings import KEY_FORMATS


def key_schema(references: References, path: Path) -> dict[str, Any]:
    """Only what constrains a key, through one reference."""
    given = references.at(path)
    if isinstance(given, dict) and _constraints(given).keys() == {"$ref"}:
        target = references.resolve(given["$ref"], path)
        given = given if target is None else references.at(target)
    if not isinstance(given, dict):
        return {} if given is True else {"enum": []}
    keys = _constraints(given)
    if "enum" in keys or keys.get("type") == "string":
        keys.pop("type", None)
    return keys


def key_names(keys: dict[str, Any]) -> list[str] | None:
    match keys:
        case {"const": name} if len(keys) == 1:
            names = [name]
        case {"enum": list(names)} if len(keys) == 1:
            pass
        case _:
            return None
    if why_inexact("enum", names):
        return None
    # pydantic lists the members of an IntEnum, and reads them back from their digits.
    return [str(name) for name in names if type(name) in (str, int)]


def key_pattern(keys: dict[str, Any]) -> str | None:
    match keys:
        case {"pattern": str(pattern)} if keys.keys() <= {"pattern", "format"}:
            return pattern
        case {"format": str(name)} if len(keys) == 1:
            return KEY_FORMATS.get(name)
    if keys.keys() <= {"minLength", "maxLength"} and all(type(n) is int for n in keys.values()):
        return rf"^[\s\S]{{{keys.get('minLength', 0)},{keys.get('maxLength', '')}}}$"
    return None


def _constraints(schema: dict[str, Any]) -> dict[str, Any]:
    known = IS_VALID.keys() | UNENFORCEABLE
    return {keyword: value for keyword, value in schema.items() if keyword in known}
