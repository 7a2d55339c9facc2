"""Whatever JSON a client sends is either understood or refused by name."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import to_json

from octavo_core.api import json_size, limits
from octavo_core.api.call import TokenLogprob
from octavo_core.api.checks import aliased
from octavo_core.chat.validation import validate_chat
from octavo_core.errors import InvalidRequest
from octavo_core.frontend.input_processor import prepare
from router.api.endpoint import Caller
from router.http.body import parse_object, validate
from router.http.endpoints import ENDPOINTS, error_response
from router.openai.logprobs import LogprobColumns, TokenFormatter, chat_logprobs, ranked_logprobs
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


@given(st.lists(st.text('\\"[{,a', max_size=6), max_size=6), st.integers(1, 9))
def test_body_is_measured_exactly_before_it_is_parsed_whatever_its_strings_hold(texts, piece):
    sent = json.dumps({"texts": texts}).encode() + b" " * 10
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_size, "_SCAN_BYTES", piece)
        patch.setattr(limits, "MAX_BODY_PARTS", len(texts) + 3)
        assert parse_object(sent) == {"texts": texts}
        patch.setattr(limits, "MAX_BODY_PARTS", len(texts) + 2)
        patch.setattr(json, "loads", None)
        with pytest.raises(InvalidRequest, match="holds more than"):
            parse_object(sent)


@given(st.lists(st.text('\\"u0\x01aé🙂', max_size=8), max_size=6), st.integers(1, 9), st.booleans())
def test_only_ascii_strings_may_take_a_body_past_32_mib(texts, piece, escaped):
    sent = json.dumps(texts, ensure_ascii=escaped, separators=(",", ":")).encode()
    wide = "".join(each for each in texts if not each.isascii())
    size = len("[]") + max(0, len(texts) - 1)
    size += len(wide.encode("utf-16-le")) // 2 if escaped else len(wide.encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_size, "_SCAN_BYTES", piece)
        patch.setattr(limits, "MAX_BODY_PARTS", len(texts) + 1)
        patch.setattr(limits, "MAX_PLAIN_REQUEST_BYTES", size)
        json_size.check_json_size("body", sent)
        patch.setattr(limits, "MAX_PLAIN_REQUEST_BYTES", size - 1)
        with pytest.raises(InvalidRequest, match="outside its ASCII strings"):
            json_size.check_json_size("body", sent)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_large_body_is_read_as_a_small_one_is(encoding):
    document = {"é🙂": ['\\"\n\x00', 10**30, -0.1, 1e-320, None, True, {}]}
    text = json.dumps(document, ensure_ascii=False).ljust(9 << 20)
    assert parse_object(text.encode(encoding)) == document
    for fault in ("NaN", "1e999", '"\\ud800"', "[" * 70 + "1" + "]" * 70, "9" * 5000, "tru"):
        with pytest.raises(InvalidRequest):
            parse_object(text.replace("true", fault).encode(encoding))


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


def test_worse_token_with_the_same_text_does_not_overwrite_the_better():
    formatter = TokenFormatter(smollm(), as_ids=False)
    better, worse = [each for each in range(300) if formatter.text(each) == "\ufffd"][:2]
    columns = LogprobColumns(1, formatter)
    columns.add([TokenLogprob(worse, "", -3.0, (TokenLogprob(better, "", -0.5),))])
    written = json.loads(to_json(columns.take()))
    assert (written["token_logprobs"], written["top_logprobs"]) == ([-3.0], [{"\ufffd": -0.5}])


def test_logprob_of_minus_infinity_is_still_a_json_number():
    impossible = TokenLogprob(5, "", float("-inf"), (TokenLogprob(6, "", float("-inf")),))
    formatter = TokenFormatter(None, as_ids=True)
    columns = LogprobColumns(1, formatter)
    columns.add([impossible])
    layouts = (
        columns.take(),
        chat_logprobs([impossible], 1, formatter),
        ranked_logprobs([impossible], 1),
    )
    for layout in layouts:
        assert "-9999" in json.dumps(json.loads(to_json(layout)), allow_nan=False)
