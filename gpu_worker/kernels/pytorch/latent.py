"""Latent attention (MLA) in PyTorch, on any device.

Every head reads the same latents, so the heads of a few tokens are the rows of two plain products.
Decoding and prompts go the same way.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.kv_float8 import widen
from gpu_worker.kernels.ops import KVCache

MAX_SCORES = 2**24  # held at once, unless one token has more


def latent_attention(
    absorbed: Tensor, rope_queries: Tensor, cache: KVCache, batch: ForwardBatch, scale: float
) -> Tensor:
    out, (_, heads, latent_dim) = absorbed.new_zeros(absorbed.shape), absorbed.shape
    requests = batch.once("latent requests", lambda: list(_requests(batch, cache.block_size)))
    for tokens, context, blocks in requests:
        keys = cache.keys[blocks].flatten(0, 2)[:context]
        keys = keys.float() if cache.scales is None else widen(keys, cache.scales[0])
        step = max(1, MAX_SCORES // (heads * context))
        for first in tokens[::step]:
            end = min(first + step, tokens.stop)
            seen = keys[: context - (tokens.stop - end)]
            queries = torch.cat((absorbed[first:end], rope_queries[first:end]), dim=2).float()
            scores = (queries @ seen.T).mul_(scale)  # [tokens, heads, keys]
            if (count := end - first) > 1:
                scores[..., -count:] += scores.new_full((count, count), -torch.inf).triu(1)[:, None]
            out[first:end] = scores.softmax(-1) @ seen[:, :latent_dim]
    return out


def _requests(batch: ForwardBatch, block_size: int) -> Iterator[tuple[range, int, Tensor]]:
    """The tokens, the context length and the blocks of each request that is not padding."""
    starts = batch.query_start_loc.tolist()
    for request, context in enumerate(batch.seq_lens.tolist()):
        if context:
            blocks = batch.block_tables[request, : -(-context // block_size)]
            yield range(starts[request], starts[request + 1]), context, blocks
