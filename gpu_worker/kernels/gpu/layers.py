# mypy: allow-untyped-decorators
"""RMSNorm with its residual add, and rope with the KV write (vLLM's `reshape_and_cache`).

Each reads its input once and computes in float32.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.gpu.choices import Choices
from gpu_worker.kernels.gpu.kv_float8 import as_bytes, fraction_bits, narrow
from gpu_worker.kernels.gpu.overlap import await_inputs
from gpu_worker.kernels.gpu.tiles import ceil_div, dense, dense_rows, power_of_two
from gpu_worker.kernels.ops import HeadNorm, KVCache, Parts

SQUARES_TILE = 2048  # columns
ROPE_TILE = 1024  # pairs of elements, over at most 16 heads


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, *, choices: Choices
) -> tuple[Tensor, Tensor]:
    x = dense(x)
    runs, hidden = x.numel() // weight.shape[0], weight.shape[0]
    out = torch.empty_like(x)
    total = x if residual is None else torch.empty_like(x)
    addend = None if residual is None else dense(residual)
    block = power_of_two(hidden)
    warps = min(16, max(1, block // 512))
    _rms_norm[(runs,)](
        x, addend, weight, out, total, eps, hidden, block, num_warps=warps, **choices.overlap
    )
    return out, total


@triton.jit
def _rms_norm(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, out: tl.tensor, total: tl.tensor,
    eps: tl.tensor, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    at = tl.program_id(0).to(tl.int64) * HIDDEN + columns
    dtype = out.dtype.element_ty
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    scales = tl.load(weight + columns, inside, 0.0)
    if residual is not None:
        # The norm is of the sum as it is stored, rounding and all.
        summed = (row + tl.load(residual + at, inside, 0.0).to(tl.float32)).to(dtype)
        tl.store(total + at, summed, inside)
        row = summed.to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / HIDDEN + eps)
    row *= scales.to(tl.float32)
    tl.store(out + at, row.to(dtype), inside)


def sum_squares(x: Tensor, widths: tuple[int, int], factors: tuple[float, float]) -> Tensor:
    x, sums = dense_rows(x), x.new_empty(len(x), 2, dtype=torch.float32)
    _sum_squares[(len(x), 2)](x, sums, x.stride(0), *map(float, factors), *widths, SQUARES_TILE)
    return sums


@triton.jit
def _sum_squares(
    x: tl.tensor, sums: tl.tensor, stride: tl.tensor, first_factor: tl.tensor,
    second_factor: tl.tensor, FIRST: tl.constexpr, SECOND: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    token, run = tl.program_id(0).to(tl.int64), tl.program_id(1)
    end = FIRST + run * SECOND
    squares = tl.full((TILE,), 0.0, tl.float32)
    for start in range(run * FIRST, end, TILE):
        columns = start + tl.arange(0, TILE)
        values = tl.load(x + token * stride + columns, columns < end, 0.0).to(tl.float32)
        squares += values * values
    factor = tl.where(run == 0, first_factor, second_factor)
    tl.store(sums + 2 * token + run, tl.sum(squares) * factor)


class RopeShape(NamedTuple):
    """What the kernel is compiled for."""

    heads: int
    kv_heads: int  # 0 if nothing is stored
    keys_as_values: bool
    norms_values: bool
    block_size: int
    half: int  # of a head
    turning: int  # pairs of a head that rope turns
    spread: bool
    padded_half: int
    tile: int  # heads
    fraction_bits: int  # of a float8 cache


def rope_and_store(
    qkv: Tensor,
    cos_sin: Tensor,
    cache: KVCache,
    batch: ForwardBatch,
    norm: HeadNorm | None = None,
    parts: Parts = "qkv",
    query_scales: Tensor | None = None,
    spread: bool = False,
    *,
    choices: Choices,
) -> Tensor:
    heads = qkv.shape[1] // cache.head_dim - (len(parts) - 1) * cache.kv_heads
    queries = qkv.new_empty(qkv.shape[0], heads, cache.head_dim)
    options = (norm, parts, query_scales, spread)
    _launch_rope(dense_rows(qkv), cache, batch, choices, queries, dense(cos_sin), *options)
    return queries


def store(
    keys: Tensor, values: Tensor, cache: KVCache, batch: ForwardBatch, choices: Choices
) -> None:
    _launch_rope(dense(torch.cat((keys, values), dim=1)), cache, batch, choices)


def _launch_rope(
    qkv: Tensor,
    cache: KVCache,
    batch: ForwardBatch,
    choices: Choices,
    queries: Tensor | None = None,
    cos_sin: Tensor | None = None,
    norm: HeadNorm | None = None,
    parts: Parts = "qkv",
    query_scales: Tensor | None = None,
    spread: bool = False,
) -> None:
    half = cache.head_dim // 2
    shape = RopeShape(
        heads=0 if queries is None else queries.shape[1],
        kv_heads=0 if parts == "q" else cache.kv_heads,
        keys_as_values=parts == "qk",
        norms_values=norm is not None and norm.values,
        block_size=cache.block_size,
        half=half,
        turning=0 if cos_sin is None else cos_sin.shape[1] // 2,
        spread=spread,
        padded_half=power_of_two(half),
        tile=max(1, min(16, ROPE_TILE // power_of_two(half))),
        fraction_bits=fraction_bits(cache),
    )
    _rope_and_store[(qkv.shape[0], ceil_div(shape.heads + 2 * shape.kv_heads, shape.tile))](
        qkv,
        queries,
        as_bytes(cache),
        cache.scales,
        cos_sin,
        query_scales,
        norm and norm.query_weight,
        norm and norm.key_weight,
        norm and norm.eps,
        norm and norm.mean_squares,
        batch.positions,
        batch.slot_mapping,
        qkv.stride(0),
        cache.block_stride,
        shape,
        **choices.overlap,
    )


@triton.jit(do_not_specialize=["positions", "slots", "block_stride"])
def _rope_and_store(
    qkv: tl.tensor, queries: tl.tensor, cache: tl.tensor, kv_scales: tl.tensor, cos_sin: tl.tensor,
    query_scales: tl.tensor, query_weight: tl.tensor, key_weight: tl.tensor, eps: tl.tensor,
    mean_squares: tl.tensor, positions: tl.tensor, slots: tl.tensor, stride: tl.tensor,
    block_stride: tl.tensor, SHAPE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One token and a tile of its heads: queries, keys, values.

    A head is taken as pairs, `a` and `b`: first those that turn together, then the rest.
    """
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * SHAPE.tile + tl.arange(0, SHAPE.tile)[:, None]
    pair = tl.arange(0, SHAPE.padded_half)[None, :]
    at_a, at_b = pair, pair + SHAPE.half
    if SHAPE.turning < SHAPE.half and not SHAPE.spread:
        at_a = tl.where(pair < SHAPE.turning, pair, pair + SHAPE.turning)
        at_b = tl.where(pair < SHAPE.turning, pair + SHAPE.turning, at_b)
    is_query, is_value = head < SHAPE.heads, head >= SHAPE.heads + SHAPE.kv_heads
    inside = (head < SHAPE.heads + 2 * SHAPE.kv_heads) & (pair < SHAPE.half)
    read = tl.where(is_value, head - SHAPE.kv_heads, head) if SHAPE.keys_as_values else head
    source = qkv + token * stride + read * (2 * SHAPE.half)
    a = tl.load(source + at_a, inside, 0.0)
    b = tl.load(source + at_b, inside, 0.0)

    if cos_sin is not None:
        x, y = a.to(tl.float32), b.to(tl.float32)
        if eps is not None:
            mean = tl.sum(x * x + y * y, 1, keep_dims=True) / (2 * SHAPE.half)
            own = 0  # where this head's weights begin
            if mean_squares is not None:
                given = tl.load(mean_squares + 2 * token + tl.where(is_query, 0, 1))
                mean = tl.where(is_value, mean, given)
                own = tl.where(is_query, head, head - SHAPE.heads) * (2 * SHAPE.half)
            inverse = tl.rsqrt(mean + eps)
            if SHAPE.norms_values:
                a, b = (x * inverse).to(a.dtype), (y * inverse).to(b.dtype)
            of_query, of_key = inside & is_query, inside & ~is_query & ~is_value
            x *= inverse * _head_weights(query_weight, key_weight, own + at_a, of_query, of_key)
            y *= inverse * _head_weights(query_weight, key_weight, own + at_b, of_query, of_key)
        position = tl.load(positions + token).to(tl.int64)
        angles = cos_sin + position * (2 * SHAPE.turning) + pair
        cos = tl.load(angles, pair < SHAPE.turning, 1.0)
        sin = tl.load(angles + SHAPE.turning, pair < SHAPE.turning, 0.0)
        x, y = x * cos - y * sin, y * cos + x * sin
        if query_scales is not None:
            scale = tl.where(is_query, tl.load(query_scales + position), 1.0)
            x, y = x * scale, y * scale
        a, b = tl.where(is_value, a, x.to(a.dtype)), tl.where(is_value, b, y.to(b.dtype))
        target = queries + (token * SHAPE.heads + head) * (2 * SHAPE.half)
        tl.store(target + at_a, a, inside & is_query)
        tl.store(target + at_b, b, inside & is_query)

    if SHAPE.kv_heads > 0:
        slot = tl.load(slots + token)
        cached = inside & ~is_query & (slot >= 0)
        row = slot // SHAPE.block_size * block_stride + slot % SHAPE.block_size
        place = cache + (row + (head - SHAPE.heads) * SHAPE.block_size) * (2 * SHAPE.half)
        if kv_scales is not None:
            stored = (head >= SHAPE.heads) & (head < SHAPE.heads + 2 * SHAPE.kv_heads)
            own_scale = tl.load(kv_scales + head - SHAPE.heads, stored, 1.0)
            a = narrow(a, own_scale, SHAPE.fraction_bits)
            b = narrow(b, own_scale, SHAPE.fraction_bits)
        tl.store(place + at_a, a, cached)
        tl.store(place + at_b, b, cached)


@triton.jit
def _head_weights(
    query_weight: tl.tensor, key_weight: tl.tensor, at: tl.tensor, of_query: tl.tensor,
    of_key: tl.tensor,
) -> tl.tensor:  # fmt: skip
    at += tl.full(of_query.shape, 0, tl.int32)
    weights = tl.load(query_weight + at, of_query, 0.0).to(tl.float32)
    if key_weight is not None:
        weights += tl.load(key_weight + at, of_key, 0.0).to(tl.float32)
    return weights
