"""Takes over what a replica says its pool holds, when it comes with a cache from another scheduler.

A pool may have a million blocks, and other replicas need their plans meanwhile. So an inventory
comes in parts, and each takes time in proportion to its own size.
"""

import numpy as np

from octavo_core.protocol.hashing import HASH_BYTES
from octavo_core.protocol.kv_transfer import STATE, KVEntries
from octavo_core.protocol.replica import ReplicaSpec
from scheduler_svc.core.kv_cache.block_pool import BlockPool
from scheduler_svc.core.kv_cache.entries import CacheEntry, Snapshot
from scheduler_svc.core.kv_cache.journal import Journal
from scheduler_svc.core.kv_cache.prefix_cache import PrefixCache

NEXT_TOKEN_BYTES = 4


class Inventory:
    """One attention rank's. No block may be allocated until it has been accepted or refused."""

    def __init__(
        self, spec: ReplicaSpec, pool: BlockPool, journal: Journal, prefixes: PrefixCache | None
    ) -> None:
        """Without `prefixes` nothing is cached, and the replica is told to forget what it has."""
        self._spec = spec
        self._pool = pool
        self._journal = journal
        self._prefixes = prefixes
        self._blank = np.ones(spec.num_blocks, bool)

    def add(self, part: KVEntries) -> None:
        """Raises ValueError if the pool cannot hold it beside the earlier parts."""
        self._check(part)
        if self._prefixes:
            self._blank[part.block_ids] = False
            self._prefixes.adopt(self._entries(part))
        else:
            self._journal.drop_blocks(part.block_ids.tolist())

    def accept(self) -> None:
        self._pool.end_adoption(self._blank.nonzero()[0][::-1].tolist())

    def refuse(self) -> None:
        """Keep none of it. The replica may have a name for any block, so it drops them all."""
        self._pool.clear()
        self._journal.drop_blocks(range(self._spec.num_blocks))

    def _entries(self, part: KVEntries) -> list[CacheEntry]:
        block_ids, entries = iter(part.block_ids.tolist()), list[CacheEntry]()
        columns = part.groups.tolist(), part.names, part.depths.tolist()
        for group, name, depth in zip(*columns, strict=True):
            if group == STATE:
                first, *rest = (next(block_ids) for _ in range(self._spec.snapshot_blocks))
                entries.append(Snapshot(group, name, first, depth, rest, users=1))
            else:
                entries.append(CacheEntry(group, name, next(block_ids), depth))
        return entries

    def _check(self, part: KVEntries) -> None:
        spec, groups, block_ids = self._spec, part.groups, part.block_ids
        num_blocks = np.where(groups == STATE, spec.snapshot_blocks, 1).sum()
        if not len(groups) == len(part) == len(part.depths) or len(block_ids) != num_blocks:
            raise ValueError("its columns differ in length")
        if not part:
            return
        first_group = STATE if spec.snapshot_blocks else 0
        if groups.min() < first_group or groups.max() >= len(spec.kv_groups):
            raise ValueError("it has a cache group that the replica lacks")
        if block_ids.min() < 0 or block_ids.max() >= spec.num_blocks:
            raise ValueError("it has a block outside the pool")
        if len(np.unique(block_ids)) < len(block_ids) or not self._blank[block_ids].all():
            raise ValueError("it has a block twice")
        if part.depths.min() < 1:
            raise ValueError("it has a depth below 1")
        if set(map(len, part.names)) != {HASH_BYTES + NEXT_TOKEN_BYTES * spec.draft_head}:
            raise ValueError("it has a name of the wrong length")
