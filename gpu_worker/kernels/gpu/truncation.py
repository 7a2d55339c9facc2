# mypy: allow-untyped-decorators
"""Top-k, top-p and min-p with no sort.

Each of them keeps the logits at or above some cutoff. For top-k and top-p the cutoff is the
highest value at which the logits above weigh enough, counting 1 apiece or their probability, and
bisection finds it. Bisecting over a whole row would read it some twenty times. But the cutoff
within any subset of the row is a floor for the real one, and the maxima of a few thousand lanes
are a subset that holds nearly all the best logits. So a row is read once for those maxima, once
to copy out the few logits above their cutoff, and, for top-p alone, once for its total.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels.gpu.tiles import power_of_two
from gpu_worker.kernels.ops import SamplingMetadata

MAX_LANES = 4096
INFINITY = tl.constexpr(float("inf"))


def cutoffs(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    """The lowest logit that each row keeps, or minus infinity: [rows]."""
    rows, vocabulary = logits.shape
    lanes = min(MAX_LANES, power_of_two(vocabulary))
    out = logits.new_empty(rows)
    limits = (metadata.temperatures, metadata.top_ks, metadata.top_ps, metadata.min_ps)
    _sampling_cutoff[(rows,)](
        logits,
        torch.empty_like(logits),
        out,
        *(each.contiguous() for each in limits),
        vocabulary,
        lanes,
        num_warps=8,
    )
    return out


@triton.jit(do_not_specialize=["temperatures", "top_ks", "top_ps", "min_ps"])
def _sampling_cutoff(
    logits: tl.tensor, scratch: tl.tensor, out: tl.tensor, temperatures: tl.tensor,
    top_ks: tl.tensor, top_ps: tl.tensor, min_ps: tl.tensor, VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    scratch += row * VOCABULARY
    temperature, top_k = tl.load(temperatures + row), tl.load(top_ks + row)
    top_p, min_p = tl.load(top_ps + row), tl.load(min_ps + row)
    by_count = (top_k > 0) & (top_k < VOCABULARY)
    cutoff = -INFINITY
    if (temperature > 0) & (by_count | (top_p < 1) | (min_p > 0)):
        best = _store_lane_maxima(logits, scratch, VOCABULARY, LANES)
        if tl.abs(best) < INFINITY:
            if by_count | (top_p < 1):
                # A logit weighs exp((logit - best) * sharpness), so sharpness 0 counts.
                sharpness = tl.where(by_count, 0.0, 1 / temperature)
                target = top_k.to(tl.float32)
                if not by_count:
                    total, _, _ = _weigh(logits, VOCABULARY, -INFINITY, best, sharpness, LANES)
                    target = top_p * total
                floor = _bisect(scratch, min(LANES, VOCABULARY), target, best, sharpness, LANES)
                count = _copy_from(floor, logits, scratch, VOCABULARY, LANES)
                cutoff = tl.maximum(floor, _bisect(scratch, count, target, best, sharpness, LANES))
                if by_count & (top_p < 1):
                    count = _copy_from(cutoff, scratch, scratch, count, LANES)
                    total, _, _ = _weigh(scratch, count, -INFINITY, best, 1 / temperature, LANES)
                    found = _bisect(scratch, count, top_p * total, best, 1 / temperature, LANES)
                    cutoff = tl.maximum(cutoff, found)
            if min_p > 0:
                cutoff = tl.maximum(cutoff, best + temperature * tl.log(min_p))
    tl.store(out + row, cutoff)


@triton.jit
def _store_lane_maxima(
    logits: tl.tensor, scratch: tl.tensor, count: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    """Returns the greatest of them. NaN counts as infinity."""
    lanes = tl.arange(0, LANES)
    maxima = tl.full((LANES,), -INFINITY, tl.float32)
    for first in range(0, count, LANES):
        x = tl.load(logits + first + lanes, first + lanes < count, -INFINITY)
        maxima = tl.maximum(maxima, tl.where(x == x, x, INFINITY))
    tl.store(scratch + lanes, maxima, lanes < count)
    tl.debug_barrier()  # other threads will read them
    return tl.max(maxima)


@triton.jit
def _copy_from(
    floor: tl.tensor, source: tl.tensor, scratch: tl.tensor, count: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    """Pack the finite values at or above `floor` into the scratch row, and count them."""
    lanes = tl.arange(0, LANES)
    copied = 0
    for first in range(0, count, LANES):
        x = tl.load(source + first + lanes, first + lanes < count, -INFINITY)
        keep = (x >= floor) & (x > -INFINITY)
        places = copied + tl.cumsum(keep.to(tl.int32), 0) - 1
        tl.debug_barrier()  # every thread has read what is about to be overwritten
        tl.store(scratch + places, x, keep)
        copied += tl.sum(keep.to(tl.int32))
    tl.debug_barrier()
    return copied


@triton.jit
def _bisect(
    values: tl.tensor, count: tl.tensor, target: tl.tensor, best: tl.tensor, sharpness: tl.tensor,
    LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest value with `target` weight at or above it; minus infinity if none has."""
    total, low, _ = _weigh(values, count, -INFINITY, best, sharpness, LANES)
    low = tl.where(total >= target, low, -INFINITY)
    high = tl.where(total >= target, best, -INFINITY)
    # Both ends move to values that occur, so each round drops at least one and they meet.
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where((low <= middle) & (middle < high), middle, low)
        weight, next_above, next_below = _weigh(values, count, middle, best, sharpness, LANES)
        low = tl.where(weight >= target, next_above, low)
        high = tl.where(weight >= target, high, next_below)
    return low


@triton.jit
def _weigh(
    values: tl.tensor, count: tl.tensor, pivot: tl.tensor, best: tl.tensor, sharpness: tl.tensor,
    LANES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The weight of the values above a pivot, the least of them, and the greatest of the rest."""
    lanes = tl.arange(0, LANES)
    weight = tl.zeros((LANES,), tl.float32)
    next_above = tl.full((LANES,), INFINITY, tl.float32)
    next_below = tl.full((LANES,), -INFINITY, tl.float32)
    for first in range(0, count, LANES):
        x = tl.load(values + first + lanes, first + lanes < count, -INFINITY)
        above = x > pivot
        weight += tl.where(above, tl.exp((tl.where(above, x, best) - best) * sharpness), 0.0)
        next_above = tl.minimum(next_above, tl.where(above, x, INFINITY))
        next_below = tl.maximum(next_below, tl.where(above, -INFINITY, x))
    return tl.sum(weight), tl.min(next_above), tl.max(next_below)
