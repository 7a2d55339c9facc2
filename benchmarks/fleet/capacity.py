"""What one router, one scheduler and one Redis can carry, and what a failing Redis costs a call.

    python -m benchmarks.fleet.capacity [--part replicas-1 --part bare ...]

The three are real processes, and the workers timed fakes. The load generator shares the
machine with them, so throughput would measure the machine. Each figure is instead the CPU time
that one process spent on a unit of work, under a load that leaves every process time to spare.
"""

import asyncio
import random
import re
import signal
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count
from typing import Any

import grpc
import psutil
import redis
import uvloop

from benchmarks.harness import (
    argument_parser,
    cpu_seconds,
    random_prompt,
)
from octavo import AsyncClient, SamplingParams
from octavo_core.pb.inference_pb2 import GenerateRequest
from tests.fleet.traffic import connect
from tests.support.scraping import get
from tests.support.services import PATIENCE, Cluster, Service, as_flags, free_port

PROMPT_TOKENS = 1024
STEP_SECONDS = 0.025
STREAMS, PROMPTS_A_SECOND, POOL_BLOCKS = 128, 10, 16384  # of one replica
OUTPUT_TOKENS = round(STREAMS / PROMPTS_A_SECOND / STEP_SECONDS)
SETTLE_SECONDS, MEASURE_SECONDS = 3, 6
SATURATED_PERCENT = 90
GENERATE = "/octavo.v1.Inference/Generate"
NO_PROXY = [("grpc.enable_http_proxy", 0)]
ONE_TOKEN = SamplingParams(max_tokens=1)
WORDS = ["time", "year", "people", "way", "day", "man", "thing", "life", "world", "school"]


def report(label: str, value: float, unit: str) -> None:
    print(f"{label:<58}{value:>10,.1f} {unit}", flush=True)


async def cpu_us(services: list[Service], work: Awaitable[Any]) -> list[float]:
    """The microseconds of CPU that each service spends, over all its threads, during `work`."""

    def spent() -> list[float]:
        return [cpu_seconds(each.process.pid) for each in services]

    before = spent()
    await work
    return [1e6 * (end - start) for start, end in zip(before, spent(), strict=True)]


