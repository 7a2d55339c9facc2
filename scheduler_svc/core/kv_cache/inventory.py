"""Reads what a replica says its pool holds, when it comes with a cache from another scheduler."""

import numpy as np

from octavo_core.protocol.hashing import HASH_BYTES
from octavo_core.protocol.kv_transfer import STATE, KVEntries
from octavo_core.protocol.replica import ReplicaSpec
from scheduler_svc.core.kv_cache.entries import CacheEntry, Snapshot

NEXT_TOKEN_BYTES = 4


def read_inventory(inventory: KVEntries, spec: ReplicaSpec) -> list[CacheEntry]:
    """One attention rank's entries. Raises ValueError if its pool cannot hold them."""
    groups, names, depths = inventory.groups, inventory.names, inventory.depths
    sizes = np.where(groups == STATE, spec.snapshot_blocks, 1)
    _check(inventory, int(sizes.sum()), spec)
    block_ids, starts = inventory.block_ids.tolist(), sizes.cumsum() - sizes
    columns = groups.tolist(), names, depths.tolist(), starts.tolist()
    entries: list[CacheEntry] = []
    for group, name, depth, at in zip(*columns, strict=True):
        if group == STATE:
            rest = block_ids[at + 1 : at + spec.snapshot_blocks]
            entries.append(Snapshot(group, name, block_ids[at], depth, rest, users=1))
        else:
            entries.append(CacheEntry(group, name, block_ids[at], depth))
    return entries


def _check(inventory: KVEntries, num_blocks: int, spec: ReplicaSpec) -> None:
    groups, names, block_ids = inventory.groups, inventory.names, inventory.block_ids
    if not len(groups) == len(names) == len(inventory.depths) or len(block_ids) != num_blocks:
        raise ValueError("its columns differ in length")
    if not names:
        return
    if groups.min() < (STATE if spec.snapshot_blocks else 0) or groups.max() >= len(spec.kv_groups):
        raise ValueError("it has a cache group that the replica lacks")
    if block_ids.min() < 0 or block_ids.max() >= spec.num_blocks:
        raise ValueError("it has a block outside the pool")
    if np.bincount(block_ids).max() > 1:
        raise ValueError("it has a block twice")
    if inventory.depths.min() < 1:
        raise ValueError("it has a depth below 1")
    if set(map(len, names)) != {HASH_BYTES + NEXT_TOKEN_BYTES * spec.draft_head}:
        raise ValueError("it has a name of the wrong length")
    if len(set(zip(groups.tolist(), names, strict=True))) < len(names):
        raise ValueError("it has a name twice")
