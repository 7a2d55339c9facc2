"""Under data-parallel attention, a request's row and its KV are on one of several attention ranks.

Each has rows, a token budget and a KV cache of its own. There is still one queue and one plan, so
a request gets its rank only as it is admitted, and perhaps another after a preemption. Any other
replica is one attention rank, however many devices share its layers.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scheduler_svc.core.kv_cache.manager import KVCacheManager
from scheduler_svc.core.kv_cache.prefix_cache import Hit
from scheduler_svc.core.kv_cache.published import CacheChange, PublishedPrefixes
from scheduler_svc.core.request_state import RequestState


@dataclass(slots=True, eq=False)
class AttentionRank:
    kv_cache: KVCacheManager
    rows: range
    free_rows: list[int]

    @property
    def num_running(self) -> int:
        return len(self.rows) - len(self.free_rows)


class Placement(NamedTuple):
    """Where a waiting request would start, and what is cached for it there."""

    attention_rank: int
    hit: Hit


class SummedKVCache:
    """What is asked of a replica's KV cache as a whole, answered from those of its ranks."""

    def __init__(self, caches: Sequence[KVCacheManager]) -> None:
        self._caches = caches
        self.published = _PublishedByAny([cache.published for cache in caches])
        self.max_tokens = caches[0].max_tokens  # a request cannot span two
        self.reusable_hashes = caches[0].reusable_hashes

    @property
    def free_blocks(self) -> int:
        return sum(cache.free_blocks for cache in self._caches)

    @property
    def used_blocks(self) -> int:
        return sum(cache.used_blocks for cache in self._caches)

    @property
    def cached_blocks(self) -> int:
        return sum(cache.cached_blocks for cache in self._caches)

    def lookup(self, state: RequestState) -> Hit:
        return max((cache.lookup(state) for cache in self._caches), key=lambda hit: hit.depth)

    def should_wait(self, state: RequestState) -> bool:
        return any(cache.should_wait(state) for cache in self._caches)

    def plan_made(self) -> None:
        for cache in self._caches:
            cache.plan_made()

    def plan_completed(self) -> None:
        for cache in self._caches:
            cache.plan_completed()


ReplicaKVCache = KVCacheManager | SummedKVCache


class _PublishedByAny:
    """The registry knows replicas, so a prefix is published for as long as any rank has it."""

    def __init__(self, by_rank: Sequence[PublishedPrefixes]) -> None:
        self._by_rank = by_rank
        self._holders = Counter[bytes]()

    def take_changes(self) -> list[CacheChange]:
        changes = []
        for published in self._by_rank:
            for block_hash, depth, stored in published.take_changes():
                self._holders[block_hash] += 1 if stored else -1
                if self._holders[block_hash] == int(stored):  # the first copy, or none left
                    changes.append((block_hash, depth, stored))
                if not self._holders[block_hash]:
                    del self._holders[block_hash]
        return changes

    def snapshot(self) -> list[tuple[bytes, int]]:
        return list(dict(each for rank in self._by_rank for each in rank.snapshot()).items())
