"""The planner: requests and results go in, plans and updates come out.

There is no prefill phase and no decode phase. Every step has one budget of tokens, and hands it
out first to the requests that are decoding, then to prompts under way, then to new ones.
Continuous batching, chunked prefill, prefix hits and recompute all follow from that. Where API
keys compete for the budget, the rows or the blocks, they share them by weight.

It has no I/O, clock or thread. The gRPC service, `LLM` and the tests all drive this one class.
"""

from collections import deque
from collections.abc import Sequence
from itertools import count

from octavo_core.protocol.images import ImageReply
from octavo_core.protocol.kv_transfer import KVEntries, KVQuery, KVReport, Tier
from octavo_core.protocol.plan import AdapterLoad, Plan, StateCopy, StepResult
from octavo_core.protocol.replica import Load, ReplicaSpec
from octavo_core.protocol.request import End, Request, Update
from octavo_core.protocol.step_stats import BlockedReason
from octavo_core.protocol.updates import UpdateBatch, UpdateLog
from octavo_core.settings.scheduler import PlannerSettings
from scheduler_svc.core.adapter_slots import AdapterSlots
from scheduler_svc.core.attention_ranks import Placement, ReplicaKVCache, SummedKVCache
from scheduler_svc.core.decoding import DecodeScheduler
from scheduler_svc.core.grammar_gate import GrammarGate
from scheduler_svc.core.images.encoder import EncoderScheduler
from scheduler_svc.core.images.failures import Sharers
from scheduler_svc.core.images.gate import ImageGate
from scheduler_svc.core.images.pieces import image_misfit, mark_inner_depths
from scheduler_svc.core.kv_cache.entries import CacheEntry
from scheduler_svc.core.kv_cache.inventory import Inventory
from scheduler_svc.core.kv_cache.manager import KVCacheManager
from scheduler_svc.core.kv_loads.loader import KVLoader
from scheduler_svc.core.observer import PlannerObserver
from scheduler_svc.core.pacing import Pacing
from scheduler_svc.core.plan_builder import PlanBuilder
from scheduler_svc.core.pooling import PooledRequests
from scheduler_svc.core.preemption import Preemptor
from scheduler_svc.core.prefill import PrefillScheduler
from scheduler_svc.core.queues.fair_queue import FairQueue
from scheduler_svc.core.request_state import RequestState, RunningRequest
from scheduler_svc.core.results import ResultProcessor
from scheduler_svc.core.running_batch import RunningBatch
from scheduler_svc.core.speculation.adaptive import AdaptiveDraftPolicy
from scheduler_svc.core.speculation.policy import DraftPolicy
from scheduler_svc.core.state_saves import plan_saves


