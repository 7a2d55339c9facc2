"""Who else is harmed when a chunk fails, perhaps because a piece of an image was not encoded.

Such a piece reads as NaN, which some kernels spread to the earlier tokens of its chunk. The chunk's
blocks were cached as it was planned, so that plan and later ones may have started requests on them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

from octavo_core.protocol.request import End
from scheduler_svc.core.plan_builder import PlanBuilder
from scheduler_svc.core.request_state import RequestState, RunningRequest


class Sharers:
    def __init__(
        self,
        block_size: int,
        end: Callable[[RequestState, End, str], None],
        preempt: Callable[[RunningRequest], None],
    ) -> None:
        self._block_size = block_size
        self._end = end
        self._preempt = preempt

    def recall(
        self, failed: Mapping[RunningRequest, str], steps: Sequence[PlanBuilder]
    ) -> list[RunningRequest]:
        """Preempt those that read what the first plan's failed chunks wrote, and return them.

        The other choices of a failed prompt would only fail in turn, and so fail with it.
        """
        sharers = dict[RunningRequest, None]()
        for source, error in failed.items():
            if source in sharers or (start := steps[0].image_chunk_starts.get(source)) is None:
                continue
            # If it has itself been recalled or preempted, its error may not have been its own.
            ends = source.state.running is source
            for running in self._started_on(source, start // self._block_size, steps):
                sharers[running], state = None, running.state
                if state.running is not running:
                    continue
                if ends and state.arrival == source.state.arrival and not state.output:
                    self._end(state, End.FAILED, error)
                else:
                    self._preempt(running)
        return list(sharers)

    def _started_on(
        self, failed: RunningRequest, column: int, steps: Sequence[PlanBuilder]
    ) -> Iterator[RunningRequest]:
        """Those that these plans started on a block of its prompt. Some may since have left."""
        name = failed.blocks.hashes[column : column + 1]
        for step in steps:
            cached = {new.row: new.computed // self._block_size for new in step.plan.new_requests}
            for running in step.chunks:
                is_past = cached.get(running.row, 0) > column
                is_alike = is_past and running.blocks.hashes[column : column + 1] == name
                if is_alike and running.attention_rank == failed.attention_rank:
                    yield running
