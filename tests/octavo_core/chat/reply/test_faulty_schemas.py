"""A tool whose schema says too little, or too much, can still be called."""

import pytest
from llguidance import LLMatcher

from octavo_core.api.call import Chat, GenerateInput
from octavo_core.api.private_cache import PrivateCache
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.errors import InvalidRequest
from octavo_core.frontend.input_processor import prepare
from octavo_core.structured import sandbox
from octavo_core.structured.grammar import grammar_tokenizer, new_matcher
from tests.support.fake_engine import fake_spec
from tests.support.grammar_walk import admits
from tests.support.reply_shapes import QUESTION, SHAPES, fake_tokenizer, read, rendered_reply, tool

MODEL_SPEC = fake_spec(vocab_size=320).model
STRING = {"type": "string"}


def one(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


# A schema, and arguments that a model should be able to write under it.
SOUND = {
    "any list": (one({"type": "array"}), {"a": [1, 2]}),
    "any object": (one({"type": "object"}), {"a": {"b": 1}}),
    "any arguments": ({"type": "object"}, {"a": 1}),
    "no limit": (one(STRING | {"maxLength": 2**63 - 1}), {"a": "x"}),
}
FAULTY = {
    "enum": (one({"type": "integer", "enum": ["1"]}), {"a": 1}),
    "const": (one(STRING | {"const": 1}), {"a": "1"}),
    "minLength": (one(STRING | {"minLength": 5, "maxLength": 2}), {"a": "x"}),
    "minimum": (one({"type": "number", "minimum": 5e-324}), {"a": 0.5}),
    "multipleOf": (one({"type": "number", "multipleOf": 1e-30, "maximum": 0.95}), {"a": 0.5}),
}


@pytest.fixture(autouse=True)
def compile_in_this_process(monkeypatch):
    def fault(grammar):
        error = LLMatcher.validate_grammar(grammar)
        return sandbox.brief_error(error) if error else None

    monkeypatch.setattr(sandbox, "_verdicts", PrivateCache(2048))
    monkeypatch.setattr(sandbox, "_run_child", fault)


@pytest.fixture(params=["json", "parameters", "braces"])
def tokenizer(request):
    return fake_tokenizer(SHAPES[request.param])


def required(tokenizer, schema, strict=False):
    chat = Chat(QUESTION, [tool("f", schema, strict)], tool_choice="required")
    given = GenerateInput(prompt=chat, params=SamplingParams(max_tokens=1))
    return prepare(given, MODEL_SPEC, tokenizer)


def can_call(prepared, arguments):
    tokenizer, grammar = prepared.tokenizer, prepared.requests[0].sampling.grammar
    start = new_matcher(grammar_tokenizer(tokenizer, MODEL_SPEC.vocab_size, ()), grammar)
    text = rendered_reply(tokenizer, calls=[("f", arguments)])
    return admits(start, tokenizer, text) and read(prepared, [text])[2] == [("f", arguments)]


@pytest.mark.parametrize("name", SOUND)
def test_schema_that_leaves_a_value_free_is_enforced_whole(tokenizer, name):
    schema, arguments = SOUND[name]
    prepared = required(tokenizer, schema, strict=True)
    assert can_call(prepared, arguments) and not prepared.dropped_keywords


@pytest.mark.parametrize("keyword", FAULTY)
def test_keyword_that_fails_the_grammar_is_dropped_or_under_strict_named(tokenizer, keyword):
    schema, arguments = FAULTY[keyword]
    prepared = required(tokenizer, schema)
    assert prepared.dropped_keywords == (f"tools[0].parameters.properties.a.{keyword}",)
    assert can_call(prepared, arguments)
    with pytest.raises(InvalidRequest, match=rf"properties\.a\.{keyword} .*\(tool f\)"):
        required(tokenizer, schema, strict=True)


def test_arguments_of_a_union_keep_their_names_and_types(tokenizer):
    properties = {"a": STRING, "b": {"type": "integer"}}
    schema = {"properties": properties, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    prepared = required(tokenizer, schema)
    assert can_call(prepared, {"a": "x"}) and can_call(prepared, {"b": 1})
    assert not can_call(prepared, {"b": "x"})


def test_arguments_are_an_object_even_if_their_type_is_a_mistake():
    prepared = required(fake_tokenizer(SHAPES["json"]), one(STRING) | {"type": "dict"})
    assert can_call(prepared, {"a": "x"}) and not can_call(prepared, 7)
