"""Prefix caching over all cache groups: finding a hit, adding blocks, and choosing what to keep.

A full block can be found as soon as a plan that writes it has been made. That is safe because a
replica runs every plan, in order, even if the request is aborted meanwhile.

A window's blocks are of use only to a request that starts just after them. So each request has
*resume points*, the depths at which another is likely to start: the ends of its first window, its
prompt and its output, where it parts from an earlier prompt, and where another waits for it. The
window before each is kept like any prefix. The rest that a window passes is cached as unlikely.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, cycle

from kv_registry.prefix_keys import indexed_depth, is_indexed_depth
from octavo_core.protocol.hashing import HASH_BYTES
from scheduler_svc.core.kv_cache.block_pool import BlockPool
from scheduler_svc.core.kv_cache.entries import CacheEntry
from scheduler_svc.core.kv_cache.groups import KVGroup, RecurrentState
from scheduler_svc.core.kv_cache.published import Prefix, PublishedPrefixes
from scheduler_svc.core.request_blocks import BlockTable, RequestBlocks

_Cached = tuple[KVGroup, Mapping[bytes, CacheEntry]]


@dataclass(frozen=True, slots=True)
class Hit:
    """The cached start of a prompt. It holds nothing, and is void once a block is allocated."""

    depth: int
    tables: list[BlockTable]  # by group
    seen_depth: int  # as far as some group knows the prompt, though the others may have lost it


class PrefixCache:
    def __init__(
        self,
        pool: BlockPool,
        groups: Sequence[KVGroup],
        published: PublishedPrefixes,
        recurrent: bool = False,
    ) -> None:
        self._pool = pool
        self._groups: list[_Cached] = list(zip(groups, pool.entries, strict=True))
        self._windowed = [each for each in self._groups if each[0].resume_columns(1)]
        self._state: list[_Cached] = [(RecurrentState(), pool.snapshots)] if recurrent else []
        # Those that may have a prefix and lack a shorter one.
        self._gapped = [*self._state, *self._windowed]
        self._published = published

    def lookup(self, hashes: Sequence[bytes], inner_depths: Mapping[int, int]) -> Hit:
        """The longest prefix of `hashes` that every group can start from, and is not inner."""
        depths = [group.longest_hit(cached, hashes, len(hashes)) for group, cached in self._groups]
        depth = self._without_gaps(hashes, min(depths))
        while depth in inner_depths:
            depth = self._without_gaps(hashes, inner_depths[depth])
        tables = []
        for group, cached in self._groups:
            first = group.hit_columns(depth).start
            tables.append(BlockTable([cached[each].block for each in hashes[first:depth]], first))
        return Hit(depth, tables, max(depths))

    def _without_gaps(self, hashes: Sequence[bytes], depth: int) -> int:
        """A shorter prefix needs other blocks of a window, so go round until none objects."""
        agreed = 0
        for group, cached in cycle(self._gapped):
            shorter = group.longest_hit(cached, hashes, depth)
            depth, agreed = shorter, agreed + 1 if shorter == depth else 1
            if agreed == len(self._gapped):
                break
        return depth

    def add(self, blocks: RequestBlocks, depth: int) -> list[Prefix]:
        """Cache a request's blocks up to `depth`. Returns what to publish once they are written."""
        hashes, prefixes = blocks.hashes, []
        for column in range(blocks.num_full, min(depth, len(hashes))):
            for group, table in enumerate(blocks.tables):
                self._pool.cache(group, hashes[column], table.ids[column - table.first], column + 1)
            if is_indexed_depth(column + 1) and (prefix := self._follow(hashes, column + 1)):
                prefixes.append(prefix)
        return prefixes

    def add_again(self, blocks: RequestBlocks) -> None:
        """Cache the blocks that a request computed while others held their own copies of them.

        Those may have been evicted since, or be about to, and leave a gap before its later blocks.
        """
        for group, table in enumerate(blocks.tables):
            hashes = blocks.hashes[table.first : blocks.num_full]
            for depth, block_hash, block in zip(count(table.first + 1), hashes, table.ids):
                self._pool.cache(group, block_hash, block, depth)

    def adopt(self, entries: Sequence[CacheEntry]) -> None:
        """Add a part of a replica's inventory, and publish the prefixes that it completes.

        An entry does not name its parent, so a prefix's last entries stand for all that it needs.
        """
        self._pool.adopt(entries)
        kinds = [cached for _, cached in (*self._state, *self._groups)]
        for entry in entries:
            name = entry.hash
            if not is_indexed_depth(entry.depth) or name[:HASH_BYTES] in self._published:
                continue
            if len(needs := [each[name] for each in kinds if name in each]) == len(kinds):
                self._published.add(prefix := Prefix(name[:HASH_BYTES], entry.depth, needs))
                self._published.confirm([prefix])

    def discard_unshared(self, hashes: Sequence[bytes]) -> Sequence[bytes]:
        """Forget a prefix from its end back to the last block that is held. Returns the hashes."""
        kinds = [cached for _, cached in (*self._state, *self._groups)]
        for depth in range(len(hashes), 0, -1):
            entries = [entry for each in kinds if (entry := each.get(hashes[depth - 1]))]
            if any(self._pool.ref_counts[entry.block] for entry in entries):
                return hashes[depth:]
            for entry in entries:
                self._pool.discard(entry)
        return hashes

    def publishable(self, hashes: Sequence[bytes], depth: int) -> list[Prefix]:
        """What to publish of a prefix that has just gained its snapshot."""
        prefix = self._follow(hashes, depth) if is_indexed_depth(depth) else None
        return [prefix] if prefix else []

    def publishable_within(self, hashes: Sequence[bytes]) -> list[Prefix]:
        """What to publish of a prompt of which any entries may just have been loaded."""
        depths = range(1, self.lookup(hashes, {}).depth + 1)
        return [prefix for depth in depths for prefix in self.publishable(hashes, depth)]

    def add_resume_points(self, blocks: RequestBlocks, depths: Iterable[int]) -> None:
        """Add to a request's resume points, and count the blocks before all of them as used."""
        if not self._windowed:
            return
        for depth in depths:
            depth = blocks.inner_depths.get(depth, depth)
            # Routers can learn of a prefix only at the depths that the registry indexes.
            blocks.resume_points.update((max(depth, 0), indexed_depth(max(depth, 0))))
        for depth in sorted(blocks.resume_points, reverse=True):
            for group, cached in self._windowed:
                hashes = blocks.hashes[group.resume_columns(depth).start : depth]
                found = [cached[each].block for each in reversed(hashes) if each in cached]
                self._pool.hold(found)
                self._pool.free(found)

    def _follow(self, hashes: Sequence[bytes], depth: int) -> Prefix | None:
        block_hash = hashes[depth - 1][:HASH_BYTES]  # as routers know it, with no next token
        if block_hash in self._published:
            return None
        needs = []
        for group, cached in (*self._state, *self._groups):
            # With state, requests often recompute cached blocks, so any of them may go first.
            columns = group.hit_columns(depth) if self._state else group.resume_columns(depth)
            for column in columns or [depth - 1]:
                if (entry := cached.get(hashes[column])) is None:
                    return None
                needs.append(entry)
        self._published.add(prefix := Prefix(block_hash, depth, needs))
        return prefix


def shared_depth(one: list[bytes], other: list[bytes]) -> int:
    """A hash covers all the tokens before it, so two lists that differ never agree again."""
    columns = range(min(len(one), len(other)))
    return bisect_left(columns, True, key=lambda column: one[column] != other[column])
