"""A chat has one prompt and one parse, whether it comes by HTTP, a batch file, gRPC or `LLM`."""

import asyncio
import json
from collections import Counter

import pytest

from octavo import SamplingParams
from octavo.batch.run import run_batch
from octavo_core.chat import processor
from octavo_core.frontend import input_processor
from octavo_core.text.template import ChatTemplate
from octavo_core.text.tokenizer import Tokenizer
from tests.support.entry_points import entry_points
from tests.support.fake_engine import script
from tests.support.openai_api import CLOCK_TOOL, WEATHER_TOOL, user

ROUTE = "/v1/chat/completions"
TOOLS = [WEATHER_TOOL, CLOCK_TOOL]
ASK = user(f"Rain? {script('')}")
CITY = '{"city": "Tromsø 😀"}'
WEATHER = f'{{"name": "weather", "arguments": {CITY}}}'
CLOCK = '{"name": "clock", "arguments": {}}'
TWO_CALLS = [("weather", CITY), ("clock", "{}")]
EARLIER_CALLS = [
    {"function": {"arguments": CITY, "name": "weather"}, "id": "call_from_elsewhere"},
    {"id": "abcdefghi", "type": "function", "function": {"name": "clock", "arguments": {}}},
]
SHUFFLED_TOOL = {"function": {"strict": False, "description": "Naps.", "name": "nap"}}

