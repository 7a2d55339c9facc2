"""The decoding part of a plan: which requests, their drafts, their next blocks, and the steps."""

from collections.abc import Iterable

import numpy as np

from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.protocol.request import Ints
from scheduler_svc.core.grammar_gate import GrammarGate
from scheduler_svc.core.images.encoder import EncoderScheduler
from scheduler_svc.core.pacing import Pacing
from scheduler_svc.core.plan_builder import PlanBuilder
from scheduler_svc.core.preemption import Preemptor
from scheduler_svc.core.prefill import Picks, PrefillScheduler
from scheduler_svc.core.queues.fair_queue import FairQueue
from scheduler_svc.core.row_table import Mask, Rows
from scheduler_svc.core.running_batch import RunningBatch
from scheduler_svc.core.speculation.policy import DraftPolicy


class DecodeScheduler:
    def __init__(
        self,
        spec: ReplicaSpec,
        batch: RunningBatch,
        queue: FairQueue,
        preemptor: Preemptor,
        prefill: PrefillScheduler,
        encoder: EncoderScheduler,
        grammars: GrammarGate,
    ) -> None:
        self._spec = spec
        self._batch = batch
        self._table = batch.table
        self._queue = queue
        self._preemptor = preemptor
        self._prefill = prefill
        self._encoder = encoder
        self._grammars = grammars

    def schedule(
        self, step: PlanBuilder, picks: Picks, in_flight: Iterable[PlanBuilder], policy: DraftPolicy
    ) -> None:
        """Add an entry for each decoding request that the budget and the blocks allow."""
        drafting = {}  # the policy chooses for all attention ranks at once
        for attention_rank, rows in enumerate(self._batch.by_attention_rank(self._candidates())):
            if not len(rows):
                continue
            rows, budget = self._decoders(step, attention_rank, rows, picks, in_flight)
            if len(rows) and self._spec.spec_tokens:
                drafting[attention_rank] = rows, budget - len(rows)
            elif len(rows):
                self._add_entries(step, attention_rank, rows, None)
        if drafting:
            for attention_rank, drafts in self._drafts(drafting, policy).items():
                self._add_entries(step, attention_rank, drafting[attention_rank][0], drafts)

    def lengthen(self, step: PlanBuilder, pacing: Pacing) -> int:
        """Give more steps to a plan that only decodes. Returns its requests' summed lengths."""
        context = int(self._table.scheduled[step.rows].sum())
        # Under a grammar the worker waits for each step, and could report nothing meanwhile.
        if (steps := pacing.steps(step.decodes, context)) > 1 and not self._batch.num_grammars:
            self._add_steps(step, steps)
        return context

    # ---- Which requests, and their drafts ----

    def _candidates(self) -> Rows:
        """The rows that may be asked for another token, by rank."""
        table, rows = self._table, self._batch.decoding_rows()
        rows = rows[table.scheduled[rows] < table.most_scheduled[rows]]
        if held := self._grammars.held_rows():
            rows = rows[~np.isin(rows, held)]
        return rows

    def _decoders(
        self,
        step: PlanBuilder,
        attention_rank: int,
        rows: Rows,
        picks: Picks,
        in_flight: Iterable[PlanBuilder],
    ) -> tuple[Rows, int]:
        """Those of an attention rank's rows that get a token, and the budget for decoding."""
        budget, shared = step.budgets[attention_rank], self._queue.is_shared
        kv_cache = self._batch.attention_ranks[attention_rank].kv_cache
        # Before any are left out, or the plan might hold only the one that must wait for a block.
        if by_blocks := shared and kv_cache.free_blocks < len(rows) * len(self._spec.kv_groups):
            rows = self._preemptor.heaviest_last(rows)
        if self._spec.pp_size > 1:
            rows = self._microbatch(rows, in_flight)
        reserved = self._prefill.reserve(attention_rank, budget, rows, picks) if shared else 0
        budget -= max(reserved, self._encoder.reserved(attention_rank))
        if shared and len(rows) > budget and not by_blocks:
            rows = self._queue.shares.interleave(rows)
        return rows[:budget], budget

    def _microbatch(self, rows: Rows, in_flight: Iterable[PlanBuilder]) -> Rows:
        """The first of these rows that a plan for a pipeline takes."""
        # A token must leave the last stage before it can enter the first. So each plan takes a
        # share of the requests, from among those that are in no other.
        table, share = self._table, -(-len(rows) // (self._spec.pp_size + 1))
        free = np.ones(self._spec.max_num_seqs, np.bool_)
        for step in in_flight:
            free[step.rows] &= table.admitted_in[step.rows] > step.number
        return rows[free[rows]][:share]

    def _drafts(self, chosen: dict[int, tuple[Rows, int]], policy: DraftPolicy) -> dict[int, Ints]:
        """What the policy wants, as far as each request's limit and the spare budgets go."""
        rows = np.concatenate([own for own, _ in chosen.values()])
        decoders = [self._batch.by_row[row] for row in rows.tolist()]
        remaining = self._table.most_scheduled[rows] - self._table.scheduled[rows]
        wanted = np.minimum(policy.choose(decoders), remaining - 1)
        if ahead := self._grammars.rows_with_masks_ahead():  # one mask is all that they have
            wanted[np.isin(rows, ahead)] = 0
        has_others = len(rows) < len(self._batch.running) + len(self._queue)
        drafts = {}
        for attention_rank, (own, spare) in chosen.items():
            if has_others:
                spare //= 2  # drafts may be rejected, so they never take all that prompts could use
            granted, wanted = np.minimum(wanted[: len(own)].cumsum(), spare), wanted[len(own) :]
            drafts[attention_rank] = np.diff(granted, prepend=0).astype(np.int32)
        return drafts

    # ---- Their entries and blocks ----

    def _add_entries(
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

    def _add_steps(self, step: PlanBuilder, most_steps: int) -> None:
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
                    capacity = self._preemptor.make_room(running, rows[:entry][kept[:entry]])
                if capacity <= running.num_scheduled_tokens:
                    kept[entry] = False
                    continue
                ends[entry] = end = min(end, capacity)
            step.add_blocks(running, self._batch.allocate(running, end))
        return kept & (self._table.admitted_in[rows] <= step.number)
