# mypy: allow-untyped-decorators
"""Rope for latent attention, and the write of each token's latent and rope key, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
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
        cache.keys,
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
    )
    return out


@triton.jit(do_not_specialize=["block_stride", "positions", "slots"])
def _latent_rope_and_store(
    queries: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor, compressed: tl.tensor,
    compressed_stride: tl.tensor, out: tl.tensor, cache: tl.tensor, block_stride: tl.tensor,
    norm_weight: tl.tensor, eps: tl.tensor, cos_sin: tl.tensor, positions: tl.tensor,
    slots: tl.tensor, HEADS: tl.constexpr, TILE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    LATENT: tl.constexpr, PADDED_LATENT: tl.constexpr, HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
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
    _rotate(source, target, partner, (head < HEADS) & (pair < HALF), turn)

    slot = tl.load(slots + token)
    if (tl.program_id(1) == 0) & (slot >= 0):
        new = compressed + token * compressed_stride
        place = cache + slot // BLOCK_SIZE * block_stride + slot % BLOCK_SIZE * (LATENT + 2 * HALF)
        dim = tl.arange(0, PADDED_LATENT)
        latent = tl.load(new + dim, dim < LATENT, 0.0).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT + eps)
        latent *= tl.load(norm_weight + dim, dim < LATENT, 0.0).to(tl.float32)
        tl.store(place + dim, latent.to(cache.dtype.element_ty), dim < LATENT)
        _rotate(new + LATENT + first, place + LATENT + first, partner, pair < HALF, turn)


@triton.jit
def _rotate(
    source: tl.tensor, target: tl.tensor, partner: tl.tensor, inside: tl.tensor, turn: tl.tuple
) -> None:
    """The pointers are to the first element of each pair."""
    cos, sin = turn
    a = tl.load(source, inside, 0.0).to(tl.float32)
    b = tl.load(source + partner, inside, 0.0).to(tl.float32)
    tl.store(target, (a * cos - b * sin).to(target.dtype.element_ty), inside)
    tl.store(target + partner, (b * cos + a * sin).to(target.dtype.element_ty), inside)
