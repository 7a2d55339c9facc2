"""A call to a pooling model: many short requests, each with a prompt of its own.

They leave in groups of one step's worth. Each group is routed by load, and only a few are out at
once. So a large call spreads over the replicas, fills no queue, and lets later calls in between.
"""

from collections import deque

from octavo_core.errors import OctavoError
from octavo_core.frontend.input_processor import Prepared
from octavo_core.protocol.request import Update
from router.routing.attempts import Attempt, History
from router.routing.placement import Placement, Routing
from router.routing.policy import Route
from router.routing.pool import Replica

STEPS_OUT = 3  # for each replica: the two of its plan window, and the one that is planned next


class PoolingPlacement(Placement):
    """`next` gives no delta. When it has returned, each choice has its vector."""

    def __init__(self, routing: Routing, prepared: Prepared, history: History) -> None:
        super().__init__(routing, prepared, history)
        self._backlog, self._unplaced = deque(self._unplaced), []
        self._tokens_out = self._inputs_out = 0  # that have left the backlog, and not finished
        self._has_result = False
        self._waits_for_result = False  # full queues have sent some back to the backlog

    def receive(self, update: Update, now: float) -> None:
        choice = self._placed[update.request_id].choice
        super().receive(update, now)
        if choice.pooled is not None:
            self._tokens_out -= len(choice.request.prompt)
            self._inputs_out -= 1
            self._has_result, self._waits_for_result = True, False
            self._stream.wake()

    def fail(self, error: OctavoError) -> None:
        self._unplaced += self._backlog
        super().fail(error)

    def close(self) -> None:
        self._backlog.clear()
        super().close()

    def tokens_lost(self, attempt: Attempt, target: Replica) -> int | None:
        """Vectors of two identities cannot be compared, so a shorter wait is no reason to mix."""
        is_alike = target.spec.model.identity == self._finder.model.identity
        return 0 if is_alike and self._finder.suits(target) else None

    def _has_unplaced(self) -> bool:
        if self._backlog and not self._unplaced and not (self._waits_for_result and self._placed):
            self._take_group()
        return bool(self._unplaced)

    def _take_group(self) -> None:
        tokens = inputs = steps = 1
        if pool := self._finder.pool:
            spec, steps = pool.replicas[0].spec, STEPS_OUT * len(pool.replicas)
            tokens, inputs = spec.max_num_batched_tokens, spec.max_num_seqs
        most_tokens = min(self._tokens_out + tokens, steps * tokens)
        most_inputs = min(self._inputs_out + inputs, steps * inputs)
        while self._backlog and self._tokens_out < most_tokens and self._inputs_out < most_inputs:
            self._unplaced.append(choice := self._backlog.popleft())
            self._tokens_out += len(choice.request.prompt)
            self._inputs_out += 1
        if self._unplaced:  # they have waited for no replica, and have had no turn in a queue
            self._deadline, self.history.requeued = None, False
            self._finder.refusers.clear()

    def _is_under_way(self) -> bool:
        return self._has_result or super()._is_under_way()

    def _find_no_room(self) -> None:
        """The call's own inputs may be what fills the queues, so it is refused only with none."""
        if not self._placed:
            return super()._find_no_room()
        self._tokens_out -= self._prefill_tokens()
        self._inputs_out -= len(self._unplaced)
        self._backlog.extendleft(reversed(self._unplaced))
        self._unplaced.clear()
        self._waits_for_result = True
        return None

    def _send(self, route: Route, now: float) -> Route:
        """A submission has one prompt. No KV is worth a pull or a split."""
        for choice in self._unplaced:
            attempt, request = self._attempt(choice, route, now)
            self._routing.requeuer.queued(attempt, now)
            requeued = self.history.requeued
            attempt.client.submit(route.replica, [request], attempt.tokens, self, requeued=requeued)
        return route

    def _prefill_tokens(self) -> int:
        return sum(len(choice.request.prompt) for choice in self._unplaced)
