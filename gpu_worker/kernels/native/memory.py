"""Memory on huge pages. A step reads every weight once, and with small pages it would miss the
TLB every 4 KiB."""

import ctypes
import mmap
import sys

import torch
from torch import Tensor

SLAB_BYTES = 64 * 2**20
HUGE_PAGE = 2 * 2**20
ALIGNMENT = 128


def advise_huge_pages(tensor: Tensor) -> None:
    """Call it before the memory is first written. The system is free to decline."""
    skip = -tensor.data_ptr() % HUGE_PAGE
    if sys.platform == "linux" and tensor.is_cpu and tensor.nbytes > skip:
        start, size = ctypes.c_void_p(tensor.data_ptr() + skip), tensor.nbytes - skip
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


class HugePageAllocator:
    """Cuts small pieces from shared slabs. A slab is unmapped when its last piece is gone."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def allocate(self, size: int) -> Tensor:
        """Bytes that cost nothing until they are written."""
        if size > len(self._free):
            mapped = mmap.mmap(-1, max(size, SLAB_BYTES) + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            slab = torch.frombuffer(mapped, dtype=torch.uint8)
            self._free = slab[-slab.data_ptr() % HUGE_PAGE :]
            advise_huge_pages(self._free)
        piece, self._free = self._free[:size], self._free[size + -size % ALIGNMENT :]
        return piece
