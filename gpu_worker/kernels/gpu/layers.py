# mypy: allow-untyped-decorators
"""Norm, activation, rope and the KV write: each reads its input once and computes in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.gpu.tiles import ceil_div, dense, power_of_two
from gpu_worker.kernels.ops import HeadNorm, KVCache

SILU_TILE = 1024  # columns
ROPE_TILE = 16  # heads


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    x = dense(x)
    tokens, hidden = x.shape
    out = torch.empty_like(x)
    total = x if residual is None else torch.empty_like(x)
    addend = None if residual is None else dense(residual)
    block = power_of_two(hidden)
    warps = min(16, max(1, block // 512))
    _rms_norm[(tokens,)](x, addend, weight, out, total, eps, hidden, block, num_warps=warps)
    return out, total


@triton.jit
def _rms_norm(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, out: tl.tensor, total: tl.tensor,
    eps: tl.tensor, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    at = tl.program_id(0).to(tl.int64) * HIDDEN + columns
    dtype = out.dtype.element_ty
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    if residual is not None:
        # The norm is of the sum as it is stored, rounding and all.
        summed = (row + tl.load(residual + at, inside, 0.0).to(tl.float32)).to(dtype)
        tl.store(total + at, summed, inside)
        row = summed.to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / HIDDEN + eps)
    row *= tl.load(weight + columns, inside, 0.0).to(tl.float32)
    tl.store(out + at, row.to(dtype), inside)


def silu_and_mul(gate_up: Tensor) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    _silu_and_mul[(tokens, ceil_div(width, SILU_TILE))](dense(gate_up), out, width, SILU_TILE)
    return out


@triton.jit
def _silu_and_mul(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gate = tl.load(gate_up + 2 * row + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + 2 * row + WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row + columns, (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty), inside)


def rope_and_store(
    qkv: Tensor, cos_sin: Tensor, cache: KVCache, batch: ForwardBatch, norm: HeadNorm | None = None
) -> Tensor:
    heads = qkv.shape[1] // cache.head_dim - 2 * cache.kv_heads
    queries = qkv.new_empty(qkv.shape[0], heads, cache.head_dim)
    _launch_rope(dense(qkv), queries, dense(cos_sin), cache, batch, norm)
    return queries


def store(keys: Tensor, values: Tensor, cache: KVCache, batch: ForwardBatch) -> None:
    _launch_rope(dense(torch.cat((keys, values), dim=1)), None, None, cache, batch, None)


def _launch_rope(
    qkv: Tensor,
    queries: Tensor | None,
    cos_sin: Tensor | None,
    cache: KVCache,
    batch: ForwardBatch,
    norm: HeadNorm | None,
) -> None:
    heads = 0 if queries is None else queries.shape[1]
    _rope_and_store[(qkv.shape[0], ceil_div(heads + 2 * cache.kv_heads, ROPE_TILE))](
        qkv,
        queries,
        cache.keys,
        cos_sin,
        norm and norm.query_weight,
        norm and norm.key_weight,
        norm and norm.eps,
        batch.positions,
        batch.slot_mapping,
        cache.block_stride,
        HEADS=heads,
        KV_HEADS=cache.kv_heads,
        BLOCK_SIZE=cache.block_size,
        HALF=cache.head_dim // 2,
        BLOCK=power_of_two(cache.head_dim // 2),
        TILE=ROPE_TILE,
    )


@triton.jit(do_not_specialize=["positions", "slots", "block_stride"])
def _rope_and_store(
    qkv: tl.tensor, queries: tl.tensor, cache: tl.tensor, cos_sin: tl.tensor,
    query_weight: tl.tensor, key_weight: tl.tensor, eps: tl.tensor, positions: tl.tensor,
    slots: tl.tensor, block_stride: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One token and a tile of its heads: queries, keys, values. `a` and `b` are their halves."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    dim = tl.arange(0, BLOCK)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (dim < HALF)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * (2 * HALF) + dim
    a = tl.load(source, inside, 0.0)
    b = tl.load(source + HALF, inside, 0.0)

    if cos_sin is not None:
        x, y = a.to(tl.float32), b.to(tl.float32)
        if eps is not None:
            inverse = tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / (2 * HALF) + eps)
            x *= inverse * _head_weights(query_weight, key_weight, head < HEADS, dim, HALF, 0)
            y *= inverse * _head_weights(query_weight, key_weight, head < HEADS, dim, HALF, HALF)
        angles = cos_sin + tl.load(positions + token).to(tl.int64) * (2 * HALF) + dim
        cos = tl.load(angles, dim < HALF, 0.0)
        sin = tl.load(angles + HALF, dim < HALF, 0.0)
        turns = head < HEADS + KV_HEADS
        a = tl.where(turns, (x * cos - y * sin).to(a.dtype), a)
        b = tl.where(turns, (y * cos + x * sin).to(b.dtype), b)
        target = queries + (token * HEADS + head) * (2 * HALF) + dim
        tl.store(target, a, inside & (head < HEADS))
        tl.store(target + HALF, b, inside & (head < HEADS))

    slot = tl.load(slots + token)
    cached = inside & (head >= HEADS) & (slot >= 0)
    row = slot // BLOCK_SIZE * block_stride + (head - HEADS) * BLOCK_SIZE + slot % BLOCK_SIZE
    place = cache + row * (2 * HALF) + dim
    tl.store(place, a, cached)
    tl.store(place + HALF, b, cached)


@triton.jit
def _head_weights(
    query_weight: tl.tensor, key_weight: tl.tensor, is_query: tl.tensor, dim: tl.tensor,
    HALF: tl.constexpr, FROM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    for_queries = tl.load(query_weight + FROM + dim, dim < HALF, 0.0)
    for_keys = tl.load(key_weight + FROM + dim, dim < HALF, 0.0)
    return tl.where(is_query, for_queries, for_keys).to(tl.float32)
