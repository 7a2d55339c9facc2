"""First come, first served: the oldest request is admitted first and preempted last."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence

from octavo_core.protocol.plan import Plan
from scheduler_svc.core.queues.limits import QueueLimits, Refusal
from scheduler_svc.core.queues.request_queue import Rank
from scheduler_svc.core.request_state import RequestState, RunningRequest


class FCFSQueue:
    """Sorted by rank, so a preempted request returns to the place it had."""

    def __init__(self, limits: QueueLimits) -> None:
        self._limits = limits
        self._queue: list[RequestState] = []

    def __len__(self) -> int:
        return len(self._queue)

    @property
    def tokens(self) -> int:
        return self._limits.tokens

    def submit(self, choices: Sequence[RequestState]) -> Refusal | None:
        for state in choices:
            self.put_back(state)
        return self._limits.refusal(choices)

    def put_back(self, state: RequestState) -> None:
        insort(self._queue, state, key=self.rank)
        self._limits.add(state)

    def remove(self, state: RequestState) -> None:
        del self._queue[bisect_left(self._queue, self.rank(state), key=self.rank)]
        self._limits.remove(state)

    def candidates(self) -> Iterator[RequestState]:
        passed = 0
        while passed < (length := len(self._queue)):
            yield self._queue[passed]
            passed += len(self._queue) == length

    def rank(self, state: RequestState) -> Rank:
        return state.arrival, state.index

    def charge(self, scheduled: Iterable[RunningRequest], plan: Plan) -> None:
        """What a key has been served does not change the order."""

    def victim(self, running: Sequence[RunningRequest]) -> RunningRequest:
        return running[-1]

    def outranked(
        self, waiting: RequestState, running: Sequence[RunningRequest]
    ) -> RunningRequest | None:
        return None
