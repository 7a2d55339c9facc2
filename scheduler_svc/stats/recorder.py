"""The step recorder: it observes one planner, and keeps a ring of that replica's latest steps.

Recording is one row written into an array for each plan, which is read as a row for each of its
steps. All arithmetic waits until somebody asks. A statistic
is declared in `StepRecord` and given its value here, by name; to leave one out is an error.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo_core.protocol.kv_transfer import STATE, Tier
from octavo_core.protocol.plan import Plan, StepResult
from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.protocol.step_stats import BlockedReason, Column, StepRecord, StepSummary
from scheduler_svc.core.kv_cache.entries import CacheEntry
from scheduler_svc.core.observer import LoadOutcome, PlannerObserver
from scheduler_svc.core.planner import Planner
from scheduler_svc.core.request_state import RequestState
from scheduler_svc.stats.kv_recorder import KVRecorder

CAPACITY = 16384  # plans are kept, and at most as many steps are read
MAX_EVICTED = 1 << 16  # block hashes

# A step stalls the streams in it if it has a prompt chunk this long and is this many times
# slower than a step without one.
STALL_TOKENS = 256
STALL_FACTOR = 8


# The fields of StepRecord that gather while a plan is being made.
_ADMISSIONS = "admitted_tokens", "cached_tokens", "evicted_tokens", "lacking_blocks"
_NO_EVENTS = dict.fromkeys((*_ADMISSIONS, "preemptions", "encoded_tokens"), 0)


class EvictionHistory:
    """The latest evicted blocks, which tell what a larger pool or tier would have saved."""

    def __init__(self, spec: ReplicaSpec) -> None:
        self._capacity = min(8 * (spec.num_blocks + spec.tier_blocks), MAX_EVICTED)
        self._evictions = 0
        # For each group, by hash: the count of evictions before that one. When the newer set is
        # full it takes the place of the older, which costs less than forgetting them one by one.
        # A recurrent model has one more, for its snapshots.
        count = len(spec.kv_groups) + bool(spec.snapshot_blocks)
        self._newer: list[dict[bytes, int]] = [{} for _ in range(count)]
        self._snapshot_blocks = spec.snapshot_blocks
        self._older = self._newer

    def add(self, entries: list[CacheEntry]) -> None:
        for entry in entries:
            self._newer[entry.group][entry.hash] = self._evictions
            self._evictions += self._snapshot_blocks if entry.group == STATE else 1
        if sum(map(len, self._newer)) >= self._capacity:
            self._older, self._newer = self._newer, [{} for _ in self._newer]

    def losses(self, missed: list[bytes]) -> tuple[int, int]:
        """How many of these leading blocks were cached, and the further blocks to keep them."""
        blocks, earliest = 0, self._evictions
        # Without a snapshot, a recurrent model's KV would have been no hit.
        kinds = slice(STATE, None) if self._snapshot_blocks else slice(None)
        for newer, older in zip(self._newer[kinds], self._older[kinds], strict=True):
            for depth, block_hash in enumerate(missed, 1):
                if block_hash in newer or block_hash in older:
                    time = (newer if block_hash in newer else older)[block_hash]
                    blocks, earliest = max(blocks, depth), min(earliest, time)
        return blocks, self._evictions - earliest


class Recorder(PlannerObserver):
    def __init__(self, planner: Planner, capacity: int = CAPACITY) -> None:
        planner.observer = self
        self.count = 0  # of steps
        self.kv = KVRecorder()
        self._counts_admission = False  # the latest was a request's first
        self._has_backlog = False  # the plan being made has a pooled request that waited for a step
        self._plans = 0
        self._planner = planner
        self._history = EvictionHistory(planner.spec)
        self._events = _NO_EVENTS.copy()
        self._in_flight: deque[tuple[Plan, dict[str, Any], bool]] = deque()
        self._ring = np.zeros((capacity, len(StepRecord._fields)))
        self._lengths = np.zeros(capacity, np.intp)  # the steps of each row
        self._overwritten = np.zeros(len(StepRecord._fields))  # sums over the ring's earlier laps

    def admitted(self, state: RequestState, cached_tokens: int) -> None:
        self._counts_admission = not state.preempted
        if self._planner.spec.model.pooling:  # most of its requests are in only one step
            self._has_backlog |= state.queued_at < self._planner.queue.now
        if state.preempted:
            return
        self.kv.admitted(state.num_tokens, cached_tokens)
        events, size = self._events, self._planner.spec.model.block_size
        missed = self._planner.kv_cache.reusable_hashes(state)[cached_tokens // size :]
        evicted, lacking = self._history.losses(missed)
        events["admitted_tokens"] += state.num_tokens
        events["cached_tokens"] += cached_tokens
        events["evicted_tokens"] += evicted * size
        events["lacking_blocks"] = max(events["lacking_blocks"], lacking)

    def preempted(self, state: RequestState) -> None:
        self._events["preemptions"] += 1

    def evicted(self, entries: list[CacheEntry]) -> None:
        self._history.add(entries)

    def kv_loaded(self, source: Tier, outcome: LoadOutcome, tokens: int, seconds: float) -> None:
        self.kv.loaded(source, outcome, tokens, seconds)

    def kv_declined(self, source: Tier, tokens: int) -> None:
        self.kv.declined(source, tokens)

    def kv_reused(self, tokens: Mapping[Tier, int]) -> None:
        if self._counts_admission:
            self.kv.reused(tokens)

    def encoded(self, tokens: int) -> None:
        self._events["encoded_tokens"] = tokens

    def planned(self, plan: Plan, decodes: int, blocked_by: BlockedReason) -> None:
        planner = self._planner
        fields = dict(
            self._events,
            decodes=decodes,
            prefill_tokens=sum(plan.counts[decodes:].tolist()),
            running=planner.num_running,
            waiting=len(planner.queue),
            held_blocks=planner.kv_cache.used_blocks,
            waiting_blocks=self._waiting_blocks(),
            held_by=blocked_by,
        )
        self._in_flight.append((plan, fields, self._has_backlog))
        self._events, self._has_backlog = _NO_EVENTS.copy(), False

    def record(self, result: StepResult, now: float) -> None:
        """Write the row of the oldest plan in flight."""
        if not len(result.counts):
            return  # its plan only released rows
        plan, fields, had_backlog = self._in_flight.popleft()
        drafted = accepted = 0
        if self._planner.spec.spec_tokens and plan.drafts.any():
            drafted = int(result.drafted.sum())
            accepted = len(result.token_ids) - int(np.count_nonzero(result.counts))
        # A device that was idle before a step of nothing but new requests just had nothing to do.
        continues = len(plan.rows) > len(plan.new_requests) or had_backlog
        position = self._plans % len(self._ring)
        self._lengths[position] = plan.steps
        self._ring[position] = StepRecord(
            ended=now,
            device_seconds=result.device_seconds,
            draft_seconds=result.draft_seconds,
            starved_seconds=result.idle_seconds if continues else 0.0,
            drafted_tokens=drafted,
            accepted_tokens=accepted,
            sampled_tokens=len(result.token_ids),
            **fields,
        )
        self._plans += 1
        self.count += plan.steps
        if position == len(self._ring) - 1:
            self._overwritten += self._ring.sum(axis=0)

    def totals(self) -> dict[str, float]:
        """Each field's sum over every plan so far."""
        sums = self._overwritten + self._ring[: self._plans % len(self._ring)].sum(axis=0)
        return dict(zip(StepRecord._fields, sums.tolist(), strict=True))

    def steps(self, since: float) -> dict[str, Column]:
        """A column for each field, over the steps still in the ring that ended after `since`."""
        size, ended = len(self._ring), self._ring[:, 0]
        order = np.arange(max(0, self._plans - size), self._plans) % size
        order = order[bisect_right(order, since, key=ended.__getitem__) :]
        order = order[self._lengths[order][::-1].cumsum()[::-1] <= size]
        plans = dict(zip(StepRecord._fields, self._ring[order].T, strict=True))
        return _by_step(plans, self._lengths[order])

    def _waiting_blocks(self) -> int:
        """About what the waiting requests would hold. None needs more than its windows."""
        planner, spec = self._planner, self._planner.spec
        if not (requests := len(planner.queue)):
            return 0
        size, budget = spec.model.block_size, spec.max_num_batched_tokens // spec.attention_ranks
        blocks = -(-planner.queue.tokens // size)
        return sum(
            min(blocks, requests * group.max_blocks(spec.model.max_model_len, budget, size))
            for group in spec.kv_groups
        )


def _by_step(plans: dict[str, Column], lengths: NDArray[np.intp]) -> dict[str, Column]:
    """Share each plan's time and tokens among its steps. What came before it goes to the first."""
    if (lengths == 1).all():
        return plans
    steps = {name: column.repeat(lengths) for name, column in plans.items()}
    of = lengths.repeat(lengths)
    later = lengths.cumsum().repeat(lengths) - 1 - np.arange(len(of))  # steps of the same plan
    for name in ("device_seconds", "sampled_tokens"):
        steps[name] /= of
    for name in ("starved_seconds", *_NO_EVENTS):
        steps[name] *= later == of - 1
    # Results may arrive closer together than their plans took.
    steps["ended"] = np.maximum.accumulate(steps["ended"] - later * steps["device_seconds"])
    return steps


def summarize(steps: dict[str, Column]) -> StepSummary:
    device, ended, held_by = steps["device_seconds"], steps["ended"], steps["held_by"]
    if not len(ended):
        return StepSummary()
    seconds = device + steps["starved_seconds"]
    decodes, prefill = steps["decodes"], steps["prefill_tokens"]
    tokens = decodes + prefill + steps["drafted_tokens"]
    # The time of a step that encodes an image does not go by its tokens, or by the token budget.
    plain = steps["encoded_tokens"] == 0
    fixed_cost, token_cost = _fit_cost(tokens[plain], (device - steps["draft_seconds"])[plain])
    decode_step = float(np.median(device[prefill == 0])) if (prefill == 0).any() else 0.0
    stalls = (decodes > 0) & (prefill >= STALL_TOKENS) & (device > STALL_FACTOR * decode_step)
    stalls &= plain & (decode_step > 0)
    return StepSummary(
        span_seconds=max(ended[-1] - ended[0] + device[0], seconds.sum()),
        device_seconds=device.sum(),
        draft_seconds=steps["draft_seconds"].sum(),
        starved_seconds=steps["starved_seconds"].sum(),
        budget_seconds=seconds[held_by == BlockedReason.TOKEN_BUDGET].sum(),
        cap_seconds=seconds[held_by == BlockedReason.SEQUENCE_CAP].sum(),
        blocks_seconds=seconds[held_by == BlockedReason.FREE_BLOCKS].sum(),
        adapter_seconds=seconds[held_by == BlockedReason.ADAPTER_SLOT].sum(),
        encoder_seconds=seconds[held_by == BlockedReason.ENCODER].sum(),
        running_seconds=float(seconds @ steps["running"]),
        waiting_seconds=float(seconds @ steps["waiting"]),
        peak_requests=(steps["running"] + steps["waiting"]).max(),
        peak_blocks=(steps["held_blocks"] + steps["waiting_blocks"]).max(),
        preemptions=steps["preemptions"].sum(),
        admitted_tokens=steps["admitted_tokens"].sum(),
        evicted_tokens=steps["evicted_tokens"].sum(),
        lacking_blocks=steps["lacking_blocks"].max(),
        drafted_tokens=steps["drafted_tokens"].sum(),
        accepted_tokens=steps["accepted_tokens"].sum(),
        fixed_cost=fixed_cost,
        token_cost=token_cost,
        held_step_seconds=_mean(device[held_by != BlockedReason.NOTHING]),
        decode_step_seconds=decode_step,
        decoding_seconds=float(device @ decodes),
        decodes=decodes.sum(),
        stalled_seconds=float(device[stalls] @ decodes[stalls]),
        stalled_step_seconds=_mean(device[stalls]),
        stalled_step_tokens=_mean(prefill[stalls]),
    )


def _mean(values: Column) -> float:
    return float(values.mean()) if len(values) else 0.0


def _fit_cost(tokens: Column, seconds: Column) -> tuple[float, float]:
    """A line through the medians of the smaller and the larger steps, so outliers do not count."""
    if not len(tokens) or tokens.max() < 2 * tokens.min():
        return 0.0, 0.0
    large = tokens > np.sqrt(tokens.min() * tokens.max())
    (few, quick), (many, slow) = (
        (np.median(tokens[side]), np.median(seconds[side])) for side in (~large, large)
    )
    slope = max(0.0, float((slow - quick) / (many - few)))
    return max(0.0, float(quick - slope * few)), slope
