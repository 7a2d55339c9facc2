"""The requests of a pooling model, which end with their prompts.

Once the plan with a prompt's last token is made, the request needs nothing but that plan's result.
So it leaves the queue or the batch at once, and the next plan has its row and its blocks.

An encoder reads each prompt whole and keeps nothing of it. Its requests never enter the batch.
"""

from collections.abc import Callable, Iterator
from itertools import islice

from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.protocol.step_stats import BlockedReason
from scheduler_svc.core.plan_builder import PlanBuilder
from scheduler_svc.core.queues.fair_queue import FairQueue, Key
from scheduler_svc.core.request_state import RequestState

LOOKAHEAD = 16  # prompts that are tried for the room which a longer one cannot use


class PromptPacker:
    """Fills an encoder's plan with whole prompts, each from the key that has been served least."""

    def __init__(
        self,
        spec: ReplicaSpec,
        queue: FairQueue,
        start: Callable[[PlanBuilder, RequestState], None],
    ) -> None:
        self._num_rows = spec.max_num_seqs
        self._queue = queue
        self._start = start
        # It did not fit in the latest plan. It begins the next, or shorter ones might starve it.
        self._passed_over: RequestState | None = None

    def forget(self, state: RequestState) -> None:
        if state is self._passed_over:
            self._passed_over = None

    def schedule(self, step: PlanBuilder) -> BlockedReason:
        """Says what stopped the next waiting request."""
        if self._passed_over:
            self._start(step, self._passed_over)
        turns: dict[Key, Iterator[RequestState]] = {}
        while self._queue.num_candidates:
            if len(step.whole_prompts) == self._num_rows:
                return BlockedReason.SEQUENCE_CAP
            if (key := self._queue.first_key()) not in turns:
                turns[key] = self._queue.candidates(key)
            if (state := next(turns[key], None)) is None:
                del turns[key]  # it gives only so many at a time
            elif state.num_tokens <= step.budget:
                self._start(step, state)
            else:
                self._passed_over = state
                self._fill(step, turns[key])
                return BlockedReason.TOKEN_BUDGET
        return BlockedReason.NOTHING

    def _fill(self, step: PlanBuilder, later: Iterator[RequestState]) -> None:
        """From the same key, since it is that key's turn."""
        for state in islice(later, LOOKAHEAD):
            if state.num_tokens <= step.budget and len(step.whole_prompts) < self._num_rows:
                self._start(step, state)
