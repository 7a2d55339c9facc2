"""No API drops a sampling parameter. A new number or switch is covered without a line here."""

import asyncio
from dataclasses import fields, replace
from typing import get_args

import pytest

from octavo import SamplingParams
from octavo_core.api.call import GenerateInput
from octavo_core.api.sampling_params import GRAMMAR_NAMES, SCALAR_FIELDS
from octavo_core.frontend import input_processor
from octavo_core.frontend.input_processor import prepare
from octavo_core.pb import inference_pb2 as pb
from octavo_core.protocol.request import Sampling
from tests.support.entry_points import entry_points
from tests.support.openai_api import user
from tests.support.texts import MODEL_SPEC, smollm

HTTP_GRAMMAR_KEYS = {"json_schema": "json", "lark_grammar": "grammar"}


def unusual(field):
    """A value within the field's bounds that is not its default."""
    kind, rules = get_args(field.type)[0], field.metadata
    if kind is bool:
        return not rules["default"]
    if kind is int:
        return min(rules["most"], (rules["default"] or 0) + 2)
    return rules["least"] + (min(rules["most"], 2) - rules["least"]) * 0.375


VALUES = {field.name: unusual(field) for field in SCALAR_FIELDS} | {
    "stop": ["never"],
    "stop_token_ids": [7],
    "logit_bias": {9: 1.5},
    "allowed_token_ids": [7, 9, 11],
    "bad_words": ["never ever"],
    "logprob_token_ids": [9, 7],
    "json_schema": '{"type": "integer"}',
    "regex": "a+",
    "choice": ["a", "b"],
    "lark_grammar": 'start: "c"',
}
# A grammar goes with no other grammar, nor with `ignore_eos` or `min_tokens`.
REQUESTS = [
    {name: value for name, value in VALUES.items() if name not in GRAMMAR_NAMES},
    *({name: VALUES[name], "max_tokens": 1, "seed": 1} for name in GRAMMAR_NAMES),
]


def effect(**params):
    given = GenerateInput(prompt="Hi", params=SamplingParams(**{"seed": 1} | params))
    prepared = prepare(given, MODEL_SPEC, smollm())
    return replace(prepared, requests=[each.sampling for each in prepared.requests])


@pytest.mark.parametrize("name", [field.name for field in fields(SamplingParams)])
def test_field_changes_what_is_run_or_how_it_is_read(name):
    assert effect(**{name: VALUES[name]}) != effect()


def test_every_field_of_the_workers_sampling_can_be_set_by_a_caller():
    [plain] = effect().requests
    changed = [each for request in REQUESTS for each in effect(**request).requests]
    for field in fields(Sampling):
        usual = getattr(plain, field.name)
        assert any(getattr(each, field.name) != usual for each in changed), field.name


def senders(octavo, request):
    params = SamplingParams(**request)
    body = {name: value for name, value in request.items() if name not in GRAMMAR_NAMES}
    body["structured_outputs"] = {
        HTTP_GRAMMAR_KEYS.get(name, name): request[name] for name in request.keys() - body.keys()
    }
    chat = body | {"logprobs": "logprobs" in body, "top_logprobs": body.get("logprobs")}
    proto = request | ({"choice": {"options": request["choice"]}} if "choice" in request else {})

    async def post(route, **body):
        (await octavo.http.post(route, json=body)).raise_for_status()

    async def by_stub():
        async for _ in octavo.stub.Generate(pb.GenerateRequest(prompt="Hi", sampling=proto)):
            pass

    llm, thread = octavo.llm, asyncio.to_thread
    return {
        "proto": by_stub,
        "completions": lambda: post("/v1/completions", prompt="Hi", **body),
        "chat completions": lambda: post("/v1/chat/completions", messages=user("Hi"), **chat),
        "AsyncClient.generate": lambda: octavo.async_client.generate("Hi", params),
        "AsyncClient.chat": lambda: octavo.async_client.chat(user("Hi"), params),
        "Client.generate": lambda: thread(octavo.client.generate, "Hi", params),
        "Client.chat": lambda: thread(octavo.client.chat, user("Hi"), params),
        "LLM.generate": lambda: thread(llm.generate, "Hi", params, use_tqdm=False),
        "LLM.chat": lambda: thread(llm.chat, user("Hi"), params, use_tqdm=False),
    }


async def test_every_field_arrives_through_every_api(monkeypatch):
    arrived, real = [], input_processor.with_defaults
    monkeypatch.setattr(
        input_processor, "with_defaults", lambda *given: arrived.append(given[0]) or real(*given)
    )
    async with entry_points("smollm") as octavo:
        for request in REQUESTS:
            given = GenerateInput(prompt="Hi", params=SamplingParams(**request))
            expected = prepare(given, octavo.model_spec, octavo.tokenizer).requests
            for api, send in senders(octavo, request).items():
                arrived.clear()
                octavo.ran.clear()
                await send()
                [params] = arrived
                assert {name: getattr(params, name) for name in request} == request, api
                assert [run for _, run in octavo.ran] == [each.sampling for each in expected], api
