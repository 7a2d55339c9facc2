"""The grammars are walked with llguidance, and what they allow is read back by the parser."""

import json
from functools import cache

import jsonschema
import numpy as np
import pytest

from octavo_core.api.checks import aliased
from octavo_core.api.events import ToolCall
from octavo_core.errors import InvalidRequest
from octavo_core.frontend.input_processor import needs_grammar, prepare
from octavo_core.structured.grammar import grammar_tokenizer, new_matcher
from octavo_core.text.tokenizer import Tokenizer
from router.api.endpoint import Caller
from router.openai.chat import chat_job
from router.openai.requests import ChatRequest
from tests.support.chat_families import WIDE_VOCAB_SIZE, family_bundle
from tests.support.fake_engine import EOS, fake_spec
from tests.support.openai_api import CLOCK_TOOL, WEATHER_TOOL, user

MODEL_SPEC = fake_spec(vocab_size=WIDE_VOCAB_SIZE).model
PATH_SCHEMA = {
    "type": "object",
    "properties": {"to": {"$ref": "#/$defs/place"}},
    "required": ["to"],
    "additionalProperties": False,
    "$defs": {"place": {"type": "integer", "minimum": 0, "maximum": 9}},
}
WALK_TOOL = {"type": "function", "function": {"name": "walk", "parameters": PATH_SCHEMA}}
TOOLS = [WEATHER_TOOL, CLOCK_TOOL, WALK_TOOL]
SCHEMAS = {
    "weather": WEATHER_TOOL["function"]["parameters"],
    "clock": {"const": {}},
    "walk": PATH_SCHEMA,
}
STRICT = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]

# How each family writes a call of `weather`, around its arguments.
NATIVE = {
    "smollm": '<tool_call>\n{"name": "weather", "arguments": %s}\n</tool_call>',
    "qwen": '<tool_call>\n{"name": "weather", "arguments": %s}\n</tool_call>',
    "llama": '<|python_tag|>{"name": "weather", "parameters": %s}',
    "mistral": '[TOOL_CALLS] [{"name": "weather", "arguments": %s}]',
    "new-mistral": "[TOOL_CALLS]weather[ARGS]%s",
    "granite": '<|tool_call|>[{"name": "weather", "arguments": %s}]',
}
GOOD, BAD = '{"city": "Oslo"}', '{"city": "Rome"}'


@cache
def tokenizer_of(family):
    return Tokenizer(family_bundle(family))


class Constrained:
    def __init__(self, family, **fields):
        self.tokenizer = tokenizer = tokenizer_of(family)
        request = ChatRequest.model_validate({"messages": user("Hi"), "tools": TOOLS, **fields})
        job = chat_job(request, Caller())
        with aliased(job.aliases):
            self._prepared = prepare(job.inputs[0], MODEL_SPEC, tokenizer)
        grammar = self._prepared.requests[0].sampling.grammar
        assert needs_grammar(job.inputs[0]) == bool(grammar)
        self._start = new_matcher(
            grammar_tokenizer(tokenizer, MODEL_SPEC.vocab_size, (EOS,)), grammar
        )

    def allows(self, text):
        matcher, ids = self._start.deep_copy(), self.tokenizer.encode(text, False)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    def random_calls(self, seed):
        random, matcher, ids = np.random.default_rng(seed), self._start.deep_copy(), []
        while not matcher.is_stopped():
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            stop = EOS in allowed and random.random() < 0.5
            ids.append(EOS if stop else int(random.choice(allowed)))
            assert matcher.consume_token(ids[-1])
        text = self.tokenizer.decode([each for each in ids if each != EOS])
        calls = self._prepared.new_parser().feed(text, last=True)
        assert calls and all(isinstance(call, ToolCall) and call.complete for call in calls), text
        for call in calls:
            jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])
        return [call.name for call in calls]


