"""First come, first served: the oldest request is admitted first and preempted last."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence

from scheduler_svc.core.queues.request_queue import Rank
from scheduler_svc.core.request_state import RequestState, RunningRequest


class FCFSQueue:
    """Sorted by rank, so a preempted request returns to the place it had."""

    def __init__(self) -> None:
        self._queue: list[RequestState] = []

    def __len__(self) -> int:
        return len(self._queue)

    def __reversed__(self) -> Iterator[RequestState]:
        return reversed(self._queue)

    def add(self, state: RequestState) -> None:
        insort(self._queue, state, key=self.rank)

    def remove(self, state: RequestState) -> None:
        del self._queue[bisect_left(self._queue, self.rank(state), key=self.rank)]

    def candidates(self, now: float, running: Sequence[RunningRequest]) -> Iterator[RequestState]:
        passed = 0
        while passed < (length := len(self._queue)):
            yield self._queue[passed]
            passed += len(self._queue) == length

    def rank(self, state: RequestState) -> Rank:
        return state.arrival, state.index

    def outranked(self, running: Sequence[RunningRequest]) -> RunningRequest | None:
        return None
