"""The HTTP client against a fake that answers as other servers do, well and badly."""

import asyncio
import json
import re
from contextlib import asynccontextmanager

import pytest

from octavo.bench.http_target import HttpTarget
from octavo.bench.traffic import Level, Traffic
from octavo.bench.workload import Span, Workload
from octavo_core.api.call import Chat, GenerateInput, Usage

USAGE = {"choices": [], "usage": {"prompt_tokens": 4, "completion_tokens": 3}}
TOKEN = {"choices": [{"text": "a", "finish_reason": None}]}
FINISH = {"choices": [{"text": "", "finish_reason": "length"}]}
STREAM = "200 OK\r\nContent-Type: text/event-stream"


def events(*chunks):
    return "".join(f"data: {c if isinstance(c, str) else json.dumps(c)}\r\n\r\n" for c in chunks)


@asynccontextmanager
async def target_that_gets(head, reply, **options):
    """Yields the target and the list of bodies that it has sent."""
    bodies = []

    async def answer(reader, writer):
        length = re.search(rb"content-length: (\d+)", (await reader.readuntil(b"\r\n\r\n")).lower())
        bodies.append(json.loads(await reader.readexactly(int(length[1]))))
        writer.write(f"HTTP/1.1 {head}\r\nConnection: close\r\n\r\n{reply}".encode())
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        target = HttpTarget(f"http://127.0.0.1:{port}/v1/", "m", **options)
        yield target, bodies
        await target.close()


async def one_sample(target):
    workload = Workload(count=1, inputs=Span(4, 4), outputs=Span(3, 3))
    [sample] = await Traffic(target, workload).run(workload.draw(), Level())
    return sample


async def test_tokens_are_counted_by_usage_and_not_by_chunks():
    reply = ": keep-alive\n\n" + events(TOKEN, TOKEN, FINISH, USAGE, "[DONE]")
    async with target_that_gets(STREAM, reply) as (target, _):
        sample = await one_sample(target)
    assert (sample.error, sample.usage, len(sample.gaps)) == (None, Usage(4, 3, 0), 1)


@pytest.mark.parametrize(
    ("chunks", "first_tokens"),
    [
        ([TOKEN, TOKEN], 1),
        ([TOKEN], 3),
        ([TOKEN | {"usage": {"prompt_tokens": 4, "completion_tokens": 2}}, TOKEN], 2),
    ],
)
async def test_first_chunk_has_the_tokens_that_it_says_or_else_one_unless_it_is_alone(
    chunks, first_tokens
):
    async with target_that_gets(STREAM, events(*chunks, FINISH, USAGE)) as (target, _):
        assert (await one_sample(target)).first_tokens == first_tokens


async def test_the_empty_chunk_that_opens_a_chat_is_no_first_token():
    deltas = [{"role": "assistant", "content": ""}, {"reasoning_content": "hm"}, {"content": "Hi"}]
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    reply = events(*chunks, {"choices": [{"delta": {}, "finish_reason": "stop"}]})
    async with target_that_gets(STREAM, reply) as (target, _):
        call = GenerateInput(prompt=Chat([{"role": "user", "content": "Hello"}]))
        pieces = [(piece.has_tokens, piece.text) async for piece in target.stream(call)]
    assert pieces == [(False, ""), (True, ""), (True, "Hi"), (False, "")]


async def test_extra_body_adds_and_removes_fields():
    extra = {"ignore_eos": None, "min_tokens": 3}
    async with target_that_gets(STREAM, "", extra_body=extra) as (target, bodies):
        await one_sample(target)
    [body] = bodies
    assert len(body.pop("prompt")) == 4
    assert body == {
        "model": "m",
        "max_tokens": 3,
        "min_tokens": 3,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


@pytest.mark.parametrize(
    ("head", "reply", "cause"),
    [
        ("429 Too Many", '{"error": {"message": "full"}}', "status 429: full"),
        ("502 Bad Gateway", "<h1>Bad\nGateway</h1>", "status 502: <h1>Bad Gateway"),
        ("200 OK\r\nContent-Type: application/json", "{}", "not a stream"),
        (STREAM, events(TOKEN, {"error": {"message": "lost"}}), "error in the stream: lost"),
        (STREAM, events(TOKEN, USAGE), "no finish_reason"),
        (STREAM, events(TOKEN, FINISH, "[DONE]"), "no usage"),
        (STREAM, events(TOKEN, "[1, 2]"), "not in OpenAI's form"),
        (STREAM, events(FINISH, {"usage": {"total_tokens": 7}}), "not in OpenAI's form"),
        (STREAM + "\r\nContent-Length: 9999", events(TOKEN), "the connection failed"),
    ],
)
async def test_a_bad_reply_is_one_failure_with_its_cause_and_is_not_retried(head, reply, cause):
    async with target_that_gets(head, reply) as (target, bodies):
        sample = await one_sample(target)
    assert cause in sample.error
    assert len(bodies) == 1
