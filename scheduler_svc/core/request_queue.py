"""The bounded queue of requests that have no seat."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from operator import attrgetter

from octavo_core.protocol.request import Request
from scheduler_svc.core.request_state import RequestState

by_order = attrgetter("order")


class WaitingQueue:
    """Sorted by `RequestState.order`, so a preempted request returns to the place it had."""

    def __init__(self, max_requests: int, max_tokens: int) -> None:
        self._max_requests = max_requests
        self._max_tokens = max_tokens
        self._queue: list[RequestState] = []
        self.tokens = 0

    def __len__(self) -> int:
        return len(self._queue)

    def __getitem__(self, index: int) -> RequestState:
        return self._queue[index]

    def refusal(self, choices: Sequence[Request]) -> str | None:
        """Why the choices of one prompt may not join, if they may not."""
        # Waiting would never help against an empty queue. A stream that is being resumed was
        # admitted once already, and its client has half an answer.
        if not self._queue or any(request.output for request in choices):
            return None
        if len(self._queue) + len(choices) > self._max_requests:
            return f"the queue is at its limit of {self._max_requests} (--max-queued-requests)"
        if self.tokens + sum(len(request.prompt) for request in choices) > self._max_tokens:
            return f"the queue is at its limit of {self._max_tokens} tokens (--max-queued-tokens)"
        return None

    def add(self, state: RequestState) -> None:
        insort(self._queue, state, key=by_order)
        self.tokens += state.num_tokens

    def remove(self, state: RequestState) -> None:
        del self._queue[bisect_left(self._queue, state.order, key=by_order)]
        self.tokens -= state.num_tokens
