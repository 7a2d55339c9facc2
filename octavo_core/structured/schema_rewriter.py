"""Rewrites a JSON schema of any draft into the part of draft 2020-12 that llguidance enforces.

A value of the result is a value of the original, but for the keywords that are listed as left out.
The result has no annotations, and all of its references lead into its own `$defs`.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from octavo_core.api.limits import MAX_JSON_VALUES
from octavo_core.structured import schema_keywords as keywords
from octavo_core.structured import schema_numbers as numbers
from octavo_core.structured import schema_strings as strings
from octavo_core.structured.schema_maps import key_names, key_pattern, key_schema
from octavo_core.structured.schema_refs import Path, References
from octavo_core.structured.schema_unions import tag_of

Schema = dict[str, Any]

_TOO_MANY_KEYS = "cannot be enforced here, since a key that is not named could repeat"
_LOOK_AROUND = "cannot be enforced with look-around or back-references"
_PATTERN_CHECK_COST = 200  # in JSON values
# llguidance enforces some uses of these and not others, and only a trial tells which.
_DOUBTFUL = ("patternProperties", "minProperties", "maxProperties", "multipleOf")
# These fail too seldom to be worth a trial, until a grammar has failed.
_SUSPECT = (*_DOUBTFUL, *numbers.BOUNDS, *keywords.COUNTS, "const", "enum", "required")


class TooComplex(Exception):
    """References and maps have multiplied the schema past the limit."""


class Rewritten(NamedTuple):
    schema: Schema
    # Keywords that are left out, each by its path.
    invalid: list[Path]
    unenforceable: dict[Path, str]  # with the reason
    unknown_formats: list[Path]
    # Keywords that are kept, though llguidance may refuse them.
    doubtful: list[Path]


def rewrite(schema: Schema, without: Collection[Path] = (), has_failed: bool = False) -> Rewritten:
    """`without` holds doubtful keywords to leave out. With `has_failed`, more are doubtful."""
    return _Rewriter(schema, without, has_failed).run()


class _Rewriter:
    def __init__(self, root: Schema, without: Collection[Path], has_failed: bool) -> None:
        self._references = References(root)
        self._without = without
        self._has_failed = has_failed
        self._result = Rewritten({}, [], {}, [], [])
        self._names: dict[tuple[Path, tuple[str, ...]], int] = {}  # by target and required tags
        self._pending: list[tuple[Path, tuple[str, ...]]] = []
        self._tags: dict[Path, str | None] = {}
        self._size = 0

    def run(self) -> Rewritten:
        root, definitions = self._schema(()), {}
        while self._pending:  # not by recursion: a chain of references may be long
            target = self._pending.pop()
            definitions[str(self._names[target])] = self._schema(*target)
        if isinstance(root, dict) and root.keys() == {"$ref"}:
            root = definitions[root["$ref"].rpartition("/")[2]]
        self._result.schema.update(root if isinstance(root, dict) else {"allOf": [root]})
        if definitions:
            self._result.schema["$defs"] = definitions
        return self._result

    def _schema(self, path: Path, tags: tuple[str, ...] = ()) -> Schema | bool:
        """`tags` are properties that the unions around it need it to have."""
        given = self._references.at(path)
        if keywords.forbids_everything(given):
            return False
        if given is True:
            return {}
        schema = self._usable_keywords(given, path)
        self._spend(1 + len(schema) + len(schema.get("enum", ())) + len(schema.get("required", ())))
        if tags and "properties" in schema:
            schema["required"], tags = list(dict.fromkeys([*schema.get("required", ()), *tags])), ()
        self._rewrite_combinations(schema, path, tags)
        self._rewrite_array(schema, path)
        self._rewrite_object(schema, path)
        self._rewrite_string(schema, path)
        self._rewrite_number(schema, path)
        if schema.keys() == {"allOf"} and len(schema["allOf"]) == 1:
            [schema] = schema["allOf"]
        return {"anyOf": [schema, {"type": "null"}]} if given.get("nullable") is True else schema

    def _usable_keywords(self, given: Schema, path: Path) -> Schema:
        schema, doubtful = {}, _SUSPECT if self._has_failed else _DOUBTFUL
        for keyword, value in given.items():
            if not keywords.applies(keyword, given):
                continue
            if keyword in keywords.UNENFORCEABLE:
                if not keywords.forbids_nothing(keyword, given):
                    self._leave_out(path, keyword)
            elif keyword not in keywords.IS_VALID or (value is None and keyword != "const"):
                continue
            elif not keywords.IS_VALID[keyword](value):
                self._result.invalid.append((*path, keyword))
            elif why := keywords.why_inexact(keyword, value):
                self._leave_out(path, keyword, f"cannot be enforced {why}")
            elif self._has_failed and keywords.is_contradicted(keyword, given):
                self._leave_out(path, keyword, "leaves no value that could match")
            elif keyword not in doubtful or self._may_try(path, keyword):
                schema[keyword] = int(value) if keyword in keywords.COUNTS else value
        if any(keyword in given.keys() - schema for keyword in ("properties", "patternProperties")):
            schema.pop("additionalProperties", None)  # it would now apply to their keys too
        numbers.drop_endless_counts(schema)
        return schema

    def _rewrite_combinations(self, schema: Schema, path: Path, tags: tuple[str, ...]) -> None:
        def branches(keyword: str, tags: tuple[str, ...] = ()) -> list[Schema | bool]:
            return [self._schema((*path, keyword, i), tags) for i in range(len(schema[keyword]))]

        # llguidance cannot intersect a schema with one that contains it.
        others = len(schema) - 1
        if "allOf" in schema:
            parts = branches("allOf")
            is_doubtful = (others or len(parts) > 1) and any(map(_is_reference, parts))
            schema["allOf"] = parts if not is_doubtful or self._may_try(path, "allOf") else []
        if "anyOf" in schema:
            schema["anyOf"] = branches("anyOf")
        if "oneOf" in schema:
            if path not in self._tags:
                self._tags[path] = tag_of(self._references, (*path, "oneOf"))
            tag = self._tags[path]
            schema["oneOf"] = branches("oneOf", tags if tag is None else (*tags, tag))
            if tag is not None or not self._may_try(path, "oneOf"):
                _add(schema, "anyOf", schema.pop("oneOf"))
        if "$ref" in schema:
            target = self._references.resolve(schema.pop("$ref"), path)
            if target is None or not keywords.is_schema(self._references.at(target)):
                self._result.invalid.append((*path, "$ref"))
            elif keywords.forbids_everything(self._references.at(target)):
                _add(schema, "anyOf", [False])
            elif not others or self._may_try(path, "$ref"):
                schema["$ref"] = self._reference(target, tags)

    def _rewrite_array(self, schema: Schema, path: Path) -> None:
        is_old_tuple = isinstance(schema.get("items"), list)  # as drafts before 2020 write it
        first, rest = ("items", "additionalItems") if is_old_tuple else ("prefixItems", "items")
        count, has_rest = len(schema.pop(first, ())), rest in schema
        schema.pop("additionalItems", None)
        if count:
            schema["prefixItems"] = [self._schema((*path, first, i)) for i in range(count)]
        if has_rest:
            schema["items"] = self._schema((*path, rest))

    def _rewrite_object(self, schema: Schema, path: Path) -> None:
        for keyword in ("properties", "patternProperties"):
            if keyword in schema:
                schema[keyword] = {
                    name: self._schema((*path, keyword, name)) for name in schema[keyword]
                }
        if "additionalProperties" in schema:
            schema["additionalProperties"] = self._schema((*path, "additionalProperties"))
        if schema.pop("propertyNames", None) is not None:
            self._restrict_keys(schema, path)
        named, patterns = schema.get("properties"), schema.get("patternProperties")
        is_closed = schema.get("additionalProperties") is False
        if is_closed and named and patterns:
            self._spend(len(patterns) * (_PATTERN_CHECK_COST + len(named)))
            # llguidance would allow a comma, and then have no key to offer.
            if all(strings.matches_only(pattern, named) for pattern in patterns):
                only_named = {
                    "properties": dict.fromkeys(named, True),
                    "additionalProperties": False,
                }
                schema.setdefault("allOf", []).append(only_named)
        has_free_keys = not is_closed or patterns
        if has_free_keys and schema.get("minProperties", 0) > 1 + len(schema.get("required", ())):
            del schema["minProperties"]
            self._leave_out(path, "minProperties", _TOO_MANY_KEYS)

    def _restrict_keys(self, schema: Schema, path: Path) -> None:
        """`propertyNames`, as generators write it for a map."""
        keys = key_schema(self._references, (*path, "propertyNames"))
        if keys == {}:
            return
        names, pattern = key_names(keys), key_pattern(keys)
        named, is_closed = schema.get("properties", {}), schema.get("additionalProperties") is False
        if "patternProperties" in schema or (names is None and (named or not pattern)):
            self._leave_out(path, "propertyNames")
            return
        value: Schema | bool = not is_closed
        if schema.get("additionalProperties"):  # by reference, since every key repeats it
            value = {"$ref": self._reference((*path, "additionalProperties"))}
        if names is not None:
            self._spend(len(names))
            allowed = dict.fromkeys(names, value)
            kept = {name: inner for name, inner in named.items() if name in allowed}
            schema.update(properties=kept | allowed | kept, additionalProperties=False)
        elif self._may_try(path, "propertyNames"):
            schema.update(patternProperties={pattern: value}, additionalProperties=False)

    def _rewrite_string(self, schema: Schema, path: Path) -> None:
        pattern, name = schema.pop("pattern", None), schema.pop("format", None)
        patterns = []
        if pattern is not None:
            if (regular := strings.regular_patterns(pattern)) is None:
                self._leave_out(path, "pattern", _LOOK_AROUND)
            elif self._may_try(path, "pattern"):
                patterns += regular
        if known := strings.FORMATS.get(name):
            patterns += known.patterns
            schema.update({"format": known.base} if known.base else {})
        elif name in strings.UNENFORCEABLE_FORMATS and pattern is None:
            self._leave_out(path, "format")
        elif name is not None and name not in strings.FREE_FORMATS and pattern is None:
            self._result.unknown_formats.append((*path, "format"))
        for each in patterns:
            _add(schema, "pattern", each)

    def _rewrite_number(self, schema: Schema, path: Path) -> None:
        for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
                schema[flag] = schema.pop(bound)  # as draft 4 and OpenAPI 3.0 write it
        numbers.narrow_wide_bounds(schema)
        numbers.close_open_bounds(schema)
        if "type" in schema and keywords.may_be("number", schema):
            numbers.allow_short_forms(schema)

    def _reference(self, target: Path, tags: tuple[str, ...] = ()) -> str:
        key = target, tuple(sorted(set(tags)))
        if key not in self._names:
            self._names[key] = len(self._names)
            self._pending.append(key)
        return f"#/$defs/{self._names[key]}"

    def _may_try(self, path: Path, keyword: str) -> bool:
        self._result.doubtful.append((*path, keyword))
        return (*path, keyword) not in self._without

    def _leave_out(self, path: Path, keyword: str, reason: str = "cannot be enforced") -> None:
        self._result.unenforceable[(*path, keyword)] = reason

    def _spend(self, values: int) -> None:
        self._size += values
        if self._size > 2 * MAX_JSON_VALUES:
            raise TooComplex


def _add(schema: Schema, keyword: str, value: Any) -> None:
    """Whether or not the schema has the keyword already."""
    if keyword not in schema:
        schema[keyword] = value
    elif schema[keyword] != value and {keyword: value} not in schema.setdefault("allOf", []):
        schema["allOf"].append({keyword: value})


def _is_reference(schema: Schema | bool) -> bool:
    return isinstance(schema, dict) and "$ref" in schema
