"""The prefixes that a replica tells the registry about: one entry each, whatever the groups.

A prefix is published once the step that wrote it has been reported, and withdrawn as soon as any
block is evicted that a request starting there would need.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from scheduler_svc.core.kv_cache.entries import CacheEntry

# A prefix's hash, its depth (1 for a prompt's first block), and whether it was stored or evicted.
CacheChange = tuple[bytes, int, bool]


@dataclass(slots=True, eq=False)
class Prefix:
    hash: bytes
    depth: int
    needs: Sequence[CacheEntry]
    confirmed: bool = False


class PublishedPrefixes:
    def __init__(self) -> None:
        self._prefixes: dict[bytes, Prefix] = {}
        self._needed_by: dict[CacheEntry, list[Prefix]] = {}
        self._changes: list[CacheChange] = []

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._prefixes

    def add(self, prefix: Prefix) -> None:
        """Follow a new prefix whose blocks are planned, and perhaps not yet written."""
        self._prefixes[prefix.hash] = prefix
        for entry in prefix.needs:
            self._needed_by.setdefault(entry, []).append(prefix)

    def confirm(self, prefixes: Iterable[Prefix]) -> None:
        """Publish those that have lost no block since they were added."""
        for prefix in prefixes:
            if self._prefixes.get(prefix.hash) is prefix:
                prefix.confirmed = True
                self._changes.append((prefix.hash, prefix.depth, True))

    def evict(self, entries: Iterable[CacheEntry]) -> None:
        for evicted in filter(self._needed_by.__contains__, entries):
            for prefix in self._needed_by.pop(evicted):
                del self._prefixes[prefix.hash]
                for entry in prefix.needs:
                    if entry is not evicted:
                        self._needed_by[entry].remove(prefix)
                if prefix.confirmed:
                    self._changes.append((prefix.hash, prefix.depth, False))

    def take_changes(self) -> list[CacheChange]:
        """The prefixes that were published or withdrawn since the last call."""
        changes, self._changes = self._changes, []
        return changes

    def snapshot(self) -> list[tuple[bytes, int]]:
        """The hash and depth of every published prefix."""
        return [(each.hash, each.depth) for each in self._prefixes.values() if each.confirmed]
