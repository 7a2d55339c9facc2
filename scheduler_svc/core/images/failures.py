"""Who else is harmed when a chunk fails, perhaps because a piece of an image was not encoded.

Such a piece reads as NaN, which some kernels spread to the earlier tokens of its chunk. The chunk's
blocks were cached as it was planned, so that plan and later ones may have started requests on them.
"""

from collections.abc import Iterable, Iterator

from scheduler_svc.core.plan_builder import PlanBuilder
from scheduler_svc.core.request_state import RunningRequest


def sharers_of(
    failed: RunningRequest, column: int, steps: Iterable[PlanBuilder], block_size: int
) -> Iterator[RunningRequest]:
    """Those that these plans started on a block of its prompt. Some may since have left."""
    name = failed.blocks.hashes[column : column + 1]
    for step in steps:
        cached = {new.row: new.computed // block_size for new in step.plan.new_requests}
        for running in step.chunks:
            is_past = cached.get(running.row, 0) > column
            is_alike = is_past and running.blocks.hashes[column : column + 1] == name
            if is_alike and running.attention_rank == failed.attention_rank:
                yield running
