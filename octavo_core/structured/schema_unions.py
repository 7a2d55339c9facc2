"""Tagged unions: a `oneOf` of objects that one property tells apart."""

import json
from typing import Any

from octavo_core.structured.schema_refs import Path, References

_MAX_DEPTH = 8  # of references and unions around the objects
_MAX_TAGS_TRIED = 8
_MAX_OBJECTS = 1024


def tag_of(references: References, union: Path) -> str | None:
    """The property that has other values in each branch, whether or not they require it."""
    branches = []
    for index in range(len(references.at(union))):
        branches.append(_objects(references, (*union, index)))
        if not branches[-1] or sum(map(len, branches)) > _MAX_OBJECTS:
            return None
    first = branches[0][0] if branches else {}
    candidates = [name for name, schema in first.items() if _values(schema)]
    for name in candidates[:_MAX_TAGS_TRIED]:
        values = [[_values(each.get(name)) for each in branch] for branch in branches]
        by_branch = [frozenset().union(*each) for each in values]
        are_apart = sum(map(len, by_branch)) == len(frozenset().union(*by_branch))
        if are_apart and all(map(all, values)):
            return name
    return None


def _objects(references: References, branch: Path) -> list[dict[str, Any]]:
    """The `properties` of each object that a branch may be. Empty if it may be anything else."""
    found, level = [], [branch]
    for _ in range(_MAX_DEPTH):
        inner: list[Path] = []
        for path in level:
            match references.at(path):
                case {"properties": dict(properties)} as schema:
                    if schema.get("type") != "object" or schema.get("nullable"):
                        return []
                    found.append(properties)
                case {"$ref": ref} if (target := references.resolve(ref, path)) is not None:
                    inner.append(target)
                case {"oneOf": list(branches)}:
                    inner += [(*path, "oneOf", index) for index in range(len(branches))]
                case _:
                    return []
            if len(found) + len(inner) > _MAX_OBJECTS:
                return []
        if not (level := inner):
            return found
    return []


def _values(schema: object) -> frozenset[str]:
    """What a tag may be, as JSON. Empty unless that is a few strings or integers."""
    if not isinstance(schema, dict) or schema.get("nullable"):
        return frozenset()
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list) or len(values) > _MAX_OBJECTS:
        return frozenset()
    are_plain = all(isinstance(each, str | int) for each in values)
    return frozenset(map(json.dumps, values) if are_plain else ())
