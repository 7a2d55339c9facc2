"""Throughput with eight LoRA adapters in the batch, as a share of a worker's without LoRA.

    python -m benchmarks.engine.lora
    python -m benchmarks.engine.lora --ranks 8 16 64
    python -m benchmarks.engine.lora --quantization int8

The requests take the adapters in turn. Each adapter changes every linear layer, with random float32
weights. The workers are all loaded at once and take turns step by step, because a machine's speed
drifts. The planner is the real one, and no text or network is involved.
"""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from benchmarks.engine.turns import step_in_turn
from benchmarks.harness import SMOLLM_135M, argument_parser
from gpu_worker.runner.model_runner import ModelRunner
from octavo_core.protocol.request import Sampling
from tests.support.driving import Driver, load, random_prompts
from tests.support.serving_adapters import hold, write_random_adapter

ADAPTERS = 8


class Workload(NamedTuple):
    requests: int
    at_a_time: int
    tokens_in: tuple[int, int]  # least and most
    tokens_out: tuple[int, int]


WORKLOADS = {
    "C2": Workload(32, 16, (32, 256), (16, 96)),
    # Each adapter is then read from memory for one token, which is the worst case.
    "8 streams": Workload(8, 8, (32, 32), (64, 64)),
    "32 streams": Workload(32, 32, (32, 32), (64, 64)),
}


class Contender(NamedTuple):
    runner: ModelRunner
    digests: Sequence[str]


def race(contenders: dict[str, Contender], workload: Workload, seed: int) -> dict[str, float]:
    """Each one's output tokens a second."""
    rng = np.random.default_rng(seed)
    lengths, outputs = (
        rng.integers(*bounds, workload.requests, endpoint=True).tolist()
        for bounds in (workload.tokens_in, workload.tokens_out)
    )
    drivers = {}
    for name, (runner, digests) in contenders.items():
        drivers[name] = driver = Driver(runner, max_num_seqs=workload.at_a_time)
        for i, prompt in enumerate(random_prompts(lengths, runner.spec.model.vocab_size, seed)):
            driver.submit(
                prompt, Sampling(max_tokens=outputs[i]), adapter=digests[i % len(digests)]
            )
    return {name: sum(outputs) / spent for name, spent in step_in_turn(drivers)}  # the last counts


def load_contenders(args: argparse.Namespace, folder: Path) -> dict[str, Contender]:
    settings = {"device": args.device, "dtype": args.dtype, "quantization": args.quantization}
    settings |= {"block_size": 16, "max_num_seqs": 32, "num_gpu_blocks_override": 512}
    settings |= {"max_model_len": 512}
    contenders = {"no LoRA": Contender(load(args.model, **settings), [""])}
    settings |= {"enable_lora": True, "max_loras": ADAPTERS, "max_lora_rank": max(args.ranks)}
    for rank in args.ranks:
        runner = load(args.model, **settings)
        digests = [
            hold(runner, write_random_adapter(runner, folder, rank, seed))
            for seed in range(ADAPTERS)
        ]
        contenders[f"rank {rank}"] = Contender(runner, digests)
    if args.idle:
        contenders["unused slots"] = Contender(load(args.model, **settings), [""])
    return contenders


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default=SMOLLM_135M)
    parser.add_argument("--ranks", type=int, nargs="+", default=[16])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--idle", action="store_true", help="also time --enable-lora on its own")
    parser.add_argument("--quantization")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        contenders = load_contenders(args, Path(folder))
    race(contenders, Workload(ADAPTERS, ADAPTERS, (32, 32), (4, 4)), seed=0)  # a warm-up
    for work in args.workloads:
        rounds = [race(contenders, WORKLOADS[work], seed) for seed in range(args.rounds)]
        base = statistics.median(each["no LoRA"] for each in rounds)
        print(f"{work}: {base:.0f} tokens a second with no LoRA")
        for name in list(contenders)[1:]:
            shares = sorted(each[name] / each["no LoRA"] for each in rounds)
            spread = f"{shares[0]:.2f} to {shares[-1]:.2f}"
            print(f"  {name}: {statistics.median(shares):.2f} of that ({spread})", flush=True)


if __name__ == "__main__":
    main()
