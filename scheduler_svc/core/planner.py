"""The planner: requests and results go in, plans and updates come out.

There is no prefill phase and no decode phase. Every step has one budget of tokens, and hands it
out first to the requests that are decoding, then to prompts under way, then to new ones.
Continuous batching, chunked prefill, prefix hits and recompute all follow from that.

It has no I/O, clock or thread. The gRPC service, `LLM` and the tests all drive this one class.
"""

from collections import deque
from collections.abc import Sequence
from itertools import count

from octavo_core.protocol.plan import Plan, StepResult
from octavo_core.protocol.replica import Load, ReplicaSpec
from octavo_core.protocol.request import End, Request, Update
from octavo_core.protocol.step_stats import BlockedReason
from octavo_core.settings.scheduler import PlannerSettings
from scheduler_svc.core.kv_cache.manager import KVCacheManager
from scheduler_svc.core.kv_cache.prefix_cache import Hit
from scheduler_svc.core.observer import PlannerObserver
from scheduler_svc.core.plan_builder import PlanBuilder
from scheduler_svc.core.queues.policies import make_queue
from scheduler_svc.core.request_state import RequestState, RunningRequest
from scheduler_svc.core.running_batch import RunningBatch
from scheduler_svc.core.speculation.adaptive import AdaptiveDraftPolicy
from scheduler_svc.core.speculation.policy import DraftPolicy


