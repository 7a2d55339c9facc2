"""Matrix products on a GPU: which kernel takes how many tokens.

With a few tokens a product only streams its weights, and the norm before it and the activation
after it each cost a launch that takes about as long. So one kernel of ours does all three. With
many tokens arithmetic counts, every program would repeat the norm, and cuBLAS is hard to beat.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.kernels.gpu.choices import Choice, Choices
from gpu_worker.kernels.gpu.matmul import Norm, Tiling, multiply
from gpu_worker.kernels.gpu.tiles import dense, power_of_two
from gpu_worker.kernels.ops import Activation

FUSED_TOKENS = (1, 16, 64, 256)  # each has a choice, for any batch of up to that many


@cache
def matvec_choice(outputs: int, inputs: int, dtype: torch.dtype) -> Choice[Tiling]:
    """For one token and no neighbours. cuBLAS's tiles are too coarse for that on small layers."""
    return Choice(f"product, 1 x {inputs} x {outputs}, {dtype}", _matvec_tilings(inputs))


@cache
def fused_choice(
    tokens: int, outputs: int, inputs: int, dtype: torch.dtype, gated: bool
) -> Choice[Tiling | None]:
    """For one of `FUSED_TOKENS`. None leaves the product to cuBLAS, with its neighbours apart."""
    parts = "norm, product and activation" if gated else "norm and product"
    name, run = f"{parts}, {tokens} x {inputs} x {outputs}, {dtype}", 256 // dtype.itemsize
    if tokens == 1:
        return Choice(name, _matvec_tilings(inputs))
    if tokens == 16:
        return Choice(name, (Tiling(16, 32, run, 4, 4), Tiling(16, 64, run, 4, 4), None))
    if tokens == 64:
        return Choice(name, (None, Tiling(64, 32, run // 2, 4, 4), Tiling(64, 128, run // 2, 4, 3)))
    return Choice(name, (None, Tiling(64, 128, run // 2, 4, 3)))


def _matvec_tilings(inputs: int) -> tuple[Tiling, ...]:
    def tiling(elements: int, most_inputs: int, warps: int) -> Tiling:
        width = min(most_inputs, power_of_two(inputs))
        return Tiling(1, elements // width, width, warps, 1)

    # The first gives each thread 32 weights, in four 16-byte loads.
    return tiling(4096, 1024, 4), tiling(2048, 1024, 4), tiling(8192, 2048, 8)


class TritonLinear:
    """A `FusedLinear`. Without pipelining, which is the first step down, it fuses nothing."""

    def __init__(self, weight: Tensor, bias: Tensor | None, wide: bool, choices: Choices) -> None:
        self._weight = dense(weight)
        self._bias = bias
        self._dtype = torch.float32 if wide else weight.dtype
        self._choices = choices

    def __call__(self, x: Tensor, /) -> Tensor:
        weight, bias = self._weight, self._bias
        if x.shape[0] == 1:
            tiling = self._choices[matvec_choice(*weight.shape, weight.dtype)]
            return multiply(dense(x), weight, bias, self._dtype, tiling)
        if self._dtype != weight.dtype and bias is None and x.is_cuda and self._choices.pipelined:
            return torch.mm(x, weight.T, out_dtype=self._dtype)  # cuBLAS widens as it writes
        return F.linear(x.to(weight.dtype), weight, bias).to(self._dtype)

    def fuses(self, tokens: int, gated: bool) -> bool:
        return self._fused_tiling(tokens, gated) is not None

    def after_norm(
        self,
        x: Tensor,
        norm_weight: Tensor,
        eps: float,
        residual: Tensor | None,
        activation: Activation | None,
    ) -> tuple[Tensor, Tensor]:
        if (tiling := self._fused_tiling(x.shape[0], activation is not None)) is None:
            raise ValueError(f"This product does not fuse {x.shape[0]} tokens")
        x = dense(x)
        total = x if residual is None else torch.empty_like(x)
        norm = Norm(norm_weight, eps, None if residual is None else dense(residual), total)
        return multiply(x, self._weight, self._bias, self._dtype, tiling, norm, activation), total

    def _fused_tiling(self, tokens: int, gated: bool) -> Tiling | None:
        if not (self._choices.pipelined and 0 < tokens <= FUSED_TOKENS[-1]):
            return None
        most = next(most for most in FUSED_TOKENS if tokens <= most)
        return self._choices[fused_choice(most, *self._weight.shape, self._weight.dtype, gated)]
