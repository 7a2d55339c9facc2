"""When each stage of a CPU pipeline works, and its speed beside one rank's. One thread a rank.

    python benchmarks/pipeline_timeline.py [--model MODEL] [--stages 2]

The times come from the ranks' own debug log.
"""

import argparse
import logging
import os
import random
import re
import statistics
import time
from collections import defaultdict

import numpy as np

from octavo import LLM, SamplingParams

REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS, ROUNDS = 16, 16, 32, 3
COLUMNS, PLANS_DRAWN = 88, 8


class Spans(logging.Handler):
    """For each rank, the (plan, start, end) of everything that it ran."""

    def __init__(self) -> None:
        super().__init__()
        self.by_rank: dict[int, list[tuple[int, float, float]]] = defaultdict(list)

    def emit(self, record: logging.LogRecord) -> None:
        pattern = r"Rank (\d+): Ran plan (\d+) from (\S+) to (\S+)\."
        if found := re.fullmatch(pattern, record.getMessage()):
            self.by_rank[int(found[1])].append((int(found[2]), float(found[3]), float(found[4])))

    def plans_at(self, times: np.ndarray) -> np.ndarray:
        """[ranks, times]: the plan that each rank was running, or -1."""
        plans = np.full((len(self.by_rank), len(times)), -1)
        for rank, spans in self.by_rank.items():
            for plan, start, end in spans:
                plans[rank, (start <= times) & (times < end)] = plan
        return plans


def tokens_a_second(llm: LLM, seed: int) -> float:
    rng = random.Random(seed)
    prompts = [rng.choices(range(100), k=PROMPT_TOKENS) for _ in range(REQUESTS)]
    params = SamplingParams(max_tokens=OUTPUT_TOKENS, temperature=0, ignore_eos=True)
    started = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return REQUESTS * OUTPUT_TOKENS / (time.perf_counter() - started)


def draw(spans: Spans) -> None:
    first, last = spans.by_rank[0], spans.by_rank[len(spans.by_rank) - 1]
    busy = spans.plans_at(np.linspace(first[0][1], last[-1][2], 100_000)) >= 0
    shares = ", ".join(f"{share:.0%}" for share in busy.mean(axis=1))
    print(f"Stages are busy {shares} of the run, and all at once {busy.all(axis=0).mean():.0%}.")
    middle = len(first) // 2
    start, end = first[middle][1], first[middle + PLANS_DRAWN][1]
    print(f"{(end - start) * 1000:.0f} ms from its middle; a digit is the last of a plan's number:")
    for stage, plans in enumerate(spans.plans_at(np.linspace(start, end, COLUMNS, False))):
        print(f"stage {stage}  " + "".join("." if plan < 0 else str(plan % 10) for plan in plans))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--stages", type=int, default=2)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    logger, spans = logging.getLogger("gpu_worker"), Spans()
    logger.setLevel(logging.DEBUG)
    logger.addHandler(spans)

    settings = {"device": "cpu", "num_gpu_blocks_override": 256}
    alone = LLM(options.model, **settings)
    piped = LLM(options.model, pipeline_parallel_size=options.stages, **settings)
    rounds = []
    for seed in range(1 + ROUNDS):  # the first one warms up
        spans.by_rank.clear()
        rounds.append((tokens_a_second(alone, seed), tokens_a_second(piped, seed)))
    piped.close()

    one, many = (statistics.median(speeds) for speeds in zip(*rounds[1:], strict=True))
    print(f"One rank {one:.0f} tok/s, {options.stages} stages {many:.0f}: {many / one:.2f} times.")
    draw(spans)


if __name__ == "__main__":
    main()
