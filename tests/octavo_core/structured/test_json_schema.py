"""Schemas as generators write them. jsonschema and pydantic judge what their grammars allow."""

import json
import random
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import pytest
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from pydantic import UUID4, BaseModel, Field, SecretStr, StringConstraints, create_model

from octavo_core.errors import InvalidRequest
from octavo_core.structured import sandbox
from octavo_core.structured.grammar import new_matcher
from octavo_core.structured.json_schema import enforceable_schema, with_options
from octavo_core.structured.schema_rewriter import rewrite
from tests.octavo_core.structured.byte_walks import BYTES, walks
from tests.support.image_host import ImageHost
from tests.support.schemas import BOOLEAN, INTEGER, STRING, array, record
from tests.support.texts import prepared

DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def matcher_of(schema, strict=True):
    enforced = enforceable_schema("schema", schema, strict=strict).schema
    grammar = json.dumps({"grammars": [{"json_schema": with_options(enforced)}]})
    matcher = new_matcher(BYTES, grammar)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def accepts(matcher, text):
    matcher, tokens = matcher.deep_copy(), list(text.encode())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def samples(start, count=25):
    found = walks(start, count)
    assert len(found) > count // 2
    return found


def check_samples(schema, matcher):
    kind = validator_for(schema, Draft202012Validator)
    validator, texts = kind(schema, format_checker=kind.FORMAT_CHECKER), samples(matcher)
    for text in texts:
        validator.validate(json.loads(text))
    return texts


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Size(IntEnum):
    SMALL = 1
    LARGE = 2


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    coat: Literal["black"] = "black"
    lives: int = Field(9, ge=1, le=9)


class Tabby(BaseModel):
    kind: Literal["cat"] = "cat"
    coat: Literal["striped"] = "striped"


class Dog(BaseModel):
    kind: Literal["dog", "hound"] = "dog"
    chases: "Pet | None" = None


Cats = Annotated[Cat | Tabby, Field(discriminator="coat")]
Pet = Annotated[Cats | Dog, Field(discriminator="kind")]
Word = Annotated[str, StringConstraints(pattern="^[a-z]+$")]
# A type, and a value of it as JSON.
PYDANTIC = {
    "path": (Path, '"/tmp/a"'),
    "bytes": (bytes, '"abc"'),
    "secret": (SecretStr, '"abc"'),
    "uuid4": (UUID4, '"123e4567-e89b-42d3-a456-426614174000"'),
    "address": (IPv4Address, '"10.0.0.1"'),
    "moments": (tuple[date, datetime, time], '["2024-02-29","2024-01-01T10:00:00Z","10:00:00Z"]'),
    "decimal": (Annotated[Decimal, Field(ge=0, le=9)], '"1.25"'),
    "fraction": (Annotated[float, Field(ge=0, le=0.95)], "0.9"),
    "map by enum": (dict[Colour, list[bool]], '{"blue": [true]}'),
    "map by integer enum": (dict[Size, bool], '{"2": true}'),
    "map by literal": (dict[Literal["a", "b"], Colour], '{"a": "red", "b": "blue"}'),
    "map by uuid": (dict[UUID, bool], '{"123e4567-e89b-42d3-a456-426614174000": true}'),
    "map by short key": (dict[Annotated[str, Field(max_length=2)], bool], '{"ab": true}'),
    "tagged union": (Pet, '{"kind": "hound", "chases": {"kind": "cat", "coat": "striped"}}'),
    "optional words": (list[Word] | None, '["ab"]'),
}


@pytest.mark.parametrize("name", PYDANTIC)
def test_pydantic_reads_back_whatever_its_schema_allows(name):
    kind, example = PYDANTIC[name]
    model = create_model("Form", value=(kind, ...))
    schema = model.model_json_schema()
    matcher = matcher_of(schema)
    assert enforceable_schema("schema", schema).dropped == ()
    assert accepts(matcher, f'{{"value": {example}}}')
    # No key is a number, so jsonschema takes the integer enum for one that allows none.
    for text in samples(matcher) if "integer enum" in name else check_samples(schema, matcher):
        if name not in ("decimal", "bytes"):  # their bounds do not reach the schema's string
            model.model_validate_json(text)