class SteadyLoad:
    """For each replica, 128 streams of 512 tokens, of which 10 end and 10 begin each second.

    Messages are counted and not parsed, so that the client takes little of the machine.
    """

    def __init__(self, channel: grpc.aio.Channel, replicas: int) -> None:
        self.open = self.messages = 0
        self._replicas = replicas
        self._generate = channel.unary_stream(GENERATE, GenerateRequest.SerializeToString)

    async def fill_caches(self) -> None:
        """So that every new block evicts another."""
        for _ in range(POOL_BLOCKS * 16 // PROMPT_TOKENS // 8):
            await asyncio.gather(*(self._call(1) for _ in range(8 * self._replicas)))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The load has settled when the block begins."""
        task = asyncio.create_task(self._run())
        await asyncio.sleep(SETTLE_SECONDS)
        yield
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task  # raises if a call has failed

    async def _run(self) -> None:
        """Until cancelled. The first streams are as if they had arrived at the same rate."""
        streams, gap = STREAMS * self._replicas, 1 / (PROMPTS_A_SECOND * self._replicas)
        async with asyncio.TaskGroup() as calls:
            for place in range(streams):
                calls.create_task(self._call(1 + place * OUTPUT_TOKENS // streams))
            started = time.monotonic()
            for arrival in count():
                await asyncio.sleep(started + arrival * gap - time.monotonic())
                calls.create_task(self._call(OUTPUT_TOKENS))

    async def _call(self, tokens: int) -> None:
        request = GenerateRequest(prompt=" ".join(random.choices(WORDS, k=PROMPT_TOKENS)))
        request.sampling.max_tokens, request.sampling.ignore_eos = tokens, True
        self.open += 1
        async for _ in self._generate(request):
            self.messages += 1
        self.open -= 1


async def counters(scheduler: Service, after_seconds: float = 0) -> Counter[str]:
    """From one scrape, whose cost is part of the load."""
    await asyncio.sleep(after_seconds)
    text = (await asyncio.to_thread(get, scheduler, "/metrics")).text
    totals: Counter[str] = Counter()
    for name, value in re.findall(r"^octavo:(\w+)_total\S* (\S+)$", text, re.MULTILINE):
        totals[name] += round(float(value))
    return totals


async def steady_replicas(cluster: Cluster, replicas: int) -> None:
    """The load of a busy GPU on each replica, with Redis, full caches and scraped metrics."""
    store = cluster.redis().ready()
    scheduler = cluster.scheduler(redis_url=store.url)
    router = cluster.router(scheduler, redis_url=store.url)
    fake = {"no_check_kv": True, "step_seconds": STEP_SECONDS, "num_blocks": POOL_BLOCKS}
    cluster.fake_worker(scheduler, replicas=replicas, **fake)
    async with (
        await connect(router, replicas),
        grpc.aio.insecure_channel(router.grpc_address, NO_PROXY) as channel,
    ):
        load = SteadyLoad(channel, replicas)
        await load.fill_caches()
        async with load.running():
            before, messages, started = await counters(scheduler), load.messages, time.monotonic()
            psutil.cpu_percent()
            scrape = asyncio.create_task(counters(scheduler, after_seconds=MEASURE_SECONDS))
            spent = await cpu_us([scheduler, router, store], scrape)
            done, busy = scrape.result() - before, psutil.cpu_percent()
            seconds, streams = (time.monotonic() - started) * replicas, load.open / replicas
    print(f"{replicas} replicas, with the machine {busy:.0f}% busy. For each:")
    if busy > SATURATED_PERCENT:
        print("  The machine is saturated, so the load was not kept up and these do not count.")
    report("  Steps", done["steps"] / seconds, "a second")
    report("  Streams, at the end", streams, "open")
    report("  Prompt tokens", done["prefix_cache_queries"] / seconds, "a second")
    report("  Messages to clients", (load.messages - messages) / seconds, "a second")
    for name, each in zip(("Scheduler", "Router", "Redis"), spent, strict=True):
        report(f"  {name}", each / seconds / 1000, "ms of CPU a second")


async def bare(cluster: Cluster) -> None:
    """One replica's calls and messages through a server that only tokenises and writes."""
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.fleet.bare_server"]
    command += as_flags({"port": port, "step_seconds": STEP_SECONDS})
    server = Service(command, cluster.folder / "bare.log", None, port)
    cluster.services.append(server)
    async with grpc.aio.insecure_channel(server.grpc_address, NO_PROXY) as channel:
        await asyncio.wait_for(channel.channel_ready(), PATIENCE)
        load = SteadyLoad(channel, replicas=1)
        async with load.running():
            messages = load.messages
            [spent] = await cpu_us([server], asyncio.sleep(MEASURE_SECONDS))
            messages = load.messages - messages
    print("A bare gRPC server under one replica's load:")
    report("  Messages to clients", messages / MEASURE_SECONDS, "a second")
    report("  Server", spent / MEASURE_SECONDS / 1000, "ms of CPU a second")


async def calls(cluster: Cluster) -> None:
    """Cold prompts into full caches, so that each is looked up, stored, and evicts another."""
    store = cluster.redis().ready()
    scheduler = cluster.scheduler(redis_url=store.url)
    router = cluster.router(scheduler, redis_url=store.url)
    cluster.fake_worker(scheduler, replicas=4, no_check_kv=True, step_seconds=STEP_SECONDS)
    services, total = [router, scheduler, store], 800
    async with await connect(router, 4) as client:

        async def send(as_text: bool) -> None:
            for _ in range(total // 8):
                words = " ".join(random.choices(WORDS, k=PROMPT_TOKENS))
                ids = random_prompt(PROMPT_TOKENS)
                await client.generate(words if as_text else ids, ONE_TOKEN)

        await asyncio.gather(*(send(False) for _ in range(4)))
        by_id = await cpu_us(services, asyncio.gather(*(send(False) for _ in range(8))))
        by_text = await cpu_us(services, asyncio.gather(*(send(True) for _ in range(8))))
        for name, spent in zip(("Router", "Scheduler", "Redis"), by_id, strict=True):
            report(f"{name}, a call of {PROMPT_TOKENS:,} token ids", spent / total, "us")
        report("Router, the same as text", by_text[0] / total, "us")
        with redis.Redis("127.0.0.1", store.port) as admin:
            # An entry can be evicted between the scan and the question.
            used = sum(admin.memory_usage(key, 0) or 0 for key in admin.scan_iter(count=1000))
            report("Redis, memory for an entry", used / len(admin.keys("octavo:p:*")), "bytes")
        await failing_redis(client, store)


async def failing_redis(client: AsyncClient, store: Service) -> None:
    """The slowest whole call bounds the wait for Redis, beyond what it takes when all is well."""

    async def slowest(seconds: float) -> float:
        end, longest = time.monotonic() + seconds, 0.0
        while (started := time.monotonic()) < end:
            delta = (await client.generate(random.choices(range(99), k=64), ONE_TOKEN)).outputs[0]
            assert delta.receipt
            longest = max(longest, time.monotonic() - started - delta.receipt.prefill_seconds)
        return longest

    with redis.Redis("127.0.0.1", store.port) as admin:
        for state, cause in (
            ("healthy", lambda: None),
            ("flushed", admin.flushall),
            ("frozen", lambda: store.signal(signal.SIGSTOP)),
            ("thawed", lambda: store.signal(signal.SIGCONT)),
            ("killed", lambda: store.signal(signal.SIGKILL)),
        ):
            load = asyncio.gather(*(slowest(3) for _ in range(8)))
            await asyncio.sleep(0.5)
            cause()
            report(f"Slowest call less its prefill, Redis {state}", 1000 * max(await load), "ms")


PARTS = {f"replicas-{n}": partial(steady_replicas, replicas=n) for n in (1, 2, 4)}
PARTS |= {part.__name__: part for part in (bare, calls)}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--part", action="append", choices=PARTS, help="by default, all")
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:  # gRPC keeps to one loop
        for name in parser.parse_args().part or PARTS:
            with Cluster() as cluster:
                runner.run(PARTS[name](cluster))


if __name__ == "__main__":
    main()
