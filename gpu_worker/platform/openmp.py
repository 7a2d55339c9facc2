"""Keeps PyTorch's threads off the cores that the native kernels are about to use."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch


@cache
def _openmp() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)  # a lookup here reaches the OpenMP that PyTorch links


@contextmanager
def serial_pytorch() -> Iterator[None]:
    """Run this thread's PyTorch operations on this thread alone.

    After a parallel operation OpenMP's threads spin for milliseconds, which is most of the next
    step. `torch.set_num_threads` would change the whole process, and rebuild a thread pool.
    """
    before = torch.get_num_threads()
    if before == 1 or not torch.backends.openmp.is_available():  # type: ignore[no-untyped-call]
        yield
        return
    _openmp().omp_set_num_threads(1)
    try:
        yield
    finally:
        _openmp().omp_set_num_threads(before)
