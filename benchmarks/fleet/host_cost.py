"""What the host costs a token, on the null device, where the GPU takes no time.

    git worktree add ../octavo-0.1.0 2cfa70c
    .venv-null-device/bin/python tests/null_device/run.py -m benchmarks.fleet.host_cost \\
        --baseline ../octavo-0.1.0

Each checkout runs `octavo serve` with its default settings at Qwen3-0.6B's shapes, and one client
measures them in turn through Generate. The null device samples token 0 every time, so the
tokenizer is one in which that token is text.
"""

import asyncio
import shutil
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil
import uvloop

from benchmarks.harness import argument_parser, cpu_seconds, print_header, print_row
from gpu_worker.checkpoint.hub import fetch_tokenizer
from octavo.bench.grpc_target import GrpcTarget
from octavo.bench.presets import PRESETS, SHAPES, write_shape
from octavo.bench.summary import summarize
from octavo.bench.traffic import Level, Traffic
from octavo.bench.workload import Span, Workload
from tests.null_device.device import is_loaded
from tests.support.programs import ROOT
from tests.support.services import OCTAVO, Cluster, Service, as_flags, free_port

TOKENIZER = "openai-community/gpt2"
SHAPE = SHAPES["qwen0.6b"]
SERVICES = ("worker", "scheduler", "router")
WORKLOADS = (
    # Several, because a process's CPU time is counted in ticks of 10 ms.
    Workload(name="1 stream", count=8, inputs=Span(32, 32), outputs=Span(512, 512), concurrency=1),
    Workload(name="256 streams", count=256, inputs=Span(32, 32), outputs=Span(256, 256)),
    PRESETS["W2"],
    Workload(name="short calls", count=40, inputs=Span(32, 32), outputs=Span(8, 8), concurrency=1),
)

Figures = dict[str, float]


def write_model(folder: Path) -> Path:
    for file in fetch_tokenizer(TOKENIZER).glob("tokenizer*.json"):
        shutil.copyfile(file, write_shape(SHAPE, folder) / file.name)
    return folder


def serve(cluster: Cluster, checkout: Path, model: Path) -> Service:
    flags = {"port": free_port(), "grpc_port": free_port(), "load_format": "dummy"}
    # The check cannot pass where kernels do nothing. The first release has none.
    flags["kernel_check"] = "off" if (checkout / "gpu_worker/selfcheck").is_dir() else None
    log = cluster.folder / f"serve-{len(cluster.services)}.log"
    command = [*OCTAVO, "serve", str(model), *as_flags(flags)]
    env = {"PYTHONPATH": str(checkout)}
    server = Service(command, log, flags["port"], flags["grpc_port"], env=env, cwd=checkout)
    cluster.services.append(server)
    return server


def cpu_by_service(server: Service) -> Figures:
    """The supervisor is the router's process in one layout, and idle in the other."""
    parent = psutil.Process(server.process.pid)
    seconds = dict.fromkeys(SERVICES, 0.0)
    for process in (parent, *parent.children(recursive=True)):
        service = next((name for name in SERVICES if name in process.cmdline()), "router")
        seconds[service] += cpu_seconds(process.pid)
    return seconds | {"client": cpu_seconds()}


def measurer(loop: asyncio.Runner, server: Service, stack: ExitStack) -> Callable[..., Figures]:
    target = GrpcTarget(server.ready().grpc_address)
    loop.run(target.open())
    stack.callback(lambda: loop.run(target.close()))

    def measure(workload: Workload) -> Figures:
        workload = replace(workload, vocab_size=50_000)
        turns, before = workload.draw(), cpu_by_service(server)
        samples = loop.run(Traffic(target, workload).run(turns, Level(workload.concurrency)))
        after, summary = cpu_by_service(server), summarize([samples])
        if summary.failed or summary.ended_early or not summary.ttft_ms or not summary.tpot_ms:
            sys.exit(f"Error: work was left undone: {summary.failures or 'short replies'}")
        spent = {name: (after[name] - before[name]) / summary.output_tokens for name in after}
        return {
            "Tokens a second": summary.output_tokens_per_second,
            "First token, ms": summary.ttft_ms.mean,
            "Later token, ms": summary.tpot_ms.mean,
            **{f"{name.title()}, µs of CPU a token": 1e6 * each for name, each in spent.items()},
        }

    return measure


def print_table(runs: dict[str, dict[str, list[Figures]]]) -> None:
    """`runs` is by workload and then by checkout. The baseline's medians go in brackets."""

    def cell(figure: str, by_checkout: dict[str, list[Figures]]) -> str:
        medians = (statistics.median(run[figure] for run in each) for each in by_checkout.values())
        own, *baseline = (f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in medians)
        return own + "".join(f" ({each})" for each in baseline)

    print_header("", *runs)
    for figure in runs[WORKLOADS[0].name]["this"][0]:
        print_row(figure, *(cell(figure, by_checkout) for by_checkout in runs.values()))


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--baseline", type=Path, help="a checkout to measure beside this one")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not is_loaded():
        parser.error("this runs under tests/null_device/run.py")
    checkouts = {"this": ROOT} | ({"baseline": args.baseline.resolve()} if args.baseline else {})
    runs: dict[str, dict[str, list[Figures]]] = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster())
        loop = stack.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
        model = write_model(cluster.folder / "model")
        servers = {name: serve(cluster, path, model) for name, path in checkouts.items()}
        engines = {name: measurer(loop, server, stack) for name, server in servers.items()}
        for measure in engines.values():
            measure(replace(WORKLOADS[1], outputs=Span(8, 8)))
        for number in range(args.rounds):
            for workload in WORKLOADS:
                for name in reversed(engines) if number % 2 else engines:
                    runs[workload.name][name].append(engines[name](workload))
    print_table(runs)


if __name__ == "__main__":
    main()
