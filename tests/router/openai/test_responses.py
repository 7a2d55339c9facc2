"""/v1/responses, judged by the openai SDK's own types and stream accumulator."""

import json

import httpx2
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from octavo_core.errors import Unavailable
from octavo_core.frontend.input_processor import prepare
from router.api.endpoint import Caller
from router.openai.responses.endpoint import responses_job
from router.openai.responses.requests import ResponsesRequest
from tests.support.fake_engine import fake_spec, script
from tests.support.http_apis import (
    CITY,
    CONTEXT,
    FULL_REPLY,
    KEY,
    WEATHER_CALL,
    ignored_fields,
    named_events,
)
from tests.support.openai_api import CLOCK_TOOL, WEATHER_TOOL, sdk, user
from tests.support.texts import smollm

TOOLS = [{"type": "function", **tool["function"]} for tool in (WEATHER_TOOL, CLOCK_TOOL)]
PATCH_TOOL = {"type": "custom", "name": "patch", "description": "Edits a file."}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def client(scripted_routers):
    return sdk(scripted_routers[0], KEY)


def post(api, **body):
    return api.post("/v1/responses", json={"model": "qwen", "input": "Hi"} | body)


def job_of(**body):
    return responses_job(ResponsesRequest.model_validate(body), Caller())


def text_of(item):
    if item["type"] in ("message", "reasoning"):
        return "".join(part["text"] for part in item["content"])
    return item["input" if item["type"] == "custom_tool_call" else "arguments"]


def view(reply):
    items = [(i["type"], i["status"], i.get("name"), text_of(i)) for i in reply["output"]]
    usage = reply["usage"] | {"input_tokens_details": None}
    return reply["status"], reply["incomplete_details"], items, usage


def both_ways(api, **body):
    """The unstreamed reply, once it and every event have been found valid, and the two equal."""
    reply = post(api, **body).json()
    Response.model_validate(reply)
    events = named_events(post(api, stream=True, **body))
    assert [EVENT.validate_python(each).sequence_number for each in events] == [*range(len(events))]
    streamed = events[-1]["response"]
    assert events[-1]["type"] == f"response.{reply['status']}"
    assert view(streamed) == view(reply)
    for index, item in enumerate(streamed["output"]):
        added, *middle, done = (each for each in events if each.get("output_index") == index)
        assert (added["item"]["id"], text_of(added["item"]), done["item"]) == (item["id"], "", item)
        assert {each["item_id"] for each in middle} == {item["id"]}
        assert "".join(each.get("delta", "") for each in middle) == text_of(item)
    return reply


def test_reasoning_text_and_calls_are_items_in_order(api):
    reply = both_ways(api, input=script(FULL_REPLY), tools=TOOLS)
    assert view(reply)[:3] == (
        "completed",
        None,
        [
            ("reasoning", "completed", None, "Hm \u2028 é."),
            ("message", "completed", None, "On it."),
            ("function_call", "completed", "weather", CITY),
            ("function_call", "completed", "clock", "{}"),
        ],
    )
    thought = smollm().encode("Hm \u2028 é.", False)
    assert reply["usage"]["output_tokens_details"] == {"reasoning_tokens": len(thought)}


def test_reply_cut_off_anywhere_is_incomplete_and_can_be_sent_back(api):
    cut_kinds = set()
    for count in range(1, 44, 3):
        reply = both_ways(api, input=script(FULL_REPLY), tools=TOOLS, max_output_tokens=count)
        assert reply["incomplete_details"] == {"reason": "max_output_tokens"}
        cut_kinds |= {item["type"] for item in reply["output"] if item["status"] == "incomplete"}
        history = [*user("Hi"), *reply["output"], *user("Go on.")]
        assert ignored_fields(post(api, input=history, tools=TOOLS, max_output_tokens=1)) == []
    assert cut_kinds == {"reasoning", "message", "function_call"}


def test_empty_reply_is_one_empty_message(api):
    assert view(both_ways(api, input=script("")))[2] == [("message", "completed", None, "")]


def test_round_trip_through_the_sdk_has_the_prompt_of_the_same_chat(api, client):
    question = user(script(FULL_REPLY))
    with client.responses.stream(model="qwen", input=question, tools=TOOLS) as stream:
        first = stream.get_final_response()
    assert first.output_text == "On it."
    calls, answers = first.output[2:], ("Sleet", "Noon")
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": answer}
        for call, answer in zip(calls, answers, strict=True)
    ]
    history = [*question, *first.output, *results]
    second = client.responses.with_raw_response.create(
        model="qwen", instructions="Be brief.", input=history, tools=TOOLS, max_output_tokens=1
    )
    assert "x-octavo-ignored-fields" not in second.headers

    made = [
        {"id": c.call_id, "function": {"name": c.name, "arguments": c.arguments}} for c in calls
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        *question,
        {"role": "assistant", "content": "On it.", "reasoning": "Hm \u2028 é.", "tool_calls": made},
        *({"role": "tool", "tool_call_id": r["call_id"], "content": r["output"]} for r in results),
    ]
    chat = {"model": "qwen", "messages": messages, "tools": [WEATHER_TOOL, CLOCK_TOOL]}
    usage = api.post("/v1/chat/completions", json=chat | {"max_tokens": 1}).json()["usage"]
    assert usage["prompt_tokens"] == second.parse().usage.input_tokens
    # Only the same tokens are found in the cache, which holds whole blocks of 16.
    assert usage["prompt_tokens_details"]["cached_tokens"] >= usage["prompt_tokens"] - 16


