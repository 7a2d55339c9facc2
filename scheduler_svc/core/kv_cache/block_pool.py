"""One replica's KV blocks: how many requests hold each, and what it caches.

A block is *held* by some requests, or *cached* (nobody holds it, but it has the KV of a known
prefix, so a later request can take it back), or *blank*. New blocks come from the blank ones
first, and then by evicting the least recently used cached one.

Blocks that are unlikely to be read again wait for eviction in a list of their own, and go first
while they fill more than a share of the pool. So however many of them pass through, the other
cached blocks keep the rest.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count

UNLIKELY_SHARE = 0.25


@dataclass(slots=True, eq=False)
class CacheEntry:
    """A block in the prefix cache."""

    group: int
    hash: bytes
    block: int


class BlockPool:
    def __init__(
        self, num_blocks: int, num_groups: int, on_evict: Callable[[list[CacheEntry]], None]
    ) -> None:
        self.num_blocks = num_blocks
        # For others to read: each block's holders, and each cache group's entries by hash.
        self.ref_counts = [0] * num_blocks
        self.entries: list[dict[bytes, CacheEntry]] = [{} for _ in range(num_groups)]
        self._by_block: dict[int, CacheEntry] = {}
        self._blank = list(reversed(range(num_blocks)))
        # The cached blocks, each with the time of its last use, oldest first.
        self._likely: OrderedDict[int, int] = OrderedDict()
        self._unlikely: OrderedDict[int, int] = OrderedDict()
        self._clock = count()
        self._on_evict = on_evict

    @property
    def cached_blocks(self) -> int:
        return len(self._likely) + len(self._unlikely)

    @property
    def free_blocks(self) -> int:
        return len(self._blank) + len(self._likely) + len(self._unlikely)

    def allocate(self, count: int) -> list[int]:
        """Hold blocks that nobody else holds. There must be as many free ones."""
        blocks = self._blank[: -count - 1 : -1]
        del self._blank[len(self._blank) - len(blocks) :]
        if len(blocks) < count:
            blocks += self._evict(count - len(blocks))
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

    def cache(self, group: int, block_hash: bytes, block: int) -> None:
        """Let a held block be found by its hash. If another held block has it, that one stays."""
        entry = self.entries[group].get(block_hash)
        if entry is None:
            entry = CacheEntry(group, block_hash, block)
            self.entries[group][block_hash] = self._by_block[block] = entry
        elif not self.ref_counts[entry.block]:
            # The idle copy would be evicted before the blocks that follow the new one.
            self._unlist(entry.block)
            self._blank.append(entry.block)
            self._by_block[block] = self._by_block.pop(entry.block)
            entry.block = block

    def check_integrity(self, held: Iterable[int]) -> None:
        """Raise unless the pool agrees with itself and with `held`, every request's blocks."""
        holders = Counter(held)
        cached = [*self._likely, *self._unlikely]
        entries = [entry for group in self.entries for entry in group.values()]
        if self.ref_counts != [holders[block] for block in range(self.num_blocks)]:
            raise AssertionError("the reference counts are not those of the requests")
        if sorted([*holders, *cached, *self._blank]) != list(range(self.num_blocks)):
            raise AssertionError("a block is not exactly one of held, cached and blank")
        if len(entries) != len(self._by_block) or self._by_block != {e.block: e for e in entries}:
            raise AssertionError("the prefix cache differs by hash and by block")
        if self._by_block.keys() - holders.keys() != set(cached):
            raise AssertionError("the cached blocks are not the idle ones of the prefix cache")

    def _unlist(self, block: int) -> None:
        if self._likely.pop(block, None) is None:
            del self._unlikely[block]

    def _evict(self, count: int) -> list[int]:
        blocks = [self._list_to_evict_from().popitem(False)[0] for _ in range(count)]
        evicted = list(map(self._by_block.pop, blocks))
        for entry in evicted:
            del self.entries[entry.group][entry.hash]
        self._on_evict(evicted)
        return blocks

    def _list_to_evict_from(self) -> OrderedDict[int, int]:
        if not self._unlikely:
            return self._likely
        if not self._likely or len(self._unlikely) > UNLIKELY_SHARE * self.num_blocks:
            return self._unlikely
        return min(self._likely, self._unlikely, key=lambda cached: next(iter(cached.values())))
