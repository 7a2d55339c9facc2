"""A real router with a few MiB for replies, real sockets, and a scheduler that a test scripts."""

import asyncio
import contextlib
import json
import socket
import tracemalloc
from types import SimpleNamespace
from unittest.mock import Mock

import grpc
import httpx2
import numpy as np
import pytest

from octavo_core.pb import inference_pb2 as pb
from octavo_core.protocol.request import End, Logprobs, Update
from router.admission import reply_memory
from tests.router.scripted import (
    PATIENCE,
    ScriptedScheduler,
    http_port,
    running_router,
    spec,
    until,
)
from tests.support.fake_engine import smollm_bundle

MIB = 1 << 20
LIMIT = "--max-reply-memory"
ROUTE = "/v1/completions"
CHAT_ROUTE = "/v1/chat/completions"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20}
LONG_STREAM = {"max_tokens": 100_000, "logprobs": 20, "stream": True}
STOPS = {"stop_token_ids": [7]}
TO_THE_END = {"ignore_eos": True}


@contextlib.asynccontextmanager
async def serving(mebibytes, bundle=b""):
    flags = {"max_reply_memory": mebibytes, "api_key": ("heavy", "light")}
    replica = spec("r", bundle=bundle, max_model_len=200_000)
    # A small window, so that a gRPC client that does not read holds its writer up.
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    async with (
        ScriptedScheduler(replica, bundle=bundle) as scheduler,
        running_router(scheduler, channel_options=options, **flags) as router,
        http_port(router) as port,
        contextlib.AsyncExitStack() as stack,
    ):
        client = httpx2.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE)
        await stack.enter_async_context(client)

        def post(key, body, route=ROUTE):
            return asyncio.create_task(client.post(route, json=body, headers={"x-api-key": key}))

        async def post_without_reading(key, body, route=ROUTE):
            own, data = stack.enter_context(socket.socket()), json.dumps(body)
            own.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
            own.connect(("127.0.0.1", port))
            own.setblocking(False)
            head = f"POST {route} HTTP/1.1\r\nx-api-key: {key}\r\ncontent-length: {len(data)}\r\n"
            head += "content-type: application/json\r\nconnection: close\r\n\r\n"
            await asyncio.get_running_loop().sock_sendall(own, (head + data).encode())
            return own

        yield SimpleNamespace(
            scheduler=scheduler,
            router=router,
            memory=router.dispatcher.reply_memory,
            post=post,
            post_without_reading=post_without_reading,
        )


@pytest.fixture(autouse=True)
def quick_audits(monkeypatch):
    monkeypatch.setattr(reply_memory, "AUDIT_SECONDS", 0.01)


def say(scheduler, request, tokens, *, at=0, token_id=1000):
    """With 20 alternatives for each token, if the request wants any."""
    logprobs = None
    if request.sampling.logprobs:
        top_ids = np.tile(np.arange(2000, 2020, dtype=np.int32), (tokens, 1))
        top = np.full((tokens, 20), -1 / 3, np.float32)
        logprobs = Logprobs(top[:, 0].copy(), top_ids, top)
    end = End.LENGTH if at + tokens == request.sampling.max_tokens else None
    scheduler.send_all([Update(request.id, at, [token_id] * tokens, logprobs, end=end)])


async def next_request(scheduler):
    return (await scheduler.submission())[1][0]


async def read_to_the_end(own):
    loop, data = asyncio.get_running_loop(), bytearray()
    while piece := await asyncio.wait_for(loop.sock_recv(own, MIB), PATIENCE):
        data += piece
    return bytes(data)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"prompt": [[5]] * 16, "n": 128, "max_tokens": 8000, "logprobs": 20}, "logprobs"),
        ({"prompt": [5], "n": 32, "max_tokens": 8000, "logprobs": 20} | TO_THE_END, "logprobs"),
        ({"prompt": [[5] * 100_000] * 2, "n": 128, "return_token_ids": True}, "n"),
    ],
)
async def test_a_reply_that_could_never_fit_is_refused_with_400(body, field):
    async with serving(1024) as rig:
        response = await rig.post("heavy", body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, field) and LIMIT in error["message"]


async def test_a_generous_max_tokens_is_no_reason_to_refuse_a_reply_that_ends_early():
    async with serving(8) as rig:
        asking = rig.post("light", LONG_STREAM | {"prompt": [5], "stream": False} | STOPS)
        say(rig.scheduler, await next_request(rig.scheduler), 1, token_id=7)
        assert (await asking).json()["choices"][0]["finish_reason"] == "stop"


async def test_as_many_logprobs_may_be_streamed_and_a_batchs_large_events_stay_whole():
    async with serving(64) as rig:
        asking = rig.post("heavy", LONG_STREAM | {"prompt": [[5]] * 3, "stop_token_ids": [7]})
        for request in [await next_request(rig.scheduler) for _ in range(3)]:
            say(rig.scheduler, request, 400)
            say(rig.scheduler, request, 1, at=400, token_id=7)
        *events, done, _ = (await asking).text.split("\n\n")
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert done == "data: [DONE]" and max(map(len, events)) > reply_memory.SMALL_BYTES
    assert sum(len(choice["logprobs"]["top_logprobs"]) for choice in choices) == 3 * 401


