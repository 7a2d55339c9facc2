"""What the parser and the grammars need to know of a part of a tool's JSON schema.

The schema is a caller's, and need not be valid: whatever makes no sense says nothing.
"""

from collections.abc import Iterator, Mapping, Set
from functools import cached_property
from itertools import islice
from typing import Any
from urllib.parse import unquote

Node = Mapping[str, Any]

_CONSTRAINTS = frozenset(
    {
        *("$ref", "allOf", "anyOf", "oneOf", "not", "if", "type", "enum", "const", "format"),
        *("pattern", "minLength", "maxLength", "multipleOf", "minimum", "maximum"),
        *("exclusiveMinimum", "exclusiveMaximum", "items", "prefixItems", "additionalItems"),
        *("minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems", "properties"),
        *("required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "dependencies", "dependentRequired"),
        *("dependentSchemas", "unevaluatedProperties"),
    }
)
_TEXT_KEYWORDS = ({"type", "minLength", "maxLength"}, {"type", "enum"}, {"type", "const"})
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MAX_PARTS = 256  # references and branches followed for one value; a schema may be a cycle


class Schema:
    """`is_enforced`: a grammar holds the value to it, and has it written as `is_text` says."""

    def __init__(self, node: object, root: Node | None = None, is_enforced: bool = False) -> None:
        self.node: Node = node if isinstance(node, Mapping) else {}
        self.root = self.node if root is None else root
        self.is_enforced = is_enforced

    @cached_property
    def branches(self) -> tuple[Node, ...]:
        """The alternatives, with references followed. `allOf` marks one that says too little."""
        parts = list(islice(self._walk(), _MAX_PARTS + 1))
        found = tuple(part for part in parts if part is not None)
        return found if found and len(parts) <= _MAX_PARTS else ({"allOf": []},)

    @cached_property
    def types(self) -> frozenset[str]:
        """Empty if any type will do."""
        each = [types_of(branch) for branch in self.branches]
        return frozenset().union(*each) if all(each) else frozenset()

    @cached_property
    def is_text(self) -> bool:
        """Whether it is a string, or perhaps null, that a grammar can write without JSON's help."""
        is_simple = all(
            any(constraints(branch) <= allowed for allowed in _TEXT_KEYWORDS)
            for branch in self.branches
        )
        return is_simple and self.types - {"null"} == {"string"}

    def allows(self, kind: str) -> bool:
        return (
            not self.types or kind in self.types or (kind == "integer" and "number" in self.types)
        )

    def inner(self, node: object) -> "Schema":
        return Schema(node, self.root, self.is_enforced)

    @cached_property
    def items(self) -> "Schema":
        return self._either([branch["items"] for branch in self.branches if "items" in branch])

    def property(self, key: str) -> "Schema":
        listed = [branch.get("properties") for branch in self.branches]
        found = [each[key] for each in listed if isinstance(each, Mapping) and key in each]
        others = [branch.get("additionalProperties") for branch in self.branches]
        return self._either(found or [each for each in others if isinstance(each, Mapping)])

    def resolve(self, reference: str) -> object:
        """What a reference within this schema points to, or None."""
        target: Any = self.root if reference.partition("/")[0] == "#" else None
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(key) if isinstance(target, list) else key]
            except (LookupError, TypeError, ValueError):
                return None
        return target

    def _either(self, nodes: list[object]) -> "Schema":
        """Where nothing is said of a value, any will do."""
        return self.inner({"anyOf": nodes} if len(nodes) > 1 else nodes[0] if nodes else {})

    def _walk(self) -> Iterator[Node | None]:
        """Yields each branch, and None for each step on the way."""
        stack: list[tuple[object, Node]] = [(self.node, {})]
        while stack:
            given, around = stack.pop()
            node: Node = (
                given if isinstance(given, Mapping) else {} if given is True else {"not": {}}
            )
            keyword, options = self._options(node)
            own = {key: node[key] for key in constraints(node) - {keyword}}
            overlaps = any(own[key] != around[key] for key in own.keys() & around.keys())
            merged = {**around, **own}
            if overlaps or keyword == "oneOf" or (keyword == "allOf" and len(options) > 1):
                merged["allOf"] = []
            stack += [(option, merged) for option in reversed(options[:_MAX_PARTS])]
            yield None if options else merged

    def _options(self, node: Node) -> tuple[str, list[object]]:
        if isinstance(reference := node.get("$ref"), str):
            return "$ref", [self.resolve(reference)]
        for keyword in ("anyOf", "oneOf") if "type" in node else ("anyOf", "oneOf", "allOf"):
            if isinstance(options := node.get(keyword), list) and options:
                return keyword, options
        return "", []


ANY_VALUE = Schema({})


def constraints(node: Node) -> Set[str]:
    return _CONSTRAINTS.intersection(node)


def choices(node: Node) -> list[Any] | None:
    """The values of `const` or `enum`."""
    values = [node["const"]] if "const" in node else node.get("enum")
    return values if isinstance(values, list) else None


def json_type(value: object) -> str:
    return _TYPES[type(value)]


def types_of(node: Node) -> frozenset[str]:
    given = node.get("type")
    named = [
        each for each in (given if isinstance(given, list) else [given]) if isinstance(each, str)
    ]
    if not named:
        named = [json_type(value) for value in choices(node) or ()]
    return frozenset(named)
