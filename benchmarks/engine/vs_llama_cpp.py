"""C1 to C4 on a CPU: Octavo through Generate, beside llama.cpp's server and the machine's limit.

    python -m benchmarks.engine.vs_llama_cpp --llama-server PATH --gguf SMOLLM2_BF16.gguf
    python -m benchmarks.engine.vs_llama_cpp --llama-server PATH --model Q8_0.gguf Q4_0.gguf --quick

Engines take turns in every round, because a machine's speed drifts by more than they differ. All
are measured by `octavo bench`'s client. llama.cpp runs in several settings, and its best on each
workload counts. The limit comes from the bandwidth and the peak rate that cpu_limits.py measures.
A model that is a GGUF file, such as gguf_models.py writes, is given to both engines.
"""

import argparse
import asyncio
import json
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
import uvloop
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.engine.cpu_limits import Limits, measure_limits
from gpu_worker.checkpoint.checkpoint import open_checkpoint
from octavo.bench.grpc_target import GrpcTarget
from octavo.bench.http_target import HttpTarget
from octavo.bench.presets import PRESETS
from octavo.bench.summary import summarize
from octavo.bench.target import Target
from octavo.bench.traffic import Level, Traffic
from octavo.bench.workload import Span, Workload
from octavo.supervisor.layout import ServerSettings
from octavo.supervisor.server import local_server
from octavo_core.errors import OctavoError
from octavo_core.settings.service import ServiceSettings
from octavo_core.settings.worker import WorkerSettings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = ("float32", "bfloat16")
WARM_UP = Workload(count=1, inputs=Span(32, 32), outputs=Span(8, 8))
PREFILL_TOKENS = 512  # in a step, as the worker's default has it
# Flash attention helps it on long prompts and hurts on short ones. With two slots it reuses a
# shared prefix, and with 16 it batches more.
LLAMA_SETTINGS = {
    "-np 16 -c 34816 -fa off": ("C1", "C2", "C4"),
    "-np 16 -c 34816 -fa on": ("C1", "C2", "C4"),
    "-np 2 -c 4352 -fa off": ("C1", "C3"),
    "-np 2 -c 4352 -fa on": ("C3", "C4"),
}
# For --quick: the setting that is usually its best on each workload.
QUICK_SETTINGS = {
    "-np 16 -c 34816 -fa off": ("C1", "C2"),
    "-np 2 -c 4352 -fa on": ("C3", "C4"),
}
QUICK_C1_ROUNDS = 5  # it is short, and varies the most

Engine = Callable[[Workload], float]  # runs a workload, and gives the seconds that it took
Settings = dict[str, tuple[str, ...]]  # llama.cpp's flags, and the workloads to run with them


def served(loop: asyncio.Runner, target: Target) -> Engine:
    def run(workload: Workload) -> float:
        traffic = Traffic(target, workload).run(workload.draw(), Level(workload.concurrency))
        summary = summarize([loop.run(traffic)])
        if summary.failed or summary.ended_early:
            raise OctavoError(f"{target.address} left work undone: {summary.failures or 'short'}")
        return summary.seconds

    loop.run(target.open())
    return run


