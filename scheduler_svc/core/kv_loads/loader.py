"""Prefetches waiting requests' KV into the prefix cache, where their admission finds it.

A load takes blocks as an admission does, and in the same order: when the request's turn has come,
or a few places earlier if that leaves room for those before it. It takes no row, and others
overtake the request while it lasts. From then on the request is *staged*: see `Staging`.

Staged blocks give way to whoever would have had them without the load: an earlier request of the
same key, an output that did not overtake it, or a key that claims its share. What has arrived stays
cached, and the request tries again in its turn.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice

from octavo_core.protocol.kv_transfer import KVLoad, KVQuery, KVReport, Tier
from octavo_core.protocol.replica import ReplicaSpec
from scheduler_svc.core.attention_ranks import Placement
from scheduler_svc.core.kv_loads.choice import Unencoded
from scheduler_svc.core.kv_loads.prefetch import Peer, Prefetch
from scheduler_svc.core.kv_loads.prefetches import Prefetches
from scheduler_svc.core.observer import PlannerObserver
from scheduler_svc.core.placement import Promise, place
from scheduler_svc.core.queues.fair_queue import FairQueue, Key
from scheduler_svc.core.request_state import RequestState, RunningRequest
from scheduler_svc.core.running_batch import RunningBatch

# So many of a key's first requests may load before their turns, and so many more may be staged
# than there are free rows.
LOOKAHEAD = 8


class KVLoader:
    def __init__(
        self,
        spec: ReplicaSpec,
        batch: RunningBatch,
        queue: FairQueue,
        round_trip: Callable[[], float],
        observer: Callable[[], PlannerObserver],
        unencoded: Unencoded,
    ) -> None:
        self._spec = spec
        self._batch = batch
        self._queue = queue
        self._caches = [each.kv_cache for each in batch.attention_ranks]
        self._prefetches = Prefetches(spec, self._caches, round_trip, observer, unencoded)
        self._by_state = self._prefetches.by_state
        self._transfers = self._prefetches.transfers
        self.rates = self._prefetches.rates
        self.note_eviction = self._prefetches.tiers.note_eviction
        self._staged: dict[RequestState, Prefetch] = {}  # the oldest first
        # For the next plan: staged requests with more to load, and the slots of keys whose queues
        # have news. A full pool puts those off for as long as it lasts, while keys come and go.
        self._due: dict[Prefetch, None] = {}
        self._due_keys: dict[int, None] = {}
        self._starved: RequestState | None = None  # nobody loads early while it lacks blocks
        # Of the latest attempt at a plan.
        self.held_back = False  # a request was passed over for its KV
        self.released = False  # blocks were given up

    # ---- To and from the replica ----

    @property
    def has_news(self) -> bool:
        """Whether a plan must go out, even if it computes nothing."""
        return self._transfers.has_news

    @property
    def idle(self) -> bool:
        return not len(self._transfers)

    def take_changes(self, attention_rank: int) -> tuple[Sequence[KVLoad], Sequence[int]]:
        """For the plan being made: the loads to start, and the ids of those to cancel."""
        return self._transfers.take_changes(attention_rank)

    def take_queries(self) -> list[KVQuery]:
        return self._prefetches.queries.take()

    def take_report(self, report: KVReport) -> None:
        for prefetch in self._prefetches.take_report(report):
            self._review(prefetch)

    def prefill_ended(self, state: RequestState) -> None:
        if prefetch := self._by_state.get(state):
            self._prefetches.prefill_ended(prefetch)
            self._review(prefetch)

    def loading(self) -> tuple[int, int]:
        """The requests whose KV is on its way, and the tokens that they need not compute."""
        coming = [each for each in set(self._by_state.values()) if each.is_on_its_way]
        blocks = sum(len(each.names) if each.awaits_prefill else each.depth for each in coming)
        return sum(len(each.states) for each in coming), blocks * self._batch.block_size

    # ---- A request's way through ----

    def add(self, states: Sequence[RequestState]) -> None:
        """The choices of one prompt, or a preempted request, have begun to wait."""
        if any(state.output for state in states):
            for state in states:
                self._prefetches.add([state], self._queue.now)
        else:
            self._prefetches.add(states, self._queue.now)

    def must_wait(self, state: RequestState) -> bool:
        if (prefetch := self._by_state.get(state)) is None:
            return False
        if prefetch.load is not None or prefetch.awaited:
            waits = True
        elif prefetch.owner:
            waits = prefetch.owner is not state or prefetch.awaits_prefill or state.wants_load
        elif state.wants_load:
            waits = self._has_enough_staged(state)
        else:
            waits = prefetch.awaits_prefill or self._prefetches.waits_for_leader(prefetch)
        self.held_back |= waits
        return waits

    def loads_first(self, state: RequestState) -> bool:
        """Its turn has come, and it fits. Returns whether it has KV to load, and starts on that."""
        if (prefetch := self._by_state.get(state)) is None or prefetch.owner:
            return False
        while self._prefetches.review(prefetch) and not self.must_wait(state):
            if self._start(state, prefetch) or not self.reclaim_for(state):
                break
        return state.wants_load or self.must_wait(state)

    def admit(self, state: RequestState, placement: Placement) -> Mapping[Tier, int]:
        """Call it just before the admission. Returns the tokens of its hit that were loaded.

        They count for the first choice to start.
        """
        prefetch = self._by_state.get(state)
        self.remove(state)
        if prefetch is None or not (
            receipt := prefetch.receipts.pop(placement.attention_rank, None)
        ):
            return {}
        blocks = receipt.blocks(placement.hit.depth)
        return {tier: count * self._batch.block_size for tier, count in blocks.items()}

    def remove(self, state: RequestState) -> None:
        """It waits no more, or is about to leave."""
        if state is self._starved:
            self._starved = None
        if prefetch := self._by_state.get(state):
            if prefetch.owner is state:
                self._unstage(state)
            self._prefetches.remove(state)
        if self._by_state:
            self._due_keys[self._queue.key_of(state).slot] = None

    def _review(self, prefetch: Prefetch) -> None:
        if not self._prefetches.review(prefetch):
            return
        if prefetch.owner:
            self._due[prefetch] = None
        else:
            self._due_keys[self._queue.key_of(prefetch.states[0]).slot] = None

    # ---- Starting loads ----

    def begin_plan(self) -> None:
        """Start the loads that need not wait for their requests' turns."""
        self.held_back = self.released = False
        while self._due:
            prefetch, _ = self._due.popitem()
            if (owner := prefetch.owner) and not self._start(owner, prefetch):
                self.release(owner)
        if self._due_keys and (self._starved is None or self._starved.parked):
            slots, self._due_keys = self._due_keys, {}
            for key in filter(None, map(self._queue.by_slot.get, slots)):
                self._look_ahead(key)

    def _look_ahead(self, key: Key) -> None:
        before: dict[int, RequestState] = {}  # by arrival: those that are yet to get their blocks
        for state in islice(self._queue.candidates(key), LOOKAHEAD):
            if prefetch := self._by_state.get(state):
                self._prefetches.ask_if_stale(prefetch, self._queue.now)
                is_due = state.wants_load and not prefetch.owner and not self.must_wait(state)
                if is_due and not self._start(state, prefetch, self._promises(before.values())):
                    return
                if prefetch.owner or prefetch.load is not None:
                    continue
            before[state.arrival] = state

    def _promises(self, states: Iterable[RequestState]) -> list[Promise]:
        size, ranks = self._batch.block_size, len(self._caches)
        return [
            Promise(place_ % ranks, 1 + -(-state.num_tokens // size), 0)
            for place_, state in enumerate(states)
        ]

    def _start(
        self, state: RequestState, prefetch: Prefetch, promises: Sequence[Promise] = ()
    ) -> bool:
        """Load what it should, if anything. Returns False if it has no room."""
        if not (choices := self._prefetches.review(prefetch)):
            return True
        if prefetch.owner:
            cache = self._caches[attention_rank := prefetch.attention_rank]
            if not cache.can_admit(state, cache.lookup(state), 0):
                return False
        else:
            depths = {rank: choice.depth for rank, choice in choices.items()}
            found = place(self._batch, state, {}, promises, needs_row=False, loadable=depths)
            if found is None:
                return False
            attention_rank = found.attention_rank
        if choice := choices.get(attention_rank):
            prefetch.owner, prefetch.attention_rank = state, attention_rank
            self._staged[state] = prefetch
            self._transfers.start(prefetch, choice)
            if state is self._starved:
                self._starved = None
        prefetch.set_wants_load(False)
        return True

    def _has_enough_staged(self, state: RequestState) -> bool:
        """Blocks are of no use long before a row. Yet each key's first request may have some.

        Those that wait for a peer other than its own do not count, since that may take long.
        """
        most = self._spec.max_num_seqs - len(self._batch.running) + LOOKAHEAD
        if len(self._staged) < most:
            return False
        own: tuple[list[Peer], ...] = [], self._by_state[state].peers
        staged = [
            s for s, each in self._staged.items() if each.peers in own or not each.is_on_its_way
        ]
        return len(staged) >= most and any(self._goes_before(other, state) for other in staged)

    def _goes_before(self, one: RequestState, other: RequestState) -> bool:
        if one.parked or one.request.tenant != other.request.tenant:
            return False
        return self._queue.rank(one) < self._queue.rank(other)

    # ---- Giving way ----

    def reclaim_for(self, state: RequestState) -> bool:
        """Its turn has come, and it lacks blocks. Returns whether a staged request gave some up."""
        self._starved = state
        later = [each for each in self._staged if each.parked or self._goes_before(state, each)]
        return self._release_one(later, self._transfers.returns_blocks())

    def give_way(self, victim: RunningRequest, to: RequestState) -> bool:
        """Let a staged request give up its blocks in place of `victim`, unless it goes first."""
        others = [
            state
            for state in self._staged_on(victim.attention_rank)
            if state is not to
            and not (self._goes_before(state, victim.state) or self._goes_before(state, to))
        ]
        return self._release_one(others, self.returns_blocks(victim.attention_rank))

    def has_loaded(self, attention_rank: int) -> bool:
        """Whether a request that is staged there waits only to be admitted."""
        return not all(map(self.must_wait, self._staged_on(attention_rank)))

    def returns_blocks(self, attention_rank: int | None = None) -> bool:
        """Whether a cancelled load is about to."""
        return self._transfers.returns_blocks(attention_rank)

    @property
    def is_giving_way(self) -> bool:
        return self.released or self.returns_blocks()

    @property
    def staged(self) -> list[RequestState]:
        """The oldest first."""
        return list(self._staged)

    def loaded(self) -> list[RequestState]:
        """The staged requests that wait only to be admitted, but for one that lacks blocks."""
        others = (each for each in self._staged if each is not self._starved and not each.parked)
        return [each for each in others if not self.must_wait(each)]

    def release(self, state: RequestState) -> None:
        """Take a staged request's blocks."""
        prefetch = self._unstage(state)
        prefetch.setbacks += 1
        self.released = True
        self._prefetches.review(prefetch)

    def _staged_on(self, attention_rank: int) -> list[RequestState]:
        staged = self._staged.items()
        return [state for state, each in staged if each.attention_rank == attention_rank]

    def _release_one(self, states: list[RequestState], blocks_are_coming: bool) -> bool:
        """The latest, and one with no load under way if possible, whose blocks are free at once."""
        idle = [each for each in states if not self._transfers.is_loading(self._staged[each])]
        if chosen := idle or ([] if blocks_are_coming else states):
            self.release(chosen[-1])
        return bool(chosen)

    def _unstage(self, state: RequestState) -> Prefetch:
        prefetch = self._staged.pop(state)
        self._transfers.cancel(prefetch)
        self._caches[prefetch.attention_rank].staging.release(state)
        prefetch.owner = None
        return prefetch
