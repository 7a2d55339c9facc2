"""Tools and reasoning through the openai SDK, with fake workers that say what they are told."""

import httpx2
import pytest

from tests.support.chat_families import WIDE_VOCAB_SIZE, family_bundle
from tests.support.fake_engine import script
from tests.support.http_apis import CITY
from tests.support.openai_api import (
    CLOCK_TOOL,
    WEATHER_TOOL,
    chat_both_ways,
    sdk,
    user,
    wait_for_models,
)
from tests.support.services import PATIENCE, Cluster

TOOLS = [WEATHER_TOOL, CLOCK_TOOL]
WEATHER = f'{{"name": "weather", "arguments": {CITY}}}'
CLOCK = '{"name": "clock", "arguments": {}}'
HERMES = f"<tool_call>\n{WEATHER}\n</tool_call>\n<tool_call>\n{CLOCK}\n</tool_call>"
TWO_CALLS = {
    "smollm": HERMES,
    "qwen": HERMES,
    "llama": f"<|python_tag|>{WEATHER}; {CLOCK}".replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS] [{WEATHER}, {CLOCK}]",
    "granite": f"<|tool_call|>[{WEATHER}, {CLOCK}]",
}
MODELS = [*TWO_CALLS, "r1"]


@pytest.fixture(scope="module")
def router():
    with Cluster() as cluster:
        scheduler = cluster.scheduler()
        router = cluster.router(scheduler)
        for name in MODELS:
            bundle = family_bundle(name)
            cluster.fake_worker(
                scheduler, bundle, name=name, vocab_size=WIDE_VOCAB_SIZE, step_seconds=0.001
            )
        wait_for_models(sdk(router.ready()), len(MODELS))
        yield router


@pytest.fixture(scope="module")
def client(router):
    return sdk(router)


def reply(client, model, text, **request):
    return chat_both_ways(client, model=model, messages=user(script(text)), **request).choices[0]


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]


def prompt_of(router, model, **fields):
    def post(route, **body):
        response = httpx2.post(router.http_url + route, json=body, timeout=PATIENCE)
        assert response.is_success, response.text
        return response.json()

    tokens = post("/tokenize", model=model, **fields)["tokens"]
    return post("/detokenize", model=model, tokens=tokens)["prompt"]


@pytest.mark.parametrize("model", TWO_CALLS)
def test_calls_make_a_round_trip_in_every_format(router, client, model):
    choice = reply(client, model, TWO_CALLS[model], tools=TOOLS)
    assert calls_of(choice) == [("weather", CITY), ("clock", "{}")]
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    first, second = choice.message.tool_calls
    assert first.id != second.id

    messages = [
        *user("What now?"),
        choice.message.model_dump(),
        {"role": "tool", "tool_call_id": first.id, "content": "Sleet"},
        {"role": "tool", "tool_call_id": second.id, "content": [{"type": "text", "text": "Noon"}]},
    ]
    prompt = prompt_of(router, model, messages=messages, tools=TOOLS)
    shown = ["The weather in a city.", "What now?", CITY, "Sleet", "Noon"]
    places = [prompt.index(text) for text in shown]
    assert places == sorted(places)
    answer = client.chat.completions.create(
        model=model, messages=messages, tools=TOOLS, max_tokens=1
    )
    assert answer.usage.completion_tokens == 1


def test_every_streamed_piece_of_a_call_has_its_index(client):
    stream = client.chat.completions.create(
        model="qwen", messages=user(script(HERMES)), tools=TOOLS, stream=True
    )
    pieces = [piece for chunk in stream for piece in chunk.choices[0].delta.tool_calls or ()]
    assert [piece.index for piece in pieces] == sorted(piece.index for piece in pieces)
    firsts = [(piece.index, piece.type, piece.function.name) for piece in pieces if piece.id]
    assert firsts == [(0, "function", "weather"), (1, "function", "clock")]
    assert not any(piece.function.name for piece in pieces if not piece.id)


