"""C1 to C4 on a CPU: Octavo through Generate, beside llama.cpp's server and the machine's limit.

    python -m benchmarks.engine.vs_llama_cpp --llama-server PATH --gguf BF16.gguf F16.gguf
    python -m benchmarks.engine.vs_llama_cpp --llama-server PATH --model Q8_0.gguf --quick

The engines take turns in every round. llama.cpp runs with each file in several settings, and its
best on each workload counts. The limit comes from the bandwidth and the peak rate that
cpu_limits.py measures. A --model that is a GGUF file, such as gguf_models.py writes, is given to
both engines.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig

from benchmarks.engine.cpu_limits import Limits, measure_limits
from benchmarks.engine.turns import (
    DTYPES,
    PREFILL_TOKENS,
    Engine,
    Runs,
    Seconds,
    Servers,
    median_of_best,
    print_seconds,
    take_turns,
)
from benchmarks.harness import (
    SMOLLM_135M,
    argument_parser,
    print_header,
    print_row,
)
from gpu_worker.checkpoint.checkpoint import open_checkpoint
from octavo.bench.http_target import HttpTarget
from octavo.bench.presets import PRESETS
from octavo.bench.workload import Workload
from octavo_core.errors import OctavoError
from octavo_core.settings.worker import WorkerSettings
from tests.support.services import as_flags, free_port

PEER = "llama.cpp"
# Flash attention helps it on long prompts and hurts on short ones. With two slots it reuses a
# shared prefix, and with 16 it batches more.
LLAMA_SETTINGS = {
    "-np 16 -c 34816 -fa off": ("C1", "C2"),
    "-np 16 -c 34816 -fa on": ("C2",),
    "-np 2 -c 4352 -fa off": ("C1", "C3", "C4"),
    "-np 2 -c 4352 -fa on": ("C1", "C3", "C4"),
}
# For --quick: the setting that is usually its best on each workload.
QUICK_SETTINGS = {
    "-np 16 -c 34816 -fa off": ("C1", "C2"),
    "-np 2 -c 4352 -fa on": ("C3", "C4"),
}
QUICK_C1_ROUNDS = 5  # it is short, and varies the most
PLAINLY_SLOWER = 1.5  # than llama.cpp's best on a workload; such a setting does not run it again
FLOAT32, BUSY = "Octavo float32", "Octavo float32, a core busy"

Settings = dict[str, tuple[str, ...]]  # llama.cpp's flags, and the workloads to run with them


@contextmanager
def llama_server(program: str, gguf: str, more: list[str]) -> Iterator[str]:
    port = free_port()
    flags = {"host": "127.0.0.1", "port": port, "model": gguf, "threads": torch.get_num_threads()}
    command = [program, *as_flags(flags), *more]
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


def limit_seconds(workload: Workload, config: Any, limits: Limits, dtype: str) -> float:
    """Prefill in full steps with a shared prefix computed once, then decode in full batches."""
    hidden, layers = config.hidden_size, config.num_hidden_layers
    kv_width = hidden // config.num_attention_heads * config.num_key_value_heads
    body = layers * hidden * (2 * hidden + 2 * kv_width + 3 * config.intermediate_size)
    weights, per_key = body + hidden * config.vocab_size, 4 * hidden * layers
    turns = [(len(turn.prompt), turn.max_tokens - 1) for [turn] in workload.draw()]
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


def beside_a_busy_core(engine: Engine) -> Engine:
    def run(workload: Workload) -> float:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
            try:
                return engine(workload)
            finally:
                spinner.kill()

    return run


def start_engines(model: str, args: argparse.Namespace, servers: Servers) -> dict[str, Engine]:
    octavo = partial(servers.octavo, model, num_gpu_blocks_override=1024)
    engines = {f"Octavo {dtype}": octavo(dtype=dtype) for dtype in args.dtypes}
    if args.avx2:
        engines[f"{FLOAT32}, AVX2"] = octavo(dtype="float32", cpu_isa="avx2")
    if args.busy:
        engines[BUSY] = beside_a_busy_core(engines[FLOAT32])
    for file, (flags, workloads) in product(args.gguf or [model], args.settings.items()):
        if set(workloads) & set(args.workloads):
            url = servers.enter_context(llama_server(args.llama_server, file, flags.split()))
            engines[f"{PEER} {Path(file).stem}: {flags}"] = servers.engine(HttpTarget(url))
    return engines


def skips(settings: Settings, engine: str, workload: str, runs: Runs) -> bool:
    if not engine.startswith(PEER):
        return False
    if engine not in runs:
        return workload not in settings[engine.rpartition(": ")[2]]
    return min(runs[engine]) > PLAINLY_SLOWER * median_of_best(runs, PEER)


def print_ratios(model: str, seconds: Seconds, limits: dict[str, list[float]]) -> None:
    """`limits` has an engine's least seconds for each workload."""

    def medians(engine: str) -> np.ndarray:
        return np.array([statistics.median(runs[engine]) for runs in seconds.values()])

    peer = np.array([median_of_best(runs, PEER) for runs in seconds.values()])
    ours = [name for name in next(iter(seconds.values())) if not name.startswith(PEER)]
    print_header(Path(model).name, *seconds)
    print_row(f"{PEER}, seconds", *map("{:.2f}".format, peer))
    for name in ours:
        against = medians(FLOAT32) if name == BUSY else peer
        what = "share of the quiet speed" if name == BUSY else "times its speed"
        print_row(f"{name}, {what}", *map("{:.2f}".format, against / medians(name)))
    for name, least in limits.items():
        print_row(f"{name}, share of the limit", *map("{:.0%}".format, least / medians(name)))


