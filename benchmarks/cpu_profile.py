"""Where the time of C1 to C3 goes inside the engine, by kind of operation.

    python benchmarks/cpu_profile.py [C1 C2 C3]

It runs `LLM` eagerly, with a stopwatch around each native kernel. The Python between and around
them is what replay saves. To profile replayed steps, use `perf record`: the kernels have symbols.
"""

import sys
import time
from collections import Counter
from dataclasses import replace
from typing import Any

from gpu_worker.kernels.native.launcher import Launcher
from octavo import LLM
from octavo.bench.offline import run_offline
from octavo.bench.presets import PRESETS
from octavo.bench.run import shortened
from octavo.bench.summary import summarize
from octavo.bench.traffic import Level

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def install_stopwatches(seconds: Counter[str]) -> None:
    launch = Launcher.launch

    def timed(self: Launcher, kernel: str, rows: int, /, **fields: Any) -> None:
        start = time.perf_counter()
        launch(self, kernel, rows, **fields)
        seconds[kernel] += time.perf_counter() - start  # type: ignore[assignment]

    Launcher.launch = timed  # type: ignore[method-assign]


def main() -> None:
    seconds: Counter[str] = Counter()
    install_stopwatches(seconds)
    # With 16 rows, C2's queue feeds the batch as a closed loop of 16 would.
    with LLM(
        MODEL, device="cpu", enforce_eager=True, max_num_seqs=16, num_gpu_blocks_override=2048
    ) as llm:
        for name in sys.argv[1:] or ("C1", "C2", "C3"):
            workload = replace(PRESETS[name], vocab_size=49_152)
            run_offline(llm, workload, shortened(PRESETS["C1"], 1), Level())
            seconds.clear()
            total = summarize([run_offline(llm, workload, workload.draw(), Level())]).seconds
            parts = [*seconds.most_common(), ("the rest", total - seconds.total())]
            print(f"{name} {total:.2f} s:", ", ".join(f"{n} {s / total:.1%}" for n, s in parts))


if __name__ == "__main__":
    main()
