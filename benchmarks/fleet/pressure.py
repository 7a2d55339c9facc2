"""A server under more than it should be given.

    python -m benchmarks.fleet.pressure TRIAL

streams-real      2,048 streams at once on SmolLM2-135M-Instruct
streams-fake      10,000 on timed fake workers
overload          ten times what the real model can serve
overload-shared   the same, with every process on every core
long-prompt       128,000 tokens of text beside a running stream, on a timed fake worker
"""

import asyncio
import gc
import multiprocessing
import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import grpc
import httpx2
import numpy as np
import uvloop
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.harness import SMOLLM_135M, argument_parser, exactly, random_prompt
from octavo import AsyncClient, Overloaded
from tests.support.scraping import metric
from tests.support.services import Cluster, Service, wait_for


def _probe(http_url: str, grpc_address: str, started, stop, slowest) -> None:
    with grpc.insecure_channel(grpc_address) as channel, httpx2.Client(timeout=60) as http:
        stub = health_pb2_grpc.HealthStub(channel)
        checks = (
            lambda: http.get(f"{http_url}/health").raise_for_status(),
            lambda: stub.Check(health_pb2.HealthCheckRequest()),
        )
        while not stop.wait(0.1):
            for index, check in enumerate(checks):
                asked = time.perf_counter()
                check()
                slowest[index] = max(slowest[index], time.perf_counter() - asked)
            started.set()


@contextmanager
def health_checks(router: Service) -> Iterator[None]:
    """From a process of their own, so that the busy client does not count against the server."""
    spawn = multiprocessing.get_context("spawn")
    started, stop, slowest = spawn.Event(), spawn.Event(), spawn.Array("d", 2)
    arguments = router.http_url, router.grpc_address, started, stop, slowest
    prober = spawn.Process(target=_probe, args=arguments, daemon=True)
    prober.start()
    started.wait(60)
    yield
    stop.set()
    prober.join()
    assert prober.exitcode == 0, "a health check failed"
    print(f"slowest health check: HTTP {slowest[0] * 1e3:.0f} ms, gRPC {slowest[1] * 1e3:.0f} ms")


async def crowd(router: Service, streams: int, tokens: int, ramp_seconds: float = 0) -> None:
    spans = []
    gc.disable()  # the client's own pauses would turn the ramp into bursts

    async def one(client: AsyncClient, index: int) -> None:
        await asyncio.sleep(ramp_seconds * index / streams)
        stream = client.generate_stream(random_prompt(2), exactly(tokens))
        arrivals = [time.perf_counter() async for delta in stream for _ in delta.token_ids]
        assert len(arrivals) == tokens
        spans.append((arrivals[0], arrivals[-1]))

    started = time.perf_counter()
    with health_checks(router):
        async with AsyncClient(router.grpc_address) as client:
            await asyncio.gather(*(one(client, index) for index in range(streams)))
    changes = sorted(
        (time, step) for span in spans for time, step in zip(span, (1, -1), strict=True)
    )
    together = np.cumsum([step for _, step in changes]).max()
    print(
        f"{streams:,} streams of {tokens} tokens, all whole, in "
        f"{time.perf_counter() - started:.0f} s; {together:,} were mid-answer at one moment"
    )


async def streams_real(cluster: Cluster) -> None:
    limits = {"max_num_seqs": 2048, "max_num_batched_tokens": 4096, "num_gpu_blocks_override": 4096}
    await crowd(cluster.serve(SMOLLM_135M, **limits).ready(), 2048, 6)


async def streams_fake(cluster: Cluster) -> None:
    scheduler = cluster.scheduler()
    router = cluster.router(scheduler)
    cluster.fake_worker(
        scheduler, replicas=10, max_num_seqs=1280, step_seconds=4.0, no_check_kv=True
    )
    cluster.ready()
    await asyncio.to_thread(wait_for, lambda: metric(router, "replicas") == 10)
    await crowd(router, 10_000, 21, ramp_seconds=67)


