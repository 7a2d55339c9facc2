# mypy: allow-untyped-decorators
"""The logprobs of a sample on a GPU, with no sort and one pass over its logits.

The row is dealt out to a few thousand lanes, and each keeps its best token. The best of those is
the next alternative, and only its own lane, a few dozen logits, must then be searched again.
"""

import triton
import triton.language as tl

from gpu_worker.kernels.gpu.tiles import power_of_two
from gpu_worker.kernels.gpu.truncation import INFINITY
from octavo_core.api import limits

MAX_LOGPROBS = tl.constexpr(limits.MAX_LOGPROBS)
LISTED = tl.constexpr(power_of_two(limits.MAX_LOGPROBS))


@triton.jit
def report(
    logits: tl.tensor, chosen: tl.tensor, alternatives: tl.tensor, listed_ids: tl.tensor,
    listed: tl.tensor, out: tl.tensor, VOCABULARY: tl.constexpr, LANES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Fill a row of `Results.logprobs`. LANES * DEPTH is at least the vocabulary."""
    bests, ids, log_total = _scan(logits, VOCABULARY, LANES)
    tl.store(out, tl.load(logits + chosen) - log_total)
    at = tl.arange(0, LISTED)
    named = tl.load(listed_ids + at, at < listed, 0)
    tl.store(out + 1 + at, tl.load(logits + named) - log_total, at < listed)
    tl.store(out + 1 + MAX_LOGPROBS + at, named.to(tl.float32), at < listed)

    for rank in range(listed, alternatives):
        best, token = _first_of(bests, ids, VOCABULARY)
        tl.store(out + 1 + rank, best - log_total)
        tl.store(out + 1 + MAX_LOGPROBS + rank, token.to(tl.float32))

        others = token % LANES + tl.arange(0, DEPTH) * LANES
        x = tl.load(logits + others, others < VOCABULARY, -INFINITY)
        later = (x < best) | ((x == best) & (others > token))
        x, others = tl.where(later, x, -INFINITY), tl.where(later, others, VOCABULARY)
        heir, heir_id = _first_of(x, others, VOCABULARY)
        bests, ids = tl.where(ids == token, heir, bests), tl.where(ids == token, heir_id, ids)


@triton.jit
def _scan(logits: tl.tensor, VOCABULARY: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """Each lane's best logit and its token, and the log of the sum of all exponentials."""
    ids = tl.arange(0, LANES)
    bests = tl.full((LANES,), -INFINITY, tl.float32)
    totals = tl.zeros((LANES,), tl.float32)  # in units of exp(the lane's best)
    for first in range(0, VOCABULARY, LANES):
        tokens = first + tl.arange(0, LANES)
        x = tl.load(logits + tokens, tokens < VOCABULARY, -INFINITY)
        better = x > bests
        ratio = tl.where(x == -INFINITY, 0.0, tl.exp(-tl.abs(x - bests)))
        totals = tl.where(better, totals * ratio + 1, totals + ratio)
        bests, ids = tl.where(better, x, bests), tl.where(better, tokens, ids)
    best = tl.max(bests)
    return bests, ids, best + tl.log(tl.sum(totals * tl.exp(bests - best)))


@triton.jit
def _first_of(values: tl.tensor, ids: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tuple:
    """The greatest value, and the lowest id that has it."""
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, ids, VOCABULARY))
