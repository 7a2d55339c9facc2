# mypy: allow-untyped-decorators
"""The FP8 KV cache on a GPU; `kernels/kv_float8.py` has the idea.

Triton has no E4M3 type before compute capability 8.9, so kernels are given the cache as bytes. A
tile is widened to the queries' type, which holds every float8 value exactly, and multiplied as any
other. E5M2 is the top half of a float16. On an older card E4M3 is shifted into a float16 that is
256 times too small, and that factor is folded into the scale.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels.ops import KVCache


def as_bytes(cache: KVCache) -> Tensor:
    """Its keys as a kernel takes them, which unless they are float8 is as they are."""
    return cache.keys if cache.scales is None else cache.keys.view(torch.int8)


def fraction_bits(cache: KVCache) -> int:
    return {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}.get(cache.keys.dtype, 0)


def widening(kv_dtype: torch.dtype | None, converts_float8: bool) -> str | None:
    if kv_dtype == torch.float8_e4m3fn:
        return "e4m3" if converts_float8 else "e4m3 by bits"
    return "e5m2" if kv_dtype else None


@triton.jit
def load_stored(
    at: tl.tensor, inside: tl.tensor, dtype: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    """A tile of any cache, as `dtype`. One of float8 still lacks its `read_scale`."""
    WIDENING: tl.constexpr = SHAPE.widening  # Triton 3.6 cannot pass on a plain string
    tile = tl.load(at, inside, 0)
    if WIDENING == "e4m3":
        tile = tile.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif WIDENING == "e4m3 by bits":
        # The exponent's top bit gets a copy of the sign. It must be 1 for NaN and 0 otherwise, and
        # NaN, which is all ones, is the only byte from which adding one carries into it.
        bits = tile.to(tl.int16) << 7
        tile = (bits ^ ((bits + 0x80) & 0x4000)).to(tl.float16, bitcast=True)
    elif WIDENING == "e5m2":
        tile = (tile.to(tl.int16) << 8).to(tl.float16, bitcast=True)
    return tile.to(dtype)


@triton.jit
def read_scale(at: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    WIDENING: tl.constexpr = SHAPE.widening
    return tl.load(at) * (256.0 if WIDENING == "e4m3 by bits" else 1.0)


@triton.jit
def narrow(x: tl.tensor, scale: tl.tensor, FRACTION_BITS: tl.constexpr) -> tl.tensor:
    """The bytes for `x / scale`. Each is written once, so this goes by bits on every card."""
    DROPPED: tl.constexpr = 23 - FRACTION_BITS
    BIAS: tl.constexpr = 7 if FRACTION_BITS == 3 else 15
    LEAST_NORMAL: tl.constexpr = 2.0 ** (1 - BIAS)
    ROUNDER: tl.constexpr = LEAST_NORMAL * 2**DROPPED  # its last bit is worth one subnormal
    x = tl.div_rn(x.to(tl.float32), scale)
    size = tl.minimum(tl.abs(x), 448.0 if FRACTION_BITS == 3 else 57344.0)
    bits = size.to(tl.int32, bitcast=True) - ((127 - BIAS) << 23)
    normal = (bits + ((1 << DROPPED - 1) - 1) + (bits >> DROPPED & 1)) >> DROPPED
    subnormal = (size + ROUNDER).to(tl.int32, bitcast=True) & 0x7F
    code = tl.where(x == x, tl.where(size < LEAST_NORMAL, subnormal, normal), 0x7F)
    return (code | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.int8)
