# mypy: allow-untyped-decorators
"""Logits processors on a GPU: biases, bad words, bitmasks and penalties.

One program applies them all to a row, one after another. Each touches only the tokens that it
names, so a row that asks for none costs a few loads.
"""

import triton
import triton.language as tl

from gpu_worker.kernels.gpu.truncation import INFINITY
from gpu_worker.kernels.step import LogitSettings

TILE = tl.constexpr(1024)


@triton.jit
def apply_bitmask(logits: tl.tensor, words: tl.tensor, VOCABULARY: tl.constexpr) -> None:
    for first in range(0, VOCABULARY, 8 * TILE):
        tokens = first + tl.arange(0, 8 * TILE)
        allowed = (tl.load(words + tokens // 32, tokens < VOCABULARY, -1) >> tokens % 32) & 1
        tl.store(logits + tokens, -INFINITY, allowed == 0)
    tl.debug_barrier()


@triton.jit
def add_biases(logits: tl.tensor, ids: tl.tensor, biases: tl.tensor, count: tl.tensor) -> None:
    for first in range(0, count, TILE):
        at = first + tl.arange(0, TILE)
        places = logits + tl.load(ids + at, at < count, 0)
        biased = tl.load(places, at < count, 0.0) + tl.load(biases + at, at < count, 0.0)
        tl.store(places, biased, at < count)
    tl.debug_barrier()


@triton.jit
def forbid(logits: tl.tensor, ids: tl.tensor, count: tl.tensor) -> None:
    for first in range(0, count, TILE):
        at = first + tl.arange(0, TILE)
        tl.store(logits + tl.load(ids + at, at < count, 0), -INFINITY, at < count)
    tl.debug_barrier()


@triton.jit
def forbid_bad_words(
    logits: tl.tensor, end: tl.tensor, produced: tl.tensor, ids: tl.tensor, lens: tl.tensor,
    count: tl.tensor,
) -> None:  # fmt: skip
    """`end` points just past the output, which has `produced` tokens."""
    for first in range(0, count, TILE):
        at = first + tl.arange(0, TILE)
        lengths = tl.load(lens + at, at < count, 0)
        due = (lengths > 0) & (lengths <= produced + 1)
        for back in range(1, tl.max(tl.where(due, lengths, 0))):
            inside = due & (back < lengths)
            due &= ~inside | (tl.load(ids + at - back, inside, 0) == tl.load(end - back))
        tl.store(logits + tl.load(ids + at, due, 0), -INFINITY, due)
    tl.debug_barrier()


@triton.jit
def penalise(
    logits: tl.tensor, tally: tl.tensor, history: tl.tensor, length: tl.tensor,
    settings: LogitSettings, row: tl.tensor,
) -> None:  # fmt: skip
    """`tally` is scratch, by token id. Only the entries of the history's tokens are used."""
    for first in range(0, length, TILE):
        at = first + tl.arange(0, TILE)
        tl.store(tally + tl.load(history + at, at < length, 0), 0, at < length)
    tl.debug_barrier()
    for first in range(tl.load(settings.prompt_lens + row), length, TILE):
        at = first + tl.arange(0, TILE)
        tl.atomic_add(tally + tl.load(history + at, at < length, 0), 1, at < length, "relaxed")
    tl.debug_barrier()

    strengths = settings.penalties + 3 * row
    repetition = tl.load(strengths)
    frequency, presence = tl.load(strengths + 1), tl.load(strengths + 2)
    taken = tl.full((TILE,), -1, tl.int32)
    for first in range(0, length, TILE):
        at = first + tl.arange(0, TILE)
        tokens = tl.load(history + at, at < length, 0)
        # Of the places that hold one token, a single one gets its count.
        produced = tl.atomic_xchg(tally + tokens, taken, at < length, "relaxed")
        own = (at < length) & (produced >= 0)
        x = tl.load(logits + tokens, own, 0.0)
        x = tl.where(x > 0, x / repetition, x * repetition)
        x = x - frequency * produced.to(tl.float32) - tl.where(produced > 0, presence, 0.0)
        tl.store(logits + tokens, x, own)
