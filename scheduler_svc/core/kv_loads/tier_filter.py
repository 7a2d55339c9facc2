"""Tells most prompts that the lower tiers have nothing for them, which spares them a query.

It is a Bloom filter of the names that the pool has evicted, and of those that the replica has
reported. It has two generations, each of as many names as the tiers hold, and forgets the older.
A false positive costs a query, and a false negative a recompute.
"""

from collections.abc import Iterable, Sequence

from octavo_core.protocol.indexed_depths import is_indexed_depth
from octavo_core.protocol.kv_transfer import KVReport
from octavo_core.protocol.replica import ReplicaSpec
from scheduler_svc.core.kv_cache.entries import CacheEntry
from scheduler_svc.core.kv_cache.groups import is_gapped
from scheduler_svc.core.kv_cache.prefix_cache import Hit

MIN_NAMES = 4096  # of a generation
BYTES_PER_NAME = 8  # so that at most 3% of probes find a name that is not there
MAX_BYTES = 32 << 20  # of a generation; larger tiers get more false positives


class TierFilter:
    def __init__(self, spec: ReplicaSpec) -> None:
        blocks = spec.tier_blocks
        self.has_tiers = blocks > 0
        self._most_names = max(blocks, MIN_NAMES)
        size = min(BYTES_PER_NAME * self._most_names, MAX_BYTES) if blocks else 1
        self._bits = 8 * size
        self._young, self._old, self._young_names = bytearray(size), bytearray(size), 0
        self._is_gapped = is_gapped(spec)
        self._has_full_group = not all(each.window for each in spec.kv_groups)
        self._has_heard = self._has_evicted = False
        self._has_inherited = False  # the tiers hold what this pool has not evicted

    def note_eviction(self, entries: Iterable[CacheEntry]) -> None:
        if self.has_tiers:
            self._has_evicted = True
            self._add(entry.hash for entry in entries)

    def note_report(self, report: KVReport) -> None:
        for changes in report.changes:
            held = [name for name, tier in zip(changes.hashes, changes.tiers, strict=True) if tier]
            self._has_inherited |= not all(map(self._has, held))
            self._add(held)
        if usage := report.usage:
            self._has_heard = True
            if not self._has_evicted and (usage.host_blocks or usage.disk_blocks):
                self._has_inherited = True

    def may_deepen(self, names: Sequence[bytes], hit: Hit) -> bool:
        """Whether the tiers may have what a start deeper than the device's hit lacks."""
        if not self.has_tiers or hit.depth == len(names):
            return False
        if not self._has_heard:
            return True
        if not (self._has_evicted or self._has_inherited):
            return False
        # No one name stands for a window or a snapshot, and a report names only a few of them.
        is_unsure = self._has_inherited or not self._has_full_group or hit.seen_depth > hit.depth
        if (self._is_gapped and is_unsure) or self._has(names[hit.depth]):
            return True
        # A hit falls back from inside an image, so the device may have the next blocks itself.
        if hit.depth < hit.seen_depth < len(names) and self._has(names[hit.seen_depth]):
            return True
        depths = range(hit.depth + 1, len(names) + 1) if self._has_inherited else ()
        reported = next(filter(is_indexed_depth, depths), 0)
        return reported > 0 and self._has(names[reported - 1])

    def _has(self, name: bytes) -> bool:
        byte, bit = self._place(name)
        return bool((self._young[byte] | self._old[byte]) >> bit & 1)

    def _add(self, names: Iterable[bytes]) -> None:
        if self._young_names >= self._most_names:
            self._young, self._old, self._young_names = bytearray(len(self._old)), self._young, 0
        young = self._young
        for byte, bit in map(self._place, names):
            if not young[byte] >> bit & 1:
                young[byte] |= 1 << bit
                self._young_names += 1

    def _place(self, name: bytes) -> tuple[int, int]:
        """A name starts with a hash, and a report has only that."""
        return divmod(int.from_bytes(name[:8]) % self._bits, 8)
