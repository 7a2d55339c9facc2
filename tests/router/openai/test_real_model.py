"""The openai SDK against `octavo serve` of a real model."""

import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest

from tests.support.fake_engine import MODEL
from tests.support.openai_api import WEATHER_TOOL, chat_both_ways, complete_both_ways, sdk, user

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on /v1/completions

GREEDY = {"model": MODEL, "temperature": 0, "max_tokens": 60}
CITY_SCHEMA = WEATHER_TOOL["function"]["parameters"]


@pytest.fixture(scope="module")
def client(server):
    return sdk(server)


def test_chat_answers_the_same_streamed_and_unstreamed(client):
    question = user("What is the capital of France?")
    reply = chat_both_ways(client, messages=question, logprobs=True, **GREEDY | {"max_tokens": 8})
    assert "Paris" in reply.choices[0].message.content


def test_sampled_choices_differ_and_are_the_same_streamed_and_unstreamed(client):
    reply = complete_both_ways(client, model=MODEL, prompt="Once", n=3, seed=5, max_tokens=6)
    assert len({choice.text for choice in reply.choices}) == 3


def test_echo_scores_greedy_tokens_as_the_best(client):
    common = GREEDY | {"logprobs": 1, "extra_body": {"return_token_ids": True}}
    [first] = client.completions.create(prompt="One, two,", **common | {"max_tokens": 4}).choices
    ids = first.prompt_token_ids + first.token_ids
    [echo] = client.completions.create(
        prompt=[ids], echo=True, **common | {"max_tokens": 1}
    ).choices
    scores, tops = echo.logprobs.token_logprobs[-5:-1], echo.logprobs.top_logprobs[-5:-1]
    assert scores == pytest.approx(first.logprobs.token_logprobs, abs=1e-3)
    assert scores == [max(top.values()) for top in tops]


def test_sdk_parses_a_structured_reply(client):
    class Capital(pydantic.BaseModel):
        city: Literal["Paris", "Lima"]

    question = user("What is the capital of France? Answer in JSON.")
    reply = client.chat.completions.parse(messages=question, response_format=Capital, **GREEDY)
    assert reply.choices[0].message.parsed == Capital(city="Paris")

    greedy = {"model": MODEL, "temperature": 0, "max_output_tokens": 60}
    response = client.responses.parse(input=question, text_format=Capital, **greedy)
    assert response.output_parsed == Capital(city="Paris")

    wanted = {"format": {"type": "json_schema", "schema": Capital.model_json_schema()}}
    body = GREEDY | {"messages": question, "output_config": wanted}
    [block] = client.post("/messages", body=body, cast_to=object)["content"]
    assert Capital.model_validate_json(block["text"]) == Capital(city="Paris")


JSON_CITY = r'\{\s*"city"\s*:\s*"(Oslo|Lima)"\s*\}'


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"guided_json": CITY_SCHEMA}, JSON_CITY),
        ({"structured_outputs": {"json": json.dumps(CITY_SCHEMA)}}, JSON_CITY),
        ({"guided_regex": r"\d{3}"}, r"\d{3}"),
        ({"structured_outputs": {"choice": ["ja", "nei"]}}, "ja|nei"),
        ({"structured_outputs": {"grammar": 'start: "x" ("y" | "z")'}}, "x[yz]"),
        ({"guided_grammar": 'root ::= "x" tail\ntail ::= [0-9]'}, r"x\d"),
        ({"response_format": {"type": "json_object"}, "max_tokens": 2}, r"(?s)\{.*"),
    ],
    ids=lambda value: str(value)[:36],
)
def test_every_alias_of_a_constraint_binds_the_reply(client, constraint, pattern):
    reply = client.completions.create(prompt="A:", extra_body=constraint, **GREEDY)
    assert re.fullmatch(pattern, reply.choices[0].text)


@pytest.mark.parametrize(
    ("tool_choice", "finish_reason"),
    [("required", "tool_calls"), ({"type": "function", "function": {"name": "weather"}}, "stop")],
    ids=["required", "named"],
)
def test_forced_call_is_valid_and_the_same_streamed_and_unstreamed(
    client, tool_choice, finish_reason
):
    tools = {"tools": [WEATHER_TOOL], "tool_choice": tool_choice, "parallel_tool_calls": False}
    [choice] = chat_both_ways(client, messages=user("Weather in Oslo?"), **tools, **GREEDY).choices
    [call] = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason) == ("weather", finish_reason)
    jsonschema.validate(json.loads(call.function.arguments), CITY_SCHEMA)