class Planner:
    def __init__(self, spec: ReplicaSpec, settings: PlannerSettings) -> None:
        self.spec = spec
        self.observer = PlannerObserver()
        self.kv_cache = KVCacheManager(
            spec,
            prefix_caching=settings.enable_prefix_caching,
            on_evict=lambda group, block_hash: self.observer.evicted(group, block_hash),
        )
        self.queue = make_queue(settings)
        self.batch = RunningBatch(spec.max_num_seqs, self.kv_cache, self.queue.rank)
        self._drafting: DraftPolicy = AdaptiveDraftPolicy(spec.spec_tokens)
        # A pipeline needs a plan in every stage and one on the way.
        self._window = max(settings.plan_window, spec.pp_size + 1 if spec.pp_size > 1 else 1)
        self._requests: dict[int, RequestState] = {}
        self._steps: deque[PlanBuilder] = deque()  # in flight
        self._updates: list[Update] = []
        self._arrivals = count()
        self._numbers = count()

    # ---- What a driver calls ----

    def submit(self, choices: Sequence[Request]) -> None:
        """Queue the choices of one prompt. A full queue refuses them, or another key's."""
        longest = max(len(request.prompt) + request.sampling.max_tokens for request in choices)
        if longest > (most := self.kv_cache.max_tokens):
            error = f"the request needs {longest} tokens; this replica holds {most}"
            self._updates += [
                Update(each.id, len(each.output), end=End.FAILED, error=error) for each in choices
            ]
            return
        arrival = next(self._arrivals)
        states = [RequestState(request, arrival, index) for index, request in enumerate(choices)]
        self._requests.update((state.request.id, state) for state in states)
        if refusal := self.queue.submit(states):
            for state in refusal.states:
                self._end(state, End.REFUSED, refusal.reason)

    def plan(self) -> Plan | None:
        """The next plan, or None if the window is full or nothing can run."""
        # A plan that only releases rows takes no time, so it takes no room in the window.
        if sum(bool(step.scheduled) for step in self._steps) >= self._window:
            return None
        step = PlanBuilder(self.spec.max_num_batched_tokens)
        if not self._requests:  # no later plan would tell the replica of the last rows
            return self._send(step) if self.batch.released_rows else None
        self._preempt_outranked()
        self._schedule_decodes(step)
        decodes = len(step.scheduled)
        # No prompt gets more than half of the budget until every other has had its turn.
        share = max(1, step.budget // 2)
        self._schedule_prefills(step, share)
        blocked_by = self._admit_waiting(step, share)
        self._schedule_prefills(step, step.budget)
        if not step.scheduled:
            return None
        plan = self._send(step)
        self.queue.charge(step.scheduled, plan)
        self.observer.planned(plan, decodes, blocked_by)
        return plan

    def complete(self, result: StepResult) -> None:
        """Confirm the oldest plan in flight."""
        if not self._steps or self._steps[0].plan.number != result.number:
            raise ValueError(f"result {result.number} is not for the oldest plan in flight")
        step = self._steps.popleft()
        self.kv_cache.plan_completed()
        if self.spec.spec_tokens and step.scheduled:
            ids = [s.state.request.id if s.state.running is s else None for s in step.scheduled]
            self._drafting.observe(ids, step.plan, result)
        self._confirm_entries(step, result)

    def take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates

    def abort(self, request_id: int) -> None:
        """Forget a request, if it is still here. It gets no further update."""
        if state := self._requests.get(request_id):
            self._remove(state)

    def evict_all(self, *, end_running: End | None) -> None:
        """Send the waiting requests elsewhere, and the running ones too if given an end."""
        for state in list(self._requests.values()):
            if end := end_running if state.running else End.MOVED:
                self._end(state, end)

    @property
    def idle(self) -> bool:
        return not self._requests and not self._steps and not self.batch.released_rows

    @property
    def in_flight(self) -> int:
        return len(self._steps)

    def load(self) -> Load:
        running = self.batch.running
        return Load(
            replica_id=self.spec.id,
            running=len(running),
            waiting=len(self.queue),
            prefill_tokens=self.queue.tokens + sum(each.prefill_left for each in running),
            free_blocks=self.kv_cache.free_blocks,
        )

    # ---- Decoding requests ----

    def _schedule_decodes(self, step: PlanBuilder) -> None:
        decoders = self._decoders()[: step.budget]
        spare = step.budget - len(decoders)
        if len(decoders) < len(self._requests):
            spare //= 2  # drafts may be rejected, so they never take all that prompts could use
        for running, drafts in zip(decoders, self._drafts_wanted(decoders), strict=True):
            if running.state.running is not running:
                continue  # preempted just now
            if running.num_scheduled_tokens + drafts >= running.blocks.num_slots:
                if not (room := self._make_room(step, running)):
                    continue
                drafts = min(drafts, room - 1)
                end = running.num_scheduled_tokens + 1 + drafts
                step.add_blocks(running, self.kv_cache.allocate(running.blocks, end))
            if drafts:
                drafts = min(drafts, spare)
                spare -= drafts
            step.add(running, 1, drafts)

    def _decoders(self) -> list[RunningRequest]:
        decoders = [
            running
            for running in self.batch.running
            if not running.prefill_left and running.remaining_tokens > 0
        ]
        if self.spec.pp_size == 1:
            return decoders
        # A token must leave the last stage before it can enter the first. So each plan takes a
        # share of the requests, from among those that are in no other.
        share = -(-len(decoders) // (self.spec.pp_size + 1))
        return [running for running in decoders if not running.in_flight][:share]

    def _drafts_wanted(self, decoders: Sequence[RunningRequest]) -> list[int]:
        if not self.spec.spec_tokens or not decoders:
            return [0] * len(decoders)
        wanted = zip(decoders, self._drafting.choose(decoders), strict=True)
        return [min(drafts, running.remaining_tokens - 1) for running, drafts in wanted]

    def _make_room(self, step: PlanBuilder, running: RunningRequest) -> int:
        """Preempt until a request's next token fits, and return how many do. 0 means wait."""
        while (room := self.kv_cache.capacity(running.blocks) - running.num_scheduled_tokens) <= 0:
            # One that has an entry in this plan needs its blocks until the plan is made.
            others = [each for each in self.batch.running if each not in step.scheduled]
            if (victim := self.queue.victim(others)) is running:
                return 0
            self._preempt(victim)
        return room

    # ---- Prompts ----

    def _schedule_prefills(self, step: PlanBuilder, share: int) -> None:
        for running in self.batch.running:
            if running.prefill_left and step.budget:
                self._schedule_chunk(step, running, share)

    def _schedule_chunk(self, step: PlanBuilder, running: RunningRequest, share: int) -> None:
        tokens = min(running.prefill_left, share, step.budget)
        running.prefill_left -= tokens
        step.add(running, tokens)
        end = running.num_scheduled_tokens
        step.add_blocks(running, self.kv_cache.allocate(running.blocks, end))
        self.kv_cache.commit_prefill(running.blocks, end)

    def _admit_waiting(self, step: PlanBuilder, share: int) -> BlockedReason:
        """Admit waiting requests in order, and say what stopped the next one."""
        for state in self.queue.candidates():
            if step.is_full:
                break
            if self.batch.is_full:
                return BlockedReason.SEQUENCE_CAP
            if not step.budget:
                return BlockedReason.TOKEN_BUDGET
            if self.kv_cache.should_wait(state):
                continue
            if not self.batch.fits(state, hit := self.kv_cache.lookup(state)):
                return BlockedReason.FREE_BLOCKS  # if overtaken, a long prompt might wait for ever
            self._schedule_chunk(step, self._admit(step, state, hit), share)
        return BlockedReason.NOTHING

    def _admit(self, step: PlanBuilder, state: RequestState, hit: Hit) -> RunningRequest:
        self.queue.remove(state)
        running, found = self.batch.add(state, hit)
        step.admit(running)
        step.add_blocks(running, found)
        cached = running.num_scheduled_tokens
        self.observer.admitted(state, cached)
        self._updates.append(Update(state.request.id, len(state.output), cached_tokens=cached))
        return running

    def _preempt_outranked(self) -> None:
        """Make room for the first waiting request, as far as the policy lets it preempt."""
        while (first := next(self.queue.candidates(), None)) and (
            victim := self.queue.outranked(first, self.batch.running)
        ):
            kv_cache = self.kv_cache
            if kv_cache.should_wait(first) or self.batch.fits(first, kv_cache.lookup(first)):
                return
            self._preempt(victim)

    # ---- Plans out, results in ----

    def _send(self, step: PlanBuilder) -> Plan:
        self._steps.append(step)
        self.kv_cache.plan_made()
        return step.build(next(self._numbers), self.batch.take_released_rows())

    def _confirm_entries(self, step: PlanBuilder, result: StepResult) -> None:
        tokens, stop = result.token_ids.tolist(), 0
        counts, all_drafts = result.counts.tolist(), step.plan.drafts.tolist()
        for entry, (running, sampled, drafts) in enumerate(
            zip(step.scheduled, counts, all_drafts, strict=True)
        ):
            stop += sampled
            state = running.state
            if state.running is not running:
                continue  # it ended or was preempted meanwhile; its seed will redraw these tokens
            running.in_flight -= 1
            if entry in result.prompt_logprobs and state.wants_prompt_logprobs:
                running.prompt_logprobs.append(result.prompt_logprobs[entry])
            if entry in result.errors:
                self._end(state, End.FAILED, result.errors[entry])
            elif sampled:
                update = running.confirm(tokens[stop - sampled : stop], drafts, result, entry)
                self._updates.append(update)
                self.kv_cache.commit_output(running.blocks, state)
                if update.end:
                    self._remove(state)

    # ---- Requests that leave the batch ----

    def _preempt(self, running: RunningRequest) -> None:
        """Take a request's blocks. It will recompute whatever the cache has lost by then."""
        state = running.state
        self.batch.remove(running)
        state.preempted = True
        self.queue.put_back(state)
        self.observer.preempted(state)
        self._updates.append(Update(state.request.id, len(state.output), preempted=True))

    def _end(self, state: RequestState, end: End, error: str = "") -> None:
        self._updates.append(Update(state.request.id, len(state.output), end=end, error=error))
        self._remove(state)

    def _remove(self, state: RequestState) -> None:
        del self._requests[state.request.id]
        self._drafting.forget(state.request.id)
        if state.running:
            self.batch.remove(state.running)
        else:
            self.queue.remove(state)
