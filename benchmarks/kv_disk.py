"""How quickly the disk tier writes, reads and opens, beside plain reads of the same file.

    python -m benchmarks.kv_disk FOLDER

Cold reads have the file dropped from the page cache first, which needs Linux.
"""

import argparse
import os
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from gpu_worker.kv_connector.disk import DiskTier
from gpu_worker.kv_connector.disk.store import slot_bytes
from gpu_worker.kv_connector.entries import Key, Shape
from gpu_worker.kv_connector.tiers import BATCH_BYTES


def open_tier(folder: str, block_bytes: int, blocks: int) -> DiskTier:
    shape = Shape("benchmark", groups=1, block_bytes=block_bytes, snapshot_blocks=0)
    return DiskTier(folder, 2**20 + blocks * slot_bytes(shape), shape, lambda _: None)


def batches(count: int, size: int) -> list[list[Key]]:
    keys = [Key(0, number.to_bytes(16)) for number in range(count)]
    return [keys[start : start + size] for start in range(0, count, size)]


def timed(work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def drop_from_page_cache(file: Path) -> None:
    with file.open("rb") as opened:
        os.fsync(opened.fileno())
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def rates(folder: str, block_bytes: int, total: int) -> dict[str, float]:
    buffers = np.random.default_rng(0).integers(256, size=BATCH_BYTES, dtype=np.uint8)
    blocks = list(buffers.reshape(-1, block_bytes))
    prefix = batches(total // block_bytes, len(blocks))

    def write():
        for keys in reversed(prefix):  # tail first, as the pool evicts
            disk.write([(key, 1, block) for key, block in zip(keys[::-1], blocks, strict=True)])

    def read():
        assert all(all(disk.read(keys, blocks)) for keys in prefix)

    def read_plainly():
        with file.open("rb", buffering=0) as opened:
            while opened.readinto(buffers):
                pass

    with closing(open_tier(folder, block_bytes, total // block_bytes)) as disk:
        seconds = {"write": timed(write)}
        [file] = Path(folder).rglob("*.blocks")
        for name, work in ("read", read), ("plain read", read_plainly):
            drop_from_page_cache(file)
            seconds |= {f"cold {name}": timed(work), f"warm {name}": timed(work)}
    return {name: total / each / 1e9 for name, each in seconds.items()}


def seconds_to_open(folder: str, entries: int) -> float:
    block = np.zeros(16, np.uint8)
    with closing(open_tier(folder, len(block), entries)) as disk:
        for keys in batches(entries, 4096):
            disk.write([(key, 1, block) for key in keys])
    start = time.perf_counter()
    with closing(open_tier(folder, len(block), entries)) as disk:
        assert disk.used == entries
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="on the disk to measure")
    parser.add_argument("--gib", type=int, default=1)
    parser.add_argument("--entries", type=int, default=1_000_000)
    args = parser.parse_args()
    for kib in (128, 2048):
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            found = rates(folder, kib * 1024, args.gib * 2**30)
        print(f"{kib} KiB blocks, GB/s:", ", ".join(f"{k} {v:.2f}" for k, v in found.items()))
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        print(f"{args.entries:,} entries open in {seconds_to_open(folder, args.entries):.2f} s")


if __name__ == "__main__":
    main()
