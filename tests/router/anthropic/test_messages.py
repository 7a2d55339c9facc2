"""/v1/messages by hand. tests/clients puts the anthropic SDK through the same replies."""

import json

import httpx2
import pytest

from tests.support.fake_engine import script
from tests.support.http_apis import (
    CITY,
    CONTEXT,
    FAILING_TOKEN,
    FULL_REPLY,
    ignored_fields,
    named_events,
)
from tests.support.openai_api import CLOCK_TOOL, WEATHER_TOOL, user
from tests.support.texts import smollm

WEATHER = WEATHER_TOOL["function"]
TOOLS = [
    {
        "name": "weather",
        "description": WEATHER["description"],
        "input_schema": WEATHER["parameters"],
    },
    CLOCK_TOOL["function"],
]
DELTAS = {"text_delta": "text", "thinking_delta": "thinking", "signature_delta": "signature"}


def post(api, route="", **body):
    return api.post(f"/v1/messages{route}", json={"model": "qwen", "messages": user("Hi")} | body)


def accumulate(events):
    start, *middle, ending, stop = (each for each in events if each["type"] != "ping")
    kinds = (start["type"], ending["type"], stop["type"])
    assert kinds == ("message_start", "message_delta", "message_stop")
    blocks, block = [], None
    for event in middle:
        assert event["index"] == len(blocks)
        if event["type"] == "content_block_start":
            block, written = event["content_block"], ""
        elif event["type"] == "content_block_stop":
            blocks.append(block | {"input": json.loads(written)} if written else block)
        elif key := DELTAS.get(event["delta"]["type"]):
            block[key] += event["delta"][key]
        else:
            written += event["delta"]["partial_json"]
    return start["message"] | ending["delta"] | {"content": blocks, "usage": ending["usage"]}


def prompt_tokens(reply):
    return reply["usage"]["input_tokens"] + reply["usage"]["cache_read_input_tokens"]


def blocks_of(reply):
    """Without what is random."""
    return [{k: v for k, v in b.items() if k not in ("id", "signature")} for b in reply["content"]]


def both_ways(api, said, **body):
    def view(reply):
        counts = prompt_tokens(reply), reply["usage"]["output_tokens"]
        return blocks_of(reply), reply["stop_reason"], reply["stop_sequence"], counts

    body = {"messages": user(script(said)), "max_tokens": 200} | body
    reply = post(api, **body).json()
    assert view(accumulate(named_events(post(api, stream=True, **body)))) == view(reply)
    return reply


def test_thinking_text_and_calls_are_blocks_in_order(api):
    reply = both_ways(api, FULL_REPLY, tools=TOOLS)
    assert blocks_of(reply) == [
        {"type": "thinking", "thinking": "Hm \u2028 é."},
        {"type": "text", "text": "On it."},
        {"type": "tool_use", "name": "weather", "input": json.loads(CITY)},
        {"type": "tool_use", "name": "clock", "input": {}},
    ]
    assert reply["stop_reason"] == "tool_use"


def test_reply_cut_off_anywhere_is_valid_and_can_be_sent_back(api):
    last_kinds = set()
    for count in range(1, 44, 3):
        reply = both_ways(api, FULL_REPLY, tools=TOOLS, max_tokens=count)
        assert reply["stop_reason"] == "max_tokens"
        last_kinds.add(reply["content"][-1]["type"])
        history = [*user("Hi"), {"role": "assistant", "content": reply["content"]}, *user("Go on.")]
        assert ignored_fields(post(api, messages=history, tools=TOOLS, max_tokens=1)) == []
    assert last_kinds == {"thinking", "text", "tool_use"}


@pytest.mark.parametrize("arguments", ['{"city": Oslo}', '{"city": 1e999}'])
def test_input_that_is_not_json_is_kept_as_text(api, arguments):
    said = f'<tool_call>{{"name": "weather", "arguments": {arguments}}}</tool_call>'
    [block] = both_ways(api, said, tools=TOOLS)["content"]
    assert block["input"] == {"INVALID_JSON": arguments}


def test_input_streams_as_the_model_writes_it_only_for_a_tool_that_asks(api):
    written = CITY.replace(": ", ":")  # input that waits to be read is written anew
    messages = user(script(FULL_REPLY.replace(CITY, written)))

    def pieces(**more):
        tools = [TOOLS[0] | more, TOOLS[1]]
        events = named_events(post(api, messages=messages, tools=tools, stream=True))
        return [e["delta"]["partial_json"] for e in events if e.get("index") == 2 and "delta" in e]

    assert pieces() == [CITY]
    assert "".join(pieces(eager_input_streaming=True)) == written


def test_stop_reasons(api):
    def ending(said, **body):
        reply = both_ways(api, said, **body)
        return reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]

    assert ending("a b c") == ("a b c", "end_turn", None)
    assert ending("") == ("", "end_turn", None)
    assert ending("a b c", stop_sequences=["x", " b"]) == ("a", "stop_sequence", " b")


