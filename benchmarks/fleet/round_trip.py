"""What a network between a scheduler and its worker costs in throughput.

    python -m benchmarks.fleet.round_trip

Router and scheduler are real processes, and the worker a timed fake. Its stream passes through a
proxy on loopback that holds every byte for half the round trip. Runs with and without the delay
take turns. The proxy sleeps at least as long as it is told, so the last column gives the round
trip that the scheduler measured, its own work and gRPC's included.
"""

import argparse
import asyncio
import re
import socket
import statistics
import time
from contextlib import suppress
from queue import Queue
from threading import Thread

import httpx2
import uvloop

from octavo import AsyncClient, SamplingParams
from tests.fleet.traffic import connect
from tests.support.services import Cluster, Service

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
    params, started = SamplingParams(max_tokens=tokens, ignore_eos=True), time.monotonic()
    await asyncio.gather(*(client.generate([10 + i], params) for i in range(streams)))
    return streams * tokens / (time.monotonic() - started)


async def measured_round_trip(scheduler: Service) -> float:
    async with httpx2.AsyncClient(trust_env=False) as http:
        text = (await http.get(f"{scheduler.http_url}/metrics")).text
    [seconds] = re.findall(r"^octavo:plan_round_trip_seconds\S* (\S+)$", text, re.MULTILINE)
    return float(seconds)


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
    print(
        f"{1000 * step_seconds:7.0f} {streams:7} {streams / step_seconds:9,.0f} {near:9,.0f} "
        f"{far:9,.0f} {far / near:6.3f} {1000 * await measured_round_trip(scheduler):8.1f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--round-trip-ms", type=float, default=2.0)
    parser.add_argument("--plan-window", type=int, help="for the scheduler")
    parser.add_argument("--max-plan-steps", type=int, help="for the scheduler")
    options = parser.parse_args()
    if options.round_trip_ms <= 0:
        parser.error("--round-trip-ms must be above 0")
    print("Tokens a second: the device's limit, with no delay, and with the delay.")
    print("step ms streams     limit  no delay   delayed  ratio  trip ms")
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        for step_seconds, streams in CASES:
            with Cluster() as cluster:
                runner.run(compare(cluster, step_seconds, streams, options))


if __name__ == "__main__":
    main()