NO_DOUBLE_DOT = r"^(?!\.)(?!.*\.\.)[a-z.]{1,4}@b$"
CLOSED = {"additionalProperties": False}
# A schema, texts that it must allow, and texts that it must not.
OTHERS = {
    "absent branch": ({"anyOf": [{"anyOf": [{"not": {}}, BOOLEAN]}]}, ["true"], ["1"]),
    "absent key": (
        {"properties": {"a": {"$ref": "#/$defs/no"}}, "$defs": {"no": {"not": {}}}},
        ["{}"],
        ['{"a":1}'],
    ),
    "keys by pattern": (
        {"propertyNames": {"pattern": "^[a-z]+$"}, "additionalProperties": INTEGER},
        ['{"ab":1}'],
        ['{"A":1}', '{"a":"1"}'],
    ),
    "named keys among listed ones": (
        {"propertyNames": {"enum": ["a", "b"]}, "properties": {"b": INTEGER, "c": INTEGER}},
        ['{"b":1,"a":[]}'],
        ['{"b":[]}', '{"c":1}'],
    ),
    "pattern for named keys only": (
        record(a=INTEGER, b=INTEGER) | {"patternProperties": {"^[ab]$": {"maximum": 5}}},
        ['{"a":1,"b":5}'],
        ['{"a":1,"b":6}'],
    ),
    "pattern for more keys": (
        record(a=INTEGER) | {"patternProperties": {"^[ab]$": {"maximum": 5}}},
        ['{"a":1,"b":5}'],
        ['{"a":1,"c":5}'],
    ),
    "look-ahead": (STRING | {"pattern": NO_DOUBLE_DOT}, ['"a.b@b"'], ['".a@b"', '"a..b@b"']),
    "password": (STRING | {"pattern": r"^(?=.*\d)(?=.*(a|b)).{3}$"}, ['"1xa"'], ['"abc"', '"123"']),
    "old tuple": (
        DRAFT_7 | {"items": [STRING, INTEGER], "additionalItems": False},
        ['["a",1]'],
        ["[1]", '["a",1,2]'],
    ),
    "new tuple in an old draft": (DRAFT_7 | {"prefixItems": [STRING]}, ['["a"]'], ["[1]"]),
    "reference to a property": (
        record(a=record(b=BOOLEAN), c={"$ref": "#/properties/a"}),
        ['{"a":{"b":true},"c":{"b":false}}'],
        ['{"a":{"b":true},"c":1}'],
    ),
    "reference into any key": (
        {"$ref": "#/components/a~1b/0", "components": {"a/b": [STRING | {"format": "date"}]}},
        ['"2024-02-29"'],
        ['"2023-02-29"'],
    ),
    "references by name": (
        array({"anyOf": [{"$ref": "#flag"}, {"$ref": "inner"}]})
        | {
            "$defs": {
                "a": BOOLEAN | {"$anchor": "flag"},
                "b": {"$id": "inner", "$ref": "#/$defs/a", "$defs": {"a": {"const": 1}}},
            }
        },
        ["[true,1]"],
        ["[2]"],
    ),
    "unused definition": (BOOLEAN | {"$defs": {"a": {"uniqueItems": True}}}, ["true"], ["1"]),
    "keywords as names": (record(**{"not": BOOLEAN, "format": BOOLEAN}), [], ["{}"]),
    "quarters": (
        {"type": "number", "multipleOf": 0.25, "minimum": -0.75, "maximum": 2.75},
        ["0.5", "1.0", "0.25", "-0.5", "2.5", "2"],
        ["0.7", "2.7", "-0.7", "3.0"],
    ),
    "long bounds": (
        {"type": "number", "exclusiveMinimum": -0.125, "maximum": 0.95},
        ["0.9", "0.95", "-0.1", "-0.12", "0"],
        ["0.96", "-0.125"],
    ),
    "just above a whole number": (
        {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5},
        ["0.5", "0.001"],
        ["0", "0.0"],
    ),
    "just below one": (
        {"type": "number", "minimum": -1.25, "exclusiveMaximum": -1},
        ["-1.2", "-1.001"],
        ["-1", "-1.0"],
    ),
    "widest double": ({"type": "number", "maximum": 1.7976931348623157e308}, ["1.5"], []),
    "keywords of another type": (STRING | {"required": True, "uniqueItems": True}, ['"a"'], ["1"]),
    "format of a number": (INTEGER | {"format": "int32"}, ["1"], ["1.5"]),
}


@pytest.mark.parametrize("name", OTHERS)
def test_schema_allows_what_it_describes_and_no_more(name):
    schema, good, bad = OTHERS[name]
    matcher = matcher_of(schema)
    assert [text for text in good + bad if accepts(matcher, text)] == good
    assert enforceable_schema("schema", schema).dropped == ()
    check_samples(schema, matcher)


def test_openapi_forms_are_honoured():
    positive = {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "nullable": True}
    matcher = matcher_of(positive)
    assert [accepts(matcher, text) for text in ("null", "1", "0")] == [True, True, False]


OVERLAP = {"oneOf": [INTEGER, {"type": "number"}]}
UNENFORCEABLE = [
    ("uniqueItems", create_model("Form", a=(set[int], ...)).model_json_schema()["properties"]["a"]),
    ("not", STRING | {"not": {"const": "a"}}),
    ("if", {"if": {"const": 1}, "then": False}),
    ("contains", {"contains": {"const": 1}}),
    ("dependentRequired", {"dependentRequired": {"a": ["b"]}}),
    ("dependencies", {"dependencies": {"a": ["b"]}}),
    ("propertyNames", {"propertyNames": {"format": "email"}}),
    ("format", STRING | {"format": "regex"}),
    ("pattern", STRING | {"pattern": r"^(a)\1$"}),
    ("pattern", STRING | {"pattern": "^[^]$"}),
    ("oneOf", OVERLAP),
    ("patternProperties", {"patternProperties": {"^a": INTEGER, "b$": STRING}} | CLOSED),
    ("minProperties", {"type": "object", "minProperties": 2}),
    ("maxProperties", {"properties": dict.fromkeys("abcd", INTEGER), "maxProperties": 2}),
    ("const", {"const": 2**60 + 1}),
    ("enum", {"enum": ["a\x7f"]}),
    ("minimum", {"minimum": 2**60 + 1}),
]


