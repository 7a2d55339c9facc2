"""The grammar of a call's arguments under their schema.

Keyed arguments are written in the model's own notation as far as that can hold them to the
schema. Any other value is written as JSON, which the parser then expects in its place.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from octavo_core.chat.reply.format import KeyedArguments
from octavo_core.chat.reply.lark import ANYTHING, Rules, either
from octavo_core.chat.reply.pattern import KEY, TYPE, can_fill
from octavo_core.chat.reply.schema import Node, Schema, choices, constraints, types_of
from octavo_core.errors import InvalidRequest
from octavo_core.structured.grammar import quoted
from octavo_core.structured.json_schema import with_options

_OBJECT_KEYWORDS = frozenset({"type", "properties", "required", "additionalProperties"})
_LIST_KEYWORDS = frozenset({"type", "items"})
_MAX_DEPTH = 16  # references can nest values without bound; deeper ones are JSON
_CONSTANTS = {
    "boolean": ('"true"', '"false"', '"True"', '"False"'),
    "null": ('"null"', '"None"'),
}


def json_rule(rules: Rules, schema: Node) -> str:
    return rules.rule(f"%json {json.dumps(with_options(dict(schema)))}")


def standalone(schema: Schema, definitions: dict[str, Any], prefix: str = "d") -> dict[str, Any]:
    """A copy of a part of a schema. What it refers to is added to `definitions`, for `$defs`."""
    names: dict[str, str] = {}
    pending: list[str] = []

    def copy(value: Any, is_schema: bool = True) -> Any:
        if isinstance(value, list):
            return [copy(each) for each in value]
        if not isinstance(value, Mapping):
            return value
        if not is_schema:
            return {name: copy(each) for name, each in value.items()}
        return {key: keyword(key, value[key]) for key in value if key in constraints(value)}

    def keyword(key: str, value: Any) -> Any:
        if key == "$ref" and isinstance(value, str) and schema.resolve(value) is not None:
            if value not in names:
                names[value] = f"{prefix}{len(names)}"
                pending.append(value)
            return f"#/$defs/{names[value]}"
        is_by_name = key in ("properties", "patternProperties") or key.startswith("dependen")
        return value if key in ("const", "enum") else copy(value, not is_by_name)

    part: dict[str, Any] = copy(schema.node)
    for reference in pending:  # it grows meanwhile
        definitions[names[reference]] = copy(schema.resolve(reference))
    return part


def unenforceable(form: KeyedArguments, schema: Schema) -> list[str]:
    """The paths of what keyed arguments cannot be held to. They concern the outermost object."""
    if len(schema.branches) > 1:
        return ["anyOf"]
    [node] = schema.branches
    odd_keys = [key for key in _members(node) if not can_fill(form.key, KEY, key)]
    return sorted(constraints(node) - _OBJECT_KEYWORDS) + [f"properties.{key}" for key in odd_keys]


class KeyedGrammar:
    def __init__(self, rules: Rules, form: KeyedArguments, name: str) -> None:
        self._rules = rules
        self._form = form
        self._name = name  # starts the names of its rules
        self._values: dict[tuple[int, str], str] = {}
        self._depth = 0
        self._has_own_quote = form.quote not in ("", "'", '"')

    def arguments(self, schema: Schema) -> str:
        """An expression, which is empty if there are no arguments."""
        if len(schema.branches) == 1:
            return self._object(schema, schema.branches[0])
        keys = {key: True for branch in schema.branches for key in _members(branch)}
        return self._object(schema, {"properties": keys} if keys else {})

    def _object(self, schema: Schema, node: Node) -> str:
        form, rules = self._form, self._rules
        keys = [key for key in _members(node) if can_fill(form.key, KEY, key)]
        if not keys:
            is_open = node.get("additionalProperties", "properties" not in node) is not False
            return self._repeat(self._entry(None, schema.property(""))) if is_open else ""
        # From the last key back: `rest` follows some entry, and `first` follows none.
        rest = first = ""
        separator, needed = rules.pattern(form.separator), node.get("required", ())
        is_needed = False
        for key in reversed(sorted(keys, key=str.lower) if form.sorted_keys else keys):
            entry = self._entry(key, schema.property(key))
            skipping = f" | {first}" if first and key not in needed else ""
            first = rules.rule(f"{entry} {rest}{skipping}")
            rest = rules.rule(f"({separator} {entry}){'' if key in needed else '?'} {rest}")
            is_needed |= key in needed
        return first if is_needed else f"{first}?"

    def _repeat(self, one: str) -> str:
        return f"({one} ({self._rules.pattern(self._form.separator)} {one})*)?"

    def _entry(self, key: str | None, schema: Schema) -> str:
        form, rules = self._form, self._rules
        holes = {} if key is None else {KEY: quoted(key)}
        if form.type_words:
            words = [word for kind, word in form.type_words if schema.allows(kind)]
            holes[TYPE] = either(map(quoted, words or [form.type_words[0][1]]))
        start = rules.pattern(form.key, holes, keep=None if form.quote else "end")
        if form.quote or not schema.is_text:
            return rules.rule(f"{start} {self._value(schema)} {rules.pattern(form.end, holes)}")
        others = list(_CONSTANTS["null"]) if "null" in schema.types else []
        if form.wrapper:
            inside = self._text(schema, [form.wrapper[1]])
            others.append(f"({quoted(form.wrapper[0])} {inside} {quoted(form.wrapper[1])})")
        text = self._text(schema, [rules.lead(form.end).text, *(form.wrapper or ())[:1]], others)
        return rules.rule(f"{start} {rules.pattern(form.end, holes, after=text, keep='start')}")

    def _text(self, schema: Schema, without: list[str], others: Sequence[str] = ()) -> str:
        """An expression for a terminal: the strings of a schema that `is_text`, as they are."""
        options, may_be_empty = list(others), False
        for node in schema.branches:
            if (values := choices(node)) is not None:
                texts = [each for each in values if isinstance(each, str)]
                if any(marker in text for text in texts for marker in without):
                    reason = "an enum holds a marker of this model's calls, so no call can have it"
                    raise InvalidRequest("tools", reason)
                options += [quoted(each) for each in texts if each]
                may_be_empty |= "" in texts
            elif "string" in types_of(node):
                least, most = _bounds(node)
                if most is None and least <= 1:
                    options.append(self._rules.text(without))
                elif most != 0:
                    options.append(self._rules.bounded_text(without, least or 1, most))
                may_be_empty |= not least
        if not (options or may_be_empty):
            raise InvalidRequest("tools", "no value can match one of their arguments")
        return either(options) + "?" * may_be_empty if options else ""

    def _value(self, schema: Schema) -> str:
        """All but the bare text of a string. A schema may contain itself, and so may its rule."""
        key = id(schema.root), json.dumps(schema.node)
        if key not in self._values:
            self._values[key] = name = f"{self._name}_{len(self._values)}"
            self._depth += 1
            self._rules.define(name, self._value_body(schema))
            self._depth -= 1
        return self._values[key]

    def _value_body(self, schema: Schema) -> str:
        native = [self._native(schema, node) for node in schema.branches]
        if None not in native:
            return " | ".join(dict.fromkeys(filter(None, native))) or '""'
        definitions: dict[str, Any] = {}
        return json_rule(self._rules, standalone(schema, definitions) | {"$defs": definitions})

    def _native(self, schema: Schema, node: Node) -> str | None:
        """One branch in the model's own notation, if it can be."""
        form, kinds, keywords = self._form, types_of(node), constraints(node)
        if keywords == {"type"} and kinds and kinds <= _CONSTANTS.keys():
            return " | ".join(word for kind in sorted(kinds) for word in _CONSTANTS[kind])
        if form.quote and schema.is_text:
            return self._quoted(schema.inner(node))
        is_alone = sum(types_of(each) != {"null"} for each in schema.branches) == 1
        if not (self._has_own_quote or form.item_key) or not is_alone or self._depth > _MAX_DEPTH:
            return None
        if kinds - {"null"} == {"array"} and keywords <= _LIST_KEYWORDS:
            if not isinstance(node.get("items", {}), Mapping):
                return None
            if form.item_key:
                return f"{self._entry(form.item_key, schema.items)}*"
            return f'"[" {self._repeat(self._value(schema.items))} "]"'
        if kinds - {"null"} == {"object"} and not unenforceable(form, schema.inner(node)):
            entries = self._object(schema, node)
            return entries or '"{}"' if form.item_key else f'"{{" {entries} "}}"'
        return None

    def _quoted(self, schema: Schema) -> str:
        form, rules, [node] = self._form, self._rules, schema.branches
        null = list(_CONSTANTS["null"]) if "null" in schema.types else []
        if self._has_own_quote:
            rest = rules.pattern(form.quote, after=self._text(schema, [form.quote]))
            return " | ".join([f"{rules.pattern(form.quote)} {rest}", *null])
        if choices(node) is not None:
            texts = (each for each in choices(node) or () if isinstance(each, str))
            return " | ".join([*(quoted(self._spelled(each)) for each in texts), *null])
        least, most = _bounds(node)
        length = f"{{{least},{'' if most is None else most}}}"
        options = []
        for quote in "'\"":
            if quote != form.quote or form.escapes:
                text = rf"/([^{quote}\\\n]|\\[{quote}\\nrt]){length}/"
            elif most is None and least <= 1:  # a quote ends it only before a comma or a bracket
                text = rules.text([], [rf"{ANYTHING} /{quote}\s*[,)}}]/"]) + "?" * (not least)
            else:
                text = f"/[^{quote}]{length}/"
            options.append(rules.terminal(f"{quoted(quote)} {text} {quoted(quote)}"))
        return " | ".join([*options, *null])

    def _spelled(self, text: str) -> str:
        """In the model's own quotes, or if it needs an escape, in those that have escapes."""
        quote = self._form.quote
        if not any(char in text for char in "'\"\\\n"):
            return quote + text + quote
        if quote == "'" or self._form.escapes:
            return quoted(text)
        return "'" + quoted(text)[1:-1].replace("'", "\\'") + "'"


def _members(node: Node) -> list[str]:
    properties, required = node.get("properties"), node.get("required")
    listed = properties if isinstance(properties, Mapping) else {}
    needed = [key for key in required if isinstance(key, str)] if isinstance(required, list) else []
    allowed = [key for key, schema in listed.items() if schema is not False]
    return list(dict.fromkeys([*allowed, *needed]))


def _bounds(node: Node) -> tuple[int, int | None]:
    """Of a string's length."""
    least, most = (node.get(key) for key in ("minLength", "maxLength"))
    return least if type(least) is int else 0, most if type(most) is int else None
