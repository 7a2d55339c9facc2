"""One call of one kernel, with what its reference gives for the same inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpu_worker.kernels.quantized import Form, QuantizedMatrix
from gpu_worker.quantization.random import random_matrix
from gpu_worker.selfcheck.shapes import KernelShapes

# On the relative error of a row. Rounding stays under a third of these.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
# The type whose fraction a float32 product keeps, once the program has let PyTorch round it.
_ROUNDED_TO = {"tf32": torch.float16, "bf16": torch.bfloat16}

Result = Tensor | tuple[Tensor, ...]


def tolerance_of(dtype: torch.dtype, device: torch.device) -> float:
    """`torch.set_float32_matmul_precision` holds for the process, and so for the references."""
    library: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return max(TOLERANCES[dtype], TOLERANCES[_ROUNDED_TO.get(library.matmul.fp32_precision, dtype)])


@dataclass(frozen=True, slots=True, eq=False)
class Case:
    name: str
    run: Callable[[], Result]  # may be called again, to time it
    expected: Result
    bytes_read: int = 0  # or operations, whichever bounds its speed
    operations: int = 0
    slack: float = 0.0  # added to the tolerance, where a kernel may round its inputs


def worst_error(actual: Result, expected: Result) -> float:
    """The largest error of a row, relative to that row's length. NaN counts as infinite."""
    if isinstance(actual, tuple) or isinstance(expected, tuple):
        return max(worst_error(*pair) for pair in zip(actual, expected, strict=True))
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return math.inf
    actual, expected = (each.float().reshape(len(each), -1) for each in (actual, expected))
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)
    return float(errors.nan_to_num(math.inf, math.inf).max())


class Inputs:
    """Seeded tensors for the cases, which leave PyTorch's own generator alone."""

    def __init__(self, shapes: KernelShapes, device: torch.device, thorough: bool) -> None:
        self.shapes = shapes
        self.device = device
        self.thorough = thorough  # more and larger cases than a start can afford
        # One token has kernels of its own, and the others fill some tiles and part of another.
        self.token_counts = (1, 5, 16, 131, 512) if thorough else (1, 29)
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(
            shape, generator=self._generator, dtype=torch.float32, device=self.device
        )
        return values.mul_(std).to(dtype or self.shapes.dtype)

    def unroundable(self, tokens: int, width: int) -> Tensor:
        """Activations that no rounding to 8 bits changes: each token has one size, or zero."""
        signs = self.normal(tokens, width).round().clamp(-1, 1)
        return signs * (self.normal(tokens, 1).abs() + 0.5)

    def weight(self, *shape: int) -> Tensor:
        """Values that a checkpoint could hold, of a size that keeps a product near 1."""
        stored = self.normal(*shape, std=shape[-1] ** -0.5, dtype=self.shapes.stored_dtype)
        return stored.to(self.shapes.dtype)

    def quantized(self, form: Form, outputs: int, inputs: int) -> QuantizedMatrix:
        return random_matrix(form, outputs, inputs, self._generator)

    def norm_weight(self, width: int, wide: bool = False) -> Tensor:
        return self.normal(width, dtype=torch.float32 if wide or self.shapes.wide_norms else None)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, device=self.device)
