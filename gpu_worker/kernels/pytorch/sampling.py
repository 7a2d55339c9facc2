"""Sampling on a CPU. Each row pays only for what it asks for.

NumPy does the argmax and the sort, because its versions use vector instructions and PyTorch's
do not. Noise is hashed only for tokens that survive truncation.
"""

import numpy as np
import torch
from torch import Tensor

from gpu_worker.kernels.noise import MAX_TEMPERATURE, gumbel_noise
from gpu_worker.kernels.ops import SamplingMetadata

MAX_LOGITS = 2**19  # handled at once; keeps the temporaries in the processor's cache


def sample(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    chosen = _argmax(logits)
    if not metadata.any_random:
        return chosen
    vocabulary = logits.shape[1]
    random = metadata.temperatures > 0
    limited = (metadata.top_ks > 0) & (metadata.top_ks < vocabulary)
    truncated = limited | (metadata.top_ps < 1) | (metadata.min_ps > 0)
    step = max(1, MAX_LOGITS // vocabulary)
    for wanted, draw in ((random & ~truncated, _draw_any), (random & truncated, _draw_kept)):
        rows = wanted.nonzero()[:, 0]
        for first in range(0, len(rows), step):
            part = rows[first : first + step]
            chosen[part] = draw(logits.index_select(0, part), metadata, part)
    return chosen


def _draw_any(logits: Tensor, metadata: SamplingMetadata, rows: Tensor) -> Tensor:
    return _gumbel_argmax(logits, torch.arange(logits.shape[1], dtype=torch.int32), metadata, rows)


def _draw_kept(logits: Tensor, metadata: SamplingMetadata, rows: Tensor) -> Tensor:
    lowest = cutoffs(logits, metadata, rows)
    dropped = logits.numpy() < lowest.numpy()
    tokens = torch.from_numpy(np.flatnonzero(~dropped.all(axis=0))).int()
    kept = logits.index_select(1, tokens)
    return _gumbel_argmax(kept.masked_fill_(kept < lowest, -torch.inf), tokens, metadata, rows)


def _gumbel_argmax(
    logits: Tensor, tokens: Tensor, metadata: SamplingMetadata, rows: Tensor
) -> Tensor:
    """The Gumbel-max winner among `tokens`, whose logits these are."""
    noise = gumbel_noise(
        metadata.seeds[rows], metadata.choices[rows], metadata.positions[rows], tokens
    )
    noise.mul_(metadata.temperatures[rows, None].clamp_(max=MAX_TEMPERATURE))
    return tokens[_argmax(noise.add_(logits))]


def cutoffs(logits: Tensor, metadata: SamplingMetadata, rows: Tensor) -> Tensor:
    """The lowest logit that each row keeps: [rows, 1]."""
    vocabulary = logits.shape[1]
    top_ks, top_ps = metadata.top_ks[rows, None].long(), metadata.top_ps[rows, None]
    temperatures = metadata.temperatures[rows, None]
    # Negated, so that the best comes first and each row rises, as `searchsorted` needs.
    costs = torch.from_numpy(np.sort(logits.neg().numpy()))
    last = torch.where(top_ks > 0, top_ks, vocabulary).clamp_(max=vocabulary) - 1
    counts = torch.searchsorted(costs, costs.gather(1, last), right=True).clamp_(1, vocabulary)
    mass = (costs[:, :1] - costs[:, : int(counts.max())]).div_(temperatures).exp_().cumsum_(-1)
    enough = torch.searchsorted(mass, top_ps * mass.gather(1, counts - 1))
    last = torch.where(top_ps < 1, torch.minimum(last, enough), last)
    by_min_p = temperatures * metadata.min_ps[rows, None].log() - costs[:, :1]
    return torch.maximum(-costs.gather(1, last), by_min_p)


def _argmax(scores: Tensor) -> Tensor:
    return torch.from_numpy(scores.detach().numpy().argmax(axis=-1).astype(np.int32))
