# mypy: allow-untyped-decorators
"""Gumbel-max sampling on a GPU, with the noise of `noise.py` hashed in registers.

Each row is cut into stretches, so that one row occupies many processors. `_gumbel_argmax` finds the
winner of each stretch and `_pick_winner` the best of those. Greedy rows take the same path, with
no noise. Ties go to the left, so padding past the vocabulary never wins.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels import noise
from gpu_worker.kernels.gpu import truncation
from gpu_worker.kernels.gpu.tiles import ceil_div, dense, power_of_two
from gpu_worker.kernels.gpu.truncation import INFINITY
from gpu_worker.kernels.ops import SamplingMetadata

MAX_STRETCH = 2048
BELOW_ONE = tl.constexpr(noise.BELOW_ONE)
MAX_TEMPERATURE = tl.constexpr(noise.MAX_TEMPERATURE)


def sample(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    logits = dense(logits)
    rows, vocabulary = logits.shape
    stretch = min(MAX_STRETCH, power_of_two(vocabulary))
    stretches = ceil_div(vocabulary, stretch)
    truncated = metadata.any_random and metadata.any_truncated
    cutoffs = truncation.cutoffs(logits, metadata) if truncated else logits.new_empty(rows)
    scores = logits.new_empty(rows, stretches)
    winners = logits.new_empty(rows, stretches, dtype=torch.int32)
    out = winners.new_empty(rows)
    keys = (metadata.temperatures, metadata.seeds, metadata.choices, metadata.positions)
    _gumbel_argmax[(rows, stretches)](
        logits,
        scores,
        winners,
        cutoffs,
        int(truncated),
        *(each.contiguous() for each in keys),
        vocabulary,
        stretch,
    )
    _pick_winner[(rows,)](scores, winners, out, stretches, power_of_two(stretches), num_warps=1)
    return out


@triton.jit(do_not_specialize=["truncated", "temperatures", "seeds", "choices", "positions"])
def _gumbel_argmax(
    logits: tl.tensor, scores: tl.tensor, winners: tl.tensor, cutoffs: tl.tensor,
    truncated: tl.tensor, temperatures: tl.tensor, seeds: tl.tensor, choices: tl.tensor,
    positions: tl.tensor, VOCABULARY: tl.constexpr, STRETCH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * STRETCH + tl.arange(0, STRETCH)
    x = tl.load(logits + row * VOCABULARY + tokens, tokens < VOCABULARY, -INFINITY)
    x = tl.where(x == x, x, INFINITY)
    temperature = tl.minimum(tl.load(temperatures + row), MAX_TEMPERATURE)
    if temperature > 0:
        x = tl.where(x >= tl.load(cutoffs + row, truncated != 0, -INFINITY), x, -INFINITY)
        seed, choice = tl.load(seeds + row), tl.load(choices + row)
        x += temperature * gumbel(random_bits(seed, choice, tl.load(positions + row), tokens))
    best, winner = tl.max(x, 0, return_indices=True)
    at = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores + at, best)
    tl.store(winners + at, tl.program_id(1) * STRETCH + winner)


@triton.jit
def _pick_winner(
    scores: tl.tensor, winners: tl.tensor, out: tl.tensor, STRETCHES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, BLOCK)
    x = tl.load(scores + row * STRETCHES + index, index < STRETCHES, -INFINITY)
    tl.store(out + row, tl.load(winners + row * STRETCHES + tl.argmax(x, 0)))


@triton.jit
def random_bits(
    seed: tl.tensor, choice: tl.tensor, position: tl.tensor, tokens: tl.tensor
) -> tl.tensor:
    golden = tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    counter = (choice.to(tl.uint64) << 32) | position.to(tl.uint64)
    key = _mix_64(_mix_64(seed.to(tl.uint64) + golden) + counter * golden)
    bits = _mix_32(tokens.to(tl.uint32) ^ key.to(tl.uint32))
    return _mix_32(bits + (key >> 32).to(tl.uint32)) & 0x7FFFFFFF


@triton.jit
def gumbel(bits: tl.tensor) -> tl.tensor:
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2**-31, BELOW_ONE)
    # -log(1 - u). Triton has no log1p of its own, so small values take the series.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u / 6)))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))


@triton.jit
def _mix_64(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    x = (x ^ (x >> 27)) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    return x ^ (x >> 31)


@triton.jit
def _mix_32(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)
