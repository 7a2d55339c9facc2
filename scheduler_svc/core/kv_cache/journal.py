"""What a pool has cached and lost since the last plan, so that the next one can tell the replica.

Only the net effect travels. An entry that is cached and dropped between two plans is never named,
and one that is cached and evicted is named only as evicted. That is still true of it: what a plan
is yet to write stays held, or is the last thing that the plan allocates, until the plan is made.
"""

from collections.abc import Iterable, Sequence
from operator import attrgetter

import numpy as np

from octavo_core.protocol.kv_transfer import NO_ENTRIES, STATE, KVChanges, KVEntries, KVLoad
from scheduler_svc.core.kv_cache.entries import CacheEntry, Snapshot

_NO_BLOCKS = NO_ENTRIES.block_ids


class Journal:
    def __init__(self, has_tiers: bool) -> None:
        """Without tiers an eviction is only a drop, which is less to send."""
        self._has_tiers = has_tiers
        self._cached: dict[CacheEntry, None] = {}
        self._evicted: list[CacheEntry] = []
        self._dropped: list[int] = []
        self._spoiled: list[bytes] = []

    @property
    def has_news(self) -> bool:
        return bool(self._cached or self._dropped or self._evicted or self._spoiled)

    def cached(self, entry: CacheEntry) -> None:
        self._cached[entry] = None

    def dropped(self, entry: CacheEntry) -> None:
        """Call it while the entry still has the block that it is losing."""
        if entry in self._cached:
            del self._cached[entry]
        elif entry.hash:
            self._dropped.append(entry.block)

    def evicted(self, entries: Iterable[CacheEntry]) -> None:
        for entry in entries:
            if not self._has_tiers:
                self.dropped(entry)
            elif entry.hash:
                self._cached.pop(entry, None)
                self._evicted.append(entry)

    def spoiled(self, names: Iterable[bytes]) -> None:
        if self._has_tiers:
            self._spoiled += names

    def drop_blocks(self, blocks: Iterable[int]) -> None:
        """The replica may have names for these, which the pool does not know."""
        self._dropped += blocks

    def take(
        self, attention_rank: int, loads: Sequence[KVLoad], cancelled_loads: Sequence[int]
    ) -> KVChanges:
        self._evicted.sort(key=attrgetter("depth"), reverse=True)  # as the tiers are to evict them
        changes = KVChanges(
            attention_rank=attention_rank,
            dropped=np.array(self._dropped, np.int32) if self._dropped else _NO_BLOCKS,
            evicted=_columns(self._evicted),
            spoiled=self._spoiled,
            loads=loads,
            cancelled_loads=cancelled_loads,
            cached=_columns(list(self._cached)),
        )
        self._cached, self._evicted, self._dropped, self._spoiled = {}, [], [], []
        return changes


def _columns(entries: Sequence[CacheEntry]) -> KVEntries:
    if not entries:
        return NO_ENTRIES
    groups = [entry.group for entry in entries]
    if STATE in groups:
        blocks = [b for e in entries for b in (e.blocks if isinstance(e, Snapshot) else [e.block])]
    else:
        blocks = [entry.block for entry in entries]
    return KVEntries(
        groups=np.array(groups, np.int32),
        names=[entry.hash for entry in entries],
        depths=np.array([entry.depth for entry in entries], np.int32),
        block_ids=np.array(blocks, np.int32),
    )
