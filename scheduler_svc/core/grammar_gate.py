"""Keeps a request out of the steps until the replica has its grammar's matcher ready.

Compiling a grammar, or replaying an output through it, can take seconds. The replica does that
beside its steps: a plan gives it a `MatcherTask`, and some later result says that it is done.
All the choices and prompts of a call share one compilation, for as long as any of them is here.

A step builds the masks of its own rows. If a call's masks prove too slow for that, the replica
defers its rows. They are admitted again with *masks ahead*: each mask is then a task too, and the
row sits out the steps in between.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from octavo_core.protocol.plan import MatcherTask
from scheduler_svc.core.request_state import RequestState, RunningRequest

# For one API key's waiting requests. Each may become a compiled grammar in the replica's memory.
MAX_TASKS = 16
MAX_TASK_BYTES = 4 << 20  # in one plan

_CallKey = tuple[bytes, str, str]  # the cache root, which covers key and salt; label; grammar


@dataclass(slots=True, eq=False)
class _Matcher:
    id: int
    tenant: str
    position: int | None = None  # the output tokens that it is past, once it has been asked for
    busy: bool = False


@dataclass(slots=True, eq=False)
class _Call:
    key: _CallKey
    compiled: _Matcher  # stays at the grammar's start
    # Its requests, and the matcher of each that needs one further on than `compiled`.
    requests: dict[RequestState, _Matcher | None] = field(default_factory=dict)
    masks_ahead: bool = False


class GrammarGate:
    def __init__(self) -> None:
        self._ids = count(1)
        self._calls: dict[_CallKey, _Call] = {}
        self._call_of: dict[RequestState, _Call] = {}
        self._ahead: dict[RequestState, _Matcher] = {}  # admitted with masks ahead
        self._busy: dict[int, _Matcher] = {}
        self._awaited: defaultdict[str, set[int]] = defaultdict(set)  # by a key's waiting requests
        # What the replica has not yet been told.
        self._tasks: list[MatcherTask] = []
        self._task_bytes = 0
        self._released: list[int] = []

    def add(self, states: Iterable[RequestState]) -> None:
        for state in states:
            request = state.request
            if grammar := request.sampling.grammar:
                key = request.cache_root, request.label, grammar
                if (call := self._calls.get(key)) is None:
                    call = self._calls[key] = _Call(key, _Matcher(next(self._ids), request.tenant))
                call.requests[state] = None
                self._call_of[state] = call

    def remove(self, state: RequestState) -> None:
        if (call := self._call_of.pop(state, None)) is None:
            return
        self._ahead.pop(state, None)
        if own := call.requests.pop(state):
            self._release(own)
        if not call.requests:
            del self._calls[call.key]
            self._release(call.compiled)

    # ---- Admission ----

    def is_ready(self, state: RequestState) -> bool:
        """Whether a waiting request may be admitted. If not, the replica is asked to prepare it."""
        if (call := self._call_of.get(state)) is None:
            return True
        if call.compiled.position is None:
            self._ask_for_waiting(call.compiled, grammar=state.request.sampling.grammar)
            return False
        if call.compiled.busy:
            return False
        if not state.output and not call.masks_ahead:
            return True
        if (own := call.requests[state]) is None:
            own = call.requests[state] = _Matcher(next(self._ids), state.request.tenant)
        if not own.busy and own.position != len(state.output):
            source = call.compiled.id if own.position is None else 0
            self._ask_for_waiting(own, source=source, tokens=state.output[own.position or 0 :])
        return not own.busy and own.position == len(state.output)

    def admit(self, state: RequestState) -> tuple[int, bool]:
        """For a request that is ready: `NewRequest.matcher` and `NewRequest.masks_ahead`."""
        if (call := self._call_of.get(state)) is None:
            return 0, False
        matcher = call.requests[state] or call.compiled
        if call.masks_ahead:
            self._ahead[state] = matcher
        return matcher.id, call.masks_ahead

    # ---- Masks ahead ----

    def defer(self, state: RequestState) -> None:
        self._call_of[state].masks_ahead = True

    def rows_with_masks_ahead(self) -> list[int]:
        return [state.running.row for state in self._ahead if state.running]

    def held_rows(self) -> list[int]:
        """The running rows whose next masks are not ready. It asks for those that it can."""
        return [
            state.running.row
            for state, matcher in self._ahead.items()
            if state.running and not self._has_next_mask(state.running, matcher)
        ]

    def _has_next_mask(self, running: RunningRequest, matcher: _Matcher) -> bool:
        state, sampled = running.state, running.table.num_output.item(running.row)
        if matcher.busy or running.num_scheduled_tokens >= len(state.request.prompt) + sampled:
            return False  # or its next token is still in flight
        if (position := matcher.position or 0) < sampled:
            unflushed = running.table.buffered(running.row)[max(0, position - len(state.output)) :]
            self._ask(matcher, tokens=state.output[position:] + unflushed)
        return not matcher.busy

    # ---- To and from the replica ----

    @property
    def has_news(self) -> bool:
        return bool(self._tasks or self._released)

    def needs_plan(self, in_flight: int) -> bool:
        """Whether to send a plan that computes nothing. Only a result can say that a task ended."""
        return bool(self._tasks or (self._busy and not in_flight))

    def take_news(self) -> tuple[Sequence[MatcherTask], Sequence[int]]:
        """`Plan.matcher_tasks` and `Plan.released_matchers`."""
        if not self.has_news:
            return (), ()
        news = self._tasks, self._released
        self._tasks, self._released, self._task_bytes = [], [], 0
        return news

    def finished(self, matcher_ids: Iterable[int]) -> None:
        for matcher_id in matcher_ids:
            if matcher := self._busy.pop(matcher_id, None):
                matcher.busy = False
                self._awaited[matcher.tenant].discard(matcher_id)

    def _ask_for_waiting(
        self, matcher: _Matcher, *, grammar: str = "", source: int = 0, tokens: Sequence[int] = ()
    ) -> None:
        awaited = self._awaited[matcher.tenant]
        if len(awaited) < MAX_TASKS and self._task_bytes < MAX_TASK_BYTES:
            awaited.add(matcher.id)
            self._ask(matcher, grammar=grammar, source=source, tokens=tokens)

    def _ask(
        self, matcher: _Matcher, *, grammar: str = "", source: int = 0, tokens: Sequence[int] = ()
    ) -> None:
        token_ids = np.array(tokens, np.int32)
        self._tasks.append(
            MatcherTask(
                matcher=matcher.id,
                tenant=matcher.tenant,
                grammar=grammar,
                source=source,
                token_ids=token_ids,
            )
        )
        self._task_bytes += len(grammar) + token_ids.nbytes
        matcher.position, matcher.busy = (matcher.position or 0) + len(tokens), True
        self._busy[matcher.id] = matcher

    def _release(self, matcher: _Matcher) -> None:
        if matcher.position is not None:
            self.finished([matcher.id])
            self._released.append(matcher.id)
