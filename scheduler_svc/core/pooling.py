"""The requests of a pooling model, which end with their prompts.

Once the plan with a prompt's last token is made, the request needs nothing but that plan's result.
So it leaves the queue or the batch at once, and the next plan has its row and its blocks.

An encoder reads each prompt whole and keeps nothing of it. Its requests never enter the batch.
"""

from collections.abc import Callable, Iterator
from itertools import islice

from octavo_core.protocol.plan import StepResult
from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.protocol.request import End, Update
from octavo_core.protocol.step_stats import BlockedReason
from octavo_core.protocol.updates import UpdateLog
from scheduler_svc.core.observer import PlannerObserver
from scheduler_svc.core.plan_builder import PlanBuilder
from scheduler_svc.core.queues.fair_queue import FairQueue, Key
from scheduler_svc.core.request_state import RequestState

LOOKAHEAD = 16  # prompts that are tried for the room which a longer one cannot use


class PooledRequests:
    def __init__(
        self,
        spec: ReplicaSpec,
        queue: FairQueue,
        updates: UpdateLog,
        observer: Callable[[], PlannerObserver],
        release: Callable[[RequestState], None],
        remove: Callable[[RequestState], None],
    ) -> None:
        """`release` takes a request out of the queue and the batch, and `remove` forgets it."""
        self.finishing: set[RequestState] = set()  # they wait only for a result
        self._num_rows = spec.max_num_seqs
        self._queue = queue
        self._updates = updates
        self._observer = observer
        self._release = release
        self._remove = remove
        # It did not fit in the latest plan. It begins the next, or shorter ones might starve it.
        self._passed_over: RequestState | None = None

    def planned(self, step: PlanBuilder) -> None:
        """Call it once the plan has been made, which may not reuse what this frees."""
        for running in step.chunks:
            if not running.prefill_left:
                self._finish(running.state)

    def confirm(self, step: PlanBuilder, result: StepResult) -> None:
        for entry, state in enumerate(step.prompts):
            if not state.running and state not in self.finishing:
                continue
            if entry in result.errors:
                update = Update(state.request.id, 0, end=End.FAILED, error=result.errors[entry])
            elif entry in result.pooled:
                update = Update(state.request.id, 0, pooled=result.pooled[entry], end=End.STOP)
            else:
                continue
            self._remove(state)
            self._updates.add(update)

    def forget(self, state: RequestState) -> None:
        if state is self._passed_over:
            self._passed_over = None

    def _finish(self, state: RequestState) -> None:
        self._release(state)
        self.finishing.add(state)

    # ---- An encoder's plan ----

    def pack(self, step: PlanBuilder) -> BlockedReason:
        """Take each prompt from the key that has been served least. Says what stopped the next."""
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

    def _start(self, step: PlanBuilder, state: RequestState) -> None:
        step.add_whole_prompt(state)
        self._queue.charge_whole(state)
        self._finish(state)
        self._observer().admitted(state, 0)
        self._updates.add(Update(state.request.id, 0, cached_tokens=0))
