"""How a rank names a piece of KV, the same in every tier and to every peer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo_core.protocol.kv_transfer import STATE, KVEntries

Bytes = NDArray[np.uint8]  # flat and contiguous


class Key(NamedTuple):
    group: int  # or `STATE`
    name: bytes


class Entry(NamedTuple):
    """One in the pool."""

    key: Key
    depth: int
    block_ids: list[int]


class Shape(NamedTuple):
    """A rank's part of the KV. Bytes pass only between ranks with the same `layout`."""

    layout: str  # covers the replica's, and which shard this is
    groups: int
    block_bytes: int
    snapshot_blocks: int

    @property
    def all_groups(self) -> list[int]:
        return list(range(self.groups)) + [STATE] * bool(self.snapshot_blocks)

    def blocks_of(self, group: int) -> int:
        return self.snapshot_blocks if group == STATE else 1

    def bytes_of(self, group: int) -> int:
        return self.blocks_of(group) * self.block_bytes

    def split(self, buffer: Bytes) -> list[Bytes]:
        """An entry's buffer, a block at a time."""
        if len(buffer) == self.block_bytes:
            return [buffer]
        return list(buffer.reshape(-1, self.block_bytes))

    def unpack(self, entries: KVEntries) -> Iterator[Entry]:
        return (Entry(Key(*key), depth, block_ids) for key, depth, block_ids in self.rows(entries))

    def rows(self, entries: KVEntries) -> Iterator[tuple[tuple[int, bytes], int, list[int]]]:
        """As `unpack`, in plain tuples."""
        block_ids, end = entries.block_ids.tolist(), 0
        columns = entries.groups.tolist(), entries.names, entries.depths.tolist()
        for group, name, depth in zip(*columns, strict=True):
            start, end = end, end + self.blocks_of(group)
            yield (group, name), depth, block_ids[start:end]


def pack(entries: Sequence[Entry]) -> KVEntries:
    return KVEntries(
        groups=np.array([each.key.group for each in entries], np.int32),
        names=[each.key.name for each in entries],
        depths=np.array([each.depth for each in entries], np.int32),
        block_ids=np.array([block for each in entries for block in each.block_ids], np.int32),
    )
