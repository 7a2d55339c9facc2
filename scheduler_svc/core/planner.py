"""The planner: requests and results go in, plans and updates come out.

There is no prefill phase and no decode phase. Every step has one budget of tokens, and hands it
out first to the requests that are decoding, then to prompts under way, then to new ones.
Continuous batching, chunked prefill, prefix hits and recompute all follow from that.

It has no I/O, clock or thread. The gRPC service, `LLM` and the tests all drive this one class.
"""

from bisect import insort
from collections import deque
from collections.abc import Sequence
from itertools import count

from octavo_core.protocol.plan import Plan, StepResult
from octavo_core.protocol.replica import Load, ReplicaSpec
from octavo_core.protocol.request import End, Logprobs, Request, Update
from octavo_core.protocol.step_stats import BlockedReason
from octavo_core.settings.scheduler import PlannerSettings
from scheduler_svc.core.kv_cache.manager import KVCacheManager
from scheduler_svc.core.kv_cache.prefix_cache import Hit
from scheduler_svc.core.observer import PlannerObserver
from scheduler_svc.core.plan_builder import PlanBuilder
from scheduler_svc.core.request_queue import WaitingQueue
from scheduler_svc.core.request_state import RequestState, RunningRequest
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
        self._settings = settings
        # A pipeline needs a plan in every stage and one on the way.
        self._window = max(settings.plan_window, spec.pp_size + 1 if spec.pp_size > 1 else 1)
        self._drafting: DraftPolicy = AdaptiveDraftPolicy(spec.spec_tokens)
        self._requests: dict[int, RequestState] = {}
        self._waiting = WaitingQueue(settings.max_queued_requests, settings.max_queued_tokens)
        self._running: list[RunningRequest] = []  # sorted like the queue
        self._free_rows = list(reversed(range(spec.max_num_seqs)))
        self._released_rows: list[int] = []  # of which the replica has not been told
        self._steps: deque[PlanBuilder] = deque()
        self._updates: list[Update] = []
        self._arrivals = count()
        self._numbers = count()

    # ---- Requests come and go ----

    def submit(self, choices: Sequence[Request]) -> None:
        """Queue the choices of one prompt, or refuse them all by an update each."""
        if refusal := self._refusal(choices):
            end, error = refusal
            self._updates += [Update(r.id, len(r.output), end=end, error=error) for r in choices]
            return
        by_priority = self._settings.scheduling_policy == "priority"
        for request in choices:
            order = (request.priority if by_priority else 0, next(self._arrivals))
            self._requests[request.id] = state = RequestState(request, order)
            self._waiting.add(state)

    def abort(self, request_id: int) -> None:
        """Forget a request, if it is still here. It gets no further update."""
        if state := self._requests.get(request_id):
            self._remove(state)

    def evict_all(self, *, end_running: End | None) -> None:
        """Send the waiting requests elsewhere, and the running ones too if given an end."""
        for state in list(self._requests.values()):
            if end := end_running if state.running else End.MOVED:
                self._updates.append(Update(state.request.id, len(state.output), end=end))
                self._remove(state)

    def take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates

    @property
    def idle(self) -> bool:
        return not self._requests and not self._steps

    @property
    def in_flight(self) -> int:
        return len(self._steps)

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def waiting_tokens(self) -> int:
        return self._waiting.tokens

    def load(self) -> Load:
        return Load(
            replica_id=self.spec.id,
            running=len(self._running),
            waiting=len(self._waiting),
            prefill_tokens=self._waiting.tokens + sum(s.prefill_left for s in self._running),
            free_blocks=self.kv_cache.free_blocks,
        )

    def _refusal(self, choices: Sequence[Request]) -> tuple[End, str] | None:
        longest = max(len(request.prompt) + request.sampling.max_tokens for request in choices)
        if longest > (most := self.kv_cache.max_tokens):
            return End.FAILED, f"the request needs {longest} tokens; this replica holds {most}"
        if reason := self._waiting.refusal(choices):
            return End.REFUSED, reason
        return None

    def _remove(self, state: RequestState) -> None:
        del self._requests[state.request.id]
        self._drafting.forget(state.request.id)
        if state.running:
            self._free_request(state.running)
        else:
            self._waiting.remove(state)

    def _free_request(self, running: RunningRequest) -> None:
        # Plans in flight may still write to the row and the blocks. They run before any plan
        # that reuses them, so both are free at once.
        self._running.remove(running)
        self._free_rows.append(running.row)
        self._released_rows.append(running.row)
        self.kv_cache.free(running.blocks)
        running.state.running = None

    def _preempt(self, running: RunningRequest) -> None:
        """Take a request's blocks. It will recompute whatever the cache has lost by then."""
        self._free_request(running)
        state = running.state
        state.preempted = True
        self.observer.preempted(state)
        self._waiting.add(state)
        self._updates.append(Update(state.request.id, len(state.output), preempted=True))

    # ---- Plans go out ----

    def plan(self) -> Plan | None:
        """The next plan, or None if the window is full or nothing can run."""
        # A plan that only releases rows takes no time, so it takes no room in the window.
        if sum(bool(step.scheduled) for step in self._steps) >= self._window:
            return None
        step = PlanBuilder(self.spec.max_num_batched_tokens)
        self._preempt_for_priority()
        self._advance_decodes(step)
        decodes = len(step.scheduled)
        # No prompt gets more than half of the budget until every other has had its turn.
        share = max(1, step.budget // 2)
        self._advance_prefills(step, share)
        blocked_by = self._admit_waiting(step, share)
        self._advance_prefills(step, step.budget)
        if not step.scheduled:
            return None
        plan = self._send(step)
        self.observer.planned(plan, decodes, blocked_by)
        return plan

    def _send(self, step: PlanBuilder) -> Plan:
        self._steps.append(step)
        self.kv_cache.plan_made()
        released, self._released_rows = self._released_rows, []
        return step.build(next(self._numbers), released)

    def _preempt_for_priority(self) -> None:
        """Preempt for the first waiting request while it outranks the last running one."""
        while self._waiting and self._running:
            first, last = self._waiting[0], self._running[-1]
            if first.order[0] >= last.state.order[0]:
                return
            if self.kv_cache.should_wait(first) or self._fits(first, self.kv_cache.lookup(first)):
                return
            self._preempt(last)

    def _advance_decodes(self, step: PlanBuilder) -> None:
        decoders = self._decoders()[: step.budget]
        spare = step.budget - len(decoders)
        if len(decoders) < len(self._requests):
            spare //= 2  # drafts may be rejected, so they never take all that prompts could use
        for running, drafts in zip(decoders, self._drafts_wanted(decoders), strict=True):
            if running.state.running is not running:
                return  # preempted just now, like all that follow it
            if running.num_scheduled_tokens + drafts >= running.blocks.num_slots:
                if not (room := self._make_room(running)):
                    continue
                drafts = min(drafts, room - 1)
                end = running.num_scheduled_tokens + 1 + drafts
                step.add_blocks(running, self.kv_cache.allocate(running.blocks, end))
            drafts = min(drafts, spare)
            spare -= drafts
            step.add(running, 1, drafts)

    def _decoders(self) -> list[RunningRequest]:
        scheduled = [
            running
            for running in self._running
            if not running.prefill_left and running.remaining_tokens > 0
        ]
        if self.spec.pp_size == 1:
            return scheduled
        # A token must leave the last stage before it can enter the first. So each plan takes a
        # share of the requests, from among those that are in no other.
        share = -(-len(scheduled) // (self.spec.pp_size + 1))
        return [running for running in scheduled if not running.in_flight][:share]

    def _drafts_wanted(self, scheduled: Sequence[RunningRequest]) -> list[int]:
        if not self.spec.spec_tokens or not scheduled:
            return [0] * len(scheduled)
        wanted = self._drafting.choose(scheduled)
        return [
            min(drafts, running.remaining_tokens - 1)
            for running, drafts in zip(scheduled, wanted, strict=True)
        ]

    def _make_room(self, running: RunningRequest) -> int:
        """Preempt from the back until a request's next token fits. Returns how many tokens do."""
        while (room := self.kv_cache.capacity(running.blocks) - running.num_scheduled_tokens) <= 0:
            if self._running[-1] is running:
                return 0  # the last one just waits
            self._preempt(self._running[-1])
        return room

    def _advance_prefills(self, step: PlanBuilder, share: int) -> None:
        for running in self._running:
            if running.prefill_left and step.budget:
                self._schedule_prefill(step, running, share)

    def _schedule_prefill(self, step: PlanBuilder, running: RunningRequest, share: int) -> None:
        tokens = min(running.prefill_left, share, step.budget)
        running.prefill_left -= tokens
        step.add(running, tokens)
        end = running.num_scheduled_tokens
        step.add_blocks(running, self.kv_cache.allocate(running.blocks, end))
        self.kv_cache.commit_prefill(running.blocks, end)

    def _admit_waiting(self, step: PlanBuilder, share: int) -> BlockedReason:
        """Admit waiting requests in order, and say what stopped the next one."""
        passed = 0
        while passed < len(self._waiting) and not step.is_full:
            state = self._waiting[passed]
            if not self._free_rows:
                return BlockedReason.SEQUENCE_CAP
            if not step.budget:
                return BlockedReason.TOKEN_BUDGET
            if self.kv_cache.should_wait(state):
                passed += 1
            elif self._fits(state, hit := self.kv_cache.lookup(state)):
                self._schedule_prefill(step, self._start(step, state, hit), share)
            else:  # were it overtaken, a long prompt might wait for ever
                return BlockedReason.FREE_BLOCKS
        return BlockedReason.NOTHING

    def _fits(self, state: RequestState, hit: Hit) -> bool:
        return bool(self._free_rows) and self.kv_cache.can_admit(state, hit, len(self._running))

    def _start(self, step: PlanBuilder, state: RequestState, hit: Hit) -> RunningRequest:
        blocks, found = self.kv_cache.admit(state, hit)
        cached = blocks.num_slots
        running = RunningRequest(
            state, self._free_rows.pop(), blocks, cached, state.num_tokens - cached
        )
        state.running = running
        self._waiting.remove(state)
        insort(self._running, running, key=lambda each: each.state.order)
        step.admit(running)
        step.add_blocks(running, found)
        self.observer.admitted(state, cached)
        self._updates.append(Update(state.request.id, len(state.output), cached_tokens=cached))
        return running

    # ---- Results come back ----

    def complete(self, result: StepResult) -> None:
        """Confirm the oldest plan in flight."""
        if not self._steps or self._steps[0].plan.number != result.number:
            raise ValueError(f"result {result.number} is not for the oldest plan in flight")
        step = self._steps.popleft()
        self.kv_cache.plan_completed()
        if self.spec.spec_tokens and step.scheduled:
            ids = [s.state.request.id if s.state.running is s else None for s in step.scheduled]
            self._drafting.observe(ids, step.plan, result)
        tokens, stop = result.token_ids.tolist(), 0
        entries = zip(
            step.scheduled, result.counts.tolist(), step.plan.drafts.tolist(), strict=True
        )
        for entry, (running, sampled, drafts) in enumerate(entries):
            stop += sampled
            if running.state.running is not running:
                continue  # it ended or was preempted meanwhile; its seed will redraw these tokens
            running.in_flight -= 1
            if entry in result.prompt_logprobs and running.state.wants_prompt_logprobs:
                running.prompt_logprobs.append(result.prompt_logprobs[entry])
            if entry in result.errors:
                self._fail(running.state, result.errors[entry])
            elif sampled:
                running.num_scheduled_tokens -= 1 + drafts - sampled
                self._confirm(running, tokens[stop - sampled : stop], result, entry)

    def _confirm(
        self, running: RunningRequest, sampled: list[int], result: StepResult, entry: int
    ) -> None:
        state = running.state
        offset = len(state.output)
        kept, end = state.append(sampled)
        update = Update(state.request.id, offset, kept, end=end)
        if self.spec.spec_tokens:
            update.drafted = int(result.drafted[entry])
        if entry in result.logprobs:
            update.logprobs = result.logprobs[entry].head(len(kept))
        if running.prompt_logprobs:
            update.prompt_logprobs, running.prompt_logprobs = (
                Logprobs.join(running.prompt_logprobs),
                [],
            )
        self._updates.append(update)
        self.kv_cache.commit_output(running.blocks, state)
        if end:
            self._remove(state)

    def _fail(self, state: RequestState, error: str) -> None:
        offset = len(state.output)
        self._updates.append(Update(state.request.id, offset, end=End.FAILED, error=error))
        self._remove(state)
