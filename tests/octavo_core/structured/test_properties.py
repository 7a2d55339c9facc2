"""Schemas with drawn edits. jsonschema judges what the grammars of the accepted ones allow."""

import json
import re

from hypothesis import given
from jsonschema import Draft202012Validator

from octavo_core.errors import InvalidRequest
from octavo_core.structured.grammar import new_matcher
from octavo_core.structured.json_schema import enforceable_schema, with_options
from tests.octavo_core.structured.byte_walks import BYTES, walks
from tests.support.damage import cases, edited, refused_only_with
from tests.support.schemas import BOOLEAN, INTEGER, STRING, array, record

SCHEMAS = [
    record(n=INTEGER | {"minimum": 1, "exclusiveMaximum": 9}, on=BOOLEAN),
    {"type": "number", "minimum": -0.5, "maximum": 2.25},
    STRING | {"minLength": 1, "maxLength": 3, "pattern": "^[a-c]+$"},
    array({"$ref": "#/$defs/a"}) | {"maxItems": 2, "$defs": {"a": {"enum": [1, "a", None]}}},
    {"oneOf": [record(kind={"const": "a"}), record(kind={"const": "b"}, n=INTEGER)]},
    {"allOf": [{"type": ["integer", "null"]}, {"anyOf": [{"maximum": 3}, {"multipleOf": 5}]}]},
    {"type": "object", "additionalProperties": INTEGER, "propertyNames": {"enum": ["a", "b"]}},
]
WORDS = ["#", "not", "prefixItems", "minItems", "minProperties", "patternProperties", "uniqueItems"]


@cases(0.5)
@given(edited(*SCHEMAS, words=WORDS))
def test_a_schema_is_refused_or_its_grammar_allows_only_what_it_does(schema):
    with refused_only_with(InvalidRequest):
        enforceable_schema("schema", json.dumps(schema), strict=False)
        enforced = enforceable_schema("schema", json.dumps(schema))
        grammar = json.dumps({"grammars": [{"json_schema": with_options(enforced.schema)}]})
        matcher = new_matcher(BYTES, grammar)  # a request's own trial reports its error
        is_valid = Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid(schema)
        # No grammar writes a \u escape, so a pattern that needs one fails its request in mid-reply.
        needs_escape = re.search(r'"pattern.*\\u00[017]', json.dumps(schema))
        if is_valid and not (enforced.dropped or needs_escape or matcher.is_error()):
            for text in walks(matcher, 2):
                Draft202012Validator(schema).validate(json.loads(text))
