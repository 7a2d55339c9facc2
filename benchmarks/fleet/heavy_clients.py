"""Clients that keep to every limit and cost as much as they can, for neighbours.py.

They write to bare sockets, so that most of the machine is left to the server.
"""

import asyncio
import json
import random
import socket
import time
from collections import Counter
from contextlib import suppress
from itertools import count

import uvloop

from benchmarks.harness import random_prompt

KEY = "heavy"
FLOOD = 100  # times the light client's load
CHAT = "/v1/chat/completions"
LOGPROBS = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20}


def light_request() -> dict:
    return {"prompt": random_prompt(32), "max_tokens": 64, "ignore_eos": True, "stream": True}


class HeavyClient:
    def __init__(self, port: int, light_rate: float) -> None:
        self.statuses = Counter()
        self._port, self._light_rate = port, light_rate

    async def slow_schema(self) -> None:
        """A new schema each time that takes a second to compile, with n=64"""

        def body():
            first = random.randrange(9900, 10_000)
            fields = {f"f{i}": {"type": "integer", "multipleOf": first + i} for i in range(8)}
            schema = {"type": "object", "properties": fields, "required": list(fields)}
            return {"prompt": "JSON:", "guided_json": schema, "n": 64, "max_tokens": 1}

        await self._repeat(2, body)

    async def ambiguous_grammar(self) -> None:
        """A grammar whose masks take longer with every token"""
        body = {"prompt": "A", "guided_grammar": "start: s\ns: s s | /[a-z ]/"}
        await self._repeat(4, lambda: body | {"max_tokens": 40})

    async def logprobs(self) -> None:
        """Unstreamed chats with n=64 and 20 alternatives"""
        body = LOGPROBS | {"n": 64, "max_tokens": 50, "ignore_eos": True}
        await self._repeat(2, lambda: body, CHAT)

    async def impossible_reply(self) -> None:
        """344 million logprobs, asked for ten times a second"""
        body = {"prompt": [[1000]] * 16, "n": 128, "max_tokens": 8000, "logprobs": 20}
        await self._at_rate(10, lambda: body)

    async def tokenize(self) -> None:
        """Four /tokenize calls of 2 MB at once"""
        words = ("".join(random.choices("etaoinshr", k=7)) for _ in range(250_000))
        body = {"prompt": " ".join(words)}
        await self._repeat(4, lambda: body, "/tokenize")

    async def long_prompts(self) -> None:
        """Four prompts of 7,800 tokens at once, with n=128"""
        options = {"n": 128, "max_tokens": 16, "ignore_eos": True}
        await self._repeat(4, lambda: options | {"prompt": random_prompt(7800)})

    async def flood(self) -> None:
        """The light client's requests, at 100 times its rate"""
        await self._at_rate(FLOOD * self._light_rate, light_request)

    async def unread_replies(self) -> None:
        """Logprobs of a fake model and echoes, streamed or not, and never read"""
        chat = LOGPROBS | {"model": "fake", "n": 8, "max_tokens": 200, "ignore_eos": True}
        echo = {"model": "fake", "prompt": " responsibilities" * 4000, "echo": True, "n": 128}
        bodies = [(CHAT, chat), (CHAT, chat | {"stream": True}), *[("/v1/completions", echo)] * 2]
        unread = []
        while True:
            for route, body in bodies:
                unread.append(await self._send(route, body, buffer=4096))
                await asyncio.sleep(1 / 3)

    async def _repeat(self, at_once: int, body, route: str = "/v1/completions") -> None:
        async def one() -> None:
            while True:
                await self._post(route, body())

        await asyncio.gather(*(one() for _ in range(at_once)))

    async def _at_rate(self, rate: float, body) -> None:
        started = time.monotonic()
        async with asyncio.TaskGroup() as group:
            for number in count():
                await asyncio.sleep(started + number / rate - time.monotonic())
                group.create_task(self._post("/v1/completions", body()))

    async def _post(self, route: str, body: dict) -> None:
        loop = asyncio.get_running_loop()
        with await self._send(route, body) as connection:
            status = (await loop.sock_recv(connection, 12))[9:].decode()
            while await loop.sock_recv(connection, 1 << 20):
                pass
        self.statuses[status] += 1

    async def _send(self, route: str, body: dict, buffer: int = 0) -> socket.socket:
        loop, connection = asyncio.get_running_loop(), socket.socket()
        connection.setblocking(False)
        if buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
        data = json.dumps({"model": "real"} | body).encode()
        head = (
            f"POST {route} HTTP/1.1\r\nx-api-key: {KEY}\r\nconnection: close\r\n"
            f"content-type: application/json\r\ncontent-length: {len(data)}\r\n\r\n"
        )
        await loop.sock_connect(connection, ("127.0.0.1", self._port))
        await loop.sock_sendall(connection, head.encode() + data)
        self.statuses["sent"] += 1
        return connection


CLIENTS = (
    "slow_schema",
    "ambiguous_grammar",
    "logprobs",
    "impossible_reply",
    "unread_replies",
    "long_prompts",
    "flood",
    "tokenize",
)


def run(name: str, port: int, light_rate: float, seconds: float) -> Counter:
    """In a process of its own. Returns how many requests it sent, and their statuses."""
    client = HeavyClient(port, light_rate)

    async def for_a_while() -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(getattr(client, name)(), seconds)

    uvloop.run(for_a_while())
    return client.statuses