# name: (messages, options, what the prompt must show)
CHATS = {
    "developer": ([{"role": "developer", "content": "Be brief."}, *ASK], {}, ["system\nBe brief."]),
    "tools": (ASK, {"tools": TOOLS}, ["The weather in a city.", "The time."]),
    "keys in another order": (ASK, {"tools": [SHUFFLED_TOOL]}, ['{"name": "nap", "description"']),
    "parts": (user([{"type": "text", "text": "One"}, script("")]), {}, ["One\n<<say:"]),
    "calls and results": (
        [
            *ASK,
            {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": EARLIER_CALLS},
            {"role": "tool", "tool_call_id": "call_from_elsewhere", "content": "Sleet"},
            {"role": "tool", "tool_call_id": "abcdefghi", "content": "Noon", "name": "clock"},
        ],
        {"tools": TOOLS},
        [CITY, "Sleet", "Noon"],
    ),
    "continued": (
        [*ASK, {"role": "assistant", "content": "It is"}],
        {"continue_final_message": True, "add_generation_prompt": False},
        ["It is"],
    ),
    "variables": (ASK, {"chat_template_kwargs": {"enable_thinking": False}}, ["Rain?"]),
}
# family: (what the model writes, its reasoning, its content, its calls)
REPLIES = {
    "smollm": (f"Wait.\n<tool_call>{WEATHER}</tool_call>Done.", "", "Wait.\nDone.", TWO_CALLS[:1]),
    "mistral": (f"[TOOL_CALLS] [{WEATHER}, {CLOCK}]", "", "", TWO_CALLS),
    "qwen": (
        f"<think>\nHm.\n</think>\n\nSo.<tool_call>{WEATHER}</tool_call>\n<tool_call>{CLOCK}",
        "Hm.",
        "So.",
        TWO_CALLS,
    ),
}


def chunks_of(response):
    return [json.loads(line[6:]) for line in response.text.split("\n\n")[:-2]]


def joined_calls(pieces):
    calls = {}
    for index, name, arguments in pieces:
        known_name, so_far = calls.get(index, (name, ""))
        calls[index] = known_name, so_far + arguments
    return list(calls.values())


def http_parse(messages):
    calls = [call for each in messages for call in each.get("tool_calls", ())]
    return (
        "".join(each.get("reasoning") or "" for each in messages),
        "".join(each.get("content") or "" for each in messages),
        joined_calls(
            (call.get("index", i), call["function"].get("name"), call["function"]["arguments"])
            for i, call in enumerate(calls)
        ),
    )


def own_parse(outputs):
    calls = [call for each in outputs for call in each.tool_calls]
    assert sum(call.complete for call in calls) == sum(bool(call.id) for call in calls)
    return (
        "".join(each.reasoning for each in outputs),
        "".join(each.content for each in outputs),
        joined_calls((call.index, call.name, call.arguments) for call in calls),
    )


async def check_prompts(octavo, folder):
    lines, prompts = [], []
    for name, (messages, options, shown) in CHATS.items():
        body = {"messages": messages, **options}
        octavo.ran.clear()
        (await octavo.http.post(ROUTE, json=body)).raise_for_status()
        await octavo.async_client.chat(messages, **options)
        octavo.llm.chat(messages, use_tqdm=False, **options)
        by_http, by_grpc, offline = (prompt for prompt, _ in octavo.ran)
        assert by_http == by_grpc == offline, name
        assert (await octavo.http.post("/tokenize", json=body)).json()["tokens"] == by_http, name
        assert await octavo.async_client.tokenize(messages, **options) == by_http, name
        assert [text for text in shown if text not in octavo.tokenizer.decode(by_http)] == [], name
        lines.append(json.dumps({"custom_id": name, "method": "POST", "url": ROUTE, "body": body}))
        prompts.append(by_http)

    octavo.ran.clear()
    (folder / "in").write_text("\n".join(lines))
    files = folder / "in", folder / "out"
    await asyncio.to_thread(run_batch, *files, server=octavo.url, concurrency=1)
    assert [prompt for prompt, _ in octavo.ran] == prompts


async def check_parses(octavo, text, expected):
    messages = user(script(text))
    body = {"messages": messages, "tools": TOOLS}
    [choice] = (await octavo.http.post(ROUTE, json=body)).json()["choices"]
    chunks = chunks_of(await octavo.http.post(ROUTE, json=body | {"stream": True}))
    assert http_parse([choice["message"]]) == expected
    assert http_parse([chunk["choices"][0]["delta"] for chunk in chunks]) == expected

    streamed = [each async for each in octavo.async_client.chat_stream(messages, tools=TOOLS)]
    assert len(streamed) > 1
    for outputs in (
        streamed,
        (await octavo.async_client.chat(messages, tools=TOOLS)).outputs,
        (await asyncio.to_thread(octavo.client.chat, messages, tools=TOOLS)).outputs,
        octavo.llm.chat(messages, tools=TOOLS, use_tqdm=False)[0].outputs,
    ):
        assert own_parse(outputs) == expected
        assert "".join(each.text for each in outputs) == text


@pytest.mark.parametrize("family", REPLIES)
async def test_every_api_runs_the_same_prompt_and_gives_the_same_parse(family, tmp_path):
    text, *expected = REPLIES[family]
    async with entry_points(family) as octavo:
        await check_prompts(octavo, tmp_path)
        await check_parses(octavo, text, tuple(expected))


async def test_parser_flags_are_honoured_by_every_api():
    text = f"<think>Hm.</think><|tool_call|>[{WEATHER}]"
    flags = {"tool_call_parser": "granite", "reasoning_parser": "deepseek_r1"}
    async with entry_points("smollm", **flags) as octavo:
        await check_parses(octavo, text, ("Hm.", "", TWO_CALLS[:1]))
        tokens = await octavo.async_client.tokenize(user(script(text)), tools=TOOLS)
        assert {tuple(prompt) for prompt, _ in octavo.ran} == {tuple(tokens)}


async def test_tool_choice_and_strict_give_the_same_grammar_by_every_api():
    strict = [{"type": "function", "function": WEATHER_TOOL["function"] | {"strict": True}}]
    named = {"type": "function", "function": {"name": "clock"}}
    grammars = []
    async with entry_points("qwen") as octavo:
        for options in (
            {"tools": TOOLS},
            {"tools": strict},
            {"tools": TOOLS, "tool_choice": named},
            {"tools": TOOLS, "tool_choice": "required"},
            {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
        ):
            octavo.ran.clear()
            (await octavo.http.post(ROUTE, json={"messages": ASK, **options})).raise_for_status()
            await octavo.async_client.chat(ASK, **options)
            octavo.llm.chat(ASK, use_tqdm=False, **options)
            by_http, by_grpc, offline = (sampling.grammar for _, sampling in octavo.ran)
            assert by_http == by_grpc == offline, options
            grammars.append(by_http)
    assert not grammars[0] and len(set(grammars)) == len(grammars)


async def test_python_callers_are_warned_of_a_setting_that_has_no_effect(caplog):
    async with entry_points("smollm") as octavo:
        await octavo.async_client.chat(ASK)
        await octavo.async_client.chat(ASK, reasoning_effort="low")
        await asyncio.to_thread(octavo.client.chat, ASK, reasoning_effort="low")
        octavo.llm.chat(ASK, use_tqdm=False, reasoning_effort="low")
    warned = [each.name for each in caplog.records if "reasoning_effort" in each.getMessage()]
    assert warned == ["octavo.client", "octavo.client", "octavo.llm"]


async def test_what_only_http_must_refuse_is_still_served_as_the_models_own_text():
    text = "<tool_call><function=clock></function></tool_call>"
    messages = user(script(text))
    async with entry_points("xml") as octavo:
        refused = await octavo.http.post(ROUTE, json={"messages": messages, "tools": TOOLS})
        assert refused.json()["error"]["param"] == "tool_choice"
        for params in (SamplingParams(), SamplingParams(regex="(?s:.*)")):
            [output] = (await octavo.async_client.chat(messages, params, tools=TOOLS)).outputs
            assert (output.text, output.content, output.tool_calls) == (text, text, [])


async def test_request_is_validated_rendered_tokenised_and_hashed_once(monkeypatch):
    counts = Counter()

    def count(owner, name):
        real = getattr(owner, name)

        def counted(*given):
            counts[name] += name != "encode" or given[1] != ""  # but for the fake's empty replies
            return real(*given)

        monkeypatch.setattr(owner, name, counted)

    extras = {"return_token_ids": True, "echo": True, "n": 2, "stream": True}
    extras["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    async with entry_points("qwen") as octavo:
        await octavo.async_client.chat(ASK, tools=TOOLS)  # the template is probed only once
        count(processor, "validate_chat")
        count(ChatTemplate, "render")
        count(input_processor, "hash_blocks")
        count(Tokenizer, "encode")

        chat = {"messages": ASK, "tools": TOOLS}
        for body in (chat, chat | extras):
            (await octavo.http.post(ROUTE, json=body)).raise_for_status()
        await octavo.async_client.chat(ASK, tools=TOOLS)
        assert counts == dict.fromkeys(["validate_chat", "render", "encode", "hash_blocks"], 3)

        counts.clear()
        body = {"prompt": ["One", "Two"]} | extras
        (await octavo.http.post("/v1/completions", json=body)).raise_for_status()
        assert counts == {"encode": 2, "hash_blocks": 2}
