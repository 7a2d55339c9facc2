"""Keys, rates, shares and usage, as clients of both APIs meet them."""

import asyncio

import grpc
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from octavo import AsyncClient, InvalidRequest, RateLimited, SamplingParams
from octavo_core.pb import inference_pb2 as pb
from octavo_core.protocol.request import End, Update
from tests.router.scripted import until


def grpc_client(served, name):
    return AsyncClient(f"127.0.0.1:{served.router.port}", api_key=f"sk-{name}")


async def test_reload_changes_the_secret_and_weight_and_keeps_the_cache(serve):
    served = await serve({"a": {"weight": 3}, "b": {}})
    (_, before), (_, other) = await served.complete("a"), await served.complete("b")
    assert (before.weight, other.weight) == (3, 1) and before.cache_root != other.cache_root

    served.path.write_text("keys: [")
    await until(lambda: served.metric("api_keys_file_ok") == 0)
    await served.complete("b")
    served.write_keys({"new": {}, "a": {"key": "sk-rotated", "weight": 5}})
    await until(lambda: served.metric("api_keys_file_ok") == 1)

    assert served.metric("key_requests_total", key="new") == 0
    assert [(await served.post(name)).status_code for name in "ab"] == [401, 401]
    async with grpc_client(served, "rotated") as client:
        reply = asyncio.create_task(client.generate([1, 2, 3], SamplingParams(max_tokens=2)))
        after = await served.answer()
        await reply
    assert (after.weight, after.cache_root) == (5, before.cache_root)


async def test_priority_is_held_to_the_keys_best_and_the_client_is_told(serve):
    served = await serve({"a": {}, "vip": {"best_priority": -5}, "batch": {"best_priority": 9}})
    for name, asked, got, is_told in [
        ("a", -1, 0, True),
        ("a", 4, 4, False),
        ("vip", -5, -5, False),
        ("vip", -100, -5, True),
        ("batch", 0, 9, False),
    ]:
        reply, request = await served.complete(name, priority=asked)
        assert (request.priority, "priority" in reply.headers.values()) == (got, is_told)


async def test_only_admins_and_keys_of_the_flag_read_the_fleet(serve):
    served = await serve({"a": {}, "ops": {"admin": True}}, api_key=("sk-flag",))
    for path in ("/doctor", "/trace", "/dashboard/state"):
        replies = [
            await served.http.get(path, headers={"x-api-key": f"sk-{name}"})
            for name in ("a", "ops", "flag")
        ]
        assert [each.status_code for each in replies] == [403, 200, 200]
    assert served.failures() == {"PermissionDenied": 3}


async def test_request_rate_is_one_for_both_apis_and_spares_other_keys(serve):
    served = await serve({"a": {"requests_per_minute": 1}, "b": {"requests_per_minute": 1}})
    reply, _ = await served.complete("a")
    assert reply.headers["x-ratelimit-remaining-requests"] == "0"

    async with openai.AsyncOpenAI(
        base_url=f"{served.url}/v1", api_key="sk-a", max_retries=0
    ) as sdk:
        with pytest.raises(openai.RateLimitError, match="1 requests a minute") as refused:
            await sdk.responses.create(model="m", input="Hi")
        assert (await sdk.models.list()).data
    assert refused.value.code == "rate_limit_exceeded"
    assert 1 < int(refused.value.response.headers["retry-after"]) <= 60

    call = served.router.stub.Tokenize(
        pb.TokenizeRequest(prompt="x"), metadata=[("authorization", "Bearer sk-a")]
    )
    assert await call.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert 1 < int((await call.trailing_metadata())["retry-after"]) <= 60
    async with grpc_client(served, "a") as client:
        with pytest.raises(RateLimited):
            await client.generate([1])

    await served.complete("b")
    assert served.metric("key_failures_total", key="a", reason="RateLimited") == 3
    assert served.metric("key_requests_total", key="a") == 1


async def test_list_of_prompts_passes_the_token_rate_whole_or_not_at_all(serve):
    served = await serve({"a": {"tokens_per_minute": 100}})
    never = await served.post("a", prompt=[[1] * 60] * 2)
    assert never.status_code == 400 and "has 120 tokens" in never.text
    await served.complete("a", prompt=[1] * 90, max_tokens=8)
    assert (await served.post("a", prompt=[[1], [1] * 98])).status_code == 429
    assert served.scheduler.submissions.empty()
    assert served.metric("key_prompt_tokens_total", key="a") == 90


