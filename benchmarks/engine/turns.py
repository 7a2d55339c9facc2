"""Engines take turns, because a machine's speed drifts by more than they differ."""

import asyncio
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import psutil
import uvloop

from benchmarks.harness import cpu_seconds, print_header, print_row
from octavo.bench.grpc_target import GrpcTarget
from octavo.bench.summary import summarize
from octavo.bench.target import Target
from octavo.bench.traffic import Level, Traffic
from octavo.bench.workload import Span, Workload
from octavo.supervisor.layout import ServerSettings
from octavo.supervisor.server import local_server
from octavo_core.errors import OctavoError
from octavo_core.settings.service import ServiceSettings
from octavo_core.settings.worker import WorkerSettings
from tests.support.driving import Driver

DTYPES = ("float32", "bfloat16")
WARM_UP = Workload(count=1, inputs=Span(32, 32), outputs=Span(8, 8))
PREFILL_TOKENS = 512  # in a step, as the worker's default has it

Engine = Callable[[Workload], float]  # runs a workload, and gives the seconds that it took
Runs = dict[str, list[float]]  # the seconds of one workload, by engine
Seconds = dict[str, Runs]  # by workload


class Servers(ExitStack):
    """Makes engines of servers, which `octavo bench`'s client measures on one event loop."""

    def __init__(self) -> None:
        super().__init__()
        self._loop = self.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))

    def octavo(self, model: str, **flags: object) -> Engine:
        # Strict, or the figures might be those of slower kernels.
        worker = WorkerSettings(device="cpu", kernel_check="strict", **flags)
        service = ServiceSettings(port=0, grpc_port=0, log_level="warning")
        server = self.enter_context(local_server(model, ServerSettings(worker, service=service)))
        return self.engine(GrpcTarget(server.grpc_address))

    def engine(self, target: Target) -> Engine:
        def run(workload: Workload) -> float:
            traffic = Traffic(target, workload).run(workload.draw(), Level(workload.concurrency))
            summary = summarize([self._loop.run(traffic)])
            if summary.failed or summary.ended_early:
                cause = summary.failures or "short replies"
                raise OctavoError(f"{target.address} left work undone: {cause}")
            return summary.seconds

        self._loop.run(target.open())
        self.callback(lambda: self._loop.run(target.close()))
        return run


def take_turns(
    engines: dict[str, Engine],
    workloads: list[Workload],
    rounds: int,
    skips: Callable[[str, str, Runs], bool] = lambda *_: False,
) -> Seconds:
    """`skips` is given an engine's name, a workload's name, and that workload's runs so far."""
    seconds: Seconds = defaultdict(dict)
    for engine in engines.values():
        engine(WARM_UP)
    for number in range(rounds):
        for workload in workloads:
            runs = seconds[workload.name]
            for name in reversed(engines) if number % 2 else engines:
                if skips(name, workload.name, runs):
                    continue
                start, before = time.perf_counter(), _others_cpu_seconds()
                runs.setdefault(name, []).append(took := engines[name](workload))
                others = (_others_cpu_seconds() - before) / (time.perf_counter() - start)
                print(
                    f"round {number + 1} {workload.name} {name:<48} {took:6.2f} s   "
                    f"other processes took {max(others, 0):.2f} cores",
                    file=sys.stderr,
                )
    return seconds


def _others_cpu_seconds() -> float:
    """A clock that runs while the cores serve anyone but this script and its children."""
    times, me = psutil.cpu_times(), psutil.Process()
    ours = sum(cpu_seconds(each.pid) for each in [me, *me.children(recursive=True)])
    ours += me.cpu_times().children_user  # of those that have ended
    return times.user + times.nice + times.system + getattr(times, "steal", 0.0) - ours


def median_of_best(runs: Runs, prefix: str) -> float:
    """Of the engines whose names begin so."""
    return min(statistics.median(runs[name]) for name in runs if name.startswith(prefix))


def print_seconds(seconds: Seconds) -> None:
    def cell(times: list[float] | None) -> str:
        if not times:
            return ""
        return f"{statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f})"

    print_header("Median seconds (range)", *seconds)
    for name in dict.fromkeys(name for runs in seconds.values() for name in runs):
        print_row(name, *(cell(runs.get(name)) for runs in seconds.values()))


def step_in_turn(drivers: dict[str, Driver]) -> Iterator[tuple[str, float]]:
    """Whoever has had the least time takes the next step. Gives its name and its seconds so far."""
    seconds = dict.fromkeys(drivers, 0.0)
    while busy := [name for name, driver in drivers.items() if not driver.planner.idle]:
        name, started = min(busy, key=seconds.__getitem__), time.perf_counter()
        drivers[name].step()
        seconds[name] += time.perf_counter() - started
        yield name, seconds[name]
