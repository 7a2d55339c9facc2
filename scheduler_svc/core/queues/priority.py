"""The lowest `priority` goes first, and preempts for room. Equals are served as they came.

Priorities age. The oldest waiting request, once it has waited long enough, goes ahead of every
priority and keeps that rank to its end. Aged requests get only a part of their key's rows, since
in a long overload all requests age, and the urgent ones should still be quick.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence

from scheduler_svc.core.queues.fcfs import FCFSQueue
from scheduler_svc.core.queues.request_queue import Rank
from scheduler_svc.core.request_state import RequestState, RunningRequest

ROWS_PER_AGED_REQUEST = 4


class PriorityQueue(FCFSQueue):
    def __init__(self, aging_seconds: float) -> None:
        super().__init__()
        self._aging_seconds = aging_seconds
        self._not_aged: list[RequestState] = []  # oldest first

    def add(self, state: RequestState) -> None:
        super().add(state)
        if not state.aged:
            insort(self._not_aged, state, key=_age)

    def remove(self, state: RequestState) -> None:
        super().remove(state)
        if not state.aged:
            del self._not_aged[bisect_left(self._not_aged, _age(state), key=_age)]

    def candidates(self, now: float, running: Sequence[RunningRequest]) -> Iterator[RequestState]:
        if self._not_aged and now - self._not_aged[0].queued_at >= self._aging_seconds:
            self._age_oldest(running)
        return super().candidates(now, running)

    def rank(self, state: RequestState) -> Rank:
        level = (0, 0) if state.aged else (1, state.request.priority)
        return *level, state.arrival, state.index

    def outranked(self, running: Sequence[RunningRequest]) -> RunningRequest | None:
        """Age alone preempts nobody, or an overload of equal priorities would."""
        if not running or not self._not_aged or (last := running[-1].state).aged:
            return None
        most_urgent = self._queue[-len(self._not_aged)]
        return running[-1] if most_urgent.request.priority < last.request.priority else None

    def _age_oldest(self, running: Sequence[RunningRequest]) -> None:
        most = max(1, (len(running) + 1) // ROWS_PER_AGED_REQUEST)
        if self._queue[0].aged or (running and running[most - 1].state.aged):
            return
        self.remove(oldest := self._not_aged[0])
        oldest.aged = True
        self.add(oldest)


def _age(state: RequestState) -> tuple[float, int, int]:
    return state.queued_at, state.arrival, state.index
