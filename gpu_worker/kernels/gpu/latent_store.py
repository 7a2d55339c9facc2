# mypy: allow-untyped-decorators
"""MLA's rope, and the write of each token's latent and rope key, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.gpu.kv_float8 import as_bytes, fraction_bits, narrow
from gpu_worker.kernels.gpu.tiles import ceil_div, dense, power_of_two
from gpu_worker.kernels.ops import KVCache, LatentRope

HEADS_TILE = 16


def latent_rope_and_store(
    queries: Tensor, compressed: Tensor, rope: LatentRope, cache: KVCache, batch: ForwardBatch
) -> Tensor:
    (tokens, heads, rope_dim), latent_dim = queries.shape, cache.values.shape[3]
    out = queries.new_empty(queries.shape)
    _latent_rope_and_store[(tokens, ceil_div(heads, HEADS_TILE))](
        queries,
        queries.stride(0),
        queries.stride(1),
        compressed,
        compressed.stride(0),
        out,
        as_bytes(cache),
        cache.scales,
        cache.keys.stride(0),
        rope.norm_weight,
        rope.eps,
        dense(rope.cos_sin),
        batch.positions,
        batch.slot_mapping,
        HEADS=heads,
        TILE=HEADS_TILE,
        BLOCK_SIZE=cache.block_size,
        LATENT=latent_dim,
        PADDED_LATENT=power_of_two(latent_dim),
        HALF=rope_dim // 2,
        PADDED_HALF=power_of_two(rope_dim // 2),
        INTERLEAVED=rope.interleaved,
        FRACTION_BITS=fraction_bits(cache),
    )
    return out


@triton.jit(do_not_specialize=["block_stride", "positions", "slots"])
def _latent_rope_and_store(
    queries: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor, compressed: tl.tensor,
    compressed_stride: tl.tensor, out: tl.tensor, cache: tl.tensor, kv_scales: tl.tensor,
    block_stride: tl.tensor, norm_weight: tl.tensor, eps: tl.tensor, cos_sin: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, HEADS: tl.constexpr, TILE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, LATENT: tl.constexpr, PADDED_LATENT: tl.constexpr, HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr, INTERLEAVED: tl.constexpr, FRACTION_BITS: tl.constexpr,
) -> None:  # fmt: skip
    """One token and a tile of its heads. The program with the first tile also writes the cache."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    pair = tl.arange(0, PADDED_HALF)[None, :]
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * (2 * HALF) + pair
    turn = tl.load(angles, pair < HALF, 0.0), tl.load(angles + HALF, pair < HALF, 0.0)
    first = 2 * pair if INTERLEAVED else pair
    partner = 1 if INTERLEAVED else HALF
    source = queries + token * token_stride + head * head_stride + first
    target = out + (token * HEADS + head) * (2 * HALF) + first
    inside = (head < HEADS) & (pair < HALF)
    a, b = _rotated(source, partner, inside, turn)
    tl.store(target, a, inside)
    tl.store(target + partner, b, inside)

    slot = tl.load(slots + token)
    if (tl.program_id(1) == 0) & (slot >= 0):
        new = compressed + token * compressed_stride
        place = cache + slot // BLOCK_SIZE * block_stride + slot % BLOCK_SIZE * (LATENT + 2 * HALF)
        dim = tl.arange(0, PADDED_LATENT)
        latent = tl.load(new + dim, dim < LATENT, 0.0).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT + eps)
        latent *= tl.load(norm_weight + dim, dim < LATENT, 0.0).to(tl.float32)
        normed = latent.to(compressed.dtype.element_ty)
        key_a, key_b = _rotated(new + LATENT + first, partner, pair < HALF, turn)
        if kv_scales is not None:
            scale = tl.load(kv_scales)
            normed = narrow(normed, scale, FRACTION_BITS)
            key_a, key_b = narrow(key_a, scale, FRACTION_BITS), narrow(key_b, scale, FRACTION_BITS)
        tl.store(place + dim, normed, dim < LATENT)
        tl.store(place + LATENT + first, key_a, pair < HALF)
        tl.store(place + LATENT + first + partner, key_b, pair < HALF)


@triton.jit
def _rotated(source: tl.tensor, partner: tl.tensor, inside: tl.tensor, turn: tl.tuple) -> tl.tuple:
    """The pointers are to the first element of each pair."""
    cos, sin = turn
    a = tl.load(source, inside, 0.0).to(tl.float32)
    b = tl.load(source + partner, inside, 0.0).to(tl.float32)
    dtype = source.dtype.element_ty
    return (a * cos - b * sin).to(dtype), (b * cos + a * sin).to(dtype)
