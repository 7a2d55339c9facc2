"""The memory behind the scheduler's block ids, and behind the rows of a recurrent model.

The pool is block-major: a block is one run of bytes that holds its tokens for every layer of a
cache group, so it can be copied out or in whole, with no knowledge of the model.

    block 0:  | layer 0: K V | layer 6: K V | ... |     if it belongs to group 0
    block 1:  | layer 1: K V | layer 7: K V | ... |     if it belongs to group 1

Groups overlay each other. That is safe because a block belongs to one group at a time.

A slot is likewise one run of bytes, with one request's state for every recurrent layer. Cut into
blocks, a copy of it is a snapshot, so snapshots and KV share the pool with no fixed split.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpu_worker.kernels.native.memory import advise_huge_pages
from gpu_worker.kernels.ops import Ops
from gpu_worker.kernels.state_cache import StateCache
from gpu_worker.kv_cache.layout import ALIGNMENT, BlockLayout
from gpu_worker.kv_cache.spec import PagedCacheSpec, StateCacheSpec


class KVPool:
    def __init__(
        self, layout: BlockLayout, num_blocks: int, ops: Ops, device: torch.device, slots: int = 0
    ) -> None:
        self.layout = layout
        # Left unwritten, a CPU's pool takes real memory only as its blocks come into use.
        self._memory = torch.empty(num_blocks, layout.block_bytes, dtype=torch.uint8, device=device)
        advise_huge_pages(self._memory)
        self.slots = _zeros(slots, layout.slot_bytes, device)  # [slots, slot_bytes] uint8
        self.caches: list[Any] = []  # by layer, each of the kind that its spec asks for
        for spec, group, span in layout.layers:
            if isinstance(spec, PagedCacheSpec):
                blocks = self._memory.view(num_blocks * layout.pieces[group], -1)
                cache = spec.view(blocks[:, span], layout.block_size, ops)
                self.caches.append(replace(cache, group=group))
            elif isinstance(spec, StateCacheSpec):
                self.caches.append(StateCache(self.slots[:, span].view(torch.float32)))
            else:
                self.caches.append(self.caches[spec.source])

    @property
    def blocks(self) -> Tensor:
        """[blocks, block_bytes] uint8."""
        return self._memory

    def save_state(self, slot: int, block_ids: Tensor) -> None:
        """Copy a slot into a snapshot's blocks. This rank may need only the first few, or none."""
        if not self.slots.numel():
            return
        words, pieces = self._as_words(slot)
        if words.is_cpu:  # NumPy copies whole rows, which is several times faster
            words.numpy()[block_ids[: len(pieces)].numpy()] = pieces.numpy()
        else:
            words.index_copy_(0, block_ids[: len(pieces)].long(), pieces)

    def restore_state(self, slot: int, block_ids: Tensor) -> None:
        if self.slots.numel():
            words, pieces = self._as_words(slot)
            torch.index_select(words, 0, block_ids[: len(pieces)], out=pieces)

    def _as_words(self, slot: int) -> tuple[Tensor, Tensor]:
        """The pool and a slot, a block to a row. PyTorch copies by element, so those are wide."""
        words = self._memory.view(torch.int64)
        return words, self.slots[slot].view(torch.int64).view(-1, words.shape[1])


def _zeros(rows: int, width: int, device: torch.device) -> Tensor:
    if device.type != "cpu" or not rows * width:
        return torch.zeros(rows, width, dtype=torch.uint8, device=device)
    # NumPy's zeros, unlike PyTorch's, take real memory only once they are written.
    memory = torch.from_numpy(np.zeros(rows * width + ALIGNMENT, np.uint8))
    return memory[-memory.data_ptr() % ALIGNMENT :][: rows * width].view(rows, width)