async def overload(cluster: Cluster) -> None:
    """The worker has a core to itself, as it would a GPU. Children inherit this process's cores."""
    own, *others = os.sched_getaffinity(0)
    if not others:
        raise SystemExit("This trial needs two cores.")
    os.sched_setaffinity(0, others)
    scheduler = cluster.scheduler(max_queued_requests=16)
    router = cluster.router(scheduler)
    os.sched_setaffinity(0, [own])
    cluster.worker(SMOLLM_135M, scheduler, max_num_seqs=16, env={"OMP_NUM_THREADS": "1"})
    os.sched_setaffinity(0, others)
    await flood(router.ready())


async def overload_shared(cluster: Cluster) -> None:
    await flood(cluster.serve(SMOLLM_135M, max_num_seqs=16, max_queued_requests=16).ready())


async def flood(server: Service, seconds: float = 30) -> None:
    served, refused = [], []

    async def one(client: AsyncClient) -> None:
        asked = time.perf_counter()
        try:
            await client.generate(random_prompt(16), exactly(8))
            served.append(time.perf_counter())
        except Overloaded:
            refused.append(time.perf_counter() - asked)

    def rate() -> float:
        """Requests a second, from the end of the first batch to that of the last."""
        ends = [served[i] for i in range(15, len(served), 16)]
        served.clear()
        return 16 * (len(ends) - 1) / (ends[-1] - ends[0])

    async def saturate(client: AsyncClient) -> float:
        async def user(until: float) -> None:
            while time.perf_counter() < until:
                await one(client)

        await asyncio.gather(*(user(time.perf_counter() + seconds / 2) for _ in range(24)))
        return rate()

    async with AsyncClient(server.grpc_address) as client:
        before = await saturate(client)
        async with asyncio.TaskGroup() as group:
            due, end = time.perf_counter(), time.perf_counter() + seconds
            while (due := due + random.expovariate(10 * before)) < end:
                await asyncio.sleep(due - time.perf_counter())
                group.create_task(one(client))
        admitted = rate()
        after = await saturate(client)
    p50, p99 = np.percentile(refused, [50, 99]) * 1e3
    print(f"peak {before:.2f} requests a second before and {after:.2f} after")
    print(
        f"at ten times that: {admitted:.2f}, or {admitted / max(before, after):.0%} of the better"
    )
    print(f"{len(refused):,} refused, in {p50:.1f} ms at the median and {p99:.1f} ms at p99")


async def long_prompt(cluster: Cluster) -> None:
    scheduler = cluster.scheduler()
    router = cluster.router(scheduler)
    limits = {"max_model_len": 140_000, "num_blocks": 20_000}
    cluster.fake_worker(scheduler, step_seconds=0.02, no_check_kv=True, **limits)
    cluster.ready()
    words = ["the", "of", "and", "river", "stone", "light", "under", "again"]
    text = " ".join(random.Random(0).choices(words, k=128_000))

    async def longest_pause(client: AsyncClient) -> float:
        times = [time.perf_counter() async for _ in client.generate_stream("Hi", exactly(150))]
        return max(after - before for before, after in pairwise(times)) * 1e3

    async with AsyncClient(router.grpc_address) as client:
        alone = await longest_pause(client)
        stream = asyncio.create_task(longest_pause(client))
        await asyncio.sleep(0.3)
        usage = (await client.generate(text, exactly(1))).outputs[0].usage
        assert not stream.done(), "the stream ended before the long prompt did"
        print(
            f"longest pause of a stream with 20 ms steps: {alone:.0f} ms alone, "
            f"{await stream:.0f} ms beside a prompt of {usage.prompt_tokens:,} tokens"
        )


def main() -> None:
    trials = streams_real, streams_fake, overload, overload_shared, long_prompt
    by_name = {trial.__name__.replace("_", "-"): trial for trial in trials}
    parser = argument_parser(__doc__)
    parser.add_argument("trial", choices=by_name)
    trial = by_name[parser.parse_args().trial]
    with Cluster() as cluster:
        uvloop.run(asyncio.wait_for(trial(cluster), 600))


if __name__ == "__main__":
    main()
