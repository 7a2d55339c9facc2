"""This machine's memory bandwidth and peak arithmetic, and how near the native linear kernel comes.

    python -m benchmarks.engine.cpu_limits [--threads N]

Every figure is the best of several runs, in the best instruction set that there is. A workload's
limit is its bytes over the bandwidth, or its operations over the peak, whichever is longer.
"""

import ctypes
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.harness import argument_parser
from gpu_worker.kernels.native import build
from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.kernels.native.memory import HugePageAllocator
from gpu_worker.kernels.native.ops import NativeOps
from gpu_worker.kernels.native.recording import Buffers, Recording, RowCount

MEMORY_BYTES = 2**29  # far more than a cache holds
MULTIPLY_ADDS = 2**29
MATRIX = (3072, 1024)
MATRICES = 48  # 300 MB in 16 bits


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    operations_per_second: dict[str, float]  # by dtype; a multiply-add counts as two

    def seconds(self, size: float, operations: float, dtype: str) -> float:
        return max(size / self.bytes_per_second, operations / self.operations_per_second[dtype])


class Probe(ctypes.Structure):
    _fields_ = (("memory", ctypes.c_void_p), ("count", ctypes.c_int64))


def best_seconds(work: Callable[[], object], runs: int = 15) -> float:
    return min(timeit.repeat(work, number=1, repeat=runs))


def measure_limits(threads: int) -> Limits:
    sources = [Path(__file__).with_suffix(".c"), build.SOURCES / "pool.c", build.SOURCES / "amx.c"]
    flags = [*build.flags_for(build.choose_instruction_set()), "-shared", f"-I{build.SOURCES}"]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/limits.so"
        subprocess.run([build.default_compiler(), *flags, *sources, "-o", library], check=True)
        launcher = Launcher(ctypes.CDLL(library), threads)

    def rate(name: str, probe: Probe) -> float:
        tasks = ctypes.c_int64(threads)
        call = launcher.call(name, probe, ctypes.addressof(tasks))
        return int(threads * probe.count) / best_seconds(
            lambda: launcher.run(ctypes.byref(call), 1)
        )

    # In a virtual machine some allocations are read much faster than others.
    regions = [HugePageAllocator().allocate(MEMORY_BYTES).fill_(1) for _ in range(3)]
    share = MEMORY_BYTES // threads // 64 * 64
    bandwidth = max(rate("memory", Probe(each.data_ptr(), share)) for each in regions)
    peaks = {name: 2 * rate(name, Probe(None, MULTIPLY_ADDS)) for name in ("float32", "bfloat16")}
    return Limits(bandwidth, peaks)


def report_linear(limits: Limits, threads: int, dtype: str) -> None:
    ops, weight = NativeOps.build(threads), torch.randn(MATRIX).bfloat16().to(getattr(torch, dtype))
    linears = [ops.prepare_linear(weight) for _ in range(MATRICES)]
    rows, x = RowCount(256), weight[:256]
    recording = Recording(ops.launcher, Buffers())
    with recording.record(rows):
        for linear in linears:
            linear(x)
    replay, weights = recording.program(), MATRICES * weight.numel()
    for count in (1, 4, 8, 12, 16, 32, 256):
        rows.now.value = count
        seconds = best_seconds(replay, runs=3 if count > 32 else 9)
        share = limits.seconds(2 * weights, 2 * weights * count, dtype) / seconds
        print(
            f"linear, {dtype}, {count:3} rows: {seconds * 1e3:6.1f} ms, {share:4.0%} of the limit"
        )


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    threads = parser.parse_args().threads
    limits = measure_limits(threads)
    print(f"{build.choose_instruction_set()}, {threads} threads")
    print(f"memory: {limits.bytes_per_second / 1e9:.1f} GB/s")
    for dtype, peak in limits.operations_per_second.items():
        print(f"{dtype}: {peak / 1e9:.0f} Gop/s")
        report_linear(limits, threads, dtype)


if __name__ == "__main__":
    main()
