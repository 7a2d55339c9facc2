"""The last part of a plan for a recurrent model: whose state is copied into a snapshot, and when.

A row's state can go on from any of its last step's drafts. So the copy that serves a boundary is
the one made after the step that really crosses it. While drafts are in flight it is not known
which step that will be, so every step that might gets a copy, and the results say which to keep.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from octavo_core.protocol.plan import StateCopy
from scheduler_svc.core.kv_cache.snapshots import Save, snapshot_interval
from scheduler_svc.core.plan_builder import PlanBuilder
from scheduler_svc.core.request_state import RunningRequest
from scheduler_svc.core.running_batch import RunningBatch

# A request, the step after which its state is copied, and the depth that it has then, if known.
_Due = tuple[RunningRequest, int, int | None]


def plan_saves(step: PlanBuilder, in_flight: Iterable[PlanBuilder], batch: RunningBatch) -> None:
    """Add the saves to a plan that has all its entries and blocks."""
    by_rank: dict[int, list[_Due]] = defaultdict(list)
    for due in (*_at_stops(step, batch), *_in_outputs(step, in_flight, batch)):
        by_rank[due[0].attention_rank].append(due)
    for own in by_rank.values():
        saves = [Save(running.blocks, depth) for running, _, depth in own]
        runs = batch.kv_cache_of(own[0][0]).save_states(saves)
        for (running, after, _), ids in zip(own, runs, strict=False):
            step.saves.append(StateCopy(row=running.row, block_ids=ids, step=after))


def _at_stops(step: PlanBuilder, batch: RunningBatch) -> Iterator[_Due]:
    for running in step.chunks:
        stops = running.blocks.stops
        if stops and running.num_scheduled_tokens == stops[0] * batch.block_size:
            yield running, 0, stops[0]


def _in_outputs(
    step: PlanBuilder, in_flight: Iterable[PlanBuilder], batch: RunningBatch
) -> Iterator[_Due]:
    size, rows = batch.block_size, step.rows
    ends = batch.table.scheduled[rows]
    starts = ends - step.steps  # at the earliest
    if (drafts := step.drafts) is not None:
        unsure = np.zeros_like(batch.table.scheduled)
        for earlier in in_flight:
            unsure[earlier.rows] += earlier.plan.drafts
        starts -= drafts + unsure[rows]
    boundaries = ends - ends % (snapshot_interval(size) * size)
    for entry in (boundaries > starts).nonzero()[0].tolist():
        running, boundary = batch.by_row[rows.item(entry)], boundaries.item(entry)
        if step.steps == 1:
            yield running, 0, None
        else:
            yield running, boundary - starts.item(entry) - 1, boundary // size
