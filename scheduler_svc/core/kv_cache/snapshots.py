"""When a recurrent model's state is saved, and how long each copy is kept.

State sums up every token so far, so a prefix can be resumed only where a *snapshot* of it was
taken. One is as large as the KV of thousands of tokens, so they are taken at few depths:

- In a prompt, at *stops*, where a chunk is made to end: near the prompt's end, where it parts from
  an earlier prompt, and where another request waits for it.
- In the output, every few blocks, since it may end at any token. Each replaces the one before.
- With a registry, also at the last indexed depth before each of those, for routers to find.

Running requests neither hold nor reserve them. They take free blocks once the rest of a plan has
had its own, and can be evicted at once. So they delay no request, and any may turn out to be gone.
"""

from bisect import insort
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from kv_registry.prefix_keys import indexed_depth, is_indexed_depth
from octavo_core.protocol.replica import ReplicaSpec
from scheduler_svc.core.kv_cache.block_pool import BlockPool
from scheduler_svc.core.kv_cache.entries import Snapshot
from scheduler_svc.core.kv_cache.prefix_cache import Hit, PrefixCache
from scheduler_svc.core.kv_cache.published import Prefix
from scheduler_svc.core.request_blocks import RequestBlocks

# The next turn of a chat may spell this many of a prompt's last tokens differently.
END_MARGIN = 8


def snapshot_interval(block_size: int) -> int:
    """The blocks between those of an output, and the least that any must spare a request."""
    return 4 if block_size <= 16 else 2 if block_size <= 32 else 1  # to fall on indexed depths


class Save(NamedTuple):
    """A request's state, to be copied after a step of the plan being made."""

    blocks: RequestBlocks
    depth: int | None  # None if that depends on which drafts stand


class _Own(NamedTuple):
    """Those that a running request has saved, by rising depth. Some may have been evicted."""

    of_prompt: dict[int, Snapshot]
    of_output: dict[int, Snapshot]


# One plan's snapshots of outputs, each with its `Save.depth`.
_Unconfirmed = dict[RequestBlocks, tuple[Snapshot, int | None]]


