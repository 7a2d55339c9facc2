"""Norm, activation, rope and the KV write on a CPU.

With few rows each PyTorch call costs more than its arithmetic, so these make as few as they can
and share what depends only on the batch between layers.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.kernels.cpu.cache import all_rows, cache_matrix, cache_shape
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.ops import HeadNorm, KVCache


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    return _normalized(total, weight, eps), total


def silu_and_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


def rope_and_store(
    qkv: Tensor, cos_sin: Tensor, cache: KVCache, batch: ForwardBatch, norm: HeadNorm | None = None
) -> Tensor:
    kv_heads, head_dim = cache.kv_heads, cache.head_dim
    heads = qkv.view(qkv.shape[0], -1, head_dim)
    queries, turning = heads[:, : -2 * kv_heads], heads[:, :-kv_heads]
    if norm is not None:
        keys = turning[:, -kv_heads:]
        queries.copy_(_normalized(queries, norm.query_weight, norm.eps))
        keys.copy_(_normalized(keys, norm.key_weight, norm.eps))
    cos, sin = batch.once(("angles", id(cos_sin)), lambda: _angles(cos_sin, batch.positions))
    torch.addcmul(turning * cos, turning.roll(head_dim // 2, -1), sin, out=turning)
    _write(heads[:, -2 * kv_heads :], cache, batch)
    return queries


def store(keys: Tensor, values: Tensor, cache: KVCache, batch: ForwardBatch) -> None:
    _write(torch.cat((keys, values), dim=1), cache, batch)


def _normalized(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    inverse = torch.addcmul(_scalar(eps), length, length, value=1 / x.shape[-1]).rsqrt_()
    return (x * inverse).to(x.dtype).mul_(weight)


@functools.cache
def _scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32)


def _angles(cos_sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Factors for a head and for that head with its halves swapped: [tokens, 1, head_dim]."""
    cos, sin = cos_sin[positions, None].chunk(2, dim=-1)
    return torch.cat((cos, cos), dim=-1), torch.cat((-sin, sin), dim=-1)


def _write(heads: Tensor, cache: KVCache, batch: ForwardBatch) -> None:
    """`heads` is [tokens, 2 * kv_heads, head_dim]: keys, then values."""
    rows, live = batch.once(("write", cache_shape(cache)), lambda: _written_rows(cache, batch))
    cache_matrix(cache)[rows] = heads if live is None else heads[live]


def _written_rows(cache: KVCache, batch: ForwardBatch) -> tuple[Tensor, Tensor | None]:
    """[tokens, 2 * kv_heads] without the padding tokens, and if there are any, the others' mask."""
    live, size = batch.slot_mapping >= 0, cache.block_size
    slots = batch.slot_mapping[live]
    rows = all_rows(slots // size * cache.block_stride + slots % size, cache).T
    return rows, None if live.all() else live
