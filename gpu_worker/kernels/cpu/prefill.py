"""Attention for prompt chunks on a CPU.

A chunk has enough queries to repay one copy of its keys and values out of the cache. It is then
taken a tile of queries at a time, which bounds the mask and skips the keys that a tile cannot see.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.ops import KVCache

MAX_QUERIES = 128  # in a tile
MAX_SCORES = 2**24  # in a tile, over all heads


@dataclass(frozen=True, slots=True, eq=False)
class Chunk:
    tokens: slice
    slots: Tensor  # of every key that some query sees; the queries' own come last


def prefill_attention(
    queries: Tensor,
    cache: KVCache,
    batch: ForwardBatch,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> list[Tensor]:
    """The results for the batch's prompt tokens, as consecutive pieces."""
    key = ("prefill", window, cache.block_size)
    heads = cache.data.view(2 * cache.kv_heads, -1, cache.head_dim)
    pieces = []
    for chunk in batch.once(key, lambda: _chunks(batch, cache.block_size, window)):
        own = queries[chunk.tokens]
        if not len(chunk.slots):
            pieces.append(own.new_zeros(own.shape))
            continue
        seen = heads.index_select(1, chunk.slots).float()
        step = min(MAX_QUERIES, max(1, MAX_SCORES // (own.shape[1] * len(chunk.slots))))
        earlier = len(chunk.slots) - len(own)
        for first in range(0, len(own), step):
            tile = own[first : first + step]
            oldest = 0 if window is None else max(0, earlier + first + 1 - window)
            visible = seen[:, oldest : earlier + first + len(tile)]
            pieces.append(_attend(tile.float(), visible, scale, window, softcap).to(own.dtype))
    return pieces


def slots_of(
    batch: ForwardBatch, requests: Tensor | int, positions: Tensor, block_size: int
) -> Tensor:
    """Where in the cache these positions of these requests are."""
    blocks = batch.block_tables[requests, positions // block_size].long()
    return blocks * block_size + positions % block_size


def _chunks(batch: ForwardBatch, block_size: int, window: int | None) -> list[Chunk]:
    chunks, first = [], batch.decode_tokens
    contexts = batch.seq_lens.tolist()
    for request, length in enumerate(batch.prefill_lens, start=batch.num_decodes):
        oldest = 0 if window is None else max(0, contexts[request] - length + 1 - window)
        positions = torch.arange(oldest, contexts[request])
        slots = slots_of(batch, request, positions, block_size)
        chunks.append(Chunk(slice(first, first + length), slots))
        first += length
    return chunks


def _attend(
    queries: Tensor, seen: Tensor, scale: float, window: int | None, softcap: float | None
) -> Tensor:
    """`seen` is [2 * kv_heads, keys, head_dim], and ends with the queries' own keys."""
    count, length = len(queries), seen.shape[1]
    mask = torch.full((count, length), -torch.inf).triu_(length - count + 1)
    if window is not None:
        mask += torch.full((count, length), -torch.inf).tril_(length - count - window)
    keys, values = seen[None].chunk(2, dim=1)
    by_head = queries.transpose(0, 1)[None]
    if softcap is None:
        out = F.scaled_dot_product_attention(
            by_head, keys, values, mask, scale=scale, enable_gqa=True
        )
    else:
        grouped = by_head.reshape(1, keys.shape[1], -1, keys.shape[3])
        scores = (grouped @ keys.mT).mul_(scale / softcap).tanh_().mul_(softcap)
        scores.view(-1, count, length).add_(mask)
        out = (scores.softmax(-1) @ values).view(by_head.shape)
    return out[0].transpose(0, 1)