@pytest.mark.parametrize(("keyword", "part"), UNENFORCEABLE)
def test_keyword_that_cannot_be_enforced_is_refused_or_dropped_by_its_path(keyword, part):
    schema = DRAFT_7 | record(a=array(part, minItems=1, maxItems=1), b=BOOLEAN)
    path = f"properties.a.items.{keyword}"
    with pytest.raises(InvalidRequest, match=f"^tools.2.: {path} cannot be enforced"):
        enforceable_schema("tools[2]", schema)
    assert enforceable_schema("tools[2]", schema, strict=False).dropped == (f"tools[2].{path}",)
    rest = record(a=array({k: v for k, v in part.items() if k == "type"}), b=BOOLEAN)
    check_samples(rest, matcher_of(schema, strict=False))


def test_only_the_keywords_at_fault_are_dropped():
    digit = STRING | {"pattern": "^[0-9]$"}
    schema = record(a=digit, b=OVERLAP, c=digit, d=STRING | {"pattern": "("})
    dropped = enforceable_schema("s", schema, strict=False).dropped
    assert dropped == ("s.properties.b.oneOf", "s.properties.d.pattern")
    matcher = matcher_of(schema, strict=False)
    assert accepts(matcher, '{"a":"1","b":1,"c":"2","d":"x"}')
    assert not accepts(matcher, '{"a":"1","b":1,"c":"x","d":"x"}')


@pytest.mark.parametrize(
    ("keyword", "value"),
    [("type", "dict"), ("required", True), ("$ref", "other.json"), ("maxLength", "9")],
)
def test_mistake_in_a_tool_is_dropped_but_one_in_a_response_format_is_refused(keyword, value):
    schema = record(a={keyword: value})
    assert enforceable_schema("s", schema, strict=False).dropped == (f"s.properties.a.{keyword}",)
    assert accepts(matcher_of(schema, strict=False), '{"a":1}')
    with pytest.raises(InvalidRequest, match=r"json_schema: properties\.a"):
        prepared(json_schema=schema, strict_schema=False)


def test_reference_to_a_url_is_refused_and_never_fetched():
    with ImageHost() as host:
        schema = record(a={"$ref": host.offer(b'{"type": "integer"}')})
        assert enforceable_schema("s", schema, strict=False).dropped == ("s.properties.a.$ref",)
        with pytest.raises(InvalidRequest, match=r"json_schema: properties\.a"):
            prepared(json_schema=schema, strict_schema=False)
    assert not host.connections


def test_format_that_json_schema_does_not_define_is_named_but_never_refused():
    result = prepared(json_schema=record(a=STRING | {"format": "colour"}))
    assert result.dropped_keywords == ("json_schema.properties.a.format",)


def test_plain_schema_or_known_one_starts_no_process(monkeypatch):
    known = enforceable_schema("s", OVERLAP, strict=False)
    monkeypatch.setattr(sandbox.subprocess, "run", None)
    assert enforceable_schema("s", OVERLAP, strict=False) == known
    plain = create_model("Form", a=(dict[Colour, timedelta], ...), b=(Pet, ...), c=(date, ...))
    assert enforceable_schema("s", plain.model_json_schema()).dropped == ()


def test_schema_cannot_multiply_itself_without_bound():
    keys = {"enum": list(map(str, range(5000)))}
    maps = [{"propertyNames": {"$ref": "#/$defs/keys"}}] * 5000
    with pytest.raises(InvalidRequest, match="too complex"):
        enforceable_schema("s", {"anyOf": maps, "$defs": {"keys": keys}})


def test_any_damage_to_a_schema_is_left_out_of_the_rewritten_one():
    chance = random.Random(0)
    wholes = [schema for schema, _, _ in OTHERS.values()] + [Dog.model_json_schema()]
    values = [None, True, -1, 1.5, 10**400, "", "#", [], [{}], ["a", []], {}, {"a": 1}, *wholes]
    for _ in range(1500):
        schema = json.loads(json.dumps(chance.choice(wholes)))
        part = schema
        while inner := [each for each in part.values() if isinstance(each, dict)]:
            if chance.random() < 0.3:
                break
            part = chance.choice(inner)
        part[chance.choice([*part, *dict(UNENFORCEABLE), "multipleOf"])] = chance.choice(values)
        assert rewrite(rewrite(schema).schema).invalid == []
