"""The memory behind the scheduler's block ids.

The pool is block-major: a block is one run of bytes that holds its tokens for every layer of a
cache group, so it can be copied out or in whole, with no knowledge of the model.

    block 0:  | layer 0: K V | layer 6: K V | ... |     if it belongs to group 0
    block 1:  | layer 1: K V | layer 7: K V | ... |     if it belongs to group 1

Groups overlay each other. That is safe because a block belongs to one group at a time.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gpu_worker.kernels.native.memory import advise_huge_pages
from gpu_worker.kernels.ops import KVCache, Ops
from gpu_worker.kv_cache.spec import KVCacheSpec

ALIGNMENT = 64  # bytes: a cache line


class BlockLayout:
    """Where each of a rank's layers lies within a block."""

    def __init__(
        self, specs: Sequence[KVCacheSpec], groups: Sequence[int], block_size: int
    ) -> None:
        """`groups` gives each layer's cache group."""
        self.block_size = block_size
        self.layers: list[tuple[KVCacheSpec, int, slice]] = []  # with its group and its bytes
        ends: dict[int, int] = defaultdict(int)
        for spec, group in zip(specs, groups, strict=True):
            start = _round_up(ends[group], ALIGNMENT)
            ends[group] = start + spec.block_elements(block_size) * spec.dtype.itemsize
            self.layers.append((spec, group, slice(start, ends[group])))
        # Kernels step from block to block in whole heads.
        heads = (spec.head_dim * spec.dtype.itemsize for spec in specs)
        self.block_bytes = _round_up(max(ends.values()), math.lcm(ALIGNMENT, *heads))


class KVPool:
    def __init__(
        self, layout: BlockLayout, num_blocks: int, ops: Ops, device: torch.device
    ) -> None:
        # Left unwritten, a CPU's pool takes real memory only as its blocks come into use.
        self._memory = torch.empty(num_blocks, layout.block_bytes, dtype=torch.uint8, device=device)
        advise_huge_pages(self._memory)
        self.caches: list[KVCache] = []  # by layer
        for spec, group, span in layout.layers:
            memory = self._memory[:, span].view(spec.dtype)
            cache = ops.view_cache(memory, layout.block_size, spec.kv_heads, spec.head_dim)
            self.caches.append(replace(cache, group=group))

    def read_blocks(self, block_ids: Tensor) -> Tensor:
        """A copy of these blocks: [blocks, block_bytes] uint8."""
        return self._memory[block_ids]

    def write_blocks(self, block_ids: Tensor, blocks: Tensor) -> None:
        """Overwrite blocks with those read from a pool of the same layout and backend."""
        self._memory[block_ids] = blocks


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