class Planner:
    def __init__(
        self, spec: ReplicaSpec, settings: PlannerSettings, publishes: bool = True
    ) -> None:
        """Unless it `publishes` its prefixes to a registry, it keeps nothing for routers' sake."""
        self.spec = spec
        self.observer = PlannerObserver()
        caches = [self._new_kv_cache(settings, publishes) for _ in range(spec.attention_ranks)]
        self.kv_cache: ReplicaKVCache = SummedKVCache(caches) if len(caches) > 1 else caches[0]
        self._journals = [cache.journal for cache in caches if cache.journal]
        self._inventories: list[Inventory] = []
        self.queue = FairQueue(spec, settings)
        self.pacing = Pacing(spec, settings)
        self.batch = RunningBatch(spec, self.pacing.most_steps, caches, self.queue.rank)
        self.adapters = AdapterSlots(spec.max_loras, self.queue, self._preempt)
        self.encoder = EncoderScheduler(spec, self.queue)
        self.loader = KVLoader(
            spec,
            self.batch,
            self.queue,
            lambda: self.pacing.round_trip,
            lambda: self.observer,
            self.encoder.unencoded,
        )
        self.images = ImageGate(spec.model.block_size, self.kv_cache, self.queue, self.encoder)
        self._grammars = GrammarGate()
        self._add_schedulers()
        self._drafting: DraftPolicy = AdaptiveDraftPolicy(spec.spec_tokens, spec.draft_head)
        self._saves_state = caches[0].prefix_caching and spec.snapshot_blocks > 0
        self._updates = UpdateLog()
        self._results = ResultProcessor(self.batch, self._updates, self._remove, self._defer)
        self._sharers = Sharers(self.batch.block_size, self._end, self._preempt)
        self._pooling = spec.model.pooling
        self._pooled = PooledRequests(
            spec, self.queue, self._updates, lambda: self.observer, self._release, self._remove
        )
        self._requests: dict[int, RequestState] = {}
        self._steps: deque[PlanBuilder] = deque()  # in flight
        self._arrivals = count()
        self._requeued_arrivals = count(-(1 << 62))  # before all others
        self._next_number = 0
        self._blocked_by = BlockedReason.NOTHING  # in the latest attempt at a plan
        self._handing_over = False

    def _new_kv_cache(self, settings: PlannerSettings, publishes: bool) -> KVCacheManager:
        return KVCacheManager(
            self.spec.of_attention_rank(),
            prefix_caching=settings.enable_prefix_caching,
            on_evict=self._evicted,
            publishes=publishes,
        )

    def _add_schedulers(self) -> None:
        """The parts that spend a plan's budget."""
        spec = self.spec
        self._preemptor = Preemptor(
            spec, self.batch, self.kv_cache, self.queue, self.loader, self._must_wait, self._preempt
        )
        self._prefill = PrefillScheduler(
            self.batch, self.queue, self.loader, self.encoder, self._must_wait, self._admit
        )
        self._decoding = DecodeScheduler(
            spec,
            self.batch,
            self.queue,
            self._preemptor,
            self._prefill,
            self.encoder,
            self._grammars,
        )

    # ---- What a driver calls ----

    def submit(self, choices: Sequence[Request], requeued: bool = False) -> None:
        """Queue the choices of one prompt. A full queue refuses them, or another key's.

        If they come from another replica they go first in their key, and nothing is refused.
        """
        if error := self._misfit(choices):
            self._turn_away(choices, End.FAILED, error)
            return
        if choices[0].adapter and not self.spec.max_loras:
            self._turn_away(choices, End.NO_ADAPTER, "this replica has no --enable-lora")
            return
        arrival = next(self._requeued_arrivals if requeued else self._arrivals)
        states = [RequestState(request, arrival, index) for index, request in enumerate(choices)]
        if choices[0].images:
            mark_inner_depths(states, self.spec.model)
        self._requests.update((state.request.id, state) for state in states)
        self._grammars.add(states)
        for state in states if choices[0].adapter else ():
            self.adapters.add(state)
        if refusal := self.queue.submit(states, limited=not requeued):
            for state in refusal.states:
                self._end(state, End.REFUSED, refusal.error)
        if states[0].request.id in self._requests:
            self.loader.add(states)

    def _misfit(self, choices: Sequence[Request]) -> str:
        """Why this replica could never run them, if it could not."""
        generates = not self._pooling
        longest = max(len(each.prompt) + generates * each.sampling.max_tokens for each in choices)
        if longest > (most := self.kv_cache.max_tokens):
            return f"the request needs {longest} tokens; this replica holds {most}"
        return image_misfit(choices[0], self.spec) if choices[0].images else ""

    def plan(self) -> Plan | None:
        """The next plan, or None if the window is full or nothing can run."""
        if not self.pacing.has_room():
            return None
        budget = self.spec.max_num_batched_tokens
        step = PlanBuilder(self._next_number, budget, self.spec.attention_ranks)
        if not self._requests or self._handing_over:
            # No later plan would tell the replica of the last rows and blocks. This one takes no
            # time, so it takes no room in the window.
            return self._send(step) if self._has_news else None
        self._schedule(step)
        if not step.has_entries:
            is_needed = self.loader.has_news or self._grammars.needs_plan(self.in_flight)
            is_needed = is_needed or (not self.in_flight and self._has_kv_news)
            return self._send(step) if is_needed else None
        only_decodes = not (step.chunks or self._pooling)
        context = self._decoding.lengthen(step, self.pacing) if only_decodes else 0
        self.pacing.planned(budget - step.budget, context, step.steps, bool(step.encoded_tokens))
        self.adapters.planned(step.steps)
        if self._saves_state:
            plan_saves(step, self._steps, self.batch)
        plan = self._send(step)
        if step.encoded_tokens:
            self.observer.encoded(step.encoded_tokens)
        self.observer.planned(plan, step.decodes, self._blocked_by)
        if self._pooling:
            self._pooled.planned(step)
        return plan

    def complete(self, result: StepResult) -> None:
        """Confirm the oldest plan in flight."""
        if not self._steps or self._steps[0].number != result.number:
            raise ValueError(f"result {result.number} is not for the oldest plan in flight")
        step = self._steps.popleft()
        self.kv_cache.plan_completed()
        self._grammars.finished(result.ready_matchers)
        self.adapters.completed(step.number)
        if not len(step.rows):
            return
        self.pacing.completed(result.device_seconds)
        if step.chunks:
            self.loader.rates.computed(step.most_tokens, result.device_seconds, step.encoded_tokens)
        self.queue.now += result.device_seconds
        # A request that has had a token has shown that the KV before it is sound.
        chunks = enumerate(step.chunks, step.decodes) if result.errors else ()
        failed = {each: result.errors[entry] for entry, each in chunks if entry in result.errors}
        sharers = self._sharers.recall(failed, [step, *self._steps]) if failed else []
        if self._pooling:
            self._pooled.confirm(step, result)
        else:
            self._confirm_tokens(step, result)
        for running in (*sharers, *failed):
            self.batch.kv_cache_of(running).spoil(running.blocks)
            self.encoder.spoil(step, running)

    def adapter_fetched(self, fetch: AdapterLoad, error: str = "") -> None:
        """The replica's answer to one of `adapters.take_fetches()`."""
        for state in self.adapters.fetched(fetch, found=not error):
            self._end(state, End.NO_ADAPTER, error)

    def image_prepared(self, digest: bytes, reply: ImageReply) -> None:
        """The replica's answer to one of `images.take_tasks()`. Plan again after it."""
        for state, error in self.images.prepared(digest, reply):
            self._end(state, End.REFUSED if reply.busy else End.FAILED, error)

    def adopt(self, inventory: Sequence[KVEntries], more: bool = False) -> str:
        """Before the first plan: take over the cache that the replica has, by attention rank.

        With `more`, another part must follow. If a part cannot be true, it returns why and takes
        no more, and the replica is told to forget everything.
        """
        assert not self._next_number
        ranks = self.batch.attention_ranks
        self._inventories = self._inventories or [each.kv_cache.start_inventory() for each in ranks]
        try:
            if len(inventory) != len(ranks):
                raise ValueError(f"it has {len(inventory)} of {len(ranks)} attention ranks")
            for each, part in zip(self._inventories, inventory, strict=True):
                each.add(part)
        except ValueError as error:
            for each in self._inventories:
                each.refuse()
            return str(error)
        for each in () if more else self._inventories:
            each.accept()
        return ""

    def take_kv_queries(self) -> list[KVQuery]:
        """To send to the replica, after every round of calls to `plan`."""
        return self.loader.take_queries()

    def take_kv_report(self, report: KVReport) -> None:
        """Plan again after it, since it may let a request start or load."""
        self.loader.take_report(report)

    def prefill_ended(self, request_id: int) -> None:
        """The replica that computes this request's prompt has finished with it, or has failed."""
        if state := self._requests.get(request_id):
            self.loader.prefill_ended(state)

    def take_updates(self) -> UpdateBatch:
        return self._updates.take()

    def abort(self, request_id: int) -> None:
        """Forget a request, if it is still here. It gets no further update."""
        if state := self._requests.get(request_id):
            self._remove(state)

    def withdraw(self, request_id: int) -> None:
        """Give a request back, if it is still waiting."""
        if (state := self._requests.get(request_id)) and self._waits(state):
            self._end(state, End.WITHDRAWN)

    def evict_all(self, *, end_running: End | None) -> None:
        """Send the waiting requests elsewhere, and the running ones too if given an end."""
        for state in list(self._requests.values()):
            if end := End.MOVED if self._waits(state) else end_running:
                self._end(state, end)

    def hand_over(self) -> None:
        """Compute no more. The plans that follow only name the running requests' full blocks."""
        if self._handing_over:
            return
        self._handing_over = True
        for running in self.batch.running:
            self.batch.kv_cache_of(running).cache_again(running.blocks)

    @property
    def has_handed_over(self) -> bool:
        """Whether the replica has run the last of those plans, and so can give peers that KV."""
        return self._handing_over and not self._steps and not self._has_kv_news

    @property
    def idle(self) -> bool:
        return not (self._requests or self._steps or self._has_news) and self.loader.idle

    @property
    def _has_news(self) -> bool:
        return bool(self.batch.released_rows) or self._grammars.has_news or self._has_kv_news

    @property
    def _has_kv_news(self) -> bool:
        return self.loader.has_news or any(journal.has_news for journal in self._journals)

    @property
    def in_flight(self) -> int:
        return len(self._steps)

    @property
    def num_running(self) -> int:
        return len(self.batch.running) + len(self._pooled.finishing)

    def _waits(self, state: RequestState) -> bool:
        return not state.running and state not in self._pooled.finishing

    def load(self) -> Load:
        unplanned = sum(running.prefill_left for running in self.batch.prefilling)
        free = [each.kv_cache.free_blocks for each in self.batch.attention_ranks]
        loading, loading_tokens = self.loader.loading()
        return Load(
            replica_id=self.spec.id,
            running=self.num_running,
            waiting=len(self.queue),
            prefill_tokens=max(0, self.queue.tokens - loading_tokens) + unplanned,
            free_blocks=sum(free),
            most_free_blocks=max(free) if len(free) > 1 else None,
            blocked_by=self._blocked_by.name.lower() if self.queue and self._blocked_by else "",
            next_tenant=self.queue.first_key().tenant if self.queue.num_candidates else "",
            adapters_in_slots=self.adapters.digests,
            free_adapter_slots=self.adapters.free_slots,
            loading=loading,
            kv_rates=self.loader.rates.report() if self.spec.kv else None,
        )

    # ---- One plan ----

    def _schedule(self, step: PlanBuilder) -> None:
        """Spend the budget. It looks again if an empty attempt has changed something."""
        if self._pooling and self._pooling.whole_prompts:
            self._blocked_by = self._pooled.pack(step)
            return
        while True:
            self.adapters.assign()
            self.loader.begin_plan()
            self.encoder.begin_plan()
            self.images.held_back = BlockedReason.NOTHING
            picks = self._preemptor.pick() if self.queue.num_candidates else {}
            self._decoding.schedule(step, picks, self._steps, self._drafting)
            self._blocked_by = self._prefill.schedule(step, picks)
            has_changed = self.adapters.park_refused() or self.loader.released or self.encoder.turn
            if not has_changed or step.decodes or step.chunks:
                break
        if self.loader.held_back and not self._blocked_by:
            self._blocked_by = BlockedReason.KV_LOAD
        if self.queue.num_parked and not self._blocked_by:
            self._blocked_by = BlockedReason.ADAPTER_SLOT
        self._blocked_by = self._blocked_by or self.images.held_back

    # ---- Prompts ----

    def _must_wait(self, state: RequestState) -> bool:
        """For its adapter, grammar, KV or images, or a prefix that another computes."""
        if state.request.adapter and not self.adapters.is_ready(state):
            return True
        if not self._grammars.is_ready(state) or self.loader.must_wait(state):
            return True
        if self.kv_cache.should_wait(state):
            return True
        return bool(state.request.images) and self.images.must_wait(state)

    def _admit(
        self, step: PlanBuilder, state: RequestState, placement: Placement
    ) -> RunningRequest:
        loaded = self.loader.admit(state, placement)
        running, found = self.batch.add(state, placement, step.number)
        self.queue.start(running, self.kv_cache.reusable_hashes(state))
        slot = self.adapters.pin(running, step) if state.request.adapter else None
        step.admit(running, *self._grammars.admit(state), slot)
        step.add_blocks(running, found)
        if state.request.images:
            self.images.remove(state)
            self.encoder.admit(running)
        if (ids := self.batch.kv_cache_of(running).state_to_restore(running.blocks)) is not None:
            step.restores.append(StateCopy(row=running.row, block_ids=ids))
        cached = running.num_scheduled_tokens
        self.observer.admitted(state, cached)
        update = Update(state.request.id, len(state.output), cached_tokens=cached)
        if loaded:
            self.observer.kv_reused(loaded)
            update.transferred_tokens = loaded.get(Tier.PEER, 0)
            update.restored_tokens = sum(loaded.values()) - update.transferred_tokens
        self._updates.add(update)
        return running

    def _send(self, step: PlanBuilder) -> Plan:
        self._steps.append(step)
        self._next_number += 1
        self.kv_cache.plan_made()
        for attention_rank, journal in enumerate(self._journals):
            loads, cancelled = self.loader.take_changes(attention_rank)
            if journal.has_news or loads or cancelled:
                step.kv_changes.append(journal.take(attention_rank, loads, cancelled))
        self.encoder.finish_plan(step)
        return step.build(self.batch.take_released_rows(), *self._grammars.take_news())

    def _evicted(self, entries: list[CacheEntry]) -> None:
        self.loader.note_eviction(entries)
        self.observer.evicted(entries)

    # ---- One result ----

    def _confirm_tokens(self, step: PlanBuilder, result: StepResult) -> None:
        # A request that has since ended or been preempted drops out. Its seed redraws the tokens.
        live = self.batch.table.admitted_in[step.rows] <= step.number
        self.queue.charge_output(step.rows, result, live)
        if self.spec.spec_tokens:
            ids = zip(self.batch.table.request_ids[step.rows].tolist(), live.tolist(), strict=True)
            self._drafting.observe([id_ if on else None for id_, on in ids], step.plan, result)
            self._results.return_rejected_drafts(step, result, live)
        self._results.confirm(step, result, live)

    # ---- Requests that leave the batch ----

    def _preempt(self, running: RunningRequest) -> None:
        """Take a request's blocks. It will recompute whatever the cache has lost by then."""
        state = running.state
        self._vacate(running)
        state.preempted = True
        had = state.num_tokens - running.prefill_left
        state.computed_before = max(state.computed_before, had)
        self.queue.put_back(running)
        self.loader.add([state])
        self.observer.preempted(state)
        self._updates.add(Update(state.request.id, len(state.output), preempted=True))

    def _defer(self, running: RunningRequest) -> None:
        """Its masks are too slow for a step. It returns with its masks made ahead."""
        self._grammars.defer(running.state)
        self._preempt(running)

    def _vacate(self, running: RunningRequest) -> None:
        self.batch.remove(running)
        if running.state.request.adapter:
            self.adapters.unpin(running)
        if running.state.request.images:
            self.encoder.remove(running.state)

    def _turn_away(self, choices: Sequence[Request], end: End, error: str) -> None:
        for each in choices:
            self._updates.add(Update(each.id, len(each.output), end=end, error=error))

    def _end(self, state: RequestState, end: End, error: str = "") -> None:
        self._remove(state)  # first, which brings its output up to date
        self._updates.add(Update(state.request.id, len(state.output), end=end, error=error))

    def _remove(self, state: RequestState) -> None:
        del self._requests[state.request.id]
        if state in self._pooled.finishing:
            self._pooled.finishing.remove(state)
        else:
            self._release(state)

    def _release(self, state: RequestState) -> None:
        """Take all that it has of the queue and the batch."""
        self._pooled.forget(state)
        self._drafting.forget(state.request.id)
        self._grammars.remove(state)
        self.loader.remove(state)
        if running := state.running:
            self._vacate(running)
        if state.request.adapter:
            self.adapters.remove(state)
        if state.request.images:
            self.images.remove(state)
            self.encoder.remove(state)
        self.queue.remove(state, running)
