"""The scheduler's account of one replica's KV blocks: who holds each, and what it caches.

A block is in one of three states. *Held*: some requests count on it. *Cached*: nobody holds it,
but it still has the KV of a known prefix, so a later request can take it back. *Blank*: neither.
New blocks come from the blank ones first, then by evicting the least recently used cached one.

A full block enters the index as soon as a plan that writes it has been made. That is safe because
a replica runs every plan, in order, even if the request is aborted meanwhile.
"""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

# A block's hash, its depth (1 for a prompt's first block), and whether it was stored or evicted.
CacheChange = tuple[bytes, int, bool]

_MOST_EVICTED = 1 << 16


@dataclass(slots=True, eq=False)
class IndexEntry:
    hash: bytes
    depth: int
    block: int
    confirmed: bool = False  # the replica has reported the step that wrote it


@dataclass(slots=True, eq=False)
class RequestBlocks:
    """The blocks that one request holds, in the order of its tokens."""

    block_ids: list[int]
    # The hashes of its full blocks whose tokens are known. The first `indexed` have been offered
    # to the index; it has promised to compute the rest.
    hashes: list[bytes] = field(default_factory=list)
    indexed: int = 0


class BlockPool:
    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self._ref_counts = [0] * num_blocks
        self._free = list(reversed(range(num_blocks)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # next to be evicted first
        self._by_hash: dict[bytes, IndexEntry] = {}
        self._by_block: dict[int, IndexEntry] = {}
        self._pending: Counter[bytes] = Counter()
        self._changes: list[CacheChange] = []
        # The hashes of the latest evicted blocks, with the count of evictions at the time.
        self._evicted: OrderedDict[bytes, int] = OrderedDict()
        self._evictions = 0

    @property
    def free_blocks(self) -> int:
        return len(self._free) + len(self._cached)

    @property
    def held_blocks(self) -> int:
        return self.num_blocks - self.free_blocks

    @property
    def cached_blocks(self) -> int:
        return len(self._cached)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def find(self, hashes: Sequence[bytes]) -> list[int]:
        """The blocks of the longest indexed prefix of `hashes`."""
        blocks = []
        for block_hash in hashes:
            if (entry := self._by_hash.get(block_hash)) is None:
                break
            blocks.append(entry.block)
        return blocks

    def evicted_prefix_stats(self, missed: Sequence[bytes]) -> tuple[int, int]:
        """How many of these leading blocks were evicted, and the further blocks to keep them."""
        times = [self._evicted[each] for each in takewhile(self._evicted.__contains__, missed)]
        return len(times), self._evictions - min(times, default=self._evictions)

    def is_pending(self, block_hash: bytes) -> bool:
        """Whether a running request will compute this block in a later plan."""
        return block_hash in self._pending

    def free_after(self, hit: Sequence[int], tokens: int) -> int:
        """The free blocks that `blocks` would leave; negative if there are too few."""
        revived = sum(self._ref_counts[block] == 0 for block in hit)
        return self.free_blocks - revived - (self.blocks_for(tokens) - len(hit))

    def allocate(self, hit: Sequence[int], tokens: int, hashes: Sequence[bytes]) -> RequestBlocks:
        """Hold the blocks that were found, and new ones for the rest of `tokens`."""
        for block in hit:
            self._cached.pop(block, None)
            self._ref_counts[block] += 1
        blocks = RequestBlocks(list(hit), list(hashes[: len(hit)]), indexed=len(hit))
        self.add_pending(blocks, hashes[len(hit) :])
        self.allocate_slots(blocks, tokens)
        return blocks

    def capacity(self, blocks: RequestBlocks) -> int:
        """The most tokens that the lease could hold if it took every free block."""
        return (len(blocks.block_ids) + self.free_blocks) * self.block_size

    def allocate_slots(self, blocks: RequestBlocks, tokens: int) -> list[int]:
        """Make room for `tokens`, which must be within `capacity`. Returns the blocks added."""
        added = [self._take() for _ in range(self.blocks_for(tokens) - len(blocks.block_ids))]
        blocks.block_ids += added
        return added

    def add_pending(self, blocks: RequestBlocks, hashes: Sequence[bytes]) -> None:
        """Name the lease's next full blocks."""
        blocks.hashes += hashes
        self._pending.update(hashes)

    def index(self, blocks: RequestBlocks, tokens: int) -> list[IndexEntry]:
        """Let others find the named blocks among the lease's first `tokens`."""
        entries = []
        while blocks.indexed < min(tokens // self.block_size, len(blocks.hashes)):
            block_hash, block = blocks.hashes[blocks.indexed], blocks.block_ids[blocks.indexed]
            blocks.indexed += 1
            self._withdraw(block_hash)
            if block_hash not in self._by_hash:  # else this copy stays private
                entry = IndexEntry(block_hash, blocks.indexed, block)
                self._by_hash[block_hash] = self._by_block[block] = entry
                entries.append(entry)
        return entries

    def confirm(self, entries: Sequence[IndexEntry]) -> None:
        """Publish the entries that have been written and not evicted since."""
        for entry in entries:
            if self._by_block.get(entry.block) is entry:
                entry.confirmed = True
                self._changes.append((entry.hash, entry.depth, True))

    def free(self, blocks: RequestBlocks) -> None:
        for block_hash in blocks.hashes[blocks.indexed :]:
            self._withdraw(block_hash)
        # Tail first: a prefix's last block is evicted before its first, which more prompts share.
        for block in reversed(blocks.block_ids):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] > 0:
                continue
            if block in self._by_block:
                self._cached[block] = None
            else:
                self._free.append(block)

    def take_changes(self) -> list[CacheChange]:
        """The confirmed blocks that were stored or evicted since the last call."""
        changes, self._changes = self._changes, []
        return changes

    def snapshot(self) -> list[tuple[bytes, int]]:
        """The hash and depth of every confirmed block."""
        return [(entry.hash, entry.depth) for entry in self._by_hash.values() if entry.confirmed]

    def _take(self) -> int:
        block = self._free.pop() if self._free else self._evict()
        self._ref_counts[block] = 1
        return block

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        entry = self._by_block.pop(block)
        del self._by_hash[entry.hash]
        self._evicted[entry.hash] = self._evictions
        self._evicted.move_to_end(entry.hash)
        self._evictions += 1
        if len(self._evicted) > min(8 * self.num_blocks, _MOST_EVICTED):
            self._evicted.popitem(last=False)
        if entry.confirmed:
            self._changes.append((entry.hash, entry.depth, False))
        return block

    def _withdraw(self, block_hash: bytes) -> None:
        self._pending[block_hash] -= 1
        if not self._pending[block_hash]:
            del self._pending[block_hash]
