"""All waiting requests, by API key. `Shares` orders the keys, and the policy each key's requests.

A key is here only while it has a request that waits or runs. A *parked* request waits for something
other than room. It counts towards the limits and keeps its rank, but is no candidate for a plan.
"""

from bisect import insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from heapq import merge
from itertools import islice

import numpy as np

from octavo_core.protocol.plan import StepResult
from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.settings.scheduler import PlannerSettings
from scheduler_svc.core.queues.holdings import Hashes, Holdings
from scheduler_svc.core.queues.limits import QueueLimits, Refusal
from scheduler_svc.core.queues.policies import POLICIES
from scheduler_svc.core.queues.request_queue import RequestQueue
from scheduler_svc.core.queues.shares import Shares
from scheduler_svc.core.request_state import RequestState, RunningRequest
from scheduler_svc.core.row_table import Mask, Rows

# Of one key in one plan, so that its long queue of requests that cannot start slows no other key.
MAX_CANDIDATES = 256


@dataclass(slots=True, eq=False)
class Key:
    tenant: str
    slot: int  # in `Shares`
    last_tokens: int  # of its latest request to start or end
    waiting: RequestQueue
    parked: RequestQueue
    running: list[RunningRequest] = field(default_factory=list)  # by rank
    in_debt: bool = False  # as it began to wait
    overtaken: int = 0  # by newcomers, while it was its turn and it ran nothing
    got_slot_at: int = 0  # see `AdapterSlots`


class FairQueue:
    def __init__(self, spec: ReplicaSpec, settings: PlannerSettings) -> None:
        self.shares = Shares(spec)
        self.holdings = Holdings(spec, self.shares)
        self.limits = QueueLimits(
            settings.max_queued_requests, settings.max_queued_tokens, self._last_first
        )
        self.now = 0.0  # the seconds that the replica has computed, since the planner has no clock
        self.by_slot: dict[int, Key] = {}
        # Two ordered sets of waiting keys, which spare each plan a visit to all. The first had
        # nothing waiting before their latest requests. In the second, the ranks have changed.
        self.newcomers: dict[Key, None] = {}
        self.reranked: dict[Key, None] = {}
        self._keys: dict[str, Key] = {}
        self._settings = settings
        self._takes_images = spec.encoder is not None
        self._policy = POLICIES[settings.scheduling_policy]
        self.rank = self._policy(settings).rank
        self.num_candidates = self.num_parked = 0

    def __len__(self) -> int:
        return self.num_candidates + self.num_parked

    @property
    def tokens(self) -> int:
        return self.limits.tokens

    @property
    def is_shared(self) -> bool:
        """Whether more than one key has requests here."""
        return len(self._keys) > 1

    def key_of(self, state: RequestState) -> Key:
        return self._keys[state.request.tenant]

    def first_key(self) -> Key:
        """The waiting key whose turn it is, or else the only key."""
        if not self.is_shared:
            return next(iter(self._keys.values()))
        shares = self.shares
        return self.by_slot[int(np.where(shares.waits, shares.projected(), np.inf).argmin())]

    def candidates(self, key: Key) -> Iterator[RequestState]:
        candidates = key.waiting.candidates(self.now, key.running)
        is_limited = self.is_shared or self._takes_images  # many may wait for the encoder
        return islice(candidates, MAX_CANDIDATES) if is_limited else candidates

    def _last_first(self, tenant: str) -> Iterator[RequestState]:
        key = self._keys[tenant]
        return merge(reversed(key.waiting), reversed(key.parked), key=self.rank, reverse=True)

    # ---- A request's way through ----

    def submit(self, choices: Sequence[RequestState], *, limited: bool) -> Refusal | None:
        """Add the choices of one prompt. The caller must `remove` whichever are refused."""
        request = choices[0].request
        if (key := self._keys.get(request.tenant)) is None:
            slot, last_tokens = self.shares.join(request.tenant)
            waiting, parked = self._policy(self._settings), self._policy(self._settings)
            key = Key(request.tenant, slot, last_tokens, waiting, parked)
            self._keys[key.tenant] = self.by_slot[slot] = key
        self.shares.set_weight(key.slot, request.weight)
        if not key.waiting:
            self.newcomers[key] = None
        for state in choices:
            state.queued_at = self.now
            self._wait(key, state)
            self.limits.add(state)
        return self.limits.refusal(choices, limited=limited)

    def start(self, running: RunningRequest, hashes: Hashes) -> None:
        key = self.key_of(state := running.state)
        self.reranked[key] = None
        self._stop_waiting(key, state)
        self.limits.remove(state)
        insort(key.running, running, key=lambda each: self.rank(each.state))
        self.shares.occupy(running.row, key.slot)
        self.holdings.add(running.row, key.slot, state.num_tokens, hashes)
        key.last_tokens = state.num_tokens
        if len(key.running) > 1:
            key.overtaken = 0

    def charge_whole(self, state: RequestState) -> None:
        """A waiting request is about to be served in one step, and with no row."""
        key = self.key_of(state)
        self.shares.charge(key.slot, state.num_tokens)
        key.last_tokens = state.num_tokens

    def put_back(self, running: RunningRequest) -> None:
        """A preempted request waits again, whatever the limits."""
        key = self.key_of(running.state)
        self._stop_running(key, running)
        self._wait(key, running.state)
        self.limits.add(running.state)
        self.newcomers.pop(key, None)

    def park(self, state: RequestState) -> None:
        key = self.key_of(state)
        self._stop_waiting(key, state)
        key.parked.add(state)
        state.parked = True
        self.num_parked += 1

    def unpark(self, state: RequestState) -> None:
        key = self.key_of(state)
        self._leave_parked(key, state)
        if not key.waiting and not state.preempted:
            self.newcomers[key] = None
        self._wait(key, state)

    def remove(self, state: RequestState, running: RunningRequest | None) -> None:
        key = self.key_of(state)
        if running:
            self._stop_running(key, running)
            key.last_tokens = state.num_tokens
        else:
            (self._leave_parked if state.parked else self._stop_waiting)(key, state)
            self.limits.remove(state)
        if not (key.running or key.waiting or key.parked):
            del self._keys[key.tenant], self.by_slot[key.slot]
            self.shares.leave(key.tenant, key.slot, key.last_tokens)

    def charge_output(self, rows: Rows, result: StepResult, live: Mask) -> None:
        shares = self.shares
        if self.is_shared:
            shares.served += shares.by_key(rows, result.counts * live) * shares.costs
        else:
            for slot in self.by_slot:
                shares.charge(slot, len(result.token_ids))

    def _wait(self, key: Key, state: RequestState) -> None:
        if not key.waiting:
            key.in_debt = self.shares.start_waiting(key.slot, key.last_tokens)
        key.waiting.add(state)
        self.reranked[key] = None
        self.num_candidates += 1

    def _stop_waiting(self, key: Key, state: RequestState) -> None:
        key.waiting.remove(state)
        self.num_candidates -= 1
        if not key.waiting:
            self.shares.waits[key.slot] = False
            self.newcomers.pop(key, None)
            self.reranked.pop(key, None)

    def _leave_parked(self, key: Key, state: RequestState) -> None:
        key.parked.remove(state)
        state.parked = False
        self.num_parked -= 1

    def _stop_running(self, key: Key, running: RunningRequest) -> None:
        key.running.remove(running)
        key.overtaken = 0
        self.shares.vacate(running.row)
        self.holdings.remove(running.row, key.slot)