async def test_open_stream_uses_up_the_token_rate_and_is_not_cut(serve):
    served = await serve({"a": {"tokens_per_minute": 10}})
    reply = served.post("a", max_tokens=1001)
    _, [request] = await served.scheduler.submission()
    served.scheduler.send(request, [7] * 1000)
    await until(lambda: served.metric("key_generation_tokens_total", key="a") == 1000)
    assert (await served.post("a")).status_code == 429
    served.scheduler.send(request, [7], at=1000, end=End.LENGTH)
    assert (await reply).json()["usage"]["completion_tokens"] == 1001
    assert served.metric("key_generation_tokens_total", key="a") == 1001


async def test_prompt_that_a_full_queue_refuses_costs_no_tokens(serve):
    served = await serve({"a": {"tokens_per_minute": 100}})
    reply = served.post("a", prompt=[1] * 100)
    _, [request] = await served.scheduler.submission()
    served.scheduler.send(request, end=End.REFUSED)
    assert (await reply).json()["error"]["code"] == "overloaded"
    await served.complete("a", prompt=[1] * 100)
    assert served.metric("key_prompt_tokens_total", key="a") == 100


async def test_usage_is_what_the_replies_say_and_what_a_client_left_behind(serve):
    name = 'Équipe "a",x="%s"} 1 # \\n<b>\\'
    served = await serve({name: {"key": "sk-a"}, "idle": {}})
    reply = served.post("a", prompt=[[1] * 40, [2] * 20], n=3, max_tokens=5)
    await served.answer(cached_tokens=16)
    await served.answer(cached_tokens=0)
    usage = (await reply).json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (60, 30)

    def counted(key):
        parts = "requests", "prompt_tokens", "cached_tokens", "generation_tokens"
        return [served.metric(f"key_{part}_total", key=key) for part in parts]

    assert counted(name) == [1, 60, 16, 30]
    abandoned = served.post("a", max_tokens=100)
    _, [request] = await served.scheduler.submission()
    served.scheduler.send_all([Update(request.id, 0, [7] * 4, cached_tokens=0)])
    await until(lambda: served.metric("generation_tokens_total", model_name="m") == 34)
    abandoned.cancel()
    await until(lambda: served.failures() == {"Cancelled": 1})
    assert (counted(name), counted("idle")) == ([2, 63, 16, 34], [0, 0, 0, 0])
    page = (await served.http.get("/metrics")).text
    assert 'key="Équipe \\"a\\",x=\\"%s\\"} 1 # \\\\n<b>\\\\"' in page
    labels = [s.labels for family in text_string_to_metric_families(page) for s in family.samples]
    assert {"key": name} in labels


async def test_key_that_fills_the_router_does_not_lock_out_another(serve):
    served = await serve({"flood": {}, "b": {}}, max_open_requests=4)
    flood = served.post("flood", n=4)
    _, held = await served.scheduler.submission()
    assert (await served.post("flood")).status_code == 429
    await served.complete("b", n=2)
    for request in held:
        served.finish(request)
    assert (await flood).is_success
    await until(lambda: not served.router.dispatcher.open_requests)


@pytest.mark.parametrize(
    ("body", "field"),
    [({"n": 5}, "n"), ({"prompt": [[1]] * 5}, "prompt"), ({"prompt": [[1]] * 2, "n": 3}, "n")],
)
async def test_request_that_can_never_fit_gets_400_even_from_a_full_router(serve, body, field):
    served = await serve({"a": {}}, max_open_requests=4)
    filler = served.post("a", n=4)
    await served.scheduler.submission()
    reply = await served.post("a", **body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
    assert "4 (--max-open-requests)" in reply.text
    async with grpc_client(served, "a") as client:
        with pytest.raises(InvalidRequest, match="--max-open-requests"):
            await client.generate([1], SamplingParams(n=5))
    assert served.failures() == {"TooLarge": 2}
    filler.cancel()


async def test_list_of_prompts_is_refused_if_others_fill_the_queues(serve):
    served = await serve({"a": {}})
    reply = served.post("a", prompt=[[1], [2], [3]])
    refusing = asyncio.create_task(refuse_all(served.scheduler))
    assert (await reply).status_code == 429
    refusing.cancel()


async def refuse_all(scheduler):
    while True:
        _, [request] = await scheduler.submission()
        scheduler.send(request, end=End.REFUSED)
