"""What the KV tiers add to planning traffic with no reuse. The worker is a fake.

python -m benchmarks.kv_planning_cost

Prompts share a system prompt and nothing else, and the pool is full, so each new block evicts one.
"""

import statistics
import time
from collections.abc import Iterator

import numpy as np

from octavo_core.protocol.kv_transfer import KVHoldings, KVQuery, KVReport, KVSpec, TierUsage
from tests.support.planning import VOCAB_SIZE, Rig

ROUNDS, WARM_ROUNDS = 24, 4
REQUESTS, SYSTEM_TOKENS, OWN_TOKENS, OUTPUT_TOKENS = 16, 128, 896, 128
REPLICAS = {
    "no connector": None,
    "peers, no tier": KVSpec(layout="fake", block_bytes=1),
    "host tier": KVSpec(layout="fake", block_bytes=1, host_blocks=65536),
}


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = 0.0

    def __call__(self, function, *arguments):
        started = time.thread_time()
        result = function(*arguments)
        self.seconds += time.thread_time() - started
        return result


def rounds(kv: KVSpec | None) -> Iterator[tuple[float, int]]:
    """The planner's seconds for each request of a round, and the round's queries."""
    rig = Rig(engine={"check_kv": False}, block_size=16, num_blocks=2048, max_model_len=2048, kv=kv)
    planner, chance = rig.planner, np.random.default_rng(0)
    planner.take_kv_report(KVReport(usage=TierUsage()))
    for _ in range(ROUNDS):
        timed, queries = Stopwatch(), 0
        for own in chance.integers(VOCAB_SIZE, size=(REQUESTS, OWN_TOKENS)).tolist():
            timed(planner.submit, [rig.request([0] * SYSTEM_TOKENS + own, OUTPUT_TOKENS)])
        while not planner.idle:
            if asked := timed(planner.take_kv_queries):
                queries += len(asked)
                timed(planner.take_kv_report, KVReport(holdings=list(map(nothing, asked))))
            if plan := timed(planner.plan):
                timed(planner.complete, rig.engine.launch(plan).output)
            planner.take_updates()
            planner.kv_cache.published.take_changes()
        yield timed.seconds / REQUESTS, queries


def nothing(query: KVQuery) -> KVHoldings:
    return KVHoldings(id=query.id, tiers=np.zeros(2 * len(query.names), np.uint8))


def main() -> None:
    # They take turns, so that a change in the machine's speed falls on all.
    turns = list(zip(*map(rounds, REPLICAS.values()), strict=True))[WARM_ROUNDS:]
    for name, results in zip(REPLICAS, zip(*turns, strict=True), strict=True):
        seconds, queries = zip(*results, strict=True)
        print(
            f"{name}: planning {statistics.median(seconds) * 1e6:.0f} µs a request, "
            f"{sum(queries)} queries for {len(turns) * REQUESTS} requests"
        )


if __name__ == "__main__":
    main()
