"""Turns the result of a plan into updates.

Most entries only add tokens, and pass from the result's columns to the updates' together. The
rest are taken one by one: prompts, errors, logprobs, and whatever may end a request.
"""

from collections.abc import Callable

import numpy as np

from octavo_core.protocol.plan import StepResult
from octavo_core.protocol.request import End, Logprobs, Update
from octavo_core.protocol.updates import UpdateBatch, UpdateLog
from scheduler_svc.core.plan_builder import PlanBuilder
from scheduler_svc.core.request_state import RequestState, RunningRequest
from scheduler_svc.core.row_table import Mask, Rows
from scheduler_svc.core.running_batch import RunningBatch


class ResultProcessor:
    """`live` marks the entries whose requests still hold their rows."""

    def __init__(
        self,
        batch: RunningBatch,
        updates: UpdateLog,
        remove: Callable[[RequestState], None],
        defer: Callable[[RunningRequest], None],
    ) -> None:
        self._batch = batch
        self._table = batch.table
        self._updates = updates
        self._remove = remove
        self._defer = defer

    def return_rejected_drafts(self, step: PlanBuilder, result: StepResult, live: Mask) -> None:
        rejected = step.plan.drafts - np.maximum(result.counts - 1, 0)
        self._table.scheduled[step.rows] -= rejected * live

    def confirm(self, step: PlanBuilder, result: StepResult, live: Mask) -> None:
        columns = UpdateBatch(
            request_ids=self._table.request_ids[step.rows],
            offsets=self._table.num_output[step.rows],
            counts=result.counts,
            drafted=result.drafted,
            token_ids=result.token_ids,
        )
        plain = self._only_add_tokens(step, result, columns) & live
        if (count := np.count_nonzero(plain)) == len(plain):
            self._confirm_together(step.rows, columns)
            return
        if count:
            self._confirm_together(step.rows[plain], columns.select(plain))
        ends = result.counts.cumsum()
        for entry in (live ^ plain).nonzero()[0].tolist():
            running, end = self._batch.by_row[step.rows.item(entry)], ends.item(entry)
            sampled = result.token_ids[end - result.counts.item(entry) : end].tolist()
            # Of a plan of several steps, an entry has the tokens from before it broke.
            broke_at_once = step.steps == 1 and (entry in result.errors or entry in result.deferred)
            self._confirm_alone(running, [] if broke_at_once else sampled, result, entry)

    def _only_add_tokens(self, step: PlanBuilder, result: StepResult, columns: UpdateBatch) -> Mask:
        plain = columns.offsets + columns.counts < self._table.most_output[step.rows]
        if step.chunks:
            plain[step.decodes :] = False
        if result.logprobs or result.errors or result.deferred:
            plain[[*result.logprobs, *result.errors, *result.deferred]] = False
        if len(stops := self._table.may_stop(result.token_ids).nonzero()[0]):
            plain[result.counts.cumsum().searchsorted(stops, side="right")] = False
        return plain

    def _confirm_together(self, rows: Rows, columns: UpdateBatch) -> None:
        self._updates.extend(columns)
        for row in self._table.buffer(rows, columns.offsets, columns.counts, columns.token_ids):
            self._batch.commit(self._batch.by_row[row])

    def _confirm_alone(
        self, running: RunningRequest, sampled: list[int], result: StepResult, entry: int
    ) -> None:
        state, error = running.state, result.errors.get(entry)
        if entry in result.prompt_logprobs and state.wants_prompt_logprobs:
            running.prompt_logprobs.append(result.prompt_logprobs[entry])
        if sampled:
            update = self._batch.confirm(running, sampled)
            update.drafted = result.drafted.item(entry)
            if entry in result.logprobs:
                update.logprobs = result.logprobs[entry].head(len(update.token_ids))
            if running.prompt_logprobs:
                update.prompt_logprobs = Logprobs.join(running.prompt_logprobs)
                running.prompt_logprobs = []
            self._updates.add(update)
            if update.end:  # so any error came from a step after its end
                self._remove(state)
                return
        if error is not None:
            self._remove(state)
            offset = len(state.output)
            self._updates.add(Update(state.request.id, offset, end=End.FAILED, error=error))
        elif entry in result.deferred:
            self._defer(running)
