"""Pages LoRA adapters through the replica's few slots, as the KV cache manager does blocks.

Running requests pin their adapter's slot. A request that reaches the front of the queue and finds
its adapter in none is *parked*, so that it holds up nobody and costs later plans nothing. It gets
the least recently used slot that is not pinned. The replica first fetches the adapter into host
memory, beside its steps, and the plan that admits the request then loads it.

A popular adapter would keep its slot for ever. So for a request that has waited long, one slot is
*closed*: it takes no new requests, and runs empty. Two kinds of request do not wait for that, and
preempt a slot's requests: one that outranks them all, and one whose API key has long had no slot.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from octavo_core.protocol.plan import AdapterLoad
from scheduler_svc.core.plan_builder import PlanBuilder
from scheduler_svc.core.queues.fair_queue import MAX_CANDIDATES, FairQueue, Key
from scheduler_svc.core.queues.shares import LOOKAHEAD_STEPS
from scheduler_svc.core.request_state import RequestState, RunningRequest

# In steps. A wait counts by the weight of the request's key, against those of a slot's users.
CLOSE_AFTER = 64  # also the least that a slot stays open, so that each load serves a batch
PREEMPT_AFTER = 256
_REVIEW_EVERY = 16


@dataclass(slots=True, eq=False)
class _Slot:
    index: int
    digest: str = ""
    fetching: bool = False
    users: dict[RunningRequest, None] = field(default_factory=dict)
    # The step and the plan of its first admission. Until then it is kept for those that wait.
    opened_at: int | None = None
    loaded_in: int = -1
    closed_for: RequestState | None = None


class AdapterSlots:
    def __init__(
        self, count: int, queue: FairQueue, preempt: Callable[[RunningRequest], None]
    ) -> None:
        self.requests: Counter[str] = Counter()  # by digest, whether they wait or run
        self.loads = 0
        self._queue = queue
        self._preempt = preempt
        self._slots = [_Slot(index) for index in range(count)]  # least recently used first
        self._by_digest: dict[str, _Slot] = {}
        self._refused: dict[RequestState, None] = {}  # by the plan being made
        self._parked: dict[str, dict[RequestState, int]] = {}  # by digest, each with its step
        self._fetches: list[AdapterLoad] = []  # of which the replica has not been told
        self._now = 0  # the steps planned so far
        self._review_at = 0
        self._completed = self._last_load = -1  # numbers of plans

    @property
    def digests(self) -> tuple[str, ...]:
        return tuple(self._by_digest)

    @property
    def free_slots(self) -> int:
        return sum(map(self._is_unused, self._slots))

    # ---- A request's way through ----

    def add(self, state: RequestState) -> None:
        self.requests[state.request.adapter] += 1

    def is_ready(self, state: RequestState) -> bool:
        """Whether a waiting request may be admitted. If not, `park_refused` sets it aside."""
        slot = self._by_digest.get(state.request.adapter)
        if slot and not slot.fetching and self._may_join(state, slot.closed_for):
            return True
        self._refused[state] = None
        return False

    def pin(self, running: RunningRequest, step: PlanBuilder) -> int:
        """For a request that was ready, and is being admitted. Returns its slot."""
        slot = self._by_digest[running.state.request.adapter]
        if slot.opened_at is None:
            step.adapter_loads.append(AdapterLoad(slot=slot.index, digest=slot.digest))
            slot.opened_at = self._now
            slot.loaded_in = self._last_load = step.number
            self.loads += 1
        slot.users[running] = None
        return slot.index

    def unpin(self, running: RunningRequest) -> None:
        """Plans in flight may still use the slot. They run before any plan that refills it."""
        slot = self._by_digest[running.state.request.adapter]
        del slot.users[running]
        if not slot.users:
            self._slots.remove(slot)
            self._slots.append(slot)
            self._review_at = 0

    def remove(self, state: RequestState) -> None:
        digest = state.request.adapter
        self.requests[digest] -= 1
        if not self.requests[digest]:
            del self.requests[digest]
            self._review_at = 0
        if state.parked:
            del self._parked[digest][state]
            if not self._parked[digest]:
                del self._parked[digest]
            self._review_at = 0

    # ---- To and from the replica ----

    def planned(self, steps: int) -> None:
        self._now += steps

    def completed(self, plan_number: int) -> None:
        self._completed = plan_number
        if plan_number <= self._last_load:
            self._review_at = 0

    def take_fetches(self) -> list[AdapterLoad]:
        """The loads that plans are about to carry. Answer each with `fetched`."""
        fetches, self._fetches = self._fetches, []
        return fetches

    def fetched(self, fetch: AdapterLoad, *, found: bool) -> list[RequestState]:
        """Returns the requests that must end, if the replica has not found the adapter."""
        slot = self._by_digest[fetch.digest]
        slot.fetching, self._review_at = False, 0
        if found:
            self._unpark(fetch.digest)
            return []
        del self._by_digest[fetch.digest]
        slot.digest = ""
        return list(self._parked.get(fetch.digest, ()))

    # ---- Handing out slots ----

    def park_refused(self) -> bool:
        """Call it after each attempt at a plan. Returns whether there were any."""
        if not self._refused:
            return False
        for state in self._refused:
            if not state.running:  # it may have aged, and then joined a closed slot after all
                self._queue.park(state)
                self._parked.setdefault(state.request.adapter, {})[state] = self._now
        self._refused, self._review_at = {}, 0
        return True

    def assign(self) -> None:
        """Give slots to parked requests, or close some for them. Call it between plans."""
        if self._now < self._review_at:
            return
        closed: dict[_Slot, RequestState] = {}
        for place, (key, state) in enumerate(self._claimants()):
            if (digest := state.request.adapter) in self._by_digest:
                continue  # another key's request has just got it a slot
            if slot := self._unused() or self._preempt_for(key, state):
                self._fill(slot, digest)
                closed.pop(slot, None)
                key.got_slot_at = self._now
            elif place < len(self._slots) and (slot := self._to_close(state, closed)):
                closed[slot] = state
        for slot in self._slots:
            was_for, slot.closed_for = slot.closed_for, closed.get(slot)
            if was_for and was_for is not slot.closed_for:
                self._unpark(slot.digest)
        self._review_at = self._now + _REVIEW_EVERY

    def _claimants(self) -> list[tuple[Key, RequestState]]:
        """Each key's first parked requests, one for an adapter, in the order of their claims.

        Keys take turns, the one that has waited longest first. The policy orders each key's own.
        """
        if not self._parked:
            return []
        ranked = [
            (turn, -self._key_wait(key, state) * state.request.weight, key, state)
            for key in self._queue.by_slot.values()
            if key.parked
            for turn, state in enumerate(islice(self._without_slots(key), len(self._slots)))
        ]
        ranked.sort(key=lambda each: each[:2])
        firsts = sum(not turn for turn, *_ in ranked)  # any of which may be one that preempts
        return [(key, state) for _, _, key, state in ranked[: max(firsts, len(self._slots))]]

    def _without_slots(self, key: Key) -> Iterator[RequestState]:
        seen = set()
        for state in islice(key.parked.candidates(self._queue.now, key.running), MAX_CANDIDATES):
            if (digest := state.request.adapter) not in self._by_digest and digest not in seen:
                seen.add(digest)
                yield state

    def _unused(self) -> _Slot | None:
        unused = [slot for slot in self._slots if self._is_unused(slot) and self._may_refill(slot)]
        # An empty one first, and last one whose adapter's requests are further back in the queue.
        return min(unused, key=lambda s: (bool(s.digest), s.digest in self.requests), default=None)

    def _is_unused(self, slot: _Slot) -> bool:
        is_kept = slot.opened_at is None and slot.digest in self.requests
        return not (slot.users or is_kept)

    def _may_refill(self, slot: _Slot) -> bool:
        """The replica keeps one adapter in host memory for each slot, which its last load needs."""
        return not slot.fetching and slot.loaded_in <= self._completed

    def _fill(self, slot: _Slot, digest: str) -> None:
        self._by_digest.pop(slot.digest, None)
        self._by_digest[digest] = slot
        slot.digest, slot.fetching, slot.opened_at, slot.closed_for = digest, True, None, None
        self._fetches.append(AdapterLoad(slot=slot.index, digest=digest))

    def _unpark(self, digest: str) -> None:
        for state in self._parked.pop(digest, ()):
            self._queue.unpark(state)

    # ---- When every slot is pinned ----

    def _to_close(self, state: RequestState, closed: dict[_Slot, RequestState]) -> _Slot | None:
        """One that is closed already, or else the one that will run empty soonest."""
        if any(each.request.adapter == state.request.adapter for each in closed.values()):
            return None
        waited = self._wait(state) * state.request.weight
        due = [
            slot
            for slot in self._slots
            if slot.users
            and slot not in closed
            and self._now - (slot.opened_at or 0) >= CLOSE_AFTER
            and waited >= CLOSE_AFTER * max(each.state.request.weight for each in slot.users)
        ]
        return min(due, key=lambda slot: (not slot.closed_for, _steps_left(slot)), default=None)

    def _may_join(self, state: RequestState, closed_for: RequestState | None) -> bool:
        """A slot is not closed to those that its own key ranks before the one that waits."""
        if closed_for is None:
            return True
        rank = self._queue.rank
        return state.request.tenant == closed_for.request.tenant and rank(state) < rank(closed_for)

    def _preempt_for(self, key: Key, state: RequestState) -> _Slot | None:
        """Empty the slot with the fewest requests, of those whose requests all give way."""
        has_slot = any(each.state.request.adapter for each in key.running)
        waited = 0.0 if has_slot else self._key_wait(key, state) * state.request.weight

        def gives_way(running: RunningRequest) -> bool:
            request = running.state.request
            if request.tenant == key.tenant:
                less_urgent = request.priority > state.request.priority
                return less_urgent and key.parked.outranked([running]) is not None
            # It has had a turn, so that it reaches new tokens however long it takes to recompute.
            generated = running.num_scheduled_tokens - running.blocks.prefill_end
            return waited >= PREEMPT_AFTER * request.weight and generated >= LOOKAHEAD_STEPS

        pinned = [slot for slot in self._slots if slot.users and self._may_refill(slot)]
        yielding = [slot for slot in pinned if all(map(gives_way, slot.users))]
        if slot := min(yielding, key=lambda each: len(each.users), default=None):
            for running in list(slot.users):
                self._preempt(running)
        return slot

    def _wait(self, state: RequestState) -> int:
        return self._now - self._parked[state.request.adapter][state]

    def _key_wait(self, key: Key, state: RequestState) -> int:
        return min(self._wait(state), self._now - key.got_slot_at)


def _steps_left(slot: _Slot) -> int:
    return max(running.remaining_tokens for running in slot.users)