@contextmanager
def llama_server(program: str, gguf: str, more: list[str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = {"--host": "127.0.0.1", "--port": port, "--model": gguf}
    flags["--threads"] = torch.get_num_threads()
    command = [program, *(str(word) for flag in flags.items() for word in flag), *more]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not asyncio.run(_lists_a_model(url)):
                if server.poll() is not None:
                    raise OctavoError(f"This ended at once; run it to see why: {' '.join(command)}")
                time.sleep(0.2)
            yield url
        finally:
            server.kill()


async def _lists_a_model(url: str) -> bool:
    target = HttpTarget(url)
    with suppress(OctavoError):
        await target.open()
    await target.close()
    return bool(target.model)


def transformers_generate(model: Any) -> Engine:
    model.generation_config.eos_token_id = None

    def run(workload: Workload) -> float:
        [[turn]] = workload.draw()
        ids = torch.tensor([turn.prompt])
        start = time.perf_counter()
        out = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=turn.max_tokens
        )
        assert out.shape[1] == ids.shape[1] + turn.max_tokens
        return time.perf_counter() - start

    return run


def limit_seconds(workload: Workload, config: Any, limits: Limits, dtype: str) -> float:
    """Prefill in full steps with a shared prefix computed once, then decode in full batches."""
    hidden, layers = config.hidden_size, config.num_hidden_layers
    kv_width = hidden // config.num_attention_heads * config.num_key_value_heads
    body = layers * hidden * (2 * hidden + 2 * kv_width + 3 * config.intermediate_size)
    weights, per_key = body + hidden * config.vocab_size, 4 * hidden * layers
    turns = [(len(turn.prompt), turn.max_tokens - 1) for [turn] in workload.draw()]  # type: ignore[arg-type]
    shared = len(turns) - workload.num_prefixes
    prefill = sum(prompt for prompt, _ in turns) - shared * workload.prefix_len
    prefill_keys = (sum(prompt**2 for prompt, _ in turns) - shared * workload.prefix_len**2) / 2
    decode = sum(output for _, output in turns)
    decode_keys = sum(output * (prompt + output / 2) for prompt, output in turns)
    steps = decode / (workload.concurrency or len(turns))
    return limits.seconds(
        2 * weights * -(-prefill // PREFILL_TOKENS),
        2 * body * prefill + per_key * prefill_keys,
        dtype,
    ) + limits.seconds(2 * weights * steps, 2 * weights * decode + per_key * decode_keys, dtype)


@contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def beside_a_busy_core(engine: Engine) -> Engine:
    def run(workload: Workload) -> float:
        with busy_core():
            return engine(workload)

    return run


def others_cpu_seconds() -> float:
    """A clock that runs while the cores serve anyone but this script and its children."""
    times, me = psutil.cpu_times(), psutil.Process()
    ours = sum(sum(each.cpu_times()[:2]) for each in [me, *me.children(recursive=True)])
    return times.user + times.nice + times.system + getattr(times, "steal", 0.0) - ours


def runs(name: str, workload: Workload, settings: Settings) -> bool:
    if name == "transformers":
        return workload.count == 1
    return workload.name in settings.get(name.removeprefix("llama.cpp "), [workload.name])


def take_turns(
    engines: dict[str, Engine],
    workloads: list[Workload],
    rounds: int,
    settings: Settings = LLAMA_SETTINGS,
) -> dict[str, dict[str, list[float]]]:
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for engine in engines.values():
        engine(WARM_UP)
    for number in range(rounds):
        for workload in workloads:
            for name in reversed(engines) if number % 2 else engines:
                if not runs(name, workload, settings):
                    continue
                start, before = time.perf_counter(), others_cpu_seconds()
                seconds[workload.name][name].append(took := engines[name](workload))
                others = (others_cpu_seconds() - before) / (time.perf_counter() - start)
                print(
                    f"round {number + 1} {workload.name} {name:<36} {took:6.2f} s   "
                    f"other processes took {max(others, 0):.2f} cores",
                    file=sys.stderr,
                )
    return seconds


def print_table(title: str, seconds: dict[str, list[float]], limits: dict[str, float]) -> None:
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    peer = min((medians[name] for name in medians if name.startswith("llama.cpp")), default=None)
    print(f"\n{title:<36} seconds (range)        over llama.cpp's best, and share of the limit")
    for name, times in seconds.items():
        line = f"{name:<36} {medians[name]:6.2f} ({min(times):5.2f}-{max(times):5.2f})"
        line += f"   {peer / medians[name]:5.2f}" if peer else " " * 8
        print(line + (f"  {limits[name] / medians[name]:4.0%}" if name in limits else ""))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = ["C1", "C2", "C3", "C4"]
    parser.add_argument("--model", nargs="+", default=[MODEL], help="each is measured in turn")
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, help="both; for GGUF, float32")
    parser.add_argument("--rounds", type=int, help="3; with --quick, 1")
    parser.add_argument(
        "--quick",
        action="store_true",
        help=f"one setting of llama.cpp for each workload, and C1 {QUICK_C1_ROUNDS} times a round",
    )
    parser.add_argument("--avx2", action="store_true", help="also Octavo's AVX2 kernels")
    parser.add_argument("--busy", action="store_true", help="also beside a process that spins")
    parser.add_argument("--transformers", action="store_true", help="also its generate()")
    parser.add_argument("--output-json", type=Path, help="every run's seconds")
    parser.add_argument("--llama-server", help="the program, to start with --gguf")
    parser.add_argument("--gguf", help="the model in 16 bits")
    args = parser.parse_args()
    args.same_file = all(model.endswith(".gguf") for model in args.model)
    if len(args.model) > 1 and not args.same_file:
        parser.error("several models must all be GGUF files")
    if args.transformers and args.same_file:
        parser.error("--transformers takes no GGUF file")
    if bool(args.gguf) != (bool(args.llama_server) and not args.same_file):
        parser.error("--gguf goes with --llama-server, for a --model that is no GGUF file")
    args.dtypes = args.dtypes or (DTYPES[:1] if args.same_file else DTYPES)
    args.settings = QUICK_SETTINGS if args.quick else LLAMA_SETTINGS
    if args.rounds is None:
        args.rounds = 1 if args.quick else 3
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def start_engines(model: str, args: argparse.Namespace, stack: ExitStack) -> dict[str, Engine]:
    targets: dict[str, Target] = {}
    service = ServiceSettings(port=0, grpc_port=0, log_level="warning")
    workers = {f"Octavo {dtype}": {"dtype": dtype} for dtype in args.dtypes}
    if args.avx2:
        workers["Octavo float32, AVX2"] = {"dtype": "float32", "cpu_isa": "avx2"}
    for name, flags in workers.items():
        worker = WorkerSettings(
            device="cpu", num_gpu_blocks_override=1024, kernel_check="strict", **flags
        )
        server = local_server(model, ServerSettings(worker, service=service))
        targets[name] = GrpcTarget(stack.enter_context(server).grpc_address)
    for flags, workloads in args.settings.items():
        if args.llama_server and set(workloads) & set(args.workloads):
            server = llama_server(args.llama_server, args.gguf or model, flags.split())
            targets[f"llama.cpp {flags}"] = HttpTarget(stack.enter_context(server))
    loop = stack.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
    engines = {name: served(loop, target) for name, target in targets.items()}
    for target in targets.values():
        stack.callback(lambda target=target: loop.run(target.close()))
    if args.busy:
        first = next(iter(workers))
        engines[f"{first}, a core busy"] = beside_a_busy_core(engines[first])
    if args.transformers:
        loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        engines["transformers"] = transformers_generate(loaded)
    return engines


def measure(
    model: str, args: argparse.Namespace, limits: Limits
) -> dict[str, dict[str, list[float]]]:
    vocab_size = open_checkpoint(model, WorkerSettings()).config.vocab_size
    workloads = {name: replace(PRESETS[name], vocab_size=vocab_size) for name in args.workloads}
    repeats = {"C1": QUICK_C1_ROUNDS} if args.quick else {}
    turns = [each for name, each in workloads.items() for _ in range(repeats.get(name, 1))]
    with ExitStack() as stack:
        seconds = take_turns(start_engines(model, args, stack), turns, args.rounds, args.settings)
    print(f"\n{model}")
    for name, workload in workloads.items():
        bounds = {}
        if not args.same_file:  # the limits are those of float weights
            config = AutoConfig.from_pretrained(model)
            bounds = {f"Octavo {d}": limit_seconds(workload, config, limits, d) for d in DTYPES}
        print_table(name, seconds[name], bounds)
    return seconds


def main() -> None:
    args, limits = parse_arguments(), measure_limits(torch.get_num_threads())
    peaks = ", ".join(
        f"{rate / 1e9:.0f} Gop/s in {dtype}" for dtype, rate in limits.operations_per_second.items()
    )
    print(f"Limits: {limits.bytes_per_second / 1e9:.1f} GB/s, {peaks}")
    seconds = {model: measure(model, args, limits) for model in args.model}
    if args.output_json:
        args.output_json.write_text(json.dumps(seconds, indent=2) + "\n")


if __name__ == "__main__":
    try:
        main()
    except (OctavoError, OSError) as error:
        sys.exit(f"Error: {error}")
