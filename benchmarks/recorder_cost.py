"""What the flight recorder adds to a step, beside planning it. The worker is a stand-in.

python -m benchmarks.recorder_cost
"""

import statistics
import time

from scheduler_svc.recorder import Recorder, summarize
from tests.support.planning import Rig

STEPS = 2000


def timed(function, *arguments):
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


def main() -> None:
    recorder = Recorder()
    for requests in (1, 256):
        rig = Rig(engine={"check_kv": False}, block_size=16, num_blocks=40_000)
        for request in range(requests):
            rig.submit([request], STEPS)
        planning, recording = [], []
        for _ in range(STEPS):
            plan, to_plan = timed(rig.planner.plan)
            result = rig.engine.launch(plan).outcome
            step, to_confirm = timed(rig.planner.complete, result)
            rig.planner.take_updates()
            planning.append(to_plan + to_confirm)
            recording.append(timed(recorder.record, step, result, time.time())[1])
        print(
            f"{requests} decoding: planning {statistics.mean(planning) * 1e6:.1f} µs a step, "
            f"recording {statistics.mean(recording) * 1e6:.1f} µs"
        )
    while recorder.count < 20_000:
        recorder.record(step, result, time.time())
    reads = [timed(lambda: summarize(recorder.steps(since=0)))[1] for _ in range(20)]
    print(f"summarising a full ring: {statistics.median(reads) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
