"""The requests that run on a replica, each with a row and KV blocks."""

from bisect import insort
from collections.abc import Callable, Sequence

import numpy as np

from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.protocol.request import Update
from scheduler_svc.core.attention_ranks import AttentionRank, Placement
from scheduler_svc.core.kv_cache.manager import KVCacheManager
from scheduler_svc.core.queues.request_queue import Rank
from scheduler_svc.core.request_blocks import NewBlocks
from scheduler_svc.core.request_state import RequestState, RunningRequest
from scheduler_svc.core.row_table import Rows, RowTable


class RunningBatch:
    def __init__(
        self,
        spec: ReplicaSpec,
        most_steps: int,
        kv_caches: Sequence[KVCacheManager],
        rank: Callable[[RequestState], Rank],
    ) -> None:
        """`kv_caches` go by attention rank."""
        self.running: list[RunningRequest] = []  # by rank
        self.prefilling: list[RunningRequest] = []  # those with `prefill_left`, by rank
        self.by_row: dict[int, RunningRequest] = {}
        self.num_grammars = 0
        self.released_rows: list[int] = []  # of which the replica has not been told
        self.block_size = spec.model.block_size
        most_buffered = self.block_size + max(most_steps, 1 + spec.spec_tokens)
        self.table = RowTable(spec.max_num_seqs, spec.model.vocab_size, most_buffered)
        self.attention_ranks = [
            AttentionRank(kv_cache, rows := spec.rows_of(index), list(reversed(rows)))
            for index, kv_cache in enumerate(kv_caches)
        ]
        self._num_rows = spec.max_num_seqs
        self._decoding: Rows | None = None
        self._rank = rank

    @property
    def is_full(self) -> bool:
        return len(self.running) == self._num_rows

    def kv_cache_of(self, running: RunningRequest) -> KVCacheManager:
        return self.attention_ranks[running.attention_rank].kv_cache

    def by_attention_rank(self, rows: Rows) -> list[Rows]:
        """Those of these rows that each one has, in their order."""
        if len(ranks := self.attention_ranks) == 1:
            return [rows]
        owners = rows % len(ranks)
        return [rows[owners == index] for index in range(len(ranks))]

    def add(
        self, state: RequestState, placement: Placement, plan_number: int
    ) -> tuple[RunningRequest, list[NewBlocks]]:
        """Start a request that fits. Also returns the cached blocks that it starts with."""
        owner = self.attention_ranks[index := placement.attention_rank]
        blocks, found = owner.kv_cache.admit(state, placement.hit)
        table, row, request = self.table, owner.free_rows.pop(), state.request
        table.occupy(row, request.id, plan_number, request.sampling.stop_ids)
        table.scheduled[row] = table.slots[row] = cached = blocks.num_slots
        table.most_scheduled[row] = state.limit - 1
        table.most_output[row] = request.sampling.max_tokens
        running = RunningRequest(state, table, row, index, blocks, state.num_tokens - cached)
        state.running = self.by_row[row] = running
        self.num_grammars += bool(request.sampling.grammar)
        self._clear_buffer(running)
        for ranked in (self.running, self.prefilling):
            insort(ranked, running, key=lambda each: self._rank(each.state))
        return running, found

    def remove(self, running: RunningRequest) -> None:
        # Plans in flight may still write to the row and the blocks. They run before any plan
        # that reuses them, so both are free at once.
        self._flush(running)
        self.running.remove(running)
        if running.prefill_left:
            self.prefilling.remove(running)
        del self.by_row[running.row]
        self._decoding = None
        sampling = running.state.request.sampling
        self.num_grammars -= bool(sampling.grammar)
        self.table.vacate(running.row, sampling.stop_ids)
        self.attention_ranks[running.attention_rank].free_rows.append(running.row)
        self.released_rows.append(running.row)
        self.kv_cache_of(running).free(running.blocks)
        running.state.running = None

    def take_released_rows(self) -> list[int]:
        rows, self.released_rows = self.released_rows, []
        return rows

    # ---- Planning ----

    def decoding_rows(self) -> Rows:
        """Of the requests whose prompts are wholly planned, by rank. Do not change it."""
        if self._decoding is None:
            rows = [running.row for running in self.running if not running.prefill_left]
            self._decoding = np.array(rows, np.intp)
        return self._decoding

    def allocate(self, running: RunningRequest, tokens: int) -> list[NewBlocks]:
        added = self.kv_cache_of(running).allocate(running.blocks, tokens)
        self.table.slots[running.row] = running.blocks.num_slots
        return added

    def prefill(self, running: RunningRequest, tokens: int) -> list[NewBlocks]:
        """Plan the next chunk of a prompt. Returns the blocks that it adds."""
        self.table.scheduled[running.row] = end = running.num_scheduled_tokens + tokens
        added = self.allocate(running, end)
        self.kv_cache_of(running).commit_prefill(running.blocks, end)
        running.prefill_left -= tokens
        if not running.prefill_left:
            self.prefilling.remove(running)
            self._decoding = None
        return added

    # ---- Output ----

    def commit(self, running: RunningRequest) -> None:
        """Take a request's buffered output, and cache the blocks that it has filled."""
        self._flush(running)
        self.kv_cache_of(running).commit_output(running.blocks, running.state)
        self._clear_buffer(running)

    def confirm(self, running: RunningRequest, sampled: list[int]) -> Update:
        """Add output past the buffer, up to the first token that ends the request."""
        state = running.state
        self._flush(running)
        offset = len(state.output)
        kept, end = state.append(sampled)
        self.kv_cache_of(running).commit_output(running.blocks, state)
        self._clear_buffer(running)
        return Update(state.request.id, offset, kept, end=end)

    def _flush(self, running: RunningRequest) -> None:
        running.state.extend(self.table.buffered(running.row))

    def _clear_buffer(self, running: RunningRequest) -> None:
        state, size = running.state, self.block_size
        # A block is full once the token after its last has been sampled.
        room = size - (state.num_tokens - 1) % size
        self.table.clear_buffer(running.row, len(state.output), room)
