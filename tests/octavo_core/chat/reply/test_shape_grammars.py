"""In every shape, the grammars admit what the template writes, and all they admit is read back."""

import jsonschema
import pytest

from octavo_core.api.call import NamedTool
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.errors import InvalidRequest
from tests.support.grammar_walk import admits, start_of, walked_replies
from tests.support.reply_shapes import (
    SHAPES,
    fake_tokenizer,
    read,
    rendered_reply,
    reply_processor,
    tool,
)


def closed(required=(), **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


NODE = closed(["label"], label={"type": "string"}, more={"$ref": "#/$defs/node"})
SCHEMAS = {
    "say": closed(
        ["text"],
        n={"type": "integer", "minimum": 0, "maximum": 99},
        note={"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        on={"type": "boolean"},
        text={"type": "string", "minLength": 2},
        unit={"enum": ["", "it's", "7"]},
    ),
    "say_more": closed(
        day={"type": "string", "format": "date"},
        either={"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 50}]},
        node={"$ref": "#/$defs/node"},
        tags={"type": "array", "items": {"type": "string"}},
    )
    | {"$defs": {"node": NODE}},
    "rest": closed(),
}
FREE = SamplingParams()
TOOLS = [tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]
GOOD = [("say", {"n": 7, "on": True, "text": "a < b\n", "unit": "7"}), ("rest", {})]
BAD = [{"n": 100, "text": "ab"}, {"n": 1}, {"text": "a"}, {"text": "ab", "unit": "m"}]


@pytest.fixture(params=[(shape, special) for shape in SHAPES for special in (True, False)], ids=str)
def tokenizer(request):
    shape, special = request.param
    return fake_tokenizer(SHAPES[shape], special)


def valid_calls(processor, text):
    _, content, calls = read(processor, [text])
    for name, arguments in calls:
        assert jsonschema.Draft202012Validator(SCHEMAS[name]).is_valid(arguments), text
    return content, [name for name, _ in calls]


def test_all_that_a_forced_grammar_admits_is_read_as_valid_calls(tokenizer):
    required = reply_processor(tokenizer, TOOLS, tool_choice="required")
    for text in walked_replies(required, tokenizer, FREE, 10):
        content, names = valid_calls(required, text)
        assert names and not content, text
    named = reply_processor(tokenizer, TOOLS, tool_choice=NamedTool("say_more"))
    for text in walked_replies(named, tokenizer, FREE, 3):
        assert valid_calls(named, text) == ("", ["say_more"]), text


def test_no_call_escapes_the_grammar_of_strict_tools(tokenizer):
    strict = reply_processor(tokenizer, TOOLS)
    for text in walked_replies(strict, tokenizer, FREE, 8):
        valid_calls(strict, text)
    # In some shapes no walk begins a call by itself.
    begun = rendered_reply(tokenizer, calls=GOOD).partition("7")[0]
    for text in walked_replies(strict, tokenizer, FREE, 3, prefix=begun):
        assert valid_calls(strict, text)[1], text


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_grammar_admits_the_templates_own_calls_if_they_are_valid(tokenizer, choice):
    start = start_of(reply_processor(tokenizer, TOOLS, tool_choice=choice), tokenizer, FREE)
    for reasoning in ("", "Hm."):
        assert admits(start, tokenizer, rendered_reply(tokenizer, reasoning, "", GOOD))
        text = rendered_reply(tokenizer, reasoning, "Sunny <b>, [1] to=x.")
        assert admits(start, tokenizer, text) == (choice == "auto")
    for arguments in BAD:
        assert not admits(start, tokenizer, rendered_reply(tokenizer, calls=[("say", arguments)]))


@pytest.mark.parametrize("shape", [each for each in SHAPES if "bare" not in each])
def test_strict_call_may_follow_text(shape):
    tokenizer = fake_tokenizer(SHAPES[shape])
    start = start_of(reply_processor(tokenizer, TOOLS), tokenizer, FREE)
    assert admits(start, tokenizer, rendered_reply(tokenizer, "", "On it.", GOOD))
    assert not admits(start, tokenizer, rendered_reply(tokenizer, "", "On it.", [("say", {})]))


def test_response_format_beside_tools_admits_a_call_or_the_answer(tokenizer):
    params = SamplingParams(json_schema=closed(["nation"], nation={"type": "string"}))
    start = start_of(reply_processor(tokenizer, TOOLS, is_structured=True), tokenizer, params)
    assert admits(start, tokenizer, rendered_reply(tokenizer, "Hm.", "", GOOD[:1]))
    assert admits(start, tokenizer, rendered_reply(tokenizer, "Hm.", '{"nation": "Chad"}'))
    assert not admits(start, tokenizer, rendered_reply(tokenizer, "Hm.", '{"nation": 1}'))


def test_what_keyed_arguments_cannot_be_held_to_is_named_or_under_strict_refused():
    tokenizer, schema = fake_tokenizer(SHAPES["parameters"]), SCHEMAS["say"] | {"maxProperties": 2}
    loose = reply_processor(tokenizer, [tool("say", schema)], tool_choice="required")
    assert loose.tool_grammar(FREE).dropped == ("tools[0].parameters.maxProperties",)
    with pytest.raises(InvalidRequest, match=r"^tools\[0\].parameters.maxProperties: .*tool say"):
        reply_processor(tokenizer, [tool("say", schema, strict=True)]).tool_grammar(FREE)


def test_references_cannot_make_the_rules_of_keyed_arguments_huge_or_deep():
    tokenizer = fake_tokenizer(SHAPES["braces"])
    chain = {f"d{n}": closed(x={"$ref": f"#/$defs/d{n + 1}"}) for n in range(300)}
    deep = closed(x={"$ref": "#/$defs/d0"}) | {"$defs": chain | {"d300": {"type": "null"}}}
    assert reply_processor(tokenizer, [tool("f", deep, strict=True)]).tool_grammar(FREE)

    big = {"type": "string", "pattern": "a" * 100_000}
    lists = {f"p{n}": {"items": {"$ref": "#/$defs/big"}, "maxItems": n + 1} for n in range(200)}
    wide = closed(**lists) | {"$defs": {"big": big}}
    with pytest.raises(InvalidRequest, match=r"^tools: their grammar would take more than"):
        reply_processor(tokenizer, [tool("f", wide, strict=True)]).tool_grammar(FREE)


@pytest.mark.parametrize("shape", ["json", "parameters"])
def test_unenforceable_keyword_fails_a_request_only_if_its_tool_is_strict(shape):
    schema = closed(tags={"type": "array", "items": {"type": "string"}, "uniqueItems": True})
    tokenizer = fake_tokenizer(SHAPES[shape])
    loose = reply_processor(tokenizer, [tool("tag", schema)], tool_choice="required")
    assert loose.tool_grammar(FREE).dropped == ("tools[0].parameters.properties.tags.uniqueItems",)
    with pytest.raises(InvalidRequest, match=r"tags.uniqueItems.*tool tag"):
        reply_processor(tokenizer, [tool("tag", schema, strict=True)]).tool_grammar(FREE)


@pytest.mark.parametrize("shape", ["parameters", "wrapped", "tree", "braces", "bare python"])
def test_string_with_a_large_bound_can_be_ended(shape):
    tokenizer = fake_tokenizer(SHAPES[shape], False)
    tools = [tool("f", closed(["x"], x={"type": "string", "maxLength": 10**6}), strict=True)]
    matcher = start_of(reply_processor(tokenizer, tools, tool_choice="required"), tokenizer, FREE)
    for token in tokenizer.encode(rendered_reply(tokenizer, calls=[("f", {"x": "<</a <q </p"})])):
        matcher.compute_bitmask()
        assert matcher.consume_token(token), matcher.get_error()
    assert matcher.is_accepting()
