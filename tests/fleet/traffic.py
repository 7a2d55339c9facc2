"""Streams that a test can disturb while they run."""

import asyncio

import grpc

from octavo import AsyncClient, SamplingParams
from octavo_core.pb import internal_pb2 as pb
from octavo_core.pb.internal_pb2_grpc import SchedulerStub
from octavo_core.protocol.request import Sampling
from tests.support.fake_engine import expected_output
from tests.support.services import PATIENCE


def calls(count, tokens):
    return [
        (
            [1000 + seed] * (20 + seed % 50),
            SamplingParams(seed=seed, temperature=1.0, max_tokens=tokens, ignore_eos=True),
        )
        for seed in range(count)
    ]


def assert_undisturbed(streams, asked):
    assert streams.tokens == [
        expected_output(prompt, Sampling(max_tokens=p.max_tokens, temperature=1.0, seed=p.seed))
        for prompt, p in asked
    ]


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def replicas_of(client):
    return sum(model.replicas for model in await client.models())


async def connect(router, replicas, **options):
    """A client of the router, once that knows of so many replicas."""
    await asyncio.to_thread(router.ready)
    client = AsyncClient(router.grpc_address, **options)
    await expect_replicas(client, replicas)
    return client


async def expect_replicas(client, count):
    async with asyncio.timeout(PATIENCE):
        while await replicas_of(client) != count:  # noqa: ASYNC110
            await asyncio.sleep(0.05)


class Streams:
    """Reads one stream for each (prompt, params), all at once."""

    def __init__(self, client, calls):
        self.deltas = [[] for _ in calls]
        self._reading = asyncio.gather(
            *(self._read(client, call, into) for call, into in zip(calls, self.deltas, strict=True))
        )

    @staticmethod
    async def _read(client, call, into):
        is_chat = isinstance(call[0][0], dict)
        async for delta in (client.chat_stream if is_chat else client.generate_stream)(*call):
            into.append(delta)

    @property
    def tokens(self):
        return [[token for delta in each for token in delta.token_ids] for each in self.deltas]

    @property
    def texts(self):
        return ["".join(delta.text for delta in each) for each in self.deltas]

    @property
    def receipts(self):
        return [each[-1].receipt for each in self.deltas]

    async def reach(self, tokens):
        """Wait until every stream has this many tokens."""
        await until(lambda: min(map(len, self.tokens)) >= tokens or self._reading.done())
        assert not self._reading.done(), self._reading.result()

    async def finish(self):
        await self._reading
        return self

    async def cancel(self):
        self._reading.cancel()
        await asyncio.gather(self._reading, return_exceptions=True)


async def replicas_on(scheduler):
    async with grpc.aio.insecure_channel(scheduler.grpc_address) as channel:
        ask = SchedulerStub(channel).CountReplicas
        return (await ask(pb.Empty(), wait_for_ready=True, timeout=PATIENCE)).replicas


async def expect_spread(schedulers, wanted):
    async with asyncio.timeout(PATIENCE):
        while sorted([await replicas_on(each) for each in schedulers]) != wanted:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
