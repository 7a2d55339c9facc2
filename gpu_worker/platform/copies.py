"""Copies between host and device, and timing, that never make the host wait for the device.

On a GPU every copy goes through a fresh pinned buffer. PyTorch's pinned allocator hands a buffer
out again only once the copies that use it have run, so none is overwritten in flight.
"""

import time
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]

# Triton compiles a kernel again for a pointer that is aligned to less.
ALIGNMENT = 16
_DTYPES = {
    np.dtype(np.int32): torch.int32,
    np.dtype(np.int64): torch.int64,
    np.dtype(np.float32): torch.float32,
}


def to_device(arrays: Sequence[Array], device: torch.device) -> list[Tensor]:
    """Send several arrays to the device in one copy."""
    if device.type == "cpu":  # which gains nothing by packing them
        return [torch.from_numpy(array.copy()) for array in arrays]
    return unpack(pack(arrays, device).to(device, non_blocking=True), arrays)


def pack(arrays: Sequence[Array], device: torch.device) -> Tensor:
    """Lay arrays end to end in a new host buffer of bytes, ready to be copied to `device`."""
    *starts, size = _offsets(arrays)
    buffer = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    memory = buffer.numpy()
    for start, array in zip(starts, arrays, strict=True):
        memory[start : start + array.nbytes].view(array.dtype)[:] = array.ravel()
    return buffer


def packed_zeros(shapes: Sequence[Array], device: torch.device) -> tuple[Tensor, list[Tensor]]:
    """A buffer of bytes, and views of it with the shapes and types of these arrays."""
    size = _offsets(shapes)[-1]
    if device.type == "cpu":  # NumPy's zeros cost no memory until they are written
        buffer = torch.from_numpy(np.zeros(size, np.uint8))
    else:
        buffer = torch.zeros(size, dtype=torch.uint8, device=device)
    return buffer, unpack(buffer, shapes)


def unpack(buffer: Tensor, arrays: Sequence[Array]) -> list[Tensor]:
    """Views of a packed buffer, with the shapes and types of the arrays it was packed from."""
    views = []
    for start, array in zip(_offsets(arrays), arrays, strict=False):
        view = buffer[start : start + array.nbytes].view(_DTYPES[array.dtype])
        views.append(view if array.ndim == 1 else view.view(array.shape))
    return views


def _offsets(arrays: Sequence[Array]) -> list[int]:
    return [0, *accumulate(-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays)]


class Upload:
    """Copies the leading bytes of an array to a tensor. The array may change again at once."""

    def __init__(self, source: Array, target: Tensor) -> None:
        self._source, self._target = source, target
        self._on_host = target.numpy() if target.is_cpu else None

    def __call__(self, size: int) -> None:
        if self._on_host is not None:
            self._on_host[:size] = self._source[:size]
            return
        staged = torch.empty(size, dtype=torch.uint8, pin_memory=self._target.is_cuda)
        staged.numpy()[:] = self._source[:size]
        self._target[:size].copy_(staged, non_blocking=True)


def to_host(tensor: Tensor) -> Array:
    """Start a copy to the host. The array holds the values once a later `Event` is reached."""
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    return host.copy_(tensor, non_blocking=True).numpy()


def downloader(tensor: Tensor) -> Callable[[], Array]:
    """`to_host` for a tensor that every step copies.

    A step leaves a CPU's caches cold, and NumPy's code is then far quicker than PyTorch's.
    """
    return tensor.numpy().copy if tensor.is_cpu else lambda: to_host(tensor)


class Event:
    """A point in the device's queue of work. A CPU has no queue, so there it is simply now."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event: Any = None
        if device.type == "cuda":
            # Unlike torch.cuda's, this one finds the current device's stream with no Python.
            self._event = torch.Event(device, enable_timing=True)
            self._event.record()

    def reached(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Event") -> float:
        """The device's time between two marks that it has reached."""
        if self._event is None:
            return self._time - earlier._time
        return float(earlier._event.elapsed_time(self._event)) / 1000
