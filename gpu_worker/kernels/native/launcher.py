"""Calls the C kernels."""

import ctypes
from typing import Any, Protocol

import torch
from torch import Tensor

from gpu_worker.kernels.native.memory import HugePageAllocator
from gpu_worker.kernels.native.structs import Fields, arguments_of, fill, struct_type


class Recorder(Protocol):
    def empty(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor: ...

    def add(self, kernel: str, rows: int, fields: Fields) -> None: ...


class Launcher:
    recorder: Recorder | None = None  # while it is set, calls go to it and do not run

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self.library = library
        self.threads = threads
        self._weights = HugePageAllocator()
        library.run_calls.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
        library.run_calls.restype = ctypes.c_int64

    def empty(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        """Memory for a kernel's result."""
        if self.recorder:
            return self.recorder.empty(rows, columns, dtype)
        return torch.empty(rows, columns, dtype=dtype)

    def launch(self, kernel: str, rows: int, /, **fields: Any) -> None:
        """`fields` are those of the kernel's struct in `csrc/kernels.h`."""
        if self.recorder:
            self.recorder.add(kernel, rows, fields)
            return
        arguments, count = fill(arguments_of(kernel), fields, []), ctypes.c_int64(rows)
        self.run(ctypes.byref(self.call(kernel, arguments, ctypes.addressof(count))), 1)

    def call(self, kernel: str, arguments: ctypes.Structure, rows: int) -> ctypes.Structure:
        """A `Call`, given the address of its row count. It keeps neither that nor `arguments`."""
        function = ctypes.cast(getattr(self.library, kernel), ctypes.c_void_p)
        return struct_type("Call")(function, ctypes.addressof(arguments), rows)

    def run(self, calls: object, count: int) -> None:
        """Other Python threads run meanwhile."""
        if refused := self.library.run_calls(calls, count, self.threads):
            raise MemoryError(
                f"The CPU kernels could not get {refused:,} bytes of scratch memory; free some "
                "memory, or lower --max-num-batched-tokens."
            )

    def allocate_panels(self, weight: Fields) -> Tensor:
        """Memory for the panels of a `PackedWeight`."""
        self.library.packed_bytes.restype = ctypes.c_int64
        size = self.library.packed_bytes(ctypes.byref(fill("PackedWeight", weight, [])))
        return self._weights.allocate(size)
