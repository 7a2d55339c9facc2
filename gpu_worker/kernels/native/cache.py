"""A layer's paged cache, as the `Cache` of `csrc/kernels.h`."""

import torch

from gpu_worker.kernels.kv_float8 import FLOAT8_TYPES
from gpu_worker.kernels.native.structs import DTYPES, FLOAT8, Fields
from gpu_worker.kernels.ops import KVCache

HEADS_IN_A_TILE = range(32, 7, -1)  # the most first


def cache_fields(cache: KVCache, dtype: torch.dtype) -> Fields:
    """`dtype` is that of the activations."""
    if not (cache.keys[0].mT.is_contiguous() and cache.values[0].is_contiguous()):
        raise ValueError("The cache must be laid out by this backend's view_cache")
    return _fields(cache, dtype, cache.kv_heads)


def latent_cache_fields(cache: KVCache, dtype: torch.dtype, heads: int) -> Fields:
    """The kernel gives a thread all the heads that share a KV head, which here is every one.

    So it is told of several KV heads, which all lie in the same place.
    """
    if not cache.keys[0].is_contiguous() or cache.keys.data_ptr() != cache.values.data_ptr():
        raise ValueError("The cache must hold a latent and a rope key for each token")
    tiles = next((heads // size for size in HEADS_IN_A_TILE if heads % size == 0), 1)
    return _fields(cache, dtype, tiles)


def _fields(cache: KVCache, dtype: torch.dtype, kv_heads: int) -> Fields:
    size, stored = cache.block_size, cache.keys.dtype
    if size & (size - 1) or stored not in ((dtype,) if cache.scales is None else FLOAT8_TYPES):
        raise ValueError(
            f"The cache must hold {dtype}, or float8 with scales, in blocks whose size is a power "
            "of two"
        )
    return {
        "keys": cache.keys,
        "values": cache.values,
        "dtype": DTYPES.index(dtype) if stored == dtype else FLOAT8[stored],
        "scales": cache.scales,
        "block_stride": cache.keys.stride(0),
        "kv_heads": kv_heads,
        "block_size": size,
        "key_dim": cache.head_dim,
        "value_dim": cache.values.shape[3],
    }