def measure(model: str, args: argparse.Namespace, limits: Limits | None) -> None:
    vocab_size = open_checkpoint(model, WorkerSettings()).config.vocab_size
    workloads = {name: replace(PRESETS[name], vocab_size=vocab_size) for name in args.workloads}
    repeats = {"C1": QUICK_C1_ROUNDS} if args.quick else {}
    turns = [each for name, each in workloads.items() for _ in range(repeats.get(name, 1))]
    with Servers() as servers:
        engines = start_engines(model, args, servers)
        seconds = take_turns(engines, turns, args.rounds, partial(skips, args.settings))
    least = {}
    if limits:
        config = AutoConfig.from_pretrained(model)
        for dtype in args.dtypes:
            each = [limit_seconds(work, config, limits, dtype) for work in workloads.values()]
            least[f"Octavo {dtype}"] = each
    print_seconds(seconds)
    print_ratios(model, seconds, least)


def parse_arguments() -> argparse.Namespace:
    parser, names = argument_parser(__doc__), ["C1", "C2", "C3", "C4"]
    parser.add_argument("--llama-server", required=True, help="the program")
    parser.add_argument("--gguf", nargs="+", help="the model in 16 bits")
    parser.add_argument("--model", nargs="+", default=[SMOLLM_135M], help="each in turn")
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
    args = parser.parse_args()
    same_file = all(model.endswith(".gguf") for model in args.model)
    if len(args.model) > 1 and not same_file:
        parser.error("several models must all be GGUF files")
    if bool(args.gguf) == same_file:
        parser.error("give --gguf if, and only if, --model is no GGUF file")
    args.dtypes = args.dtypes or (DTYPES[:1] if same_file else DTYPES)
    if args.busy and "float32" not in args.dtypes:
        parser.error("--busy needs float32 among --dtypes")
    args.settings = QUICK_SETTINGS if args.quick else LLAMA_SETTINGS
    if args.rounds is None:
        args.rounds = 1 if args.quick else 3
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def main() -> None:
    args, limits = parse_arguments(), None
    if args.gguf:  # the limits are those of float weights
        limits = measure_limits(torch.get_num_threads())
        peaks = limits.operations_per_second.items()
        rates = ", ".join(f"{rate / 1e9:.0f} Gop/s in {dtype}" for dtype, rate in peaks)
        print(f"Limits: {limits.bytes_per_second / 1e9:.1f} GB/s, {rates}")
    for model in args.model:
        measure(model, args, limits)


if __name__ == "__main__":
    try:
        main()
    except (OctavoError, OSError) as error:
        sys.exit(f"Error: {error}")
