"""What the step recorder adds to a step, beside planning it. The worker is a fake.

python -m benchmarks.recorder_cost
"""

import statistics
import time

from scheduler_svc.stats.recorder import CAPACITY, Recorder, summarize
from tests.support.planning import Rig

STEPS = 2000


def timed(function, *arguments):
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


def step_seconds(requests, *, recorded):
    """The scheduler's time for each step of so many decoding requests."""
    rig = Rig(engine={"check_kv": False}, block_size=16, num_blocks=40_000)
    recorder = Recorder(rig.planner) if recorded else None
    for request in range(requests):
        rig.submit([request], STEPS)
    for _ in range(STEPS):
        plan, to_plan = timed(rig.planner.plan)
        result = rig.engine.launch(plan).output
        to_confirm = timed(rig.planner.complete, result)[1]
        to_record = timed(recorder.record, result, time.time())[1] if recorder else 0.0
        rig.planner.take_updates()
        yield to_plan + to_confirm + to_record


def full_recorder():
    rig = Rig(
        engine={"check_kv": False}, block_size=16, num_blocks=4096, max_model_len=2 * CAPACITY
    )
    recorder = Recorder(rig.planner)
    rig.submit([1], CAPACITY)
    while (plan := rig.planner.plan()) is not None:
        result = rig.engine.launch(plan).output
        rig.planner.complete(result)
        recorder.record(result, time.time())
    return recorder


def main() -> None:
    for requests in (1, 256):
        # The two take turns, so that a change in the machine's speed falls on both.
        pairs = zip(*(step_seconds(requests, recorded=on) for on in (False, True)), strict=True)
        plain, recorded = map(statistics.median, zip(*pairs, strict=True))
        print(
            f"{requests} decoding: planning {plain * 1e6:.1f} µs a step, "
            f"{recorded * 1e6:.1f} µs with the recorder"
        )
    recorder = full_recorder()
    reads = [timed(lambda: summarize(recorder.steps(since=0)))[1] for _ in range(20)]
    print(f"summarising a full ring: {statistics.median(reads) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
