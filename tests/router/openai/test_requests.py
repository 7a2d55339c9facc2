"""Whatever JSON a client sends is either understood or refused by name."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo_core.api.checks import aliased
from octavo_core.chat.validation import validate_chat
from octavo_core.errors import InvalidRequest
from octavo_core.frontend.input_processor import prepare
from router.api.endpoint import Caller
from router.http.body import parse_object, validate
from router.http.endpoints import ENDPOINTS, error_response
from router.openai.requests import CompletionRequest
from tests.support.fake_engine import fake_spec
from tests.support.openai_api import WEATHER_TOOL, user
from tests.support.texts import smollm

CHAT_API, COMPLETIONS, RESPONSES, MESSAGES = ENDPOINTS

CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
CHAT = {
    "messages": [
        *user([{"type": "text", "text": "Hi"}]),
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
    ],
    "tools": [WEATHER_TOOL],
    "stream_options": {"include_usage": True},
    "response_format": {"type": "text"},
    "logit_bias": {"5": 1},
}
RESPONSE = {
    "input": [
        *user([{"type": "input_text", "text": "Hi"}]),
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "a", **CALL["function"]},
        {"type": "function_call_output", "call_id": "a", "output": "Rain"},
    ],
    "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c"}]}],
    "text": {"format": {"type": "text"}},
}
MESSAGE = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        *user("Hi"),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f"}]},
        *user([{"type": "tool_result", "tool_use_id": "a", "content": "Rain"}]),
    ],
    "tools": [{"name": "f", "input_schema": {"type": "object"}}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "adaptive"},
}
COMPLETION = {"prompt": [[5, 6], [7]], "stop": ["."], "echo": True, "logprobs": 1}

SCALARS = st.one_of(
    st.sampled_from([None, True, 0, 1, -1, 2**31, 10**400, "", "auto", "required", "\ud800"]),
    st.floats(),
    st.text(max_size=4),
)
KEYS = st.sampled_from(["type", "function", "name", "json", "text", "role", "5", "\udfff"])
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


REQUESTS = [(CHAT, CHAT_API), (COMPLETION, COMPLETIONS), (RESPONSE, RESPONSES), (MESSAGE, MESSAGES)]


def inputs_of(document, endpoint=None):
    """The request's inputs, once the core has accepted each."""
    parsed = parse_object(json.dumps(document).encode())
    endpoint = endpoint or (COMPLETIONS if "prompt" in document else CHAT_API)
    job = endpoint.translate(validate(parsed, endpoint.schema), Caller())
    with aliased(job.aliases):
        for each in job.inputs:
            prepare(each, fake_spec().model, smollm())
    return job.inputs


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


@st.composite
def damaged_requests(draw):
    """A good request with one value replaced, at any depth, or with any field added."""
    good, endpoint = draw(st.sampled_from(REQUESTS))
    document, shape = json.loads(json.dumps(good)), endpoint.schema
    fields = [(document, name) for name in (*shape.model_fields, *shape.neutral)]
    spots = [*places(document), *fields]
    container, key = spots[draw(st.integers(0, len(spots) - 1))]
    container[key] = draw(VALUES)
    return document, endpoint


def test_undamaged_requests_are_understood():
    assert [len(inputs_of(*request)) for request in REQUESTS] == [1, 2, 1, 1]


@settings(max_examples=1000)
@given(damaged_requests())
def test_any_request_is_understood_or_refused_with_a_400(damaged):
    try:
        inputs_of(*damaged)
    except InvalidRequest as error:
        response = error_response(error)
        assert response.status_code == 400
        assert json.loads(response.body)["error"]["param"]


@given(st.sets(st.sampled_from(sorted(set(CompletionRequest.model_fields) - set(COMPLETION)))))
def test_null_is_the_same_as_absent(names):
    [plain, _], [nulled, _] = inputs_of(COMPLETION), inputs_of(COMPLETION | dict.fromkeys(names))
    assert (nulled.prompt, nulled.params) == (plain.prompt, plain.params)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_constraint_that_tools_would_override_is_refused(choice):
    with pytest.raises(InvalidRequest, match="guided_regex: cannot be combined with tools"):
        inputs_of(CHAT | {"tool_choice": choice, "guided_regex": "a"})


@pytest.mark.parametrize(
    "said",
    [
        {"thinking": "Hm."},
        {"content": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]},
        {"content": [{"type": "reasoning", "text": "Hm."}, {"type": "redacted_thinking"}]},
    ],
)
def test_earlier_reasoning_is_taken_in_every_clients_form(said):
    [call] = inputs_of({"messages": [*user("Hi"), {"role": "assistant", **said}, *user("So?")]})
    assert validate_chat(call.prompt).messages[1].reasoning == "Hm."


def test_every_sampling_field_reaches_the_input():
    fields = {
        "n": 2,
        "max_tokens": 9,
        "min_tokens": 3,
        "seed": 4,
        "top_k": 5,
        "stop": "x",
        "temperature": 0.1,
        "top_p": 0.2,
        "min_p": 0.3,
        "stop_token_ids": [6],
        "presence_penalty": 0.4,
        "frequency_penalty": 0.5,
        "repetition_penalty": 1.1,
        "ignore_eos": True,
        "logprobs": 7,
        "prompt_logprobs": 8,
    }
    extras = {"prompt": "Hi", "priority": -2, "cache_salt": "s", "logit_bias": {"7": -100}}
    [call] = inputs_of(fields | extras)
    assert {name: getattr(call.params, name) for name in fields} == fields
    assert (call.priority, call.cache_salt, call.params.logit_bias) == (-2, "s", {7: -100})
