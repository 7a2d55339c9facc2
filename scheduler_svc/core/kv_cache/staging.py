"""The blocks that a waiting request has while its KV is loaded.

It holds the cached entries that it is to start from, and the blocks that a load fills. The rest of
what its admission takes is reserved, so that those who overtake it leave it room. A load's blocks
belong to the load until that ends, even if the request has gone, since they may still be written.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from octavo_core.protocol.kv_transfer import STATE
from scheduler_svc.core.kv_cache.block_pool import BlockPool
from scheduler_svc.core.kv_cache.entries import CacheEntry, Snapshot
from scheduler_svc.core.kv_cache.groups import KVGroup, RecurrentState
from scheduler_svc.core.request_state import RequestState


class Place(NamedTuple):
    """Of an entry in a prefix."""

    column: int
    group: int  # or `STATE`


@dataclass(slots=True, eq=False)
class Filling:
    """The blocks of one load."""

    names: Sequence[bytes]  # of the prefix
    places: Sequence[Place]  # all that its request needs, by rising column
    blocks: dict[Place, list[int]]  # for those that are loaded


@dataclass(slots=True)
class _Staged:
    entries: list[CacheEntry] = field(default_factory=list)  # by rising column
    reserved: int = 0


class Staging:
    def __init__(self, pool: BlockPool, groups: Sequence[KVGroup], snapshot_blocks: int) -> None:
        self.groups = dict(enumerate(groups))
        if snapshot_blocks:
            self.groups[STATE] = RecurrentState()
        self.reserved = 0
        self._pool = pool
        self._snapshot_blocks = snapshot_blocks
        self._staged: dict[RequestState, _Staged] = {}
        self._fillings: set[Filling] = set()

    def __len__(self) -> int:
        return len(self._staged)

    def __contains__(self, state: RequestState) -> bool:
        return state in self._staged

    def cached(self, group: int) -> Mapping[bytes, CacheEntry]:
        return self._pool.snapshots if group == STATE else self._pool.entries[group]

    def held_by(self, state: RequestState) -> set[int]:
        return set(_blocks(self._staged[state].entries)) if state in self._staged else set()

    def freed_by(self, state: RequestState) -> int:
        """The free blocks that its `release` would add."""
        if (staged := self._staged.get(state)) is None:
            return 0
        counts = self._pool.ref_counts
        return staged.reserved + [counts[block] for block in _blocks(staged.entries)].count(1)

    def start(
        self, state: RequestState, names: Sequence[bytes], places: Sequence[Place]
    ) -> Filling:
        """Hold those of these entries that are cached, and allocate blocks for the others."""
        self._staged[state] = _Staged(self._hold(names, places))
        missing = [each for each in places if names[each.column] not in self.cached(each.group)]
        sizes = [self._snapshot_blocks if each.group == STATE else 1 for each in missing]
        ids, blocks, start = self._pool.allocate(sum(sizes)), {}, 0
        for place, size in zip(missing, sizes, strict=True):
            blocks[place] = ids[start : start + size]
            start += size
        self._fillings.add(filling := Filling(names, places, blocks))
        return filling

    def reserve(self, state: RequestState, more: int) -> None:
        self._staged[state].reserved += more
        self.reserved += more

    def finish(
        self, state: RequestState | None, filling: Filling, arrived: Iterable[Place]
    ) -> None:
        """Cache what has arrived and is still missing. `state` then holds all that it needs."""
        self._fillings.remove(filling)
        names, blocks, new = filling.names, filling.blocks.copy(), []
        for place in arrived:
            if (name := names[place.column]) in self.cached(place.group):
                continue
            if place.group == STATE:
                new.append(self._pool.cache_loaded(name, blocks.pop(place), place.column + 1))
            else:
                self._pool.cache(place.group, name, blocks[place][0], place.column + 1)
        entries = self._hold(names, filling.places)
        self._free(new)
        self._pool.free(block for each in blocks.values() for block in each)
        if state:
            entries, self._staged[state].entries = self._staged[state].entries, entries
        self._free(entries)

    def release(self, state: RequestState) -> None:
        if staged := self._staged.pop(state, None):
            self.reserved -= staged.reserved
            self._free(staged.entries)

    def all_held(self) -> Iterator[int]:
        for staged in self._staged.values():
            yield from _blocks(staged.entries)
        for filling in self._fillings:
            yield from (block for each in filling.blocks.values() for block in each)

    def _hold(self, names: Sequence[bytes], places: Sequence[Place]) -> list[CacheEntry]:
        cached = {group: self.cached(group) for group in self.groups}
        found = (cached[group].get(names[column]) for column, group in places)
        entries = [entry for entry in found if entry]
        for entry in entries:
            if isinstance(entry, Snapshot):
                self._pool.hold_snapshot(entry)
        self._pool.hold(entry.block for entry in entries if entry.group != STATE)
        return entries

    def _free(self, entries: Sequence[CacheEntry]) -> None:
        """In the order of eviction: a snapshot before the KV that it needs, and the tail first."""
        for entry in entries:
            if isinstance(entry, Snapshot):
                self._pool.free_snapshot(entry)
        self._pool.free(entry.block for entry in reversed(entries) if entry.group != STATE)


def _blocks(entries: Iterable[CacheEntry]) -> Iterator[int]:
    for entry in entries:
        yield from entry.blocks if isinstance(entry, Snapshot) else (entry.block,)
