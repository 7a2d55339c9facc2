"""A layer's paged cache as a matrix with a row for each key, which is what PyTorch can index.

The matrix spans the whole pool, so most of its rows belong to other layers and are never named.
"""

import torch
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.kv_float8 import widen
from gpu_worker.kernels.ops import KVCache


def cache_matrix(cache: KVCache) -> Tensor:
    """[rows, head_dim]. Its rows go by block, then by head (keys, then values), then by token."""
    rows = (len(cache.keys) - 1) * cache.block_stride + 2 * cache.kv_heads * cache.block_size
    return cache.keys.as_strided((rows, cache.head_dim), (cache.head_dim, 1))


def cache_shape(cache: KVCache) -> tuple[int, ...]:
    """Layers that agree in this find their keys in the same rows of their own matrices."""
    return (*cache.keys.shape, cache.block_stride)


def first_rows(
    batch: ForwardBatch, requests: Tensor | int, positions: Tensor, cache: KVCache
) -> Tensor:
    """The row of the first head's key, at these positions of these requests."""
    blocks = batch.block_tables[requests, positions // cache.block_size].long()
    return blocks * cache.block_stride + positions % cache.block_size


def all_rows(first: Tensor, cache: KVCache) -> Tensor:
    """From `first_rows` to those of every key and value: [2 * kv_heads, tokens]."""
    return first + torch.arange(2 * cache.kv_heads)[:, None] * cache.block_size


def gather(cache: KVCache, rows: Tensor) -> Tensor:
    """A copy of `all_rows`: [2 * kv_heads, tokens, head_dim]. Float8 comes back as float32."""
    copy = cache_matrix(cache).index_select(0, rows.view(-1)).view(*rows.shape, cache.head_dim)
    return copy if cache.scales is None else widen(copy, cache.scales.view(-1, 1, 1))
