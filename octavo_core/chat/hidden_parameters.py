"""Gives a tool's schema in its description, where the template would leave out some of it.

A template that writes schemas in a notation of its own may not follow `$ref`, may stop at some
depth, or may take a parameter named `description` for the keyword.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from octavo_core.chat.messages import Tool

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_INNER = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def with_hidden_parameters_described(
    tools: Sequence[Tool], render: Callable[[Sequence[Tool]], str], boilerplate: str
) -> tuple[Tool, ...]:
    """`boilerplate` is what the template writes of its own accord. Raises what `render` raises."""
    tags, usual = (f"octavotag{number}x" for number in count()), _words(boilerplate)
    taggers = [_Tagger(tags, usual) for _ in tools]
    tagged = [tagger.tool(tool) for tagger, tool in zip(taggers, tools, strict=True)]
    shown = _words(render(tagged))
    return tuple(
        tool if all(shown & signs for signs in tagger.signs) else _described(tool)
        for tagger, tool in zip(taggers, tools, strict=True)
    )


class _Tagger:
    """Gives each property a tag for a description, and a neighbour whose name is a tag."""

    def __init__(self, tags: Iterator[str], usual: set[str]) -> None:
        self.signs: list[set[str]] = []  # for each piece, words of which the prompt must have one
        self._tags = tags
        self._usual = usual

    def tool(self, tool: Tool) -> Tool:
        if not (parameters := self._schema(tool.parameters)):
            return tool
        tagged = tool.with_function({**tool.function, "parameters": parameters})
        return replace(tagged, parameters=parameters)

    def _schema(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return list(map(self._schema, schema))
        if not isinstance(schema, dict):
            return schema
        copy = schema | {key: self._schema(schema[key]) for key in _INNER if key in schema}
        for keyword in _BY_NAME:
            if isinstance(named := schema.get(keyword), dict):
                copy[keyword] = {name: self._schema(each) for name, each in named.items()}
        if isinstance(properties := copy.get("properties"), dict):
            self._tag(properties)
        if isinstance(values := schema.get("enum"), list):
            texts = (each for each in values if isinstance(each, str))
            self.signs += [{word} for text in texts for word in _words(text)]
        return copy

    def _tag(self, properties: dict[str, Any]) -> None:
        neighbour = next(self._tags)
        for name, schema in properties.items():
            if isinstance(schema, dict):
                tag = next(self._tags)
                # A template may show names alone, and may skip one that is a word of its own.
                is_plain = not (schema.get("description") or _words(name) <= self._usual)
                self.signs.append({tag, neighbour} if is_plain else {tag})
                schema["description"] = f" {tag} "
        properties[neighbour] = {"type": "string", "description": "."}


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


def _described(tool: Tool) -> Tool:
    schema = json.dumps(tool.parameters, ensure_ascii=False)
    description = f"{tool.function.get('description', '')} Parameters, as JSON Schema: {schema}"
    return tool.with_function({**tool.function, "description": description.lstrip()})