@pytest.mark.parametrize("family", [*NATIVE, "xml"])
def test_all_that_a_forced_grammar_allows_parses_as_valid_calls(family):
    base = {"chat_template_kwargs": {"enable_thinking": False}}
    required = Constrained(family, tool_choice="required", **base)
    replies = [required.random_calls(seed) for seed in range(12)]
    assert {name for names in replies for name in names} == set(SCHEMAS)
    assert max(map(len, replies)) > 1

    single = Constrained(family, tool_choice="required", parallel_tool_calls=False, **base)
    assert all(len(single.random_calls(seed)) == 1 for seed in range(6))
    named = Constrained(family, tool_choice=WALK_TOOL, **base)
    assert all(named.random_calls(seed) == ["walk"] for seed in range(6))


@pytest.mark.parametrize("family", NATIVE)
def test_forced_calls_are_in_the_models_own_format(family):
    required = Constrained(family, tool_choice="required")
    assert required.allows(NATIVE[family] % GOOD)
    assert not required.allows(NATIVE[family] % BAD)
    assert not required.allows("Sunny.")


@pytest.mark.parametrize("family", NATIVE)
def test_strict_tools_bind_the_calls_and_leave_text_free(family):
    strict = Constrained(family, tools=STRICT)
    for lead in ("", "Let me look.\n"):
        assert strict.allows(lead + NATIVE[family] % GOOD)
        assert not strict.allows(lead + NATIVE[family] % BAD)
    for text in ("Sunny, <b>22</b>.\n", '{"sky": "blue"}', "[a link](to)"):
        assert strict.allows(text)


def test_strict_tools_also_bind_a_call_without_a_marker():
    strict = Constrained("llama", tools=STRICT)
    assert strict.allows(f'{{"name": "weather", "parameters": {GOOD}}}')
    assert not strict.allows(f'{{"name": "weather", "parameters": {BAD}}}')


@pytest.mark.parametrize("family", NATIVE)
def test_response_format_beside_tools_allows_either(family):
    either = Constrained(family, response_format={"type": "json_object"})
    assert either.allows(NATIVE[family] % GOOD)
    assert either.allows('{"name": "Ada"}')
    assert not either.allows("Sunny.")


def test_response_format_beside_tools_allows_the_call_without_a_marker_that_llama_is_taught():
    answer = {"type": "object", "properties": {"nation": {"type": "string"}}}
    either = Constrained("llama", guided_json=answer | {"additionalProperties": False})
    assert either.allows(f'{{"name": "weather", "parameters": {GOOD}}}')
    assert either.allows('{"nation": "Chad"}')
    assert not either.allows('{"name": "Ada"}')


def test_forced_call_may_have_an_id_where_the_model_has_a_token_for_one():
    required = Constrained("new-mistral", tool_choice="required")
    assert required.allows(f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{GOOD}")


def test_grammar_starts_after_the_reasoning():
    call = NATIVE["qwen"] % GOOD
    assert Constrained("qwen", tool_choice="required").allows(f"<think>Hm.</think>\n\n{call}")
    opened = Constrained("r1", tool_choice="required")
    assert opened.allows(f"Hm.</think>\n\n{call}")
    assert not opened.allows(call)


@pytest.mark.parametrize(
    ("family", "fields", "field"),
    [
        ("xml", {}, "tool_choice"),
        ("qwen", {"guided_regex": "a+"}, "guided_regex"),
        ("qwen", {"tool_choice": {"function": {"name": "nap"}}}, "tool_choice"),
        ("qwen", {"tools": [], "tool_choice": "required"}, "tool_choice"),
    ],
)
def test_tools_that_could_not_take_effect_are_refused(family, fields, field):
    with pytest.raises(InvalidRequest) as refusal:
        Constrained(family, **fields)
    assert refusal.value.field == field


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"tool_choice": "required", "ignore_eos": True}, "cannot be combined with tools$"),
        ({"guided_json": {"type": "nope"}}, "^guided_json: "),
        ({"guided_json": {"type": "integer", "enum": ["a"]}}, "^tools or guided_json: "),
    ],
)
def test_fault_in_a_grammar_made_for_tools_is_blamed_on_what_the_client_sent(fields, field):
    with pytest.raises(InvalidRequest, match=field):
        Constrained("qwen", **fields)
