import math
from contextlib import suppress
from dataclasses import fields, replace

import grpc
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo_core import errors
from octavo_core.api.call import Chat, Delta, GenerateInput, Receipt, TokenLogprob, Usage
from octavo_core.api.events import Content, Reasoning, ToolCall
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.chat.validation import validate_chat
from octavo_core.frontend import grpc_codec
from octavo_core.frontend.input_processor import prepare
from octavo_core.pb import inference_pb2 as pb
from tests.support.texts import MODEL_SPEC, smollm

EVERYTHING = SamplingParams(
    max_tokens=9,
    min_tokens=0,
    temperature=0.0,
    top_p=0.5,
    top_k=0,
    min_p=0.1,
    seed=0,
    n=2,
    stop=["a", "b"],
    stop_token_ids=[4],
    ignore_eos=False,
    include_stop_str_in_output=True,
    skip_special_tokens=False,
    presence_penalty=0.1,
    frequency_penalty=0.2,
    repetition_penalty=1.1,
    logit_bias={3: -1.5},
    allowed_token_ids=[5, 6],
    bad_words=["c"],
    logprob_token_ids=[6, 5],
    logprobs=0,
    prompt_logprobs=0,
)
FUNCTION = {"name": "f", "arguments": {"city": "Zürich"}}
CHAT = Chat(
    [
        {"role": "user", "content": "hi", "name": "me"},
        {
            "role": "assistant",
            "tool_calls": [{"id": "1", "type": "function", "function": FUNCTION}],
        },
        {"role": "assistant", "content": "Let me see.", "reasoning_content": "Hm."},
        {"role": "tool", "content": "sunny", "tool_call_id": "1"},
    ],
    [{"type": "function", "function": {"name": "f"}}],
    {"enable_thinking": False},
    add_generation_prompt=False,
    continue_final_message=True,
)


def sent(call):
    data = grpc_codec.encode_input(call).SerializeToString()
    return grpc_codec.decode_input(pb.GenerateRequest.FromString(data))


def test_sampling_has_the_same_fields_in_python_and_in_the_proto():
    assert {field.name for field in fields(SamplingParams)} == set(
        pb.Sampling.DESCRIPTOR.fields_by_name
    )


@pytest.mark.parametrize("prompt", ["hi", "", [0, 5]])
@pytest.mark.parametrize(
    "params", [SamplingParams(), EVERYTHING, SamplingParams(choice=["a"]), SamplingParams(regex="")]
)
def test_call_arrives_as_it_was_sent_and_zero_is_not_unset(prompt, params):
    call = GenerateInput(
        prompt=prompt, params=params, model="m", priority=-1, cache_salt="s", request_id="r"
    )
    assert sent(call) == call


def test_chat_arrives_as_it_was_sent():
    assert validate_chat(sent(GenerateInput(prompt=CHAT)).prompt) == validate_chat(CHAT)


def test_message_key_that_the_proto_lacks_is_not_dropped_in_silence():
    with pytest.raises(errors.InvalidRequest, match="may hold only role, content"):
        grpc_codec.encode_input(GenerateInput(prompt=Chat([{"role": "user", "contents": "hi"}])))


def test_chat_from_a_stock_client_gets_the_generation_prompt():
    request = pb.GenerateRequest(chat={"messages": [{"role": "user"}]})
    assert grpc_codec.decode_prompt(request).add_generation_prompt


@pytest.mark.parametrize(
    ("field", "options"),
    [
        ("max_tokens", {"max_tokens": 2**31}),
        ("temperature", {"temperature": "hot"}),
        ("stop", {"stop": "\ud800"}),
        ("choice", {"choice": "abc"}),
        ("json_schema", {"json_schema": {"enum": {1}}}),
        ("regex", {"json_schema": {}, "regex": "a"}),
    ],
)
def test_value_that_the_proto_cannot_hold_is_refused_by_name(field, options):
    with pytest.raises(errors.InvalidRequest) as caught:
        grpc_codec.encode_input(GenerateInput(prompt="hi", params=SamplingParams(**options)))
    assert caught.value.field == field


@pytest.mark.parametrize(
    ("field", "request_"),
    [
        ("prompt", {}),
        ("tools[0]", {"chat": {"tools": ["{"]}}),
        ("tools[0]", {"chat": {"tools": ["[" * 100_000]}}),
        ("template_kwargs", {"chat": {"template_kwargs": "9" * 5000}}),
        ("model", {"prompt": "hi", "model": "m" * 2000}),
    ],
)
def test_malformed_request_is_refused_by_name(field, request_):
    with pytest.raises(errors.InvalidRequest) as caught:
        grpc_codec.decode_input(pb.GenerateRequest(**request_))
    assert caught.value.field == field


@settings(max_examples=300)
@given(st.sampled_from(["hi", [1, 2], replace(CHAT, tools=())]), st.data())
def test_damaged_request_is_refused_or_is_sound(prompt, data):
    damaged = bytearray(
        grpc_codec.encode_input(GenerateInput(prompt=prompt, params=EVERYTHING)).SerializeToString()
    )
    for _ in range(data.draw(st.integers(1, 3))):
        damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    with suppress(DecodeError, errors.InvalidRequest):
        call = grpc_codec.decode_input(pb.GenerateRequest.FromString(bytes(damaged)))
        [request, *_] = prepare(call, MODEL_SPEC, smollm()).requests
        assert 0 <= request.prompt.min() <= request.prompt.max() < MODEL_SPEC.vocab_size
        assert math.isfinite(request.sampling.temperature)


@pytest.mark.parametrize("stop_reason", [None, "end", 0])
def test_delta_arrives_as_it_was_sent(stop_reason):
    entry = TokenLogprob(1, "a", -math.inf, (TokenLogprob(2, "b", -0.5),))
    receipt = Receipt(
        **{field.name: field.type(n) for n, field in enumerate(fields(Receipt), start=1)}
    )
    middle = Delta(index=1, text="a", token_ids=[1], logprobs=[entry], prompt_logprobs=[entry])
    last = replace(
        middle, finish_reason="stop", stop_reason=stop_reason, usage=Usage(1, 2, 0), receipt=receipt
    )
    calls = [ToolCall(0, "", "", "}", True), ToolCall(1, "id", "f", "{", False)]
    parsed = replace(middle, events=[Reasoning("a"), Content("b"), *calls])
    for delta in (middle, last, parsed, replace(middle, events=[])):
        assert grpc_codec.decode_delta(grpc_codec.encode_delta(delta)) == delta


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (errors.InvalidRequest("n", "bad: very"), "INVALID_ARGUMENT"),
        (errors.ContextTooLong("prompt", "long"), "INVALID_ARGUMENT"),
        (errors.ModelNotFound("none"), "NOT_FOUND"),
        (errors.Unauthenticated("who"), "UNAUTHENTICATED"),
        (errors.Overloaded("full"), "RESOURCE_EXHAUSTED"),
        (errors.Unavailable("gone"), "UNAVAILABLE"),
        (errors.RequestFailed("broke"), "INTERNAL"),
    ],
)
def test_error_has_its_status_and_comes_back_as_itself(error, code):
    status = grpc_codec.status_of(error)
    assert status[0] is grpc.StatusCode[code]
    back = grpc_codec.error_of(*status)
    assert (type(back), back.args) == (type(error), error.args)


def test_long_error_is_cut_to_what_grpc_will_carry():
    _, details, _ = grpc_codec.status_of(errors.RequestFailed("🙂" * 100_000))
    assert 3 * len(details.encode()) < 8000  # each byte may be percent-encoded
