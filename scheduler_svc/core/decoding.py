"""The decoding part of a plan: which requests, their drafts, their next blocks, and the steps."""

from collections.abc import Callable, Iterable

import numpy as np

from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.protocol.request import Ints
from scheduler_svc.core.plan_builder import PlanBuilder
from scheduler_svc.core.request_state import RunningRequest
from scheduler_svc.core.row_table import Mask, Rows
from scheduler_svc.core.running_batch import RunningBatch

# Preempts until a request's next token fits, sparing these rows. Returns its capacity then.
MakeRoom = Callable[[RunningRequest, Rows], int]


class DecodeScheduler:
    def __init__(self, spec: ReplicaSpec, batch: RunningBatch, make_room: MakeRoom) -> None:
        self._spec = spec
        self._batch = batch
        self._table = batch.table
        self._make_room = make_room

    def candidates(self, held: list[int]) -> Rows:
        """The rows that may be asked for another token, by rank. `held` ones may not."""
        table, rows = self._table, self._batch.decoding_rows()
        rows = rows[table.scheduled[rows] < table.most_scheduled[rows]]
        if held:
            rows = rows[~np.isin(rows, held)]
        return rows

    def microbatch(self, rows: Rows, in_flight: Iterable[PlanBuilder]) -> Rows:
        """The first of these rows that a plan for a pipeline takes."""
        # A token must leave the last stage before it can enter the first. So each plan takes a
        # share of the requests, from among those that are in no other.
        table, share = self._table, -(-len(rows) // (self._spec.pp_size + 1))
        free = np.ones(self._spec.max_num_seqs, np.bool_)
        for step in in_flight:
            free[step.rows] &= table.admitted_in[step.rows] > step.number
        return rows[free[rows]][:share]

    def schedule(
        self, step: PlanBuilder, attention_rank: int, rows: Rows, drafts: Ints | None
    ) -> None:
        """Give each of its rows an entry of one step, unless it finds no block."""
        table = self._table
        ends = table.scheduled[rows] + (1 if drafts is None else 1 + drafts)
        if not self._allocate_for_all(step, rows, ends):
            kept = self._allocate_by_rank(step, rows, ends)
            if drafts is not None:
                drafts = (ends - table.scheduled[rows] - 1)[kept]
            rows, ends = rows[kept], ends[kept]
        table.scheduled[rows] = ends
        step.add_decodes(attention_rank, rows, drafts)

    def lengthen(self, step: PlanBuilder, most_steps: int) -> None:
        """Make a plan of decoding entries cover more steps. Nobody is preempted for that."""
        table, rows = self._table, step.rows
        scheduled = table.scheduled[rows]
        more = min(most_steps - 1, int((table.most_scheduled[rows] - scheduled).min()))
        # If one attention rank lacks blocks, those before it keep theirs for later steps.
        for own in self._batch.by_attention_rank(rows):
            if not self._allocate_for_all(step, own, table.scheduled[own] + more):
                return
        table.scheduled[rows] = scheduled + more
        step.steps += more

    def _allocate_for_all(self, step: PlanBuilder, rows: Rows, ends: Ints) -> bool:
        """Give an attention rank's rows slots up to their ends, or none if blocks are too few."""
        slots, size = self._table.slots[rows], self._spec.model.block_size
        if not len(short := (ends > slots).nonzero()[0]):
            return True
        owners, columns = [], []
        for entry in short.tolist():
            for column in range(slots.item(entry) // size, -(-ends.item(entry) // size)):
                owners.append(rows.item(entry))
                columns.append(column)
        by_row = self._batch.by_row
        kv_cache = self._batch.kv_cache_of(by_row[owners[0]])
        if (ids := kv_cache.add_columns([by_row[row].blocks for row in owners])) is None:
            return False
        step.add_columns(owners, columns, ids)
        for row, column in zip(owners, columns, strict=True):
            self._table.slots[row] = (column + 1) * size
        return True

    def _allocate_by_rank(self, step: PlanBuilder, rows: Rows, ends: Ints) -> Mask:
        """Preempt as needed, and cut `ends` to what fits. Says which entries remain."""
        kept = np.ones(len(rows), np.bool_)
        for entry in (ends > self._table.slots[rows]).nonzero()[0].tolist():
            if (running := self._batch.by_row.get(rows.item(entry))) is None:
                continue  # preempted just now
            end = ends.item(entry)
            if end > (capacity := self._batch.kv_cache_of(running).capacity(running.blocks)):
                if capacity <= running.num_scheduled_tokens:
                    capacity = self._make_room(running, rows[:entry][kept[:entry]])
                if capacity <= running.num_scheduled_tokens:
                    kept[entry] = False
                    continue
                ends[entry] = end = min(end, capacity)
            step.add_blocks(running, self._batch.allocate(running, end))
        return kept & (self._table.admitted_in[rows] <= step.number)
