"""What a network between a scheduler and its worker costs in throughput.

    python -m benchmarks.fleet.round_trip

Router and scheduler are real processes, and the worker a timed fake. Its stream passes through a
proxy on loopback that holds every byte for half the round trip. Runs with and without the delay
take turns. The proxy sleeps at least as long as it is told, so the last column gives the round
trip that the scheduler measured, its own work and gRPC's included.
"""

import argparse
import asyncio
import socket
import statistics
import time
from contextlib import suppress
from queue import Queue
from threading import Thread

import uvloop

from benchmarks.harness import (
    argument_parser,
    exactly,
    print_header,
    print_row,
)
from octavo import AsyncClient
from tests.fleet.traffic import connect
from tests.support.scraping import metric
from tests.support.services import Cluster

RUN_SECONDS, RUNS = 1.5, 3
CASES = [(0.001, 1), (0.002, 16), (0.006, 64)]  # a step's seconds, and the streams


class DelayingProxy:
    """Relays the connections to a port of its own to another port of loopback."""

    def __init__(self, target_port: int) -> None:
        self.round_trip = 0.0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        Thread(target=self._accept, args=(target_port,), daemon=True).start()

    def _accept(self, target_port: int) -> None:
        while True:
            ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", target_port))
            for source, sink in (ends, ends[::-1]):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                held: Queue[tuple[float, bytes]] = Queue()
                Thread(target=self._read, args=(source, held), daemon=True).start()
                Thread(target=self._write, args=(sink, held), daemon=True).start()

    def _read(self, source: socket.socket, held: Queue[tuple[float, bytes]]) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 16):
                held.put((time.monotonic() + self.round_trip / 2, data))
        held.put((0.0, b""))

    @staticmethod
    def _write(sink: socket.socket, held: Queue[tuple[float, bytes]]) -> None:
        with sink, suppress(OSError):
            for due, data in iter(held.get, (0.0, b"")):
                if (left := due - time.monotonic()) > 0:
                    time.sleep(left)
                sink.sendall(data)


async def tokens_a_second(client: AsyncClient, streams: int, tokens: int) -> float:
    params, started = exactly(tokens), time.monotonic()
    await asyncio.gather(*(client.generate([10 + i], params) for i in range(streams)))
    return streams * tokens / (time.monotonic() - started)


async def compare(
    cluster: Cluster, step_seconds: float, streams: int, options: argparse.Namespace
) -> None:
    pace = {"plan_window": options.plan_window, "max_plan_steps": options.max_plan_steps}
    scheduler = cluster.scheduler(**pace)
    router = cluster.router(scheduler)
    proxy = DelayingProxy((await asyncio.to_thread(scheduler.ready)).grpc_port)
    cluster.fake_worker(proxy.address, b"", no_check_kv=True, step_seconds=step_seconds)
    rates: dict[float, list[float]] = {0.0: [], options.round_trip_ms / 1000: []}
    async with await connect(router, 1) as client:
        await tokens_a_second(client, streams, 32)
        for round_trip in [*rates] * RUNS:
            proxy.round_trip, tokens = round_trip, round(RUN_SECONDS / step_seconds)
            rates[round_trip].append(await tokens_a_second(client, streams, tokens))
    near, far = map(statistics.median, rates.values())
    measured = await asyncio.to_thread(metric, scheduler, "plan_round_trip_seconds")
    speeds = (f"{each:,.0f}" for each in (streams / step_seconds, near, far))
    ratio, trip = f"{far / near:.3f}", f"{1000 * measured:.1f}"
    print_row(f"{1000 * step_seconds:.0f}", streams, *speeds, ratio, trip)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--round-trip-ms", type=float, default=2.0)
    parser.add_argument("--plan-window", type=int, help="for the scheduler")
    parser.add_argument("--max-plan-steps", type=int, help="for the scheduler")
    options = parser.parse_args()
    if options.round_trip_ms <= 0:
        parser.error("--round-trip-ms must be above 0")
    speeds = "The fake's limit, tokens/s", "No delay", "Delayed", "Ratio"
    print_header("Step, ms", "Streams", *speeds, "Round trip, ms")
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        for step_seconds, streams in CASES:
            with Cluster() as cluster:
                runner.run(compare(cluster, step_seconds, streams, options))


if __name__ == "__main__":
    main()
