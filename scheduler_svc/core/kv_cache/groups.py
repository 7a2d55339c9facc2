"""What sets each kind of cache group apart: which of a request's blocks it still reads.

A *column* is a block's position in a request's block table, from 0. A *depth* is the length of a
prefix in blocks. Latent attention keeps every token, so it is a full group. Recurrent state has
no block table, but limits a hit as a group does.
"""

from collections.abc import Container, Sequence
from itertools import takewhile
from typing import Protocol

from octavo_core.protocol.replica import KVGroupSpec, ReplicaSpec


class KVGroup(Protocol):
    def first_column(self, position: int) -> int:
        """The first column that the token at `position`, or any later one, reads."""

    def hit_columns(self, depth: int) -> range:
        """The columns that must be cached for a request to start at `depth`."""

    def resume_columns(self, depth: int) -> range:
        """Those of `hit_columns` that could be evicted while the prefix's last block stays."""

    def longest_hit(self, cached: Container[bytes], hashes: Sequence[bytes], limit: int) -> int:
        """The greatest depth up to `limit` whose `hit_columns` are all cached."""


class FullAttention:
    def first_column(self, position: int) -> int:
        return 0

    def hit_columns(self, depth: int) -> range:
        return range(depth)

    def resume_columns(self, depth: int) -> range:
        return range(0)  # its blocks are freed together, and evicted from the end

    def longest_hit(self, cached: Container[bytes], hashes: Sequence[bytes], limit: int) -> int:
        return len(list(takewhile(cached.__contains__, hashes[:limit])))


class SlidingWindow:
    def __init__(self, window: int, block_size: int) -> None:
        self._window = window
        self._block_size = block_size

    def first_column(self, position: int) -> int:
        return max(0, position - self._window + 1) // self._block_size

    def hit_columns(self, depth: int) -> range:
        # A window of one token reads no earlier block, yet a hit should mean a prefix seen before.
        return range(min(self.first_column(depth * self._block_size), max(0, depth - 1)), depth)

    def resume_columns(self, depth: int) -> range:
        return self.hit_columns(depth)

    def longest_hit(self, cached: Container[bytes], hashes: Sequence[bytes], limit: int) -> int:
        depth = limit
        while True:
            # Every depth between a missing column and this one needs that column too.
            missing = (column for column in self.hit_columns(depth) if hashes[column] not in cached)
            if (column := next(missing, None)) is None:
                return depth
            depth = column


class RecurrentState:
    """Its only entry for a prefix is a snapshot, under the hash of the last block."""

    def first_column(self, position: int) -> int:
        return position  # a running request reads none

    def hit_columns(self, depth: int) -> range:
        return range(max(0, depth - 1), depth)

    def resume_columns(self, depth: int) -> range:
        return self.hit_columns(depth)

    def longest_hit(self, cached: Container[bytes], hashes: Sequence[bytes], limit: int) -> int:
        return next((depth for depth in range(limit, 0, -1) if hashes[depth - 1] in cached), 0)


def make_group(spec: KVGroupSpec, block_size: int) -> KVGroup:
    return FullAttention() if spec.window is None else SlidingWindow(spec.window, block_size)


def is_gapped(spec: ReplicaSpec) -> bool:
    """Whether a start may need no entry of some of its columns."""
    return any(each.window for each in spec.kv_groups) or spec.snapshot_blocks > 0
