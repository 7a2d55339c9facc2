"""Norm, activation, rope and the KV write on a CPU.

With few rows each PyTorch call costs more than its arithmetic, so these make as few as they can
and share what depends only on the batch between layers.
"""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.kv_float8 import narrow
from gpu_worker.kernels.ops import Activation, HeadNorm, KVCache, Parts
from gpu_worker.kernels.pytorch.cache import all_rows, cache_matrix, cache_shape
from gpu_worker.kernels.reference import ACTIVATIONS


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    if total.shape[-1] == len(weight):
        return _normalized(total, weight, eps), total
    runs = torch.unflatten(total, -1, (-1, len(weight)))
    return _normalized(runs, weight, eps).flatten(-2), total


def act_and_mul(gate: Tensor, x: Tensor, activation: Activation) -> Tensor:
    factors = ACTIVATIONS[activation](gate)
    return factors.mul_(x) if gate.shape == x.shape else factors * x


def rope_and_store(
    qkv: Tensor,
    cos_sin: Tensor,
    cache: KVCache,
    batch: ForwardBatch,
    norm: HeadNorm | None = None,
    parts: Parts = "qkv",
    query_scales: Tensor | None = None,
    spread: bool = False,
) -> Tensor:
    kv_heads = 0 if parts == "q" else cache.kv_heads
    turned = cache.head_dim if spread else cos_sin.shape[1]
    heads = torch.unflatten(qkv, 1, (-1, cache.head_dim))
    if parts == "qk":
        heads = torch.cat((heads, heads[:, -kv_heads:]), dim=1)
    count = heads.shape[1] - 2 * kv_heads
    queries, turning = heads[:, :count], heads[:, : count + kv_heads, :turned]
    if norm is not None:
        _normalize_heads(heads.split_with_sizes((count, kv_heads, kv_heads), dim=1), norm)
    key = ("angles", id(cos_sin), turned)
    cos, sin = batch.once(key, lambda: _angles(cos_sin, batch.positions, turned))
    torch.addcmul(turning * cos, turning.roll(turned // 2, -1), sin, out=turning)
    if kv_heads:
        _write(heads[:, count:], cache, batch)
    if query_scales is not None:
        queries.mul_(query_scales[batch.positions, None, None])
    return queries


def store(keys: Tensor, values: Tensor, cache: KVCache, batch: ForwardBatch) -> None:
    _write(torch.cat((keys, values), dim=1), cache, batch)


def _normalize_heads(qkv: Sequence[Tensor], norm: HeadNorm) -> None:
    for column, weight in enumerate((norm.query_weight, norm.key_weight)):
        if weight is None:
            continue
        heads = qkv[column]
        if norm.mean_squares is None:
            heads.copy_(_normalized(heads, weight, norm.eps))
        else:
            inverse = (norm.mean_squares[:, column, None, None] + norm.eps).rsqrt_()
            heads.copy_((heads * inverse).mul_(weight.view(heads.shape[1:])))
    if norm.values:
        qkv[2].copy_(_normalized(qkv[2], _scalar(1.0), norm.eps))


def _normalized(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    inverse = torch.addcmul(_scalar(eps), length, length, value=1 / x.shape[-1]).rsqrt_()
    return (x * inverse).mul_(weight).to(x.dtype)


@functools.cache
def _scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32)


def _angles(cos_sin: Tensor, positions: Tensor, turned: int) -> tuple[Tensor, Tensor]:
    """Factors for a head and for that head with its halves swapped: [tokens, 1, turned]."""
    cos, sin = cos_sin[positions, None].chunk(2, dim=-1)
    if still := turned // 2 - cos.shape[-1]:
        cos, sin = F.pad(cos, (0, still), value=1.0), F.pad(sin, (0, still))
    return torch.cat((cos, cos), dim=-1), torch.cat((-sin, sin), dim=-1)


def _write(heads: Tensor, cache: KVCache, batch: ForwardBatch) -> None:
    """`heads` is [tokens, 2 * kv_heads, head_dim]: keys, then values."""
    rows, live = batch.once(("write", cache_shape(cache)), lambda: _written_rows(cache, batch))
    if cache.scales is not None:
        heads = narrow(heads, cache.scales.view(-1, 1), cache.keys.dtype)
    cache_matrix(cache)[rows] = heads if live is None else heads[live]


def _written_rows(cache: KVCache, batch: ForwardBatch) -> tuple[Tensor, Tensor | None]:
    """[tokens, 2 * kv_heads] without the padding tokens, and if there are any, the others' mask."""
    live, size = batch.slot_mapping >= 0, cache.block_size
    slots = batch.slot_mapping[live]
    rows = all_rows(slots // size * cache.block_stride + slots % size, cache).T
    return rows, None if live.all() else live
