"""Attention for prompt chunks, on any device.

A chunk has enough queries to repay one copy of its keys and values out of the cache. It is then
taken a tile of queries at a time, which bounds the mask and skips the keys that a tile cannot see.
"""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.ops import AttentionSpec, KVCache
from gpu_worker.kernels.pytorch.cache import all_rows, cache_shape, first_rows, gather

MAX_QUERIES = 128  # in a tile
MAX_SCORES = 2**24  # in a tile, over all heads


@dataclass(frozen=True, slots=True, eq=False)
class Chunk:
    tokens: slice
    rows: Tensor  # [2 * kv_heads, keys]: every key that some query sees; the queries' own come last


def prefill_attention(
    queries: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec
) -> list[Tensor]:
    """The results for the batch's prompt tokens, as consecutive pieces."""
    window = spec.window
    key = ("prefill", window, cache_shape(cache))
    pieces = []
    for chunk in batch.once(key, lambda: _chunks(batch, cache, window)):
        own = queries[chunk.tokens]
        if not chunk.rows.shape[1]:
            pieces.append(own.new_zeros(own.shape))
            continue
        seen = gather(cache, chunk.rows).float()
        step = min(MAX_QUERIES, max(1, MAX_SCORES // (own.shape[1] * chunk.rows.shape[1])))
        earlier = chunk.rows.shape[1] - len(own)
        for first in range(0, len(own), step):
            tile = own[first : first + step]
            oldest = 0 if window is None else max(0, earlier + first + 1 - window)
            visible = seen[:, oldest : earlier + first + len(tile)]
            pieces.append(_attend(tile.float(), visible, spec).to(own.dtype))
    return pieces


def _chunks(batch: ForwardBatch, cache: KVCache, window: int | None) -> list[Chunk]:
    chunks, first = [], batch.decode_tokens
    contexts = batch.seq_lens.tolist()
    for request, length in enumerate(batch.prefill_lens, start=batch.num_decodes):
        oldest = 0 if window is None else max(0, contexts[request] - length + 1 - window)
        positions = torch.arange(oldest, contexts[request])
        rows = all_rows(first_rows(batch, request, positions, cache), cache)
        chunks.append(Chunk(slice(first, first + length), rows))
        first += length
    return chunks


def _attend(queries: Tensor, seen: Tensor, spec: AttentionSpec) -> Tensor:
    """`seen` is [2 * kv_heads, keys, head_dim], and ends with the queries' own keys."""
    scale, window, softcap = spec.scale, spec.window, spec.softcap
    count, length = len(queries), seen.shape[1]
    hidden = partial(torch.full, (count, length), -torch.inf, dtype=torch.float32)
    mask = hidden().triu_(length - count + 1)
    if window is not None:
        mask += hidden().tril_(length - count - window)
    keys, values = seen[None].chunk(2, dim=1)
    by_head = queries.transpose(0, 1)[None]
    if softcap is None and spec.sinks is None:
        out = F.scaled_dot_product_attention(
            by_head, keys, values, mask, scale=scale, enable_gqa=True
        )
    else:
        grouped = by_head.reshape(1, keys.shape[1], -1, keys.shape[3])
        scores = (grouped @ keys.mT).view(-1, count, length).mul_(scale)
        if softcap is not None:
            scores.div_(softcap).tanh_().mul_(softcap)
        scores.add_(mask)
        if spec.sinks is not None:
            scores = torch.cat((scores, spec.sinks[:, None, None].expand(-1, count, 1)), dim=-1)
        weights = scores.softmax(-1)[..., :length].view(*grouped.shape[:3], length)
        out = (weights @ values).view(by_head.shape)
    return out[0].transpose(0, 1)