def test_earlier_reasoning_and_refusals_reach_the_chat():
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Risky."}]}
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    [given] = job_of(input=[*user("Hi"), thought, refusal]).inputs
    [_, turn] = given.prompt.messages
    assert (turn["reasoning"], turn["content"]) == ("Risky.", [{"type": "text", "text": "No."}])


def test_custom_and_namespaced_tools_come_back_as_they_were_declared(api):
    files = {"type": "namespace", "name": "files", "description": "A disk.", "tools": [PATCH_TOOL]}
    call = {"name": "files__patch", "arguments": {"input": '+ say "hi"\n'}}
    said = script(f"<tool_call>{json.dumps(call)}</tool_call>")
    [item] = both_ways(api, input=said, tools=[files])["output"]
    assert (item["type"], item["namespace"], item["name"]) == ("custom_tool_call", "files", "patch")
    assert item["input"] == '+ say "hi"\n'
    [given] = job_of(input=[*user("Hi"), item], tools=[files]).inputs
    sent_back = given.prompt.messages[1]["tool_calls"][0]["function"]
    assert sent_back | {"arguments": json.loads(sent_back["arguments"])} == call


def test_allowed_tools_are_the_only_ones_shown():
    choice = {"type": "allowed_tools", "mode": "required", "tools": [TOOLS[1]]}
    chat = job_of(input="Hi", tools=TOOLS, tool_choice=choice).inputs[0].prompt
    assert [tool["function"]["name"] for tool in chat.tools] == ["clock"]
    assert chat.tool_choice == "required"


def test_only_one_call_is_made_unless_calls_may_be_parallel(api):
    reply = post(api, input=script(WEATHER_CALL * 2), tools=TOOLS, parallel_tool_calls=False)
    assert len(reply.json()["output"]) == 1


def test_settings_come_back_and_those_without_effect_are_named(api):
    text = {"format": {"type": "text"}, "verbosity": "low"}
    lark = {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}
    response = post(
        api,
        max_output_tokens=1,
        temperature=0.5,
        metadata={"run": "7"},
        store=True,
        text=text,
        tools=[PATCH_TOOL | {"format": lark}],
        include=["reasoning.encrypted_content"],
    )
    assert ignored_fields(response) == ["store", "text.verbosity", "tools[0].format"]
    reply = response.json()
    assert (reply["temperature"], reply["metadata"], reply["store"]) == (0.5, {"run": "7"}, False)


def test_input_past_the_context_is_refused_unless_it_may_be_truncated(api):
    long = {"input": "word " * CONTEXT, "max_output_tokens": 2}
    assert post(api, **long).json()["error"]["code"] == "context_length_exceeded"
    assert post(api, truncation="auto", **long).json()["usage"]["total_tokens"] == CONTEXT


SET = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": "conv_1"}, "conversation", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type", "stores nothing"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "'web_search_call' is not"),
        ({"input": user([{"type": "input_file"}])}, "input[0].content[0].type", "files"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id", "required"),
        ({"input": None}, "input", "at least one"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "'web_search' is not supported"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"max_output_tokens": 0}, "max_output_tokens", "1"),
        ({"n": 2}, "n", "/v1/chat/completions"),
        ({"include": ["message.output_text.logprobs"]}, "include", "/v1/chat/completions"),
        (
            {"text": {"format": {"type": "json_schema", "schema": SET, "strict": True}}},
            "text.format.schema",
            "uniqueItems",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(api, body, param, words):
    response = post(api, stream=True, **body)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == param
    assert words in response.json()["error"]["message"]


def test_failure_in_mid_stream_is_raised_by_the_sdk(client):
    job = job_of(input="Hi", stream=True)
    opening = job.encoder.open([prepare(job.inputs[0], fake_spec().model, smollm())])
    written = opening + job.encoder.error(Unavailable("The replica was lost."))
    headers = {"content-type": "text/event-stream"}
    *_, error, failed = map(
        EVENT.validate_python, named_events(httpx2.Response(200, content=written, headers=headers))
    )
    assert error.message == failed.response.error.message == "The replica was lost."
    replay = httpx2.MockTransport(lambda _: httpx2.Response(200, content=written, headers=headers))
    replayed = client.with_options(http_client=httpx2.Client(transport=replay))
    with pytest.raises(openai.APIError, match="replica was lost"):
        list(replayed.responses.create(input="Hi", stream=True))
