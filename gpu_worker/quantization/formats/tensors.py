"""The tensors that hold one quantised matrix: its codes, and beside them its scales and the like.

A module keeps them as `up_proj.weight_scale`, and a stack of experts as `down_proj_weight_scale`
or `down_proj_scale`. Readers ask for "weight_scale" either way, and get one matrix's part of it.
"""

import torch
from torch import Tensor

from gpu_worker.checkpoint.weights import FLOATS, Shape, Weights
from gpu_worker.quantization.format import StoredMatrix
from octavo_core.errors import StartupError

# What each stored type of scale is kept as. A byte is E8M0, which is a bare exponent.
SCALE_TYPES = {
    torch.float32: torch.float32,
    torch.float16: torch.float16,
    torch.bfloat16: torch.bfloat16,
    torch.float8_e4m3fn: torch.float16,
    torch.float8_e8m0fnu: torch.bfloat16,
    torch.uint8: torch.bfloat16,
}


class MatrixTensors:
    def __init__(self, matrix: StoredMatrix, weights: Weights) -> None:
        self.matrix, self.weights = matrix, weights

    def name(self, part: str) -> str:
        module = self.matrix.name
        if self.matrix.expert is None:
            return f"{module}.{part}"
        short = module + f"_{part}".removeprefix("_weight")
        return short if short in self.weights.names or part == "weight" else f"{module}_{part}"

    def has(self, part: str) -> bool:
        return self.name(part) in self.weights.names

    def first(self, *parts: str) -> str:
        """The first of these that is stored. Each tool has its own name for one thing."""
        if part := next(filter(self.has, parts), None):
            return part
        raise StartupError(f"The checkpoint lacks {' or '.join(map(self.name, parts))}.")

    def holds_floats(self, part: str) -> bool:
        return self.has(part) and self.weights.stored_dtype(self.name(part)) in FLOATS

    def view(self, part: str, dtypes: tuple[torch.dtype, ...], *shapes: Shape) -> Tensor:
        """In the first of these shapes that fits, and perhaps still in the mapped file.

        Tools differ on dimensions of size 1, so those count for nothing.
        """
        name, matrix = self.name(part), self.matrix
        stored = self.weights.shape(name) if self.has(part) else shapes[0]
        tensor = self.weights.read_raw(name, stored)
        if tensor.dtype not in dtypes:
            kinds = " or ".join(map(_type_name, dtypes))
            raise self.fault(part, f"is stored as {_type_name(tensor.dtype)}, not {kinds}")
        stack = () if matrix.expert is None else (matrix.experts,)
        for_all = tensor.numel() == 1  # one number may serve a whole stack
        fits_stack = for_all or stored[: len(stack)] == stack
        if stack and fits_stack and not for_all:
            tensor = tensor[matrix.expert]
        if matrix.transposed and tensor.ndim == 2:
            tensor = tensor.T
        for shape in shapes if fits_stack else ():
            if _squeezed(shape) == _squeezed(tensor.shape):
                return tensor.reshape(shape)
        wanted = [*stack, *shapes[0][:: -1 if matrix.transposed else 1]]
        raise self.fault(part, f"has shape {list(stored)}, but config.json calls for {wanted}")

    def load(self, view: Tensor) -> Tensor:
        """A copy on the device, which keeps no file mapped."""
        if view.ndim == 2 and view.stride(0) == 1:
            # PyTorch would transpose it on the host, at a fraction of the speed of the transfer.
            view = view.T.to(self.weights.device).T
        return view.to(self.weights.device, copy=True, memory_format=torch.contiguous_format)

    def rows(self, view: Tensor, block_rows: int = 1) -> Tensor:
        """A copy of those that were asked for, where each stored row stands for `block_rows`."""
        rows = self.matrix.rows
        if block_rows == 1:
            return self.load(view[rows.start : rows.stop : rows.step])
        return self.load(view)[self.row_numbers() // block_rows]

    def row_numbers(self) -> Tensor:
        rows = self.matrix.rows
        return rows.start + rows.step * torch.arange(len(rows), device=self.weights.device)

    def as_scales(self, part: str, stored: Tensor) -> Tensor:
        """In the narrowest type that holds them exactly and that kernels read."""
        scales = stored
        if stored.dtype in (torch.uint8, torch.float8_e8m0fnu):
            # A float32 has the same exponent, above 23 bits of fraction.
            scales = (stored.view(torch.uint8).int() << 23).view(torch.float32)
        scales = scales.to(SCALE_TYPES[stored.dtype])
        if not scales.isfinite().all():
            raise self.fault(part, "holds NaN or infinity")
        return scales

    def fault(self, part: str, how: str) -> StartupError:
        return StartupError(f"{self.name(part)} {how}.")


def _squeezed(shape: Shape) -> list[int]:
    return [side for side in shape if side != 1]


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
