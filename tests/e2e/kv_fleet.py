"""Real workers whose KV a test moves about, and answers that can be compared bit for bit."""

import asyncio
import random
import signal
from typing import NamedTuple

from redis import Redis

from octavo import SamplingParams
from tests.fleet.traffic import connect, expect_replicas, until
from tests.support.scraping import metric

# A random model so wide that computing a prompt takes longer than fetching it.
SMALL = {"max_position_embeddings": 2048, "hidden_size": 384, "intermediate_size": 8192}


class Answer(NamedTuple):
    bits: list  # each token's log-probability, with those of the five likeliest
    receipt: object


def prompt_of(seed, tokens):
    return random.Random(seed).choices(range(3, 131), k=tokens)


def sampling(tokens):
    return SamplingParams(seed=7, temperature=1.0, max_tokens=tokens, ignore_eos=True, logprobs=5)


class KVFleet:
    """Its router takes the replicas in turn, so a prompt goes where its prefix is not."""

    def __init__(self, cluster, model, served_as="", **options):
        self.cluster = cluster
        self.workers = []
        self._model, self._served_as, self._options = model, served_as, options
        self.redis_url = cluster.redis().ready().url
        self.scheduler = cluster.scheduler(redis_url=self.redis_url)
        routing = {"routing_policy": "round-robin", "split_min_tokens": 128}
        self.router = cluster.router(self.scheduler, redis_url=self.redis_url, **routing)

    async def __aenter__(self):
        self.client = await connect(self.router, self._listed(), model=self._served_as)
        return self

    async def __aexit__(self, *_):
        await self.client.close()

    def start(self, **options):
        options = {"device": "cpu", "drain_timeout": 0} | self._options | options
        self.workers.append(worker := self.cluster.worker(self._model, self.scheduler, **options))
        return worker

    async def add(self, **options):
        worker = await asyncio.to_thread(self.start(**options).ready)
        await self.settle()
        return worker

    async def stop(self, worker, number=signal.SIGTERM):
        worker.signal(number)
        await self.lose(worker)

    async def lose(self, worker):
        await asyncio.to_thread(worker.wait)
        self.workers.remove(worker)
        await self.settle()

    def worker_of(self, replica):
        return next(worker for worker in self.workers if f" as {replica}" in worker.log)

    async def settle(self):
        await expect_replicas(self.client, self._listed())

    def _listed(self):
        """An adapter is listed beside its model."""
        return len(self.workers) * (2 if self._served_as else 1)

    async def ask(self, prompt, tokens=8, after_first=None, **options):
        bits = []
        async for delta in self.client.generate_stream(prompt, sampling(tokens), **options):
            if after_first and not bits:
                after_first()
            bits += delta.logprobs
        assert len(bits) == tokens
        return Answer(bits, delta.receipt)

    async def registry_knows(self, replica):
        with Redis.from_url(self.redis_url) as redis:
            await until(lambda: redis.keys(f"octavo:*{replica}*"))

    async def nothing_is_held(self):
        await until(lambda: metric(self.scheduler, "kv_cache_usage_perc") == 0)
