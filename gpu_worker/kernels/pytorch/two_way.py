"""Two-way attention within the pieces of images, in PyTorch's own attention on every backend.

Such a piece lies whole in one chunk, so its keys are all in the cache before any query reads them.
The causal kernels run first, on the whole batch, and then each piece's results are replaced.

The step that sizes a GPU's pool has no image, so this must take less memory than an MLP does.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpu_worker.kernels.forward_batch import ForwardBatch, Piece
from gpu_worker.kernels.ops import AttentionSpec, KVCache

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
        shape = piece, spec.window, cache.block_size
        slots = batch.once(shape, partial(_visible, batch, *shape))
        seen = len(slots[0])
        mask = _mask(piece, seen, spec.window, group, dtype, queries.device)
        # The query heads that share a KV head go end to end, as if they were more tokens.
        own, results = (
            torch.unflatten(each[piece.tokens], 1, (-1, group)).permute(1, 2, 0, 3)
            for each in (queries, out)
        )
        step = max(MAX_GATHERED // (seen * cache.head_dim), 1)
        for first in range(0, cache.kv_heads, step):
            heads = slice(first, first + step)
            k, v = (_gather(cache, part, heads, *slots, dtype) for part in range(2))
            q = own[heads].flatten(1, 2)[None].to(dtype)
            with sdpa_kernel(ANY_LENGTH):
                result = F.scaled_dot_product_attention(q, k, v, mask, scale=spec.scale)
            results[heads] = torch.unflatten(result[0], 1, (group, -1))
            del k, v  # before the next heads' are gathered


def _visible(
    batch: ForwardBatch, piece: Piece, window: int | None, block_size: int
) -> tuple[Tensor, Tensor]:
    """The blocks and offsets of the keys that some token of the piece sees."""
    start, end = piece.position, piece.position + piece.length
    oldest = max(start + 1 - (window or end), 0)
    seen = torch.arange(oldest, end, device=batch.block_tables.device)
    return batch.block_tables[piece.request, seen // block_size].long(), seen % block_size


def _mask(
    piece: Piece,
    seen: int,
    window: int | None,
    group: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor | None:
    """Hides the keys behind each token's window. The piece's own are the last of the `seen`."""
    if window is None or seen <= window:
        return None
    hidden = torch.full((group, piece.length, seen), -torch.inf, dtype=dtype, device=device)
    return hidden.tril_(seen - piece.length - window).flatten(0, 1)


def _gather(
    cache: KVCache, part: int, heads: slice, blocks: Tensor, offsets: Tensor, dtype: torch.dtype
) -> Tensor:
    """[1, heads, slots, head_dim] of the keys (part 0) or of the values (1)."""
    rows = (cache.keys, cache.values)[part][blocks, heads, offsets].to(dtype)
    if cache.scales is not None:
        rows.mul_(cache.scales[part, heads, None])
    return rows.transpose(0, 1)[None]