class Snapshots:
    def __init__(
        self, spec: ReplicaSpec, pool: BlockPool, prefixes: PrefixCache, publishes: bool
    ) -> None:
        self._size = spec.snapshot_blocks
        self._block_size = spec.model.block_size
        self._interval = snapshot_interval(self._block_size)
        self._pool = pool
        self._prefixes = prefixes
        self._publishes = publishes
        self._own: dict[RequestBlocks, _Own] = {}
        # These have no hash until their tokens are confirmed.
        self._planned: _Unconfirmed = {}
        self._completed: _Unconfirmed = {}
        self._in_flight: deque[_Unconfirmed] = deque()

    # ---- Prompts ----

    def admit(self, blocks: RequestBlocks, hit: Hit, has_room: bool) -> None:
        """Count the hit as used, and choose the stops."""
        self._own[blocks] = _Own({}, {})
        for depth in (indexed_depth(hit.depth), hit.depth):
            if depth and (snapshot := self._pool.snapshots.get(blocks.hashes[depth - 1])):
                snapshot.users += 1
                self._pool.touch(snapshot)
        if has_room:
            end = (blocks.prefill_end - min(END_MARGIN, self._block_size)) // self._block_size
            for depth in sorted((hit.seen_depth, end)):
                self.stop_near(blocks, depth, hit.depth)

    def stop_near(self, blocks: RequestBlocks, depth: int, cached: int) -> int | None:
        """A stop at or shortly before `depth`, if it is worth having when `cached` is there."""
        depth = min(depth, (blocks.prefill_end - 1) // self._block_size)
        depth = blocks.inner_depths.get(depth, depth)
        if depth - cached < self._interval:
            return None
        if near := [each for each in blocks.stops if depth - self._interval < each <= depth]:
            return near[-1]
        if depth <= blocks.num_full or blocks.hashes[depth - 1] in self._pool.snapshots:
            return None
        indexed = indexed_depth(depth)
        if self._publishes and indexed > blocks.num_full and indexed not in blocks.inner_depths:
            self._add_stop(blocks, indexed)
            if depth - indexed < self._interval:
                return indexed
        self._add_stop(blocks, depth)
        return depth

    def _add_stop(self, blocks: RequestBlocks, depth: int) -> None:
        if depth not in blocks.stops:
            insort(blocks.stops, depth)
            self._prefixes.add_resume_points(blocks, [depth])

    # ---- Plans ----

    def save(self, saves: Sequence[Save]) -> tuple[list[Snapshot], list[Prefix]]:
        """Snapshots for as many of these as there is room for, and the prefixes to publish.

        The plan must take no block after this, and the next plan is the first that can read them.
        """
        snapshots = self._pool.add_snapshots(len(saves), self._size)
        prefixes = []
        for (blocks, depth), snapshot in zip(saves, snapshots, strict=False):
            if not blocks.stops:
                self._planned[blocks] = snapshot, depth
                continue
            depth = blocks.stops[0]
            self._own[blocks].of_prompt[depth] = snapshot = self._name(snapshot, blocks, depth)
            self._pool.touch(snapshot)
            prefixes += self._prefixes.publishable(blocks.hashes, depth)
        for blocks, _ in saves:
            del blocks.stops[:1]
        return snapshots, prefixes

    def plan_made(self) -> None:
        self._in_flight.append(self._planned)
        self._planned = {}
        self._drop_unconfirmed()

    def plan_completed(self) -> None:
        self._drop_unconfirmed()
        self._completed = self._in_flight.popleft()

    def _drop_unconfirmed(self) -> None:
        """Their requests ended first, or their drafts did not reach a boundary."""
        while self._completed:
            _, (snapshot, _) = self._completed.popitem()
            self._pool.discard(snapshot)

    # ---- Outputs ----

    def commit_output(self, blocks: RequestBlocks, before: int) -> list[Prefix]:
        """The plan just completed has taken a request's full blocks from `before` to `num_full`."""
        own, prefixes = self._own[blocks].of_output, []
        if saved := self._completed.get(blocks):
            snapshot, depth = saved
            depth = depth or blocks.num_full - blocks.num_full % self._interval
            if before < depth <= blocks.num_full and self._pool.has(snapshot):
                del self._completed[blocks]
                own[depth] = self._name(snapshot, blocks, depth)
                prefixes = self._prefixes.publishable(blocks.hashes, depth)
        if len(own) > 1:
            self._drop_replaced(own, blocks.num_full)
        return prefixes

    def _drop_replaced(self, own: dict[int, Snapshot], num_full: int) -> None:
        # The next turn may lack the latest tokens, so one replaces another only a block later.
        settled = [depth for depth in own if depth < num_full]
        indexed = list(filter(is_indexed_depth, settled))[-1:] if self._publishes else []
        for depth in settled[:-1]:
            if depth not in indexed:
                snapshot = own.pop(depth)
                snapshot.users -= 1
                if not snapshot.users:
                    self._pool.discard(snapshot)

    def free(self, blocks: RequestBlocks) -> list[Prefix]:
        """Keep what a request leaves. Call it before its KV is freed, which should outlast that."""
        self._prefixes.add_again(blocks)
        of_prompt, of_output = self._own.pop(blocks)
        own, prefixes = of_prompt | of_output, []
        for depth, snapshot in reversed(own.items()):
            if self._pool.has(snapshot):
                self._pool.touch(snapshot)
                prefixes += self._prefixes.publishable(blocks.hashes, depth)
        self._prefixes.add_resume_points(blocks, own)
        return prefixes

    def _name(self, snapshot: Snapshot, blocks: RequestBlocks, depth: int) -> Snapshot:
        snapshot = self._pool.cache_snapshot(snapshot, blocks.hashes[depth - 1], depth)
        snapshot.users += 1
        return snapshot
