"""Requests with one field far too large, for every field that the schemas and protos declare."""

import json
import re

from google.protobuf.descriptor import FieldDescriptor

CHARS = 30_000_000
# Just inside the limits on a whole request, so that it is the field's own that has to act.
PARTS, NUMBERS, GRPC_FIELDS = 480_000, 3_900_000, 980_000
_ASSISTANTS = re.compile("thinking>|reasoning>|<tool_use>|tool_calls")


def oversized_bodies(shape):
    """For each place in a pydantic schema, its path and a function that makes the body."""
    schema = shape.model_json_schema()
    for path, make in _Schema(schema.get("$defs", {})).places(schema):
        role = "assistant" if _ASSISTANTS.search(path) else "user"
        yield path.removeprefix("."), lambda make=make, role=role: _spoken_by(role, make())


def _spoken_by(role, body):
    for listed in (body.get("messages"), body.get("input")):
        first = listed[0] if isinstance(listed, list) else None
        if isinstance(first, dict) and first.get("role") in ("user", "a"):
            first["role"] = role
    return body


class _Schema:
    def __init__(self, definitions):
        self._definitions = definitions

    def _branches(self, schema):
        if "$ref" in schema:
            return self._branches(self._definitions[schema["$ref"].rpartition("/")[2]])
        if union := schema.get("anyOf") or schema.get("oneOf"):
            return [branch for each in union for branch in self._branches(each)]
        return [] if schema.get("type") == "null" else [schema]

    def smallest(self, schema):
        schema = self._branches(schema)[0]
        if words := schema.get("enum") or ("const" in schema and [schema["const"]]):
            return words[0]
        if schema["type"] == "object":
            required = schema.get("required", ())
            return {name: self.smallest(schema["properties"][name]) for name in required}
        if schema["type"] == "array":
            return [self.smallest(schema["items"])]
        return "a" if schema["type"] == "string" else 1

    def places(self, schema):
        for branch in self._branches(schema):
            kind = branch.get("type")
            if kind == "string" and not {"enum", "const"} & branch.keys():
                yield "", lambda: "a" * CHARS
            elif kind == "integer":
                yield "#", lambda: 10**100
            elif kind == "array":
                yield from self._in_list(branch["items"])
            elif "properties" in branch:
                yield from self._in_fields(branch)
            elif kind == "object":
                yield "{text}", lambda: {"description": "a" * CHARS}
                yield "{keys}", lambda: dict.fromkeys(range(PARTS), 1)

    def _in_list(self, items):
        item = self.smallest(items)
        text = json.dumps(item)
        parts = text.count('"') // 2 + text.count("{") + text.count("[")
        yield (
            f"[many {self._branches(items)[0]['type']}s]",
            (lambda: [item] * (PARTS // parts if parts else NUMBERS)),
        )
        for path, make in self.places(items):
            yield f"[]{path}", lambda make=make: [make()]

    def _in_fields(self, schema):
        rest = self.smallest(schema)
        tag = f"<{rest['type']}>" if "type" in rest else ""
        for name, field in schema["properties"].items():
            for path, make in self.places(field):
                yield f"{tag}.{name}{path}", lambda name=name, make=make: rest | {name: make()}


def oversized_messages(descriptor):
    """For each place in a message, its path and a function that makes the message's fields."""
    for field in descriptor.fields:
        for path, make in _in_field(field):
            yield field.name + path, lambda name=field.name, make=make: {name: make()}


def _in_field(field):
    if field.message_type and field.message_type.GetOptions().map_entry:
        yield "{keys}", lambda: dict.fromkeys(range(GRPC_FIELDS // 3), 1)
        return
    if field.message_type:
        item = {"role": "user"} if field.name == "messages" else {}
        inner = [(f".{path}", make) for path, make in oversized_messages(field.message_type)]
        places = [(path, lambda make=make: item | make()) for path, make in inner]
    elif field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES):
        item = "a" if field.type == FieldDescriptor.TYPE_STRING else b"a"
        places = [("", lambda: item * CHARS)]
    else:
        item = 1
        places = [("#", lambda: 2**31 - 1)] if field.type == FieldDescriptor.TYPE_INT32 else []
    if not field.is_repeated:
        yield from places
        return
    yield "[many]", lambda: [item] * (CHARS if item == 1 else GRPC_FIELDS // 2)
    for path, make in places:
        yield f"[]{path}", lambda make=make: [make()]
