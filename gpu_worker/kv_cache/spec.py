"""What each layer keeps of past tokens.

A *paged* cache grows with the context, and lies in blocks of the pool. Recurrent *state* has one
size however long the context is, and lies in a slot for each running request. A new kind of paged
cache, such as a sparse indexer's keys beside the latent, is another `PagedCacheSpec`. State is
opaque, so a new kind of recurrent layer, such as Mamba-2, needs only its size.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpu_worker.kernels.ops import KVCache, Ops
from gpu_worker.kernels.state_cache import StateCache

# Of a float8 cache's keys and of its values, for each KV head. None in a cache of any other type.
Scales = tuple[tuple[float, ...], tuple[float, ...]] | None


class PagedCacheSpec(ABC):
    """A layer that keeps something of each token, on this rank."""

    window: int | None  # it reads this many tokens; None is the whole context

    @property
    @abstractmethod
    def token_bytes(self) -> int: ...

    @property
    def stride_bytes(self) -> int:
        """Its kernels need blocks to lie a multiple of this apart."""
        return 1

    @abstractmethod
    def view(self, memory: Tensor, block_size: int, ops: Ops) -> KVCache:
        """Lay the cache out in [blocks, block_size * token_bytes] uint8."""


@dataclass(frozen=True)
class KVCacheSpec(PagedCacheSpec):
    """Keys and values."""

    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    window: int | None = None
    scales: Scales = None

    @property
    def token_bytes(self) -> int:
        return 2 * self.kv_heads * self.head_dim * self.dtype.itemsize

    @property
    def stride_bytes(self) -> int:
        return self.head_dim * self.dtype.itemsize

    def view(self, memory: Tensor, block_size: int, ops: Ops) -> KVCache:
        cache = ops.view_cache(memory.view(self.dtype), block_size, self.kv_heads, self.head_dim)
        return _scaled(cache, self.scales)


@dataclass(frozen=True)
class LatentCacheSpec(PagedCacheSpec):
    """One vector for all heads: the latent, then the rotated part of the key."""

    latent_dim: int
    rope_dim: int
    dtype: torch.dtype
    window: int | None = None
    scales: Scales = None  # the two are equal

    @property
    def token_bytes(self) -> int:
        return (self.latent_dim + self.rope_dim) * self.dtype.itemsize

    def view(self, memory: Tensor, block_size: int, ops: Ops) -> KVCache:
        """The same on every backend. The values are the start of the keys."""
        rows = torch.unflatten(memory.view(self.dtype), 1, (1, block_size, -1))
        return _scaled(KVCache(rows, rows[..., : self.latent_dim]), self.scales)


def _scaled(cache: KVCache, scales: Scales) -> KVCache:
    if scales is None:
        return cache
    return replace(cache, scales=cache.keys.new_tensor(scales, dtype=torch.float32))


@dataclass(frozen=True)
class SharedCacheSpec:
    """A layer that keeps nothing, and is given the cache of an earlier one."""

    source: int  # counted among the layers of this pipeline stage


@dataclass(frozen=True)
class StateCacheSpec:
    """A recurrent layer's state for one request on this rank, with its room to undo drafts."""

    nbytes: int


CacheSpec = PagedCacheSpec | SharedCacheSpec | StateCacheSpec
LayerCache = KVCache | StateCache
