"""Records the kernel calls of some Python once, so that C can replay them.

Nothing runs while it records. Buffers are sized for the most rows that there can be, and each
call reads the real number as it runs, so one recording serves every batch.
"""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpu_worker.kernels import host_call
from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.kernels.native.memory import HugePageAllocator
from gpu_worker.kernels.native.structs import Fields, arguments_of, fill, struct_type


@dataclass(frozen=True, slots=True)
class RowCount:
    most: int
    now: ctypes.c_int64 = field(default_factory=ctypes.c_int64)  # set its value before a replay


class Buffers:
    """Gives a dead tensor's memory to the next one, so every layer works in the same few."""

    def __init__(self) -> None:
        self._allocator = HugePageAllocator()
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # by size
        self._by_address: dict[int, Tensor] = {}

    def empty(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        free = self._free[size := rows * columns * dtype.itemsize]
        memory = free.pop() if free else self._allocator.allocate(size)
        self._by_address[memory.data_ptr()] = memory
        # The array lives exactly as long as the tensor made from it, or any view of that.
        weakref.finalize(array := memory.numpy(), free.append, memory)
        return torch.from_numpy(array).view(dtype).view(rows, columns)

    def hold(self, tensor: Tensor) -> Tensor:
        """A tensor over the same memory. It keeps that mapped, but does not prevent its reuse."""
        memory = self._by_address.get(tensor.untyped_storage().data_ptr())
        if memory is None:
            return tensor
        typed = memory.view(tensor.dtype)
        offset = int(typed.storage_offset() + tensor.storage_offset())
        return typed.as_strided(tensor.shape, tensor.stride(), offset)


class Recording:
    """A list of calls, in runs that C replays, with a call back to Python between two runs."""

    def __init__(self, launcher: Launcher, buffers: Buffers) -> None:
        self._launcher = launcher
        self._buffers = buffers
        self._steps: list[list[ctypes.Structure] | Callable[[], object]] = []
        self._held: list[object] = []  # whatever the calls point to
        self._rows = RowCount(0)

    @contextmanager
    def record(self, rows: RowCount) -> Iterator[None]:
        """Add the launcher's calls. Every one of them must be on `rows.most` rows."""
        self._rows, self._launcher.recorder = rows, self
        self._held.append(rows)
        token = host_call.recorder.set(self._add_host_call)
        try:
            with _OnlyViews():
                yield
        finally:
            host_call.recorder.reset(token)
            self._launcher.recorder = None

    def empty(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        return self._buffers.empty(rows, columns, dtype)

    def add(self, kernel: str, rows: int, fields: Fields) -> None:
        if rows != self._rows.most:
            raise NotReplayable(f"{kernel} is given {rows} of {self._rows.most} rows")
        tensors: list[Tensor] = []
        arguments = fill(arguments_of(kernel), fields, tensors)
        self._held += [arguments, *map(self._buffers.hold, tensors)]
        call = self._launcher.call(kernel, arguments, ctypes.addressof(self._rows.now))
        if self._steps and isinstance(self._steps[-1], list):
            self._steps[-1].append(call)
        else:
            self._steps.append([call])

    def _add_host_call(
        self,
        function: host_call.HostFunction,
        x: Tensor,
        columns: int | None,
        beside: Sequence[Tensor],
    ) -> Tensor:
        rows, given = self._rows.now, [self._buffers.hold(each) for each in (x, *beside)]

        def call() -> Tensor:
            return function(*[each[: rows.value] for each in given])

        if columns is None:
            self._steps.append(call)
            return x
        out = self.empty(len(x), columns, x.dtype)
        result = self._buffers.hold(out)
        self._steps.append(lambda: result[: rows.value].copy_(call()))
        return out

    def program(self) -> Callable[[], None]:
        """A function that replays what has been recorded so far."""
        steps = [self._native(step) if isinstance(step, list) else step for step in self._steps]

        def replay() -> None:
            for step in steps:
                step()

        return replay

    def _native(self, calls: list[ctypes.Structure]) -> Callable[[], None]:
        array = (struct_type("Call") * len(calls))(*calls)
        return lambda: self._launcher.run(array, len(array))


class NotReplayable(RuntimeError):
    """The model does something that a recording would leave out."""


class _OnlyViews(TorchFunctionMode):
    """A PyTorch operation would run now, on junk, and never again. So only views are allowed."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, result = func.__name__, func(*args, **(kwargs or {}))
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        reads = name in ("item", "tolist", "__bool__", "__int__", "__float__")
        results = result if isinstance(result, tuple) else (result,)
        computes = name != "frombuffer" and not _storages(results) <= _storages(args)
        if writes or reads or computes:
            raise NotReplayable(f"PyTorch's {name} is neither one of Ops nor inside on_host")
        return result


def _storages(values: Sequence[object]) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in values if isinstance(each, Tensor)}
