"""C1 to C3 on a CPU: Octavo through Generate, beside llama.cpp's server and transformers.

    python benchmarks/cpu_peers.py --llama-server PATH --gguf SMOLLM2_F32.gguf

Engines take turns in every round, because a machine's speed drifts by more than they differ. Both
servers are measured by `octavo bench`'s client. The limit is the time of the model's linear layers
alone, by Octavo's own route through PyTorch, and is taken in the same rounds.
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
from transformers import AutoModelForCausalLM

from gpu_worker.kernels.select import select_ops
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
OCTAVO, LLAMA, TRANSFORMERS, LIMIT = "Octavo", "llama.cpp", "transformers", "limit"
TARGETS = {("C1", TRANSFORMERS): 2.0, ("C1", LLAMA): 0.7, ("C2", LLAMA): 1.0, ("C3", LLAMA): 6.0}
WARM_UP = Workload(count=1, inputs=Span(32, 32), outputs=Span(8, 8))
SLOTS, SLOT_TOKENS = 16, 640  # enough for every workload
PREFILL_ROWS = 512  # more gain nothing

Engine = Callable[[Workload], float]  # runs a workload, and gives the seconds that it took


def served(loop: asyncio.ModelRunner, target: Target) -> Engine:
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
    flags = {"--host": "127.0.0.1", "--port": port, "--model": gguf, "--parallel": SLOTS}
    flags |= {"--ctx-size": SLOTS * SLOT_TOKENS, "--threads": torch.get_num_threads()}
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


def linear_layers_alone(model: Any) -> Engine:
    """Prefill in full steps with a shared prefix computed once, then decode in full batches."""
    prepare = select_ops(torch.device("cpu")).prepare_linear

    def fused(*modules: Any) -> tuple[Any, int]:
        return prepare(torch.cat([each.weight for each in modules])), modules[0].in_features

    body, head = [], [fused(model.lm_head)]
    for layer in model.model.layers:
        a, m = layer.self_attn, layer.mlp
        body += [fused(a.q_proj, a.k_proj, a.v_proj), fused(a.o_proj)]
        body += [fused(m.gate_proj, m.up_proj), fused(m.down_proj)]

    @torch.inference_mode()
    def step(products: list[tuple[Any, int]], rows: int) -> float:
        inputs = {width: torch.randn(rows, width) for width in {width for _, width in products}}
        times = []
        for _ in range(2 if rows > SLOTS else 10):
            start = time.perf_counter()
            for product, width in products:
                product(inputs[width])
            times.append(time.perf_counter() - start)
        return min(times)

    def run(workload: Workload) -> float:
        turns = [turn for [turn] in workload.draw()]
        shared = workload.prefix_len * (len(turns) - workload.num_prefixes)
        prefill = sum(len(turn.prompt) for turn in turns) - shared  # type: ignore[arg-type]
        decode = sum(turn.max_tokens - 1 for turn in turns)
        chunk, batch = min(prefill, PREFILL_ROWS), workload.concurrency or len(turns)
        return prefill / chunk * step(body, chunk) + decode / batch * step(body + head, batch)

    return run


def others_cpu_seconds() -> float:
    """A clock that runs while the cores serve anyone but this script and its children."""
    times, me = psutil.cpu_times(), psutil.Process()
    ours = sum(sum(each.cpu_times()[:2]) for each in [me, *me.children(recursive=True)])
    return times.user + times.nice + times.system + getattr(times, "steal", 0.0) - ours


def take_turns(
    engines: dict[str, Engine], workloads: list[Workload], rounds: int
) -> dict[str, dict[str, list[float]]]:
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for engine in engines.values():
        engine(WARM_UP)
    for number in range(rounds):
        for workload in workloads:
            for name in reversed(engines) if number % 2 else engines:
                if name == TRANSFORMERS and workload.count > 1:
                    continue
                start, before = time.perf_counter(), others_cpu_seconds()
                seconds[workload.name][name].append(took := engines[name](workload))
                others = (others_cpu_seconds() - before) / (time.perf_counter() - start)
                print(
                    f"round {number + 1} {workload.name} {name:<12} {took:6.2f} s   "
                    f"other processes took {max(others, 0):.2f} cores",
                    file=sys.stderr,
                )
    return seconds


def print_table(workload: Workload, seconds: dict[str, list[float]]) -> None:
    tokens = sum(turn.max_tokens for [turn] in workload.draw())
    ours = statistics.median(seconds[OCTAVO])
    print(f"\n{workload.name:<13} seconds (range)      ms/token   tok/s  Octavo's speed over it")
    for name, times in seconds.items():
        median = statistics.median(times)
        line = f"{name:<13} {median:6.2f} ({min(times):5.2f}-{max(times):5.2f}) "
        line += f"{1000 * median / tokens:9.1f} {tokens / median:7.1f}  {median / ours:.2f}"
        if target := TARGETS.get((workload.name, name)):
            line += f", target {target:g} {'met' if median / ours >= target else 'MISSED'}"
        print(line)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = ["C1", "C2", "C3"]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output-json", type=Path, help="every run's seconds")
    llama = parser.add_mutually_exclusive_group()
    llama.add_argument("--llama-url", help=f"a running llama-server with {SLOTS} slots")
    llama.add_argument("--llama-server", help="the program, to start with --gguf")
    parser.add_argument("--gguf", help=f"{MODEL} in float32")
    parser.add_argument("--llama-flags", default="", help="more flags for it, as one string")
    args = parser.parse_args()
    if bool(args.llama_server) != bool(args.gguf):
        parser.error("--llama-server and --gguf go together")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    workloads = [replace(PRESETS[name], vocab_size=49_152) for name in args.workloads]
    worker = WorkerSettings(device="cpu", dtype="float32", num_gpu_blocks_override=2048)
    service = ServiceSettings(port=0, grpc_port=0, log_level="warning")
    with ExitStack() as stack:
        url = args.llama_url
        if args.llama_server:
            flags = args.llama_flags.split()
            url = stack.enter_context(llama_server(args.llama_server, args.gguf, flags))
        octavo = stack.enter_context(local_server(MODEL, ServerSettings(worker, service=service)))
        loop = stack.enter_context(asyncio.ModelRunner(loop_factory=uvloop.new_event_loop))
        targets: dict[str, Target] = {OCTAVO: GrpcTarget(octavo.grpc_address)}
        if url:
            targets[LLAMA] = HttpTarget(url)
        engines = {name: served(loop, target) for name, target in targets.items()}
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        engines[TRANSFORMERS] = transformers_generate(model)
        engines[LIMIT] = linear_layers_alone(model)
        seconds = take_turns(engines, workloads, args.rounds)
        for target in targets.values():
            loop.run(target.close())
    for workload in workloads:
        print_table(workload, seconds[workload.name])
    if args.output_json:
        args.output_json.write_text(json.dumps(seconds, indent=2) + "\n")


if __name__ == "__main__":
    try:
        main()
    except (OctavoError, OSError) as error:
        sys.exit(f"Error: {error}")