def test_call_cut_off_at_any_token_is_the_same_streamed_and_unstreamed(client):
    text = f"On it.\n<tool_call>\n{WEATHER}\n</tool_call>"
    cut = [reply(client, "qwen", text, tools=TOOLS, max_tokens=count) for count in range(1, 27)]
    assert {choice.finish_reason for choice in cut} == {"length"}
    assert cut[8].message.content.startswith("On it.\n<tool_call>")
    [(name, arguments)] = calls_of(cut[20])
    assert (name, cut[20].message.content) == ("weather", "On it.")
    assert CITY.startswith(arguments) and arguments != CITY


def test_call_that_the_model_leaves_unfinished_is_not_reported_as_ready(client):
    choice = reply(client, "qwen", f"<tool_call>{WEATHER[:-6]}", tools=TOOLS)
    assert (calls_of(choice)[0][0], choice.finish_reason) == ("weather", "stop")


def test_only_the_first_call_is_returned_unless_calls_may_be_parallel(client):
    choice = reply(client, "qwen", HERMES, tools=TOOLS, parallel_tool_calls=False)
    assert calls_of(choice) == [("weather", CITY)]


def test_tool_choice_none_hides_the_tools_and_parses_nothing(router, client):
    choice = reply(client, "qwen", HERMES, tools=TOOLS, tool_choice="none")
    assert (choice.message.content, choice.message.tool_calls) == (HERMES, None)
    hidden = prompt_of(router, "qwen", messages=user("Hi"), tools=TOOLS, tool_choice="none")
    assert "weather" not in hidden


def test_plain_answer_is_untouched_when_tools_are_offered(client):
    for text in (' {"name": "Ada"} is < 3 \n', ""):
        choice = reply(client, "llama", text, tools=TOOLS)
        assert (choice.message.content, choice.finish_reason) == (text, "stop")


def test_template_that_ignores_tools_gets_them_in_its_first_message(router):
    system = {"role": "developer", "content": "Be brief."}
    prompt = prompt_of(router, "smollm", messages=[system, *user("Hi")], tools=TOOLS)
    assert prompt.startswith("<|im_start|>system\nBe brief.\n\nYou can call these functions:")
    assert '"name": "clock"' in prompt and "<tool_call>" in prompt


def test_ids_from_another_model_are_made_fit_for_mistral(router):
    call = {"id": "call_from_elsewhere", "function": {"name": "clock", "arguments": ""}}
    messages = [
        *user("Time?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "Noon"},
    ]
    prompt = prompt_of(router, "mistral", messages=messages, tools=TOOLS)
    short_id = prompt.partition("Noon for ")[2][:9]
    assert f'"id": "{short_id}"' in prompt


@pytest.mark.parametrize(("model", "opening"), [("qwen", "<think>\n"), ("r1", "")])
def test_reasoning_comes_apart_from_content_and_calls(client, model, opening):
    text = f"{opening}Is it <tool_call> time?\n</think>\n\nYes.\n{HERMES}"
    choice = reply(client, model, text, tools=TOOLS)
    message = choice.message
    assert message.reasoning == message.reasoning_content == "Is it <tool_call> time?"
    assert (message.content, len(message.tool_calls)) == ("Yes.", 2)


def test_reasoning_can_be_left_out_of_the_reply(client):
    hidden = {"include_reasoning": False}
    message = reply(client, "qwen", "<think>Hm.</think>Yes.", extra_body=hidden).message
    assert (message.content, message.reasoning, message.reasoning_content) == ("Yes.", None, None)


def test_reasoning_can_be_turned_off(router):
    for off in ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}):
        assert prompt_of(router, "qwen", messages=user("Hi"), **off).endswith("</think>\n\n")


def test_think_tags_are_content_for_a_model_that_does_not_reason(client):
    text = "<think>Hm.</think>Yes."
    assert reply(client, "smollm", text).message.content == text
