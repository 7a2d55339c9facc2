"""How fast a rank's connector evicts to host memory and loads from it, beside one bare memcpy.

    python -m benchmarks.kv_host [--blocks 250] [--repeats 7]

The connector is real and the plans are scripted. The default is a 4,000-token prefix, in blocks the
size of SmolLM2-360M's in float32 and Llama 3.1 8B's in bfloat16. The smallest size shows what the
bookkeeping costs. `evict` is what a step on a CPU waits for. Each figure is a median.
"""

import argparse
import statistics
import time
from contextlib import closing

import numpy as np

from tests.support.kv_ranks import SHAPE, Rank, chain

BLOCK_BYTES = (64, 1280 * 2**10, 2 * 2**20)


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def one_round(rank, entries, spare):
    """The seconds of a memcpy, an eviction and a load."""
    rank.step(compute=entries)
    memcpy = seconds_of(lambda: np.copyto(spare, rank.pool))
    evict = seconds_of(lambda: rank.step(evict=entries[::-1]))
    rank.pool[:] = 0
    load = seconds_of(lambda: (rank.start_load(entries), rank.loaded()))
    if not all(map(rank.holds, entries)):
        raise SystemExit("The load did not bring back what was evicted.")
    return memcpy, evict, load


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--blocks", type=int, default=250)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    blocks = options.blocks
    print("| Block, bytes | memcpy, ms | Evict, ms | Load, ms | Load, GB/s | Load, µs a block |")
    print("|---|---|---|---|---|---|")
    for size in BLOCK_BYTES:
        with closing(Rank(blocks, SHAPE._replace(block_bytes=size), host_blocks=blocks)) as rank:
            spare = np.empty_like(rank.pool)
            prefixes = (chain(number, range(blocks)) for number in range(1 + options.repeats))
            _, *rounds = (one_round(rank, entries, spare) for entries in prefixes)
        memcpy, evict, load = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"| {size:,} | {memcpy * 1e3:.1f} | {evict * 1e3:.1f} | {load * 1e3:.1f} "
            f"| {blocks * size / load / 1e9:.2f} | {load / blocks * 1e6:.1f} |"
        )


if __name__ == "__main__":
    main()
