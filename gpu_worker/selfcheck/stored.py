"""The caches that cases write into, and how what a kernel wrote is compared with the reference.

Two right kernels may differ in a last bit, and then round to different float8 values. So the
reference writes its keys and values unrounded, into an `exact` cache, and a byte is wrong only by
as far as the exact value lies outside those that round to it.
"""

import torch
from torch import Tensor

from gpu_worker.kernels.ops import KVCache
from gpu_worker.kv_cache.spec import Scales
from gpu_worker.selfcheck.shapes import KernelShapes


def case_scales(shapes: KernelShapes, kv_heads: int, latent: bool = False) -> Scales:
    """They all differ, and are so small that some of a case's elements are beyond the range."""
    if shapes.kv_dtype is None:
        return None
    least = 2.5 / torch.finfo(shapes.kv_dtype).max
    keys = tuple(least * (1 + head / 3) for head in range(kv_heads))
    return keys, keys if latent else tuple(1.7 * each for each in keys)


def unrounded_copy(cache: KVCache, dtype: torch.dtype) -> KVCache:
    """Of a cache that holds only NaN."""
    return KVCache(cache.keys.to(dtype, copy=True), cache.values.to(dtype, copy=True))


def contents(cache: KVCache, exact: KVCache) -> tuple[Tensor, Tensor]:
    """Its keys and values: a row for each head of each slot, and zeros where none is written."""
    keys, values = cache.keys, cache.values
    if cache.scales is not None:
        keys = _nearest_meant(keys, cache.scales[0], exact.keys)
        values = _nearest_meant(values, cache.scales[1], exact.values)
    return keys.nan_to_num().flatten(0, 2), values.nan_to_num().flatten(0, 2)


def _nearest_meant(stored: Tensor, scales: Tensor, wanted: Tensor) -> Tensor:
    """Of all the numbers that round to each byte, the nearest to the one that is wanted."""
    sizes = torch.arange(128, dtype=torch.uint8).view(stored.dtype).float()
    finite = int(sizes.isfinite().sum())
    edges = sizes.new_full((129,), torch.nan)
    edges[0], edges[finite] = 0, torch.inf
    edges[1:finite] = (sizes[: finite - 1] + sizes[1:finite]) / 2
    codes, edges = stored.view(torch.uint8).long(), edges.to(stored.device)
    factors = torch.where(codes < 128, 1, -1) * scales[:, None, None]
    low, high = edges[codes % 128], edges[codes % 128 + 1]
    meant = (wanted.nan_to_num() / factors).clamp(low, high) * factors
    return meant.to(wanted.dtype)
