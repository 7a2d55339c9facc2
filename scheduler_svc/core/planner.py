"""The planner: requests and results go in, plans and updates come out.

There is no prefill phase and no decode phase. Every step has one budget of tokens, and hands it
out first to the requests that are decoding, then to prompts under way, then to new ones.
Continuous batching, chunked prefill, prefix hits and recompute all follow from that.

It has no I/O, clock or thread. The gRPC service, `LLM` and the tests all drive this one class.
"""

from bisect import insort
from collections import deque
from collections.abc import Sequence
from itertools import count, takewhile

from octavo_core.protocol.plan import Plan, StepResult
from octavo_core.protocol.replica import Load, ReplicaSpec
from octavo_core.protocol.request import End, Logprobs, Request, Update
from octavo_core.protocol.step_stats import BlockedReason
from octavo_core.settings.scheduler import PlannerSettings
from scheduler_svc.core.block_pool import BlockPool
from scheduler_svc.core.plan_builder import PlanBuilder, SchedulerStats
from scheduler_svc.core.request_queue import WaitingQueue
from scheduler_svc.core.request_state import RequestState, RunningRequest
from scheduler_svc.core.spec_policy import DraftPolicy


class Planner:
    def __init__(self, spec: ReplicaSpec, settings: PlannerSettings) -> None:
        self.spec = spec
        self.block_pool = BlockPool(spec.num_blocks, spec.model.block_size)
        self._settings = settings
        # A pipeline needs a plan in every stage and one on the way.
        self._window = max(settings.plan_window, spec.pp_size + 1 if spec.pp_size > 1 else 1)
        self._drafting = DraftPolicy(spec.spec_tokens)
        self._requests: dict[int, RequestState] = {}
        self._waiting = WaitingQueue(settings.max_queued_requests, settings.max_queued_tokens)
        self._running: list[RunningRequest] = []  # sorted like the queue
        self._free_rows = list(reversed(range(spec.max_num_seqs)))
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

    def load(self) -> Load:
        return Load(
            replica_id=self.spec.id,
            running=len(self._running),
            waiting=len(self._waiting),
            prefill_tokens=self._waiting.tokens + sum(s.prefill_left for s in self._running),
            free_blocks=self.block_pool.free_blocks,
        )

    def _refusal(self, choices: Sequence[Request]) -> tuple[End, str] | None:
        longest = max(len(request.prompt) + request.sampling.max_tokens for request in choices)
        pool = self.block_pool.num_blocks * self.block_pool.block_size
        if longest > (most := min(self.spec.model.max_model_len, pool + 1)):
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
        self.block_pool.free(running.blocks)
        running.state.running = None

    def _preempt(self, step: PlanBuilder, running: RunningRequest) -> None:
        """Take a request's blocks. It will recompute whatever the cache has lost by then."""
        self._free_request(running)
        state = running.state
        state.preempted = True
        step.preemptions += 1
        self._waiting.add(state)
        self._updates.append(Update(state.request.id, len(state.output), preempted=True))

    # ---- Plans go out ----

    def plan(self) -> Plan | None:
        """The next plan, or None if the window is full or nothing can run."""
        if len(self._steps) >= self._window:
            return None
        step = PlanBuilder(self.spec.max_num_batched_tokens)
        self._preempt_for_priority(step)
        self._advance_decodes(step)
        step.decodes = len(step.scheduled)
        # No prompt gets more than half of the budget until every other has had its turn.
        share = max(1, step.budget // 2)
        self._advance_prefills(step, share)
        held_by = self._admit_waiting(step, share)
        self._advance_prefills(step, step.budget)
        if not step.scheduled:
            return None
        self._steps.append(step)
        requests = len(self._running), len(self._waiting)
        blocks = self.block_pool.held_blocks, self.block_pool.blocks_for(self._waiting.tokens)
        return step.build(next(self._numbers), SchedulerStats(*requests, *blocks, held_by))

    def _preempt_for_priority(self, step: PlanBuilder) -> None:
        """Preempt for the first waiting request while it outranks the last running one."""
        while self._waiting and self._running:
            first, last = self._waiting[0], self._running[-1]
            if first.order[0] >= last.state.order[0]:
                return
            if self._waits_for_shared_prefix(first) or self._fits(first, self._hit(first)):
                return
            self._preempt(step, last)

    def _advance_decodes(self, step: PlanBuilder) -> None:
        scheduled = self._decoders()[: step.budget]
        # Drafts are a bet, so they never take all that prompts could use.
        spare = (step.budget - len(scheduled)) // (
            1 if len(scheduled) == len(self._requests) else 2
        )
        for running, drafts in zip(scheduled, self._drafts_wanted(scheduled), strict=True):
            if running.state.running is not running:
                return  # preempted just now, like all that follow it
            if (
                running.num_scheduled_tokens + drafts
                >= len(running.blocks.block_ids) * self.block_pool.block_size
            ):
                if not self._free_a_slot(step, running):
                    continue
                drafts = min(
                    drafts,
                    self.block_pool.capacity(running.blocks) - running.num_scheduled_tokens - 1,
                )
                step.add_blocks(
                    running,
                    self.block_pool.allocate_slots(
                        running.blocks, running.num_scheduled_tokens + 1 + drafts
                    ),
                )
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

    def _free_a_slot(self, step: PlanBuilder, running: RunningRequest) -> bool:
        """Preempt from the back until the seat's next token fits. The last seat just waits."""
        while self.block_pool.capacity(running.blocks) <= running.num_scheduled_tokens:
            if self._running[-1] is running:
                return False
            self._preempt(step, self._running[-1])
        return True

    def _advance_prefills(self, step: PlanBuilder, share: int) -> None:
        for running in self._running:
            if running.prefill_left and step.budget:
                self._schedule_prefill(step, running, share)

    def _schedule_prefill(self, step: PlanBuilder, running: RunningRequest, share: int) -> None:
        tokens = min(running.prefill_left, share, step.budget)
        running.prefill_left -= tokens
        step.prefill_tokens += tokens
        step.add(running, tokens)
        step.indexed += self.block_pool.index(running.blocks, running.num_scheduled_tokens)

    def _admit_waiting(self, step: PlanBuilder, share: int) -> BlockedReason:
        """Seat waiting requests in order, and say what stopped the next one."""
        passed = 0
        while passed < len(self._waiting) and not step.is_full:
            state = self._waiting[passed]
            if not self._free_rows:
                return BlockedReason.SEQUENCE_CAP
            if not step.budget:
                return BlockedReason.TOKEN_BUDGET
            if self._waits_for_shared_prefix(state):
                passed += 1
            elif self._fits(state, hit := self._hit(state)):
                self._schedule_prefill(step, self._start(step, state, hit), share)
            else:
                return (
                    BlockedReason.FREE_BLOCKS
                )  # were it overtaken, a long prompt might wait for ever
        return BlockedReason.NOTHING

    def _reusable_hashes(self, state: RequestState) -> list[bytes]:
        if not self._settings.enable_prefix_caching or state.wants_prompt_logprobs:
            return []
        # The last token is always computed, for its logits, and so is the block it lies in.
        size = self.block_pool.block_size
        return state.hashes(size)[: (state.num_tokens - 1) // size]

    def _hit(self, state: RequestState) -> list[int]:
        return self.block_pool.find(self._reusable_hashes(state))

    def _waits_for_shared_prefix(self, state: RequestState) -> bool:
        """Whether a running request is about to compute the blocks that this one needs next."""
        if state.awaited is None or not self.block_pool.is_pending(state.awaited):
            missing = self._reusable_hashes(state)[len(self._hit(state)) :]
            shared = list(takewhile(self.block_pool.is_pending, missing))
            state.awaited = shared[-1] if shared else None
        return state.awaited is not None

    def _fits(self, state: RequestState, hit: Sequence[int]) -> bool:
        # A block is kept back for each running request. Without that, a full pool would admit
        # a prompt in one step and preempt it in the next.
        left = self.block_pool.free_after(hit, state.num_tokens)
        return bool(self._free_rows) and left >= len(self._running)

    def _start(self, step: PlanBuilder, state: RequestState, hit: Sequence[int]) -> RunningRequest:
        size = self.block_pool.block_size
        hashes = state.hashes(size) if self._settings.enable_prefix_caching else []
        cached = len(hit) * size
        if not state.preempted:
            evicted, lacking = self.block_pool.evicted_prefix_stats(
                self._reusable_hashes(state)[len(hit) :]
            )
            step.count_lookup(state.num_tokens, cached, evicted * size, lacking)
        blocks = self.block_pool.allocate(hit, state.num_tokens, hashes)
        running = RunningRequest(
            state, self._free_rows.pop(), blocks, cached, state.num_tokens - cached
        )
        state.running = running
        self._waiting.remove(state)
        insort(self._running, running, key=lambda each: each.state.order)
        step.admit(running)
        offset = len(state.output)
        self._updates.append(Update(state.request.id, offset, cached_tokens=cached))
        return running

    # ---- Results come back ----

    def complete(self, result: StepResult) -> PlanBuilder:
        """Confirm the oldest plan in flight, and return its step."""
        if not self._steps or self._steps[0].plan.number != result.number:
            raise ValueError(f"result {result.number} is not for the oldest plan in flight")
        step = self._steps.popleft()
        self.block_pool.confirm(step.indexed)
        if self.spec.spec_tokens:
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
        return step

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
        self._cache_output(running)
        if end:
            self._remove(state)

    def _cache_output(self, running: RunningRequest) -> None:
        """Index the blocks that generation has filled, for the next turn of a conversation."""
        blocks, size = running.blocks, self.block_pool.block_size
        computed = running.state.num_tokens - 1
        if self._settings.enable_prefix_caching and computed // size > blocks.indexed:
            named = len(blocks.hashes)
            self.block_pool.add_pending(
                blocks, running.state.hashes(size, named)[: computed // size - named]
            )
            self.block_pool.confirm(self.block_pool.index(blocks, computed))

    def _fail(self, state: RequestState, error: str) -> None:
        offset = len(state.output)
        self._updates.append(Update(state.request.id, offset, end=End.FAILED, error=error))
        self._remove(state)
