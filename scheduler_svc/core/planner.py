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
from octavo_core.protocol.step_stats import Hold
from octavo_core.settings.scheduler import PlannerSettings
from scheduler_svc.core.block_pool import Ledger
from scheduler_svc.core.plan_builder import Census, Step
from scheduler_svc.core.request_queue import WaitingQueue
from scheduler_svc.core.request_state import Progress, Seat
from scheduler_svc.core.spec_policy import DraftPolicy


class Planner:
    def __init__(self, spec: ReplicaSpec, settings: PlannerSettings) -> None:
        self.spec = spec
        self.ledger = Ledger(spec.num_blocks, spec.model.block_size)
        self._settings = settings
        # A pipeline needs a plan in every stage and one on the way.
        self._window = max(settings.plan_window, spec.stages + 1 if spec.stages > 1 else 1)
        self._drafting = DraftPolicy(spec.spec_tokens)
        self._requests: dict[int, Progress] = {}
        self._waiting = WaitingQueue(settings.max_queued_requests, settings.max_queued_tokens)
        self._running: list[Seat] = []  # sorted like the queue
        self._free_rows = list(reversed(range(spec.max_num_seqs)))
        self._steps: deque[Step] = deque()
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
            self._requests[request.id] = progress = Progress(request, order)
            self._waiting.add(progress)

    def abort(self, request_id: int) -> None:
        """Forget a request, if it is still here. It gets no further update."""
        if progress := self._requests.get(request_id):
            self._remove(progress)

    def dismiss(self, *, running: End | None) -> None:
        """Send the waiting requests elsewhere, and the running ones too if given an end."""
        for progress in list(self._requests.values()):
            if end := running if progress.seat else End.MOVED:
                self._updates.append(Update(progress.request.id, len(progress.output), end=end))
                self._remove(progress)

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
            free_blocks=self.ledger.free_blocks,
        )

    def _refusal(self, choices: Sequence[Request]) -> tuple[End, str] | None:
        longest = max(len(request.prompt) + request.sampling.max_tokens for request in choices)
        pool = self.ledger.num_blocks * self.ledger.block_size
        if longest > (most := min(self.spec.model.max_model_len, pool + 1)):
            return End.FAILED, f"the request needs {longest} tokens; this replica holds {most}"
        if reason := self._waiting.refusal(choices):
            return End.REFUSED, reason
        return None

    def _remove(self, progress: Progress) -> None:
        del self._requests[progress.request.id]
        self._drafting.forget(progress.request.id)
        if progress.seat:
            self._vacate(progress.seat)
        else:
            self._waiting.remove(progress)

    def _vacate(self, seat: Seat) -> None:
        # Plans in flight may still write to the row and the blocks. They run before any plan
        # that reuses them, so both are free at once.
        self._running.remove(seat)
        self._free_rows.append(seat.row)
        self.ledger.release(seat.lease)
        seat.progress.seat = None

    def _preempt(self, step: Step, seat: Seat) -> None:
        """Take a request's blocks. It will recompute whatever the cache has lost by then."""
        self._vacate(seat)
        progress = seat.progress
        progress.preempted = True
        step.preemptions += 1
        self._waiting.add(progress)
        self._updates.append(Update(progress.request.id, len(progress.output), preempted=True))

    # ---- Plans go out ----

    def plan(self) -> Plan | None:
        """The next plan, or None if the window is full or nothing can run."""
        if len(self._steps) >= self._window:
            return None
        step = Step(self.spec.max_num_batched_tokens)
        self._make_way(step)
        self._advance_decodes(step)
        step.decodes = len(step.seats)
        # No prompt gets more than half of the budget until every other has had its turn.
        share = max(1, step.budget // 2)
        self._advance_prefills(step, share)
        held_by = self._admit_waiting(step, share)
        self._advance_prefills(step, step.budget)
        if not step.seats:
            return None
        self._steps.append(step)
        requests = len(self._running), len(self._waiting)
        blocks = self.ledger.held_blocks, self.ledger.blocks_for(self._waiting.tokens)
        return step.seal(next(self._numbers), Census(*requests, *blocks, held_by))

    def _make_way(self, step: Step) -> None:
        """Preempt for the first waiting request while it outranks the last running one."""
        while self._waiting and self._running:
            first, last = self._waiting[0], self._running[-1]
            if first.order[0] >= last.progress.order[0]:
                return
            if self._lets_another_compute(first) or self._fits(first, self._hit(first)):
                return
            self._preempt(step, last)

    def _advance_decodes(self, step: Step) -> None:
        seats = self._decoders()[: step.budget]
        # Drafts are a bet, so they never take all that prompts could use.
        spare = (step.budget - len(seats)) // (1 if len(seats) == len(self._requests) else 2)
        for seat, drafts in zip(seats, self._drafts_wanted(seats), strict=True):
            if seat.progress.seat is not seat:
                return  # preempted just now, like all that follow it
            if seat.planned + drafts >= len(seat.lease.blocks) * self.ledger.block_size:
                if not self._free_a_slot(step, seat):
                    continue
                drafts = min(drafts, self.ledger.reach(seat.lease) - seat.planned - 1)
                step.add_blocks(seat, self.ledger.grow(seat.lease, seat.planned + 1 + drafts))
            drafts = min(drafts, spare)
            spare -= drafts
            step.grant(seat, 1, drafts)

    def _decoders(self) -> list[Seat]:
        seats = [seat for seat in self._running if not seat.prefill_left and seat.room > 0]
        if self.spec.stages == 1:
            return seats
        # A token must leave the last stage before it can enter the first. So each plan takes a
        # share of the requests, from among those that are in no other.
        share = -(-len(seats) // (self.spec.stages + 1))
        return [seat for seat in seats if not seat.in_flight][:share]

    def _drafts_wanted(self, seats: Sequence[Seat]) -> list[int]:
        if not self.spec.spec_tokens or not seats:
            return [0] * len(seats)
        wanted = self._drafting.choose(seats)
        return [min(drafts, seat.room - 1) for seat, drafts in zip(seats, wanted, strict=True)]

    def _free_a_slot(self, step: Step, seat: Seat) -> bool:
        """Preempt from the back until the seat's next token fits. The last seat just waits."""
        while self.ledger.reach(seat.lease) <= seat.planned:
            if self._running[-1] is seat:
                return False
            self._preempt(step, self._running[-1])
        return True

    def _advance_prefills(self, step: Step, share: int) -> None:
        for seat in self._running:
            if seat.prefill_left and step.budget:
                self._grant_prefill(step, seat, share)

    def _grant_prefill(self, step: Step, seat: Seat, share: int) -> None:
        tokens = min(seat.prefill_left, share, step.budget)
        seat.prefill_left -= tokens
        step.prefill_tokens += tokens
        step.grant(seat, tokens)
        step.indexed += self.ledger.index(seat.lease, seat.planned)

    def _admit_waiting(self, step: Step, share: int) -> Hold:
        """Seat waiting requests in order, and say what stopped the next one."""
        passed = 0
        while passed < len(self._waiting) and not step.bulky:
            progress = self._waiting[passed]
            if not self._free_rows:
                return Hold.SEQUENCE_CAP
            if not step.budget:
                return Hold.TOKEN_BUDGET
            if self._lets_another_compute(progress):
                passed += 1
            elif self._fits(progress, hit := self._hit(progress)):
                self._grant_prefill(step, self._seat(step, progress, hit), share)
            else:
                return Hold.FREE_BLOCKS  # were it overtaken, a long prompt might wait for ever
        return Hold.NOTHING

    def _reusable_hashes(self, progress: Progress) -> list[bytes]:
        if not self._settings.enable_prefix_caching or progress.wants_prompt_logprobs:
            return []
        # The last token is always computed, for its logits, and so is the block it lies in.
        size = self.ledger.block_size
        return progress.hashes(size)[: (progress.known - 1) // size]

    def _hit(self, progress: Progress) -> list[int]:
        return self.ledger.find(self._reusable_hashes(progress))

    def _lets_another_compute(self, progress: Progress) -> bool:
        """Whether a running request is about to compute the blocks that this one needs next."""
        if progress.awaited is None or not self.ledger.is_promised(progress.awaited):
            missing = self._reusable_hashes(progress)[len(self._hit(progress)) :]
            shared = list(takewhile(self.ledger.is_promised, missing))
            progress.awaited = shared[-1] if shared else None
        return progress.awaited is not None

    def _fits(self, progress: Progress, hit: Sequence[int]) -> bool:
        # A block is kept back for each running request. Without that, a full pool would admit
        # a prompt in one step and preempt it in the next.
        left = self.ledger.free_after(hit, progress.known)
        return bool(self._free_rows) and left >= len(self._running)

    def _seat(self, step: Step, progress: Progress, hit: Sequence[int]) -> Seat:
        size = self.ledger.block_size
        hashes = progress.hashes(size) if self._settings.enable_prefix_caching else []
        cached = len(hit) * size
        if not progress.preempted:
            evicted, lacking = self.ledger.regret(self._reusable_hashes(progress)[len(hit) :])
            step.count_lookup(progress.known, cached, evicted * size, lacking)
        lease = self.ledger.lease(hit, progress.known, hashes)
        seat = Seat(progress, self._free_rows.pop(), lease, cached, progress.known - cached)
        progress.seat = seat
        self._waiting.remove(progress)
        insort(self._running, seat, key=lambda each: each.progress.order)
        step.admit(seat)
        offset = len(progress.output)
        self._updates.append(Update(progress.request.id, offset, cached_tokens=cached))
        return seat

    # ---- Results come back ----

    def complete(self, result: StepResult) -> Step:
        """Confirm the oldest plan in flight, and return its step."""
        if not self._steps or self._steps[0].plan.number != result.number:
            raise ValueError(f"result {result.number} is not for the oldest plan in flight")
        step = self._steps.popleft()
        self.ledger.confirm(step.indexed)
        if self.spec.spec_tokens:
            ids = [s.progress.request.id if s.progress.seat is s else None for s in step.seats]
            self._drafting.observe(ids, step.plan, result)
        tokens, stop = result.token_ids.tolist(), 0
        entries = zip(step.seats, result.counts.tolist(), step.plan.drafts.tolist(), strict=True)
        for entry, (seat, sampled, drafts) in enumerate(entries):
            stop += sampled
            if seat.progress.seat is not seat:
                continue  # it ended or was preempted meanwhile; its seed will redraw these tokens
            seat.in_flight -= 1
            if entry in result.prompt_logprobs and seat.progress.wants_prompt_logprobs:
                seat.prompt_logprobs.append(result.prompt_logprobs[entry])
            if entry in result.errors:
                self._fail(seat.progress, result.errors[entry])
            elif sampled:
                seat.planned -= 1 + drafts - sampled
                self._confirm(seat, tokens[stop - sampled : stop], result, entry)
        return step

    def _confirm(self, seat: Seat, sampled: list[int], result: StepResult, entry: int) -> None:
        progress = seat.progress
        offset = len(progress.output)
        kept, end = progress.append(sampled)
        update = Update(progress.request.id, offset, kept, end=end)
        if self.spec.spec_tokens:
            update.drafted = int(result.drafted[entry])
        if entry in result.logprobs:
            update.logprobs = result.logprobs[entry].head(len(kept))
        if seat.prompt_logprobs:
            update.prompt_logprobs, seat.prompt_logprobs = Logprobs.join(seat.prompt_logprobs), []
        self._updates.append(update)
        self._cache_output(seat)
        if end:
            self._remove(progress)

    def _cache_output(self, seat: Seat) -> None:
        """Index the blocks that generation has filled, for the next turn of a conversation."""
        lease, size = seat.lease, self.ledger.block_size
        computed = seat.progress.known - 1
        if self._settings.enable_prefix_caching and computed // size > lease.indexed:
            named = len(lease.hashes)
            self.ledger.promise(
                lease, seat.progress.hashes(size, named)[: computed // size - named]
            )
            self.ledger.confirm(self.ledger.index(lease, computed))

    def _fail(self, progress: Progress, error: str) -> None:
        offset = len(progress.output)
        self._updates.append(Update(progress.request.id, offset, end=End.FAILED, error=error))
        self._remove(progress)
