"""Redis is flushed, frozen and stopped under load. That may cost hits, and nothing else."""

import asyncio
import random
import signal

import redis

from octavo import SamplingParams
from octavo_core.protocol.request import Sampling
from tests.fleet.traffic import connect, until
from tests.support.fake_engine import expected_output

LEAD, DOCUMENT, READERS = 256, 1024, 3


class Readers:
    """Each asks about its own documents in turn. All documents begin alike, so hashing cannot
    tell them apart, and only Redis knows where one is cached."""

    def __init__(self, client):
        self.outputs = []
        self._tasks = [asyncio.create_task(self._read(client, i)) for i in range(READERS)]

    async def _read(self, client, seed):
        draw = random.Random(seed)
        documents = [[7] * LEAD + draw.choices(range(9000), k=DOCUMENT - LEAD) for _ in range(4)]
        while True:
            for document in documents:
                prompt = [*document, draw.randrange(9000)]
                params = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True)
                [output] = (await client.generate(prompt, params)).outputs
                assert output.token_ids == expected_output(prompt, Sampling(max_tokens=3))
                self.outputs.append(output)

    async def see(self, count, test):
        """Wait for so many new requests in a row that pass the test."""
        start = len(self.outputs)

        def seen():
            for task in self._tasks:
                assert not task.done(), task.result()
            latest = self.outputs[start:][-count:]
            return len(latest) == count and all(map(test, latest))

        await until(seen)

    def stop(self):
        for task in self._tasks:
            task.cancel()


def routed_to_its_cache(output):
    return output.receipt.route_reason == "prefix" and output.usage.cached_tokens == DOCUMENT


def routed_without_redis(output):
    return output.receipt.route_reason in ("hash", "load")


async def test_no_request_fails_and_the_hit_rate_returns(cluster):
    store = cluster.redis()
    scheduler = cluster.scheduler(redis_url=store.url)
    # Long enough for a busy machine. benchmarks/fleet/capacity.py measures the default's bound.
    router = cluster.router(scheduler, redis_url=store.url, redis_timeout=0.5)
    cluster.fake_worker(scheduler, b"", replicas=8, no_check_kv=True, step_seconds=0.005)
    async with await connect(router, 8) as client:
        readers = Readers(client)
        await readers.see(36, routed_to_its_cache)

        with redis.Redis("127.0.0.1", store.port) as admin:
            admin.flushall()
            await until(lambda: admin.zcard("octavo:leases") == 8)
        await readers.see(36, routed_to_its_cache)

        store.signal(signal.SIGSTOP)
        await readers.see(36, routed_without_redis)
        store.signal(signal.SIGCONT)
        await readers.see(36, routed_to_its_cache)

        store.kill()
        await readers.see(36, routed_without_redis)
        store.start()
        await readers.see(36, routed_to_its_cache)
        readers.stop()

    for service in (router, scheduler):
        service.signal(signal.SIGTERM)
        assert await asyncio.to_thread(service.wait) == 0
