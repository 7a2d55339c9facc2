"""Two-way attention within the pieces of images, in PyTorch's own attention on every backend.

Such a piece lies whole in one chunk, so its keys are all in the cache before any query reads them.
The causal kernels run first, on the whole batch, and then each piece's results are replaced.
"""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpu_worker.kernels.forward_batch import ForwardBatch, Piece
from gpu_worker.kernels.ops import AttentionSpec, KVCache
from gpu_worker.kernels.reference import read

MAX_GATHERED = 2**24  # elements of keys that leave the cache at once, unless one head has more
# Not cuDNN, which would compile a kernel for each length of context.
ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend_two_way(
    queries: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec, out: Tensor
) -> None:
    if spec.softcap is not None or spec.sinks is not None:
        raise ValueError("Two-way attention has neither a soft cap nor sinks")
    group = queries.shape[1] // cache.kv_heads
    dtype = torch.float32 if queries.is_cpu else queries.dtype
    for piece in batch.images.pieces if batch.images else ():
        shape = piece, spec.window, group, cache.block_size
        blocks, offsets, mask = batch.once(shape, partial(_visible, batch, *shape, dtype))
        # The query heads that share a KV head go end to end, as if they were more tokens.
        own, results = (
            torch.unflatten(each[piece.tokens], 1, (-1, group)).permute(1, 2, 0, 3)
            for each in (queries, out)
        )
        step = max(MAX_GATHERED // (len(blocks) * cache.head_dim), 1)
        for first in range(0, cache.kv_heads, step):
            heads = slice(first, first + step)
            seen = read(_of_heads(cache, heads), blocks, offsets)
            k, v = (each.to(dtype).transpose(0, 1)[None] for each in seen)
            q = own[heads].flatten(1, 2)[None].to(dtype)
            with sdpa_kernel(ANY_LENGTH):
                result = F.scaled_dot_product_attention(q, k, v, mask, scale=spec.scale)
            results[heads] = torch.unflatten(result[0], 1, (group, -1))


def _visible(
    batch: ForwardBatch,
    piece: Piece,
    window: int | None,
    group: int,
    block_size: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The blocks and offsets of the keys that the piece sees, and a mask if its queries differ."""
    start, end = piece.position, piece.position + piece.length
    oldest = max(start + 1 - (window or end), 0)
    seen = torch.arange(oldest, end, device=batch.block_tables.device)
    places = batch.block_tables[piece.request, seen // block_size].long(), seen % block_size
    if window is None or end <= window:
        return *places, None
    behind = seen <= seen[start - oldest :].repeat(group)[:, None] - window
    return *places, torch.zeros_like(behind, dtype=dtype).masked_fill_(behind, -torch.inf)


def _of_heads(cache: KVCache, heads: slice) -> KVCache:
    scales = None if cache.scales is None else cache.scales[:, heads]
    return replace(cache, keys=cache.keys[:, heads], values=cache.values[:, heads], scales=scales)