async def test_a_reply_with_no_max_tokens_is_ended_with_400_when_it_outgrows_the_limit():
    async with serving(1, smollm_bundle()) as rig:
        asking = rig.post("heavy", CHAT, CHAT_ROUTE)
        # They fit while they are in arrays, but could never be encoded.
        say(rig.scheduler, request := await next_request(rig.scheduler), 500)
        response = await asking
        assert response.status_code == 400 and LIMIT in response.text
        await until(lambda: rig.scheduler.aborts == [request.id])


async def test_the_key_that_holds_most_pays_though_anothers_reply_is_the_largest():
    async with serving(2) as rig:
        light = rig.post("light", {"prompt": [5], "max_tokens": 6001})
        say(rig.scheduler, spared := await next_request(rig.scheduler), 6000)
        heavy = [rig.post("heavy", {"prompt": [5], "max_tokens": 3001}) for _ in range(6)]
        requests = [await next_request(rig.scheduler) for _ in heavy]
        for request in requests:
            say(rig.scheduler, request, 3000)
        await until(lambda: sum(each.done() for each in heavy) >= 3)
        for request in (*requests, spared):
            say(rig.scheduler, request, 1, at=request.sampling.max_tokens - 1)
        assert (await light).json()["usage"]["completion_tokens"] == 6001
        responses = await asyncio.gather(*heavy)
    assert sorted(each.status_code for each in responses) == [200] * 3 + [429] * 3
    assert all(LIMIT in each.text for each in responses if each.status_code == 429)


async def test_a_stream_that_nobody_reads_is_ended_and_its_reader_learns_why():
    async with serving(8) as rig:
        own = await rig.post_without_reading("heavy", LONG_STREAM | {"prompt": [5]})
        request, sent = await next_request(rig.scheduler), 0
        [reply] = rig.memory.replies
        [choice] = reply.calls[0].choices
        while choice.unread < 90:  # until the socket is full
            say(rig.scheduler, request, 30, at=sent)
            sent += 30
            while len(choice.output) < sent:
                assert not choice.finished
                await asyncio.sleep(0)
            await asyncio.sleep(0.005 * bool(choice.unread))
        say(rig.scheduler, request, 50_000, at=sent)
        await until(lambda: rig.scheduler.aborts)
        assert not rig.memory.replies and not choice.unread_logprobs
        assert LIMIT.encode() in (await read_to_the_end(own))[-1000:]


async def test_a_body_that_is_not_read_counts_and_is_cut_off_to_make_room_for_another_key():
    async with serving(32, smollm_bundle()) as rig:
        tokenizer = (await rig.router.dispatcher.resolve("")).tokenizer
        longest = max(range(tokenizer.vocab_size), key=lambda i: len(tokenizer.token_text(i)))
        count = 20 * MIB // len(json.dumps(tokenizer.token_text(longest)))
        own = await rig.post_without_reading("heavy", {"tokens": [longest] * count}, "/detokenize")
        await until(lambda: any(reply.size() > 16 * MIB for reply in rig.memory.replies))
        light = rig.post("light", {"prompt": [5], "max_tokens": 3000, "logprobs": 20})
        say(rig.scheduler, await next_request(rig.scheduler), 3000)
        assert len((await light).json()["choices"][0]["logprobs"]["tokens"]) == 3000
        assert len(await read_to_the_end(own)) < 16 * MIB


async def test_a_grpc_stream_that_nobody_reads_is_ended_and_what_grpc_keeps_still_counts():
    async with serving(16) as rig:
        asked = pb.GenerateRequest(tokens={"ids": [5]}, sampling={"logprobs": 20})
        call = rig.router.stub.Generate(asked, metadata=[("authorization", "Bearer heavy")])
        request = await next_request(rig.scheduler)
        [reply] = rig.memory.replies
        reply.hand_over = handed = Mock(wraps=reply.hand_over)
        say(rig.scheduler, request, 1000)
        await until(lambda: handed.call_count == 2)  # to a thread, and then to gRPC
        say(rig.scheduler, request, 90_000, at=1000)
        await until(lambda: rig.scheduler.aborts)
        assert rig.memory.left_behind.total() > 0
        with pytest.raises(grpc.aio.AioRpcError, match=LIMIT):
            async for _ in call:
                pass
        await until(lambda: rig.memory.left_behind.total() == 0)


async def test_the_estimates_are_above_what_logprobs_really_take():
    tokens = 1500
    async with serving(1024, smollm_bundle()) as rig:
        own = await rig.post_without_reading("heavy", CHAT | {"max_tokens": tokens}, CHAT_ROUTE)
        request = await next_request(rig.scheduler)
        [reply] = rig.memory.replies
        tracemalloc.start()
        try:
            for at in range(0, tokens - 10, 10):
                say(rig.scheduler, request, 10, at=at)
            await until(lambda: reply.encoded_bytes > 21 * 240 * (tokens - 10))
            assert tracemalloc.get_traced_memory()[0] < reply.size() + 200_000 < MIB
            say(rig.scheduler, request, 10, at=tokens - 10)
            await asyncio.get_running_loop().sock_recv(own, 1)
            assert tracemalloc.get_traced_memory()[1] < reply.encoded_bytes
        finally:
            tracemalloc.stop()
