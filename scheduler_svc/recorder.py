"""The flight recorder: a ring of one replica's latest steps.

Recording is one row written into an array. All arithmetic waits until somebody asks.
"""

from bisect import bisect_right
from operator import itemgetter

import numpy as np

from octavo_core.protocol.plan import StepResult
from octavo_core.protocol.step_stats import BlockedReason, Column, StepRecord, StepSummary
from scheduler_svc.core.plan_builder import PlanBuilder

CAPACITY = 16384  # steps

# A step stalls the streams in it if it has a prompt chunk this long and is this many times
# slower than a step without one.
STALL_TOKENS = 256
STALL_FACTOR = 8


class Recorder:
    def __init__(self, capacity: int = CAPACITY) -> None:
        self.count = 0
        self._ring = np.zeros((capacity, len(StepRecord._fields)))
        self._overwritten = np.zeros(len(StepRecord._fields))  # sums over the ring's earlier laps

    def record(self, step: PlanBuilder, result: StepResult, now: float) -> None:
        drafted = accepted = 0
        if step.drafts:
            drafted = int(result.drafted.sum())
            accepted = len(result.token_ids) - int(np.count_nonzero(result.counts))
        # A device that was idle before a step of nothing but newcomers just had nothing to do.
        continues = len(step.scheduled) > len(step.plan.new_requests)
        position = self.count % len(self._ring)
        self._ring[position] = (  # StepRecord's fields; to build one would double the cost
            now,
            result.device_seconds,
            result.draft_seconds,
            result.idle_seconds if continues else 0.0,
            step.decodes,
            step.prefill_tokens,
            drafted,
            accepted,
            len(result.token_ids),
            step.admitted_tokens,
            step.cached_tokens,
            step.evicted_tokens,
            step.lacking_blocks,
            step.preemptions,
            *step.stats,
        )
        self.count += 1
        if position == len(self._ring) - 1:
            self._overwritten += self._ring.sum(axis=0)

    def totals(self) -> dict[str, float]:
        """Each field's sum over every step so far."""
        sums = self._overwritten + self._ring[: self.count % len(self._ring)].sum(axis=0)
        return dict(zip(StepRecord._fields, sums.tolist(), strict=True))

    def steps(self, since: float) -> dict[str, Column]:
        """A column for each field, over the steps still in the ring that ended after `since`."""
        position = self.count % len(self._ring)
        older = self._ring[position:] if self.count >= len(self._ring) else self._ring[:0]
        rows = np.concatenate([_after(older, since), _after(self._ring[:position], since)])
        return dict(zip(StepRecord._fields, rows.T, strict=True))


def _after(rows: Column, since: float) -> Column:
    return rows[bisect_right(rows, since, key=itemgetter(0)) :]


def summarize(steps: dict[str, Column]) -> StepSummary:
    device, ended, held_by = steps["device_seconds"], steps["ended"], steps["held_by"]
    if not len(ended):
        return StepSummary()
    seconds = device + steps["starved_seconds"]
    decodes, prefill = steps["decodes"], steps["prefill_tokens"]
    tokens = decodes + prefill + steps["drafted_tokens"]
    fixed_cost, token_cost = _fit_cost(tokens, device - steps["draft_seconds"])
    decode_step = float(np.median(device[prefill == 0])) if (prefill == 0).any() else 0.0
    stalls = (decodes > 0) & (prefill >= STALL_TOKENS) & (device > STALL_FACTOR * decode_step)
    stalls &= decode_step > 0
    return StepSummary(
        span_seconds=max(ended[-1] - ended[0] + device[0], seconds.sum()),
        device_seconds=device.sum(),
        draft_seconds=steps["draft_seconds"].sum(),
        starved_seconds=steps["starved_seconds"].sum(),
        budget_seconds=seconds[held_by == BlockedReason.TOKEN_BUDGET].sum(),
        cap_seconds=seconds[held_by == BlockedReason.SEQUENCE_CAP].sum(),
        blocks_seconds=seconds[held_by == BlockedReason.FREE_BLOCKS].sum(),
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
    if tokens.max() < 2 * tokens.min():
        return 0.0, 0.0
    large = tokens > np.sqrt(tokens.min() * tokens.max())
    (few, quick), (many, slow) = (
        (np.median(tokens[side]), np.median(seconds[side])) for side in (~large, large)
    )
    slope = max(0.0, float((slow - quick) / (many - few)))
    return max(0.0, float(quick - slope * few)), slope
