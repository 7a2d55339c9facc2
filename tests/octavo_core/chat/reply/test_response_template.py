"""A model's `response_template` is read as transformers' own parser reads it."""

import json

import pytest
from transformers.utils.chat_parsing.response_parser import parse_response

from octavo_core.api.sampling_params import SamplingParams
from tests.octavo_core.chat.reply.response_templates import FIELDS, response_template
from tests.support.grammar_walk import walked_replies
from tests.support.reply_shapes import (
    SHAPES,
    fake_tokenizer,
    random_chunks,
    read,
    rendered_reply,
    reply_processor,
    template,
    tool,
)

PROPERTIES = {"text": {"type": "string"}, "n": {"type": "integer"}, "on": {"type": "boolean"}}
PROPERTIES["list"] = {"type": "array", "items": {"type": "string"}}
TOOLS = [tool(name, {"type": "object", "properties": PROPERTIES}) for name in ("get", "put")]
CALLS = [("get", {"n": 7, "text": 'a "b" < c'}), ("put", {"list": ["x"], "on": True, "text": "1"})]


def model_with(described, shape=None):
    """Its chat template shows neither reasoning nor calls, unless it is that of a shape."""
    source = SHAPES[shape] if shape else template("", text="{{ m.content }}")
    return fake_tokenizer(source, False, (), json.dumps(described))


def as_transformers_reads(text, described):
    tools = [{"function": each["function"]} for each in TOOLS]
    message = parse_response(text, described, prefix="", tools=tools)
    functions = [call["function"] for call in message.get("tool_calls", [])]
    calls = [(each["name"], each["arguments"]) for each in functions]
    return message.get("thinking", ""), message.get("content", ""), calls


@pytest.mark.parametrize("has_chat_template", [False, True])
@pytest.mark.parametrize("shape", FIELDS)
def test_reply_is_read_as_transformers_reads_it(shape, has_chat_template):
    described = response_template(shape)
    processor = reply_processor(model_with(described, shape if has_chat_template else None), TOOLS)
    opened = "<hm>" * (shape == "json list")
    for seed, reply in enumerate([("Hm.", "Yes.", []), ("Hm.", "", CALLS), ("", "Yes.", CALLS)]):
        text = rendered_reply(fake_tokenizer(SHAPES[shape]), *reply)
        expected = as_transformers_reads(opened + text, described)
        assert expected == reply
        text = text if has_chat_template else opened + text
        assert read(processor, random_chunks(text, seed)) == expected


@pytest.mark.parametrize("shape", ["json", "sections", "braces"])
def test_transformers_reads_what_the_grammar_of_a_response_template_admits(shape):
    described = response_template(shape)
    tokenizer, tools = model_with(described), [tool("get", {"properties": {"n": PROPERTIES["n"]}})]
    tools[0]["function"]["parameters"]["additionalProperties"] = False
    processor = reply_processor(tokenizer, tools, tool_choice="required")
    for text in walked_replies(processor, tokenizer, SamplingParams(), 8):
        assert read(processor, [text])[2] == as_transformers_reads(text, described)[2] != []


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"version": 2}, "its version is 2"),
        ({"fields": {"mood": {"open": "<m>"}}}, "no place for its field mood"),
        ({"fields": {"thinking": {"open_pattern": "(?<=a)b"}}}, "is too intricate"),
        ({"fields": {"tool_calls": FIELDS["braces"] | {"content": "kv-lines"}}}, "are kv-lines"),
        ({"fields": 3}, "it is malformed"),
    ],
)
def test_template_that_cannot_be_followed_gives_way_with_a_warning(change, reason, caplog):
    tokenizer = model_with(response_template("braces") | change, "braces")
    text = rendered_reply(tokenizer, "Hm.", "", CALLS)
    assert read(reply_processor(tokenizer, TOOLS), text) == ("Hm.", "", CALLS)
    assert reason in caplog.text
