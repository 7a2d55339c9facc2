"""The table of rotary position angles.

Each pair of a head's elements turns at its own frequency. To stretch a model's context by some
factor, linear scaling slows every frequency by it. llama3 and YaRN slow only the low ones, which
tell distant positions apart, leave the high ones alone, and blend those between. LongRoPE lists
a factor for each frequency.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from gpu_worker.checkpoint.config import Rope
from gpu_worker.kernels.forward_batch import ForwardBatch


def rope_table(rope: Rope, positions: int) -> Tensor:
    """[positions, n] float32: a cosine for each frequency but the still, then a sine for each."""
    frequencies = 1 / rope.theta ** (torch.arange(0, rope.dim, 2).float() / rope.dim)
    if rope.factors:
        frequencies /= frequencies.new_tensor(rope.factors)
    slowed = _slowed_share(rope, frequencies)
    frequencies = frequencies * (1 - slowed) + frequencies / rope.factor * slowed
    angles = torch.outer(torch.arange(positions).float(), frequencies[: rope.dim // 2 - rope.still])
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.attention_factor)


def mrope_table(cos_sin: Tensor, axes: Tensor, batch: ForwardBatch) -> tuple[Tensor, ForwardBatch]:
    """A table with a line for each token of a batch with images, and a batch that reads it so.

    `axes` says for each column of `cos_sin` which of a token's three positions it follows.
    """
    assert batch.images is not None and batch.images.rope_offsets is not None
    positions = (batch.positions[:, None] + batch.images.rope_offsets).index_select(1, axes)
    lines = torch.arange(len(positions), dtype=torch.int32, device=positions.device)
    return cos_sin.gather(0, positions.long()), replace(batch, positions=lines)


def _slowed_share(rope: Rope, frequencies: Tensor) -> Tensor:
    """For each frequency, from 0 (left alone) to 1 (divided by the whole factor)."""
    few, many = rope.turns
    if rope.kind == "llama3":  # blends by the number of turns
        turns = frequencies * rope.trained_context / (2 * math.pi)
        return ((many - turns) / max(many - few, 1e-3)).clamp(0, 1)
    if rope.kind == "yarn":  # blends by the index of the frequency
        count = len(frequencies)
        first, last = (
            count * math.log(rope.trained_context / (2 * math.pi * turns), rope.theta)
            for turns in (many, few)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * count - 1)
        return ((torch.arange(count).float() - first) / (last - first or 1e-3)).clamp(0, 1)
    return torch.full_like(frequencies, rope.kind == "linear")
