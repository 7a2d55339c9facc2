"""The lowest `priority` goes first, and preempts for room. Equals are served as they came."""

from collections.abc import Sequence

from scheduler_svc.core.queues.fcfs import FCFSQueue
from scheduler_svc.core.queues.request_queue import Rank
from scheduler_svc.core.request_state import RequestState, RunningRequest


class PriorityQueue(FCFSQueue):
    def rank(self, state: RequestState) -> Rank:
        return state.request.priority, *super().rank(state)

    def outranked(
        self, waiting: RequestState, running: Sequence[RunningRequest]
    ) -> RunningRequest | None:
        if running and waiting.request.priority < running[-1].state.request.priority:
            return running[-1]
        return None
