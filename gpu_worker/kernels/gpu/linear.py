"""Matrix products on a GPU: which kernel takes how many tokens.

With a few tokens a product only streams its weights, and the norm before it and the activation
after it each cost a launch that takes about as long. So one kernel of ours does all three. With
more, every program would repeat the norm, so that runs apart, ahead of `gemm.py` or of cuBLAS.
"""

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.kernels.gpu.choices import Choice, Choices
from gpu_worker.kernels.gpu.gemm import GemmTiling, can_gemm, gemm
from gpu_worker.kernels.gpu.layers import rms_norm
from gpu_worker.kernels.gpu.matmul import Norm, Tiling, multiply
from gpu_worker.kernels.gpu.tiles import dense, power_of_two
from gpu_worker.kernels.ops import Activation

BATCHES = (1, 16, 64, 128, 256, None)  # each has a choice, for up to that many tokens
SHARED_MEMORY = 224 * 1024  # of a program, on a card with TMA

Way = Tiling | GemmTiling | None  # None leaves the product to cuBLAS, with its neighbours apart


class Matrix(NamedTuple):
    """All that the ways to multiply it depend on."""

    rows: int
    inputs: int
    dtype: torch.dtype
    capability: int = 80


@cache
def product_choice(matrix: Matrix, most_tokens: int | None) -> Choice[Way]:
    """For one of `BATCHES`, with no neighbours."""
    name = f"product, {_sizes(matrix, most_tokens)}"
    if most_tokens == 1:  # cuBLAS's tiles are too coarse for that on small layers
        return Choice(name, _matvec_tilings(matrix))
    return Choice(name, (None, *_gemm_tilings(matrix, most_tokens, gated=False)))


@cache
def fused_choice(matrix: Matrix, most_tokens: int | None, gated: bool) -> Choice[Way]:
    """The same after a norm."""
    parts = "norm, product and activation" if gated else "norm and product"
    name, run = f"{parts}, {_sizes(matrix, most_tokens)}", 256 // matrix.dtype.itemsize
    if most_tokens == 1:
        return Choice(name, _matvec_tilings(matrix))
    apart = (None, *_gemm_tilings(matrix, most_tokens, gated))
    if most_tokens == 16:
        return Choice(name, (Tiling(16, 32, run, 4, 4), Tiling(16, 64, run, 4, 4), *apart))
    return Choice(name, apart)


def _sizes(matrix: Matrix, most_tokens: int | None) -> str:
    return f"{most_tokens or 'many'} x {matrix.inputs} x {matrix.rows}, {matrix.dtype}"


def _matvec_tilings(matrix: Matrix) -> tuple[Tiling, ...]:
    def tiling(elements: int, most_inputs: int, warps: int) -> Tiling:
        width = min(most_inputs, power_of_two(max(matrix.inputs, 8)))
        return Tiling(1, elements // width, width, warps, 1, ahead=2048)

    # The first gives each thread 32 weights, in four 16-byte loads.
    return tiling(4096, 1024, 4), tiling(2048, 1024, 4), tiling(8192, 2048, 8)


def _gemm_tilings(matrix: Matrix, most_tokens: int | None, gated: bool) -> tuple[GemmTiling, ...]:
    if not can_gemm(*matrix):
        return ()
    if most_tokens is None:
        large = GemmTiling(128, 256, 64, 8, 4), GemmTiling(128, 128, 64, 4, 3, programs=2)
        return large if gated else ()
    # The narrowest tiles that give each of an H100's 132 processors about one.
    tokens = 64 if most_tokens <= 64 or matrix.rows < 8192 else 128
    rows = power_of_two(max(matrix.rows * -(-most_tokens // tokens) // 132, 32 if gated else 16))
    rows = min(rows, 256 if gated else 128)
    inputs = 64 if tokens + rows > 128 else 128
    room = SHARED_MEMORY - tokens * rows * (1 if gated else 4)  # beside a tile of the outputs
    stages = min(6, room // (2 * (tokens + rows) * inputs))
    return (GemmTiling(tokens, rows, inputs, tokens // 16, stages, 2048),)


class TritonLinear:
    """A `FusedLinear`. Without pipelining, which is the first step down, it fuses nothing."""

    def __init__(self, weight: Tensor, bias: Tensor | None, wide: bool, choices: Choices) -> None:
        self._weight = dense(weight)
        self._bias = bias
        self._dtype = torch.float32 if wide else weight.dtype
        self._choices = choices
        self._matrix = Matrix(len(weight), weight.shape[1], weight.dtype, choices.capability)

    def __call__(self, x: Tensor, /) -> Tensor:
        weight, bias, choices = self._weight, self._bias, self._choices
        way = choices[product_choice(self._matrix, _batch_of(len(x)))] if len(x) else None
        if isinstance(way, Tiling):
            return multiply(dense(x), weight, bias, self._dtype, way, choices)
        if way:
            return gemm(dense(x.to(weight.dtype)), weight, bias, self._dtype, way, choices)
        if self._dtype != weight.dtype and bias is None and x.is_cuda and choices.pipelined:
            return torch.mm(x, weight.T, out_dtype=self._dtype)  # cuBLAS widens as it writes
        return F.linear(x.to(weight.dtype), weight, bias).to(self._dtype)

    def fuses(self, tokens: int, gated: bool) -> bool:
        return self._fused_way(tokens, gated) is not None

    def after_norm(
        self,
        x: Tensor,
        norm_weight: Tensor,
        eps: float,
        residual: Tensor | None,
        activation: Activation | None,
    ) -> tuple[Tensor, Tensor]:
        if (way := self._fused_way(len(x), activation is not None)) is None:
            raise ValueError(f"This product does not fuse {len(x)} tokens")
        product, choices = (self._weight, self._bias, self._dtype), self._choices
        if isinstance(way, GemmTiling):
            normed, total = rms_norm(x, norm_weight, eps, residual, choices=choices)
            return gemm(normed, *product, way, choices, activation), total
        x = dense(x)
        total = x if residual is None else torch.empty_like(x)
        norm = Norm(norm_weight, eps, None if residual is None else dense(residual), total)
        return multiply(x, *product, way, choices, norm, activation), total

    def _fused_way(self, tokens: int, gated: bool) -> Way:
        if not (self._choices.pipelined and tokens):
            return None
        return self._choices[fused_choice(self._matrix, _batch_of(tokens), gated)]


def _batch_of(tokens: int) -> int | None:
    return next(most for most in BATCHES if most is None or tokens <= most)
