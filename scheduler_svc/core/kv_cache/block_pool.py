"""One replica's KV blocks: how many requests hold each, and what it caches.

A block is *held* by some requests, or *cached* (nobody holds it, but it has the KV of a known
prefix, so a later request can take it back), or *blank*. New blocks come from the blank ones
first, and then by evicting the least recently used cached one.

Blocks that are unlikely to be read again wait for eviction in a list of their own, and go first
while they fill more than a share of the pool. So however many of them pass through, the other
cached blocks keep the rest.

A snapshot of recurrent state is a run of cached blocks that no running request holds. Its first
block stands for it in those lists, and it is evicted whole.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from itertools import count

from octavo_core.protocol.kv_transfer import STATE
from scheduler_svc.core.kv_cache.entries import CacheEntry, Snapshot
from scheduler_svc.core.kv_cache.journal import Journal

UNLIKELY_SHARE = 0.25


class BlockPool:
    def __init__(
        self,
        num_blocks: int,
        num_groups: int,
        on_evict: Callable[[list[CacheEntry]], None],
        on_discard: Callable[[list[CacheEntry]], None] = lambda entries: None,
        journal: Journal | None = None,
    ) -> None:
        self.num_blocks = num_blocks
        # For others to read: each block's holders, and each cache group's entries by hash.
        self.ref_counts = [0] * num_blocks
        self.entries: list[dict[bytes, CacheEntry]] = [{} for _ in range(num_groups)]
        self.snapshots: dict[bytes, Snapshot] = {}
        self._by_block: dict[int, CacheEntry] = {}
        self._blank = list(reversed(range(num_blocks)))
        # The cached blocks, each with the time of its last use, oldest first.
        self._likely: OrderedDict[int, int] = OrderedDict()
        self._unlikely: OrderedDict[int, int] = OrderedDict()
        self._rest = self._unlikely_rest = 0  # the snapshots' blocks that are not listed
        self._clock = count()
        self._on_evict = on_evict
        self._on_discard = on_discard
        self._journal = journal

    @property
    def cached_blocks(self) -> int:
        return len(self._likely) + len(self._unlikely) + self._rest

    @property
    def free_blocks(self) -> int:
        return len(self._blank) + len(self._likely) + len(self._unlikely) + self._rest

    def allocate(self, count: int) -> list[int]:
        """Hold blocks that nobody else holds. There must be as many free ones."""
        blocks = self._take(count)
        for block in blocks:
            self.ref_counts[block] = 1
        return blocks

    def hold(self, blocks: Iterable[int]) -> None:
        """Hold blocks that were found in the prefix cache."""
        for block in blocks:
            if not self.ref_counts[block]:
                self._unlist(block)
            self.ref_counts[block] += 1

    def free(self, blocks: Iterable[int], *, likely: bool = True) -> None:
        """Let go of blocks. Of those that become cached, the first given is evicted first."""
        cached = self._likely if likely else self._unlikely
        for block in blocks:
            self.ref_counts[block] -= 1
            if self.ref_counts[block]:
                continue
            if block in self._by_block:
                cached[block] = next(self._clock)
            else:
                self._blank.append(block)

    def cache(self, group: int, block_hash: bytes, block: int, depth: int) -> None:
        """Let a held block be found by its hash. If another held block has it, that one stays."""
        entry = self.entries[group].get(block_hash)
        if entry is None:
            entry = CacheEntry(group, block_hash, block, depth)
            self.entries[group][block_hash] = self._by_block[block] = entry
        elif self.ref_counts[entry.block]:
            return
        else:
            # The idle copy would be evicted before the blocks that follow the new one.
            if self._journal:
                self._journal.dropped(entry)
            self._unlist(entry.block)
            self._blank.append(entry.block)
            self._by_block[block] = self._by_block.pop(entry.block)
            entry.block = block
        if self._journal:
            self._journal.cached(entry)

    def discard(self, entry: CacheEntry) -> None:
        """Make an entry's blocks blank, unless it is held or has been evicted."""
        if not self.has(entry) or self.ref_counts[entry.block]:
            return
        if isinstance(entry, Snapshot):
            self._blank += reversed(self._remove_snapshot(entry))
        else:
            self._unlist(entry.block)
            del self._by_block[entry.block], self.entries[entry.group][entry.hash]
            self._blank.append(entry.block)
        if self._journal:
            self._journal.dropped(entry)
        self._on_discard([entry])

    def has(self, entry: CacheEntry) -> bool:
        return self._by_block.get(entry.block) is entry

    # ---- A replica's inventory ----

    def adopt(self, entries: Iterable[CacheEntry]) -> None:
        """Add these, which the replica knows of. The first given is evicted first.

        Until `end_adoption` or `clear`, only the number of blank blocks is right.
        """
        cached_before = self.cached_blocks
        for entry in entries:
            named = self.snapshots if isinstance(entry, Snapshot) else self.entries[entry.group]
            if entry.hash in named:
                raise ValueError("it has a name twice")
            if isinstance(entry, Snapshot):
                self.snapshots[entry.hash] = entry
                self._rest += len(entry.rest)
            else:
                self.entries[entry.group][entry.hash] = entry
            self._by_block[entry.block] = entry
            self._likely[entry.block] = next(self._clock)
        del self._blank[len(self._blank) - (self.cached_blocks - cached_before) :]

    def end_adoption(self, blank: list[int]) -> None:
        assert len(blank) == len(self._blank)
        self._blank = blank

    def clear(self) -> None:
        """Undo every `adopt`."""
        self._on_discard(list(self._by_block.values()))
        for group in self.entries:
            group.clear()
        self.snapshots.clear()
        self._by_block.clear()
        self._likely.clear()
        self._blank, self._rest = list(reversed(range(self.num_blocks))), 0

    # ---- Snapshots ----

    def add_snapshots(self, most: int, size: int) -> list[Snapshot]:
        """As many as fit. They count as unlikely until touched, and evict only that share."""
        room = max(len(self._blank), int(UNLIKELY_SHARE * self.num_blocks), size)
        count = min(most, min(room, self.free_blocks) // size)
        self._unlikely_rest += count * size  # already, so that they push out their own kind
        blocks = self._take(count * size)
        self._unlikely_rest -= count
        self._rest += count * (size - 1)
        snapshots = []
        for start in range(0, len(blocks), size):
            snapshot = Snapshot(STATE, b"", blocks[start], 0, blocks[start + 1 : start + size])
            self._by_block[snapshot.block] = snapshot
            self._unlikely[snapshot.block] = next(self._clock)
            snapshots.append(snapshot)
        return snapshots

    def cache_snapshot(self, snapshot: Snapshot, block_hash: bytes, depth: int) -> Snapshot:
        """Let it be found by a hash. If another has that already, returns that one in its place."""
        if found := self.snapshots.get(block_hash):
            self.discard(snapshot)
            return found
        snapshot.hash, snapshot.depth = block_hash, depth
        self.snapshots[block_hash] = snapshot
        if self._journal:
            self._journal.cached(snapshot)
        return snapshot

    def touch(self, snapshot: Snapshot) -> None:
        """Count one that it has as just used."""
        if not self.ref_counts[snapshot.block]:
            self._unlist_snapshot(snapshot)
            self._likely[snapshot.block] = next(self._clock)

    def cache_loaded(self, block_hash: bytes, blocks: list[int], depth: int) -> Snapshot:
        """Make held blocks a snapshot, under a hash that none has. It stays held."""
        snapshot = self._by_block[blocks[0]] = Snapshot(STATE, b"", blocks[0], depth, blocks[1:])
        return self.cache_snapshot(snapshot, block_hash, depth)

    def hold_snapshot(self, snapshot: Snapshot) -> None:
        if not self.ref_counts[snapshot.block]:
            self._unlist_snapshot(snapshot)
            self._rest -= len(snapshot.rest)
        for block in snapshot.blocks:
            self.ref_counts[block] += 1

    def free_snapshot(self, snapshot: Snapshot) -> None:
        for block in snapshot.blocks:
            self.ref_counts[block] -= 1
        if not self.ref_counts[snapshot.block]:
            self._likely[snapshot.block] = next(self._clock)
            self._rest += len(snapshot.rest)

    def _unlist_snapshot(self, snapshot: Snapshot) -> None:
        if snapshot.block in self._unlikely:
            self._unlikely_rest -= len(snapshot.rest)
        self._unlist(snapshot.block)

    def _remove_snapshot(self, snapshot: Snapshot) -> list[int]:
        self._unlist_snapshot(snapshot)
        self._rest -= len(snapshot.rest)
        del self._by_block[snapshot.block]
        self.snapshots.pop(snapshot.hash, None)
        return snapshot.blocks

    # ---- The lists ----

    def check_integrity(self, held: Iterable[int]) -> None:
        """Raise unless the pool agrees with itself and with `held`, every request's blocks."""
        holders = Counter(held)
        cached = [*self._likely, *self._unlikely]
        snapshots = [each for each in self._by_block.values() if isinstance(each, Snapshot)]
        rest = [block for each in snapshots if each.block not in holders for block in each.rest]
        entries = [entry for group in self.entries for entry in group.values()] + snapshots
        unlikely_rest = sum(len(each.rest) for each in snapshots if each.block in self._unlikely)
        if (self._rest, self._unlikely_rest) != (len(rest), unlikely_rest):
            raise AssertionError("the snapshots' blocks are miscounted")
        if self.snapshots != {each.hash: each for each in snapshots if each.hash}:
            raise AssertionError("the snapshots differ by hash and by block")
        if self.ref_counts != [holders[block] for block in range(self.num_blocks)]:
            raise AssertionError("the reference counts are not those of the requests")
        if sorted([*holders, *cached, *rest, *self._blank]) != list(range(self.num_blocks)):
            raise AssertionError("a block is not exactly one of held, cached and blank")
        if len(entries) != len(self._by_block) or self._by_block != {e.block: e for e in entries}:
            raise AssertionError("the prefix cache differs by hash and by block")
        if self._by_block.keys() - holders.keys() != set(cached):
            raise AssertionError("the cached blocks are not the idle ones of the prefix cache")

    def _unlist(self, block: int) -> None:
        if self._likely.pop(block, None) is None:
            del self._unlikely[block]

    def _take(self, count: int) -> list[int]:
        blocks = self._blank[: -count - 1 : -1]
        del self._blank[len(self._blank) - len(blocks) :]
        if len(blocks) < count:
            blocks += self._evict(count - len(blocks))
        return blocks

    def _evict(self, count: int) -> list[int]:
        blocks: list[int] = []
        evicted = []
        while len(blocks) < count:
            cached = self._list_to_evict_from()
            evicted.append(entry := self._by_block[block := next(iter(cached))])
            if isinstance(entry, Snapshot):
                blocks += self._remove_snapshot(entry)
            else:
                del cached[block], self._by_block[block], self.entries[entry.group][entry.hash]
                blocks.append(block)
        self._blank += blocks[count:]
        if self._journal:
            self._journal.evicted(evicted)
        self._on_evict(evicted)
        return blocks[:count]

    def _list_to_evict_from(self) -> OrderedDict[int, int]:
        if not self._unlikely:
            return self._likely
        unlikely = len(self._unlikely) + self._unlikely_rest
        if not self._likely or unlikely > UNLIKELY_SHARE * self.num_blocks:
            return self._unlikely
        return min(self._likely, self._unlikely, key=lambda cached: next(iter(cached.values())))
