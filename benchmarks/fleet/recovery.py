"""How soon a fleet recovers from a stuck queue, and from a replica that fails every request.

    python -m benchmarks.fleet.recovery

Routers and schedulers are real processes, and the workers timed fakes. A worker has joined from
the moment that the first router lists it, which is polled every 5 ms.
"""

import asyncio
import signal
import time
from contextlib import AsyncExitStack

import uvloop

from benchmarks.harness import argument_parser, print_header, print_row
from octavo import AsyncClient, SamplingParams
from tests.fleet.traffic import Streams, calls, connect, replicas_of
from tests.support.services import Cluster

FAKE = {"bundle": b"", "no_check_kv": True, "step_seconds": 0.02}
STUCK_CASES = [(1, 5), (4, 64), (4, 240)]  # routers, and the requests that wait


async def when_replicas(client: AsyncClient, count: int) -> float:
    while await replicas_of(client) != count:  # noqa: ASYNC110
        await asyncio.sleep(0.005)
    return time.monotonic()


async def when_started(client: AsyncClient, prompt: list[int], params: SamplingParams) -> float:
    times = [time.monotonic() async for _ in client.generate_stream(prompt, params)]
    return times[0]


async def stuck_queue(cluster: Cluster, routers: int, requests: int) -> None:
    """Two endless streams hold one worker's rows. Another joins, on the other scheduler."""
    schedulers = [cluster.scheduler(), cluster.scheduler()]
    services = [cluster.router(schedulers) for _ in range(routers)]
    cluster.fake_worker(schedulers[0], max_num_seqs=2, **FAKE)
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(await connect(each, 1)) for each in services]
        await asyncio.to_thread(schedulers[1].ready)
        endless = Streams(clients[0], calls(2, 8000))
        await endless.reach(1)
        asked = enumerate(calls(requests, 50))
        starts = asyncio.gather(*(when_started(clients[i % routers], *call) for i, call in asked))
        cluster.fake_worker(schedulers[1], **FAKE)
        joined = await when_replicas(clients[0], 2)
        waits = sorted(start - joined for start in await starts)
        await endless.cancel()
    print_row(requests, routers, *(f"{waits[at]:.2f}" for at in (0, len(waits) // 2, -1)))


async def broken_replica(cluster: Cluster, streams: int) -> str:
    scheduler = cluster.scheduler()
    router = cluster.router(scheduler)
    workers = [cluster.fake_worker(scheduler, **FAKE) for _ in range(2)]
    async with await connect(router, 2) as client:
        running = Streams(client, calls(streams, 150))
        await running.reach(5)
        broke = time.monotonic()
        workers[0].signal(signal.SIGUSR1)
        out = await when_replicas(client, 1)
        workers[0].signal(signal.SIGUSR1)
        back = await when_replicas(client, 2)
        moved = sum(receipt.migrations for receipt in (await running.finish()).receipts)
    return (
        f"\nA broken replica was out after {out - broke:.2f} s, and back {back - out:.2f} s after "
        f"it was mended. {moved} of {streams} streams moved, and none failed."
    )


def main() -> None:
    argument_parser(__doc__).parse_args()
    print("Seconds from a worker's joining to the first tokens of the requests that waited.")
    print_header("Requests", "Routers", "First", "Median", "Last")
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        for case in STUCK_CASES:
            with Cluster() as cluster:
                runner.run(stuck_queue(cluster, *case))
        with Cluster() as cluster:
            print(runner.run(broken_replica(cluster, 64)))


if __name__ == "__main__":
    main()