def test_max_tokens_past_the_context_is_lowered(api):
    reply = accumulate(named_events(post(api, max_tokens=64_000, stream=True)))
    assert reply["stop_reason"] == "model_context_window_exceeded"
    assert prompt_tokens(reply) + reply["usage"]["output_tokens"] == CONTEXT


def test_conversation_has_the_prompt_of_the_same_chat(api):
    call = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "No signal", "is_error": True}
    thanks = {"type": "text", "text": "Try again.", "cache_control": {"type": "ephemeral"}}
    body = {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            *user("Weather?"),
            {"role": "assistant", "content": [{"type": "text", "text": "On it."}, call]},
            *user([result, thanks]),
        ],
        "tools": TOOLS,
    }
    made = {"id": "c1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        *user("Weather?"),
        {"role": "assistant", "content": "On it.", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "c1", "content": "Error:\nNo signal"},
        *user("Try again."),
    ]
    chat = {"model": "qwen", "messages": messages, "tools": [WEATHER_TOOL, CLOCK_TOOL]}
    usage = api.post("/v1/chat/completions", json=chat | {"max_tokens": 1}).json()["usage"]
    reply = post(api, max_tokens=1, **body).json()
    counted = post(api, "/count_tokens", **body).json()
    assert counted == {"input_tokens": usage["prompt_tokens"]}
    assert prompt_tokens(reply) == usage["prompt_tokens"]
    assert reply["usage"]["input_tokens"] <= 16  # the rest was cached, so it is the same tokens


def test_last_message_of_the_assistant_is_continued(api):
    def count(*more):
        messages = [*user("Hi"), *({"role": "assistant", "content": text} for text in more)]
        return post(api, "/count_tokens", model="smollm", messages=messages).json()["input_tokens"]

    assert count("It is") - 2 == count() == count("")


def test_message_of_no_blocks_is_an_empty_turn(api):
    def count(last):
        messages = [*user("Hi"), {"role": "assistant", "content": "Yes?"}, *user(last)]
        return post(api, "/count_tokens", messages=messages).json()["input_tokens"]

    assert count([]) == count("")


def test_thinking_can_be_turned_off_or_hidden(api):
    def count(kind):
        return post(api, "/count_tokens", thinking={"type": kind}).json()["input_tokens"]

    assert count("disabled") > count("adaptive")  # the template writes an empty thought
    hidden = {"type": "adaptive", "display": "omitted"}
    reply = both_ways(api, "<think>Hm.</think>Yes.", thinking=hidden)
    assert blocks_of(reply) == [{"type": "text", "text": "Yes."}]
    assert reply["usage"]["output_tokens_details"]["thinking_tokens"] > 0


def test_what_has_no_effect_is_named_as_the_client_wrote_it(api):
    opaque = {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "AAAA"}]}
    response = post(
        api,
        model="smollm",
        max_tokens=1,
        messages=[*user("Hi"), opaque, *user("Well?")],
        thinking={"type": "enabled", "budget_tokens": 2000},
        metadata={"user_id": "u"},
    )
    named = ["messages[1].content[0].data", "thinking.budget_tokens", "thinking"]
    assert ignored_fields(response) == named


def error_of(response):
    assert response.json()["type"] == "error" and response.headers["request-id"]
    return response.status_code, *response.json()["error"].values()


@pytest.mark.parametrize("route", ["", "/count_tokens"])
@pytest.mark.parametrize(
    ("body", "start"),
    [
        ({"messages": user([{"type": "document"}])}, "messages[0].content[0].type: documents are"),
        ({"messages": user([{"type": "thinking", "thinking": "a"}])}, "messages[0].content[0]: "),
        ({"tools": [{"type": "bash_20250124"}]}, "tools[0].type: 'bash_20250124' is not"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice.name: is required"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers: is not supported"),
        ({"chat_template_kwargs": {"tools": 1}}, "chat_template_kwargs: "),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(api, route, body, start):
    status, kind, message = error_of(post(api, route, **body))
    assert (status, kind) == (400, "invalid_request_error")
    assert message.startswith(start)


def test_every_error_has_the_shape_of_this_api(api):
    assert error_of(post(api, model="other"))[:2] == (404, "not_found_error")
    assert error_of(post(api, "/batches"))[:2] == (404, "not_found_error")
    assert "prompt is too long" in error_of(post(api, messages=user("word " * CONTEXT)))[2]
    failing = user(smollm().decode([FAILING_TOKEN]))
    assert error_of(post(api, messages=failing))[:2] == (500, "api_error")
    stranger = httpx2.post(api.base_url.join("/v1/messages"), headers={"x-api-key": "wrong"})
    assert error_of(stranger)[:2] == (401, "authentication_error")
