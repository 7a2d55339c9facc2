"""The requests that run on a replica, each with a row and KV blocks."""

from bisect import insort
from collections.abc import Callable

from scheduler_svc.core.kv_cache.manager import KVCacheManager
from scheduler_svc.core.kv_cache.prefix_cache import Hit
from scheduler_svc.core.queues.request_queue import Rank
from scheduler_svc.core.request_blocks import NewBlocks
from scheduler_svc.core.request_state import RequestState, RunningRequest


class RunningBatch:
    def __init__(
        self, num_rows: int, kv_cache: KVCacheManager, rank: Callable[[RequestState], Rank]
    ) -> None:
        self.running: list[RunningRequest] = []  # by rank
        self.released_rows: list[int] = []  # of which the replica has not been told
        self._free_rows = list(reversed(range(num_rows)))
        self._kv_cache = kv_cache
        self._rank = rank

    @property
    def is_full(self) -> bool:
        return not self._free_rows

    def fits(self, state: RequestState, hit: Hit) -> bool:
        return not self.is_full and self._kv_cache.can_admit(state, hit, len(self.running))

    def add(self, state: RequestState, hit: Hit) -> tuple[RunningRequest, list[NewBlocks]]:
        """Start a request that fits. Also returns the cached blocks that it starts with."""
        blocks, found = self._kv_cache.admit(state, hit)
        cached = blocks.num_slots
        running = RunningRequest(
            state, self._free_rows.pop(), blocks, cached, state.num_tokens - cached
        )
        state.running = running
        insort(self.running, running, key=lambda each: self._rank(each.state))
        return running, found

    def remove(self, running: RunningRequest) -> None:
        # Plans in flight may still write to the row and the blocks. They run before any plan
        # that reuses them, so both are free at once.
        self.running.remove(running)
        self._free_rows.append(running.row)
        self.released_rows.append(running.row)
        self._kv_cache.free(running.blocks)
        running.state.running = None

    def take_released_rows(self) -> list[int]:
        rows, self.released_rows = self.released_rows, []
        return rows
