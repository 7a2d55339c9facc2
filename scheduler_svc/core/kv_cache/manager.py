"""Gives requests the KV blocks of every cache group, and does all the block arithmetic.

Blocks are allocated chunk by chunk, and a sliding window frees those that it has passed. What a
prompt will still need is *reserved* at admission, so a prefill never runs out of blocks. Output
reserves nothing: when it finds no block, the planner preempts.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, zip_longest

import numpy as np

from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.protocol.request import Ints
from scheduler_svc.core.kv_cache.block_pool import BlockPool
from scheduler_svc.core.kv_cache.entries import CacheEntry, Snapshot
from scheduler_svc.core.kv_cache.groups import make_group
from scheduler_svc.core.kv_cache.inventory import Inventory
from scheduler_svc.core.kv_cache.journal import Journal
from scheduler_svc.core.kv_cache.prefix_cache import Hit, PrefixCache, shared_depth
from scheduler_svc.core.kv_cache.published import Prefix, PublishedPrefixes
from scheduler_svc.core.kv_cache.snapshots import Save, Snapshots
from scheduler_svc.core.kv_cache.staging import Filling, Place, Staging
from scheduler_svc.core.request_blocks import BlockTable, NewBlocks, RequestBlocks
from scheduler_svc.core.request_state import RequestState


class KVCacheManager:
    def __init__(
        self,
        spec: ReplicaSpec,
        *,
        prefix_caching: bool,
        on_evict: Callable[[list[CacheEntry]], None],
        publishes: bool = True,
    ) -> None:
        self._spec = spec
        self._block_size = spec.model.block_size
        if (pooling := spec.model.pooling) and (pooling.reads_all_tokens or pooling.whole_prompts):
            prefix_caching = False
        self.prefix_caching = prefix_caching
        # A block's name covers all that its KV depends on. A draft head's looks one token ahead.
        self._hashes = RequestState.hashes_with_next if spec.draft_head else RequestState.hashes
        self._on_evict = on_evict
        self._groups = [make_group(each, self._block_size) for each in spec.kv_groups]
        self._slides = any(each.window for each in spec.kv_groups)
        self.published = published = PublishedPrefixes()
        self.journal = Journal(spec.kv.host_blocks + spec.kv.disk_blocks > 0) if spec.kv else None
        self.pool = BlockPool(
            spec.num_blocks, len(self._groups), self._evicted, published.evict, self.journal
        )
        saves = prefix_caching and spec.snapshot_blocks > 0
        self._prefixes = PrefixCache(self.pool, self._groups, published, saves)
        self._snapshots = Snapshots(spec, self.pool, self._prefixes, publishes) if saves else None
        self.staging = Staging(self.pool, self._groups, spec.snapshot_blocks)
        self._reserved = 0  # for prefills
        # There are few: a prompt is admitted only with budget that the earlier ones have left.
        self._prefilling: list[RequestBlocks] = []
        # Of the plan being made: where each chunk ends, and the prefixes that it completes.
        self._chunks: dict[RequestBlocks, int] = {}
        self._planned: list[Prefix] = []
        self._in_flight: deque[list[Prefix]] = deque()
        # The longest request, prompt plus output, that fits alone. Its last token needs no KV.
        # A pooled request is all prompt, and every token of it does.
        lengths = range(bool(pooling), spec.model.max_model_len + bool(pooling))
        self.max_tokens = bisect_right(lengths, spec.num_blocks, key=lambda n: sum(self._peaks(n)))

    @property
    def free_blocks(self) -> int:
        """Neither held nor reserved, whether or not they still cache a prefix."""
        return self.pool.free_blocks - self._reserved - self.staging.reserved

    @property
    def used_blocks(self) -> int:
        return self.pool.num_blocks - self.free_blocks

    @property
    def cached_blocks(self) -> int:
        """The free blocks that cache a prefix, once the reserved ones have been taken."""
        return min(self.pool.cached_blocks, self.free_blocks)

    def start_inventory(self) -> Inventory:
        assert self.journal
        prefixes = self._prefixes if self.prefix_caching else None
        return Inventory(self._spec, self.pool, self.journal, prefixes)

    # ---- Admission ----

    def reusable_hashes(self, state: RequestState) -> list[bytes]:
        if not self.prefix_caching or state.wants_prompt_logprobs:
            return []
        # The last token is always computed, for its logits, and so is the block it lies in.
        depth = (state.num_tokens - 1) // self._block_size
        return self._hashes(state, self._block_size)[: state.inner_depths.get(depth, depth)]

    def lookup(self, state: RequestState) -> Hit:
        return self._prefixes.lookup(self.reusable_hashes(state), state.inner_depths)

    def should_wait(self, state: RequestState) -> bool:
        """Whether a running request is about to compute more of this prompt than is cached."""
        if state.awaited:
            other, depth = state.awaited
            if (other.num_full < depth or depth in other.stops) and other in self._prefilling:
                return True
            state.awaited = None
        hashes = self.reusable_hashes(state) if self._prefilling else []
        for other in self._prefilling:
            depth = shared_depth(hashes, other.hashes)
            depth = state.inner_depths.get(depth, depth)
            if resumable := self._make_resumable(other, depth, state):
                state.awaited = other, resumable
                return True
        return False

    def _make_resumable(self, other: RequestBlocks, depth: int, state: RequestState) -> int | None:
        """The depth, up to this one, at which a prompt will leave a better hit for a request."""
        if self._snapshots:
            if not depth or depth < other.num_full:
                return None
            return self._snapshots.stop_near(other, depth, self.lookup(state).depth)
        if depth <= other.num_full or depth <= self.lookup(state).depth:
            return None
        if depth not in other.resume_points:
            self._prefixes.add_resume_points(other, [depth])
        return depth

    def can_admit(self, state: RequestState, hit: Hit, num_running: int) -> bool:
        """The blocks that are staged for it count as free."""
        free = self.free_blocks + self.staging.freed_by(state)
        # Each running request is left room for its next block in every group. Without that, a
        # full pool would admit a prompt in one step and preempt it in the next.
        spare = 0 if self._spec.model.pooling else num_running * len(self._groups)
        return free - self._needed(state, hit) >= spare

    def _needed(self, state: RequestState, hit: Hit) -> int:
        """The free blocks that an admission takes, with any load before it."""
        new, own = self._blocks_for(state.num_tokens) - hit.depth, self.staging.held_by(state)
        needed, newly_shared = self._spec.snapshot_blocks * state.wants_load, 0
        for table, peak in zip(hit.tables, self._peaks(state.num_tokens), strict=True):
            holders = [self.pool.ref_counts[block] - (block in own) for block in table.ids]
            needed += min(holders.count(0) + new, peak)
            newly_shared += holders.count(1)
        # A window that passes a shared block gains no free one, so its request must reserve more.
        unreserved = sum(self._unallocated(each) * len(self._groups) for each in self._prefilling)
        return needed + min(newly_shared, unreserved - self._reserved)

    def admit(self, state: RequestState, hit: Hit) -> tuple[RequestBlocks, list[NewBlocks]]:
        """Hold the blocks that were found, and reserve the rest. `can_admit` must have agreed."""
        hashes = self._hashes(state, self._block_size) if self.prefix_caching else []
        cached_tokens = hit.depth * self._block_size
        blocks = RequestBlocks(
            hit.tables, cached_tokens, state.num_tokens, hashes, hit.depth, state.inner_depths
        )
        for table in hit.tables:
            self.pool.hold(table.ids)
        # A system prompt may end anywhere in the first window, and one resume point covers it all.
        starts = [each.window // self._block_size for each in self._spec.kv_groups if each.window]
        # The next turn of a chat may spell the last few tokens of this prompt differently.
        end = (state.num_tokens - 1) // self._block_size
        self._prefixes.add_resume_points(blocks, [*starts, hit.depth, hit.seen_depth, end - 1, end])
        state.awaited = None
        self._prefilling.append(blocks)
        self._reserve_all()
        if self._snapshots:
            self._snapshots.admit(blocks, hit, self.free_blocks >= self._spec.snapshot_blocks)
        return blocks, [NewBlocks(g, t.first, list(t.ids)) for g, t in enumerate(hit.tables)]

    def state_to_restore(self, blocks: RequestBlocks) -> Ints | None:
        """The snapshot that a request starts from. Ask as soon as it has been admitted."""
        if not (self._snapshots and blocks.num_full):
            return None
        return _block_ids(self.pool.snapshots[blocks.hashes[blocks.num_full - 1]])

    # ---- Loads ----

    def can_stage(self, state: RequestState) -> bool:
        """Whether it would have room for a load if it were alone."""
        needed = sum(self._peaks(state.num_tokens)) + self._spec.snapshot_blocks
        return needed <= self._spec.num_blocks

    def stage(self, state: RequestState, names: list[bytes], places: Sequence[Place]) -> Filling:
        """Take what its admission would, some of it for a load. `can_admit` must have agreed."""
        self.staging.release(state)
        hit = self._prefixes.lookup(names, state.inner_depths)
        left = self.free_blocks - self._needed(state, hit)
        filling = self.staging.start(state, names, places)
        self._reserve_all()
        self.staging.reserve(state, max(0, self.free_blocks - left))
        return filling

    def cache_loaded(
        self, state: RequestState | None, filling: Filling, arrived: Iterable[Place]
    ) -> None:
        """A load has ended. `state` is the request that is still staged for it."""
        free = self.free_blocks
        self.staging.finish(state, filling, arrived)
        if state:
            self._reserve_all()
            self.staging.reserve(state, max(0, self.free_blocks - free))
        # They are published with the next plan, which is the first to name them to the replica.
        self._planned += self._prefixes.publishable_within(filling.names)

    # ---- Steps ----

    def capacity(self, blocks: RequestBlocks) -> int:
        """The tokens that a decoding request would have slots for if it took every free block."""
        return blocks.num_slots + self.free_blocks // len(self._groups) * self._block_size

    def add_columns(self, owners: Sequence[RequestBlocks]) -> list[int] | None:
        """Give decoding requests a block in every group for each time that they are named.

        Returns the new blocks, group after group, or None if there are too few for all.
        """
        if (count := len(owners) * len(self._groups)) > self.free_blocks:
            return None
        ids = self.pool.allocate(count)
        for blocks in owners:
            blocks.num_slots += self._block_size
        for group in range(len(self._groups)):
            for blocks, block in zip(owners, ids[group * len(owners) :], strict=False):
                blocks.tables[group].ids.append(block)
        return ids

    def allocate(self, blocks: RequestBlocks, tokens: int) -> list[NewBlocks]:
        """Make slots for `tokens`, which must lie in the prompt or within `capacity`."""
        column = blocks.num_slots // self._block_size
        if (count := self._blocks_for(tokens) - column) <= 0:
            return []
        blocks.num_slots += count * self._block_size
        added = []
        for group, table in enumerate(blocks.tables):
            ids = self.pool.allocate(count)
            table.ids += ids
            added.append(NewBlocks(group, column, ids))
        return added

    def chunk_end(self, blocks: RequestBlocks) -> int:
        """How far the plan being made may take a prompt."""
        return blocks.stops[0] * self._block_size if blocks.stops else blocks.prefill_end

    def commit_prefill(self, blocks: RequestBlocks, tokens: int) -> None:
        """The plan being made computes a prompt up to `tokens`, so others may share that much."""
        # A head's KV for the last token depends on the one sampled, and so waits to be confirmed.
        named = min(tokens, blocks.prefill_end - self._spec.draft_head)
        self._planned += self._fill(blocks, named)
        self._chunks[blocks] = named
        self._reserve(blocks)
        if tokens == blocks.prefill_end:
            self._prefilling.remove(blocks)

    def save_states(self, saves: Sequence[Save]) -> list[Ints]:
        """The blocks for as many of these as fit. They must be the last that the plan takes."""
        assert self._snapshots
        snapshots, prefixes = self._snapshots.save(saves)
        self._planned += prefixes
        return list(map(_block_ids, snapshots))

    def plan_made(self) -> None:
        """Free what only this plan still reads. Any sooner, the plan itself might reuse it."""
        for blocks, tokens in self._chunks.items():
            self._slide(blocks, tokens)
            self._reserve(blocks)
        self._chunks.clear()
        self._in_flight.append(self._planned)
        self._planned = []
        if self._snapshots:
            self._snapshots.plan_made()

    def plan_completed(self) -> None:
        self.published.confirm(self._in_flight.popleft())
        if self._snapshots:
            self._snapshots.plan_completed()

    def commit_output(self, blocks: RequestBlocks, state: RequestState) -> None:
        """Cache the blocks that confirmed output has filled, and free what the windows passed.

        Only confirmed tokens count: if drafts in flight are rejected, a later plan starts here.
        """
        depth = (state.num_tokens - 1) // self._block_size
        if depth <= (before := blocks.num_full):
            return
        if self.prefix_caching:
            blocks.hashes += self._hashes(state, self._block_size, len(blocks.hashes))
        if prefixes := self._fill(blocks, depth * self._block_size):
            self.published.confirm(prefixes)
        if self._snapshots:
            self.published.confirm(self._snapshots.commit_output(blocks, before))
        if self._slides:
            self._slide(blocks, depth * self._block_size)

    def free(self, blocks: RequestBlocks) -> None:
        if blocks in self._prefilling:
            self._prefilling.remove(blocks)
            self._reserved -= blocks.reserved
        if self._snapshots:
            self._planned += self._snapshots.free(blocks)
        # Tail first: a prefix's last block is evicted before its first, which more prompts share.
        columns = zip_longest(*(reversed(table.ids) for table in blocks.tables))
        self.pool.free(block for block in chain.from_iterable(columns) if block is not None)
        self._prefixes.add_resume_points(blocks, [blocks.num_full])

    def cache_again(self, blocks: RequestBlocks) -> None:
        """Name a running request's full blocks wherever the prefix cache has lost its own copy."""
        self._prefixes.add_again(blocks)

    def spoil(self, blocks: RequestBlocks) -> None:
        """A prompt has given no token, so its KV may hold NaN. Call it after `free`.

        What other requests hold stays: if the fault lies there they fail too, and come here.
        """
        names = self._prefixes.discard_unshared(blocks.hashes[: blocks.num_full])
        if self.journal:
            self.journal.spoiled(names)

    def check_integrity(self, running: Iterable[RequestBlocks]) -> None:
        """Raise unless the pool and the reservations agree with these, all running requests."""
        running = list(running)
        held = (b for each in running for t in each.tables for b in t.ids)
        self.pool.check_integrity(chain(held, self.staging.all_held()))
        if self._reserved != sum(each.reserved for each in running) or self.free_blocks < 0:
            raise AssertionError("the reserved blocks are not there")
        if any(each.reserved < self._still_needed(each) for each in running):
            raise AssertionError("a prefill may run out of blocks")

    # ---- Block arithmetic ----

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def _peaks(self, tokens: int) -> list[int]:
        """By group: the most blocks that one request holds on its way to `tokens`."""
        budget = self._spec.max_num_batched_tokens
        return [each.max_blocks(tokens, budget, self._block_size) for each in self._spec.kv_groups]

    def _unallocated(self, blocks: RequestBlocks) -> int:
        """The columns that a prompt has yet to be given."""
        return max(0, self._blocks_for(blocks.prefill_end - blocks.num_slots))

    def _still_needed(self, blocks: RequestBlocks) -> int:
        """The most free blocks that the rest of a prefill takes, less those that it gives back."""
        if not (columns := self._unallocated(blocks)):
            return 0
        needed = 0
        for table, peak in zip(blocks.tables, self._peaks(blocks.prefill_end), strict=True):
            if len(table.ids) + columns <= peak:
                needed += columns
            else:
                own = [self.pool.ref_counts[block] for block in table.ids].count(1)
                needed += min(columns, peak - own)
        return needed

    def _reserve(self, blocks: RequestBlocks) -> None:
        needed = self._still_needed(blocks)
        self._reserved += needed - blocks.reserved
        blocks.reserved = needed

    def _reserve_all(self) -> None:
        """After more blocks have become shared."""
        for each in self._prefilling:
            self._reserve(each)

    def _fill(self, blocks: RequestBlocks, tokens: int) -> list[Prefix]:
        prefixes = self._prefixes.add(blocks, tokens // self._block_size)
        blocks.num_full = tokens // self._block_size
        return prefixes

    def _slide(self, blocks: RequestBlocks, position: int) -> None:
        """Free the blocks that no token from `position` on reads."""
        for group, table in zip(self._groups, blocks.tables, strict=True):
            if (first := group.first_column(position)) > table.first:
                kept = [group.resume_columns(depth) for depth in blocks.resume_points]
                self._free_before(table, first, kept)

    def _free_before(self, table: BlockTable, first: int, kept: list[range]) -> None:
        for column, block in zip(range(table.first, first), table.ids, strict=False):
            self.pool.free([block], likely=any(column in columns for columns in kept))
        del table.ids[: first - table.first]
        table.first = first

    def _evicted(self, entries: list[CacheEntry]) -> None:
        self.published.evict(entries)
        self._on_evict(entries)


def _block_ids(snapshot: Snapshot) -> Ints:
    return np.array(snapshot.blocks, np.int32)
