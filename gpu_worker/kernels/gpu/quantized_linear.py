"""Products with quantised weights on a GPU: which way takes how many tokens.

A few tokens only stream the weights, so our kernels unpack them in registers. Many tokens would
unpack each weight many times. For those the matrix is widened once, into a scratch that all layers
share, and cuBLAS multiplies it; or, if it was made for that, the inputs are rounded to 8 bits.

`torch._weight_int4pack_mm` is not used. It takes only bfloat16, rounds each group's offset to that,
and has a layout of its own, so prompts would need a second copy of the weights.
"""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.kernels.gpu.choices import Choice, Choices
from gpu_worker.kernels.gpu.linear import TritonLinear
from gpu_worker.kernels.gpu.matmul import Norm, Tiling, multiply
from gpu_worker.kernels.gpu.packed_matmul import count_splits, multiply_packed, widen
from gpu_worker.kernels.gpu.packing import pack
from gpu_worker.kernels.gpu.rounded_matmul import can_round, multiply_rounded
from gpu_worker.kernels.gpu.tiles import ceil_div, dense, power_of_two
from gpu_worker.kernels.ops import Activation, Linear
from gpu_worker.kernels.quantized import Form, Part, QuantizedMatrix

TILED_TOKENS = (1, 16, 64, 256)  # each has a choice, for any batch of up to that many
SCRATCH_BYTES = 2**27  # a larger matrix is widened and multiplied in pieces
WARPS_PER_PROCESSOR = 12  # that splitting the inputs aims for

# A tiling for one token is `matmul.py`'s, which also takes in the norm and the activation.
Way = Tiling | Literal["widened", "rounded"]


class Product(NamedTuple):
    """All that the ways to multiply a matrix depend on."""

    form: Form
    rows: int
    columns: int
    dtype: torch.dtype
    wide: bool
    capability: int


@cache
def way_choice(product: Product, most_tokens: int | None) -> Choice[Way]:
    """For one of `TILED_TOKENS`, or with None for any more."""
    form, rows, columns, dtype, wide, capability = product
    name = f"product, {most_tokens or 'many'} x {columns} x {rows}, {dtype}, {form!r}"
    name += ", to float32" * wide
    run = 256 // dtype.itemsize
    few = Tiling(16, 64, run, 4, 4), Tiling(16, 32, 2 * run, 4, 3)
    if most_tokens == 1:
        width = min(1024, power_of_two(max(columns, 32)))
        return Choice(name, (Tiling(1, 8192 // width, width, 4, 1, ahead=1024), *few))
    if most_tokens == 16:
        return Choice(name, few)
    ways: list[Way] = [Tiling(64, 64, run, 4, 3)] if most_tokens == 64 else ["widened"]
    if most_tokens == 256:
        ways.insert(0, Tiling(128, 128, run // 2, 8, 3))
    if not wide and can_round(form, rows, columns, dtype, capability):
        # int8 needs a further pass over its outputs, and groups a recent cuBLAS.
        ways.insert(0 if form.element == "fp8" and not form.group else len(ways), "rounded")
    return Choice(name, tuple(ways))


class Scratch:
    """One for a backend. It is allocated with the weights, so the KV pool is sized around it."""

    def __init__(self) -> None:
        self._memory: Tensor | None = None

    def rows(self, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self._memory is None:
            self._memory = torch.empty(SCRATCH_BYTES, dtype=torch.uint8, device=device)
        elements = self._memory.view(dtype)
        return elements[: len(elements) // columns * columns].view(-1, columns)


class QuantizedLinear:
    """A `FusedLinear`. Without pipelining, which is the first step down, it always widens."""

    def __init__(
        self,
        matrix: QuantizedMatrix,
        dtype: torch.dtype,
        bias: Tensor | None,
        wide: bool,
        choices: Choices,
        scratch: Scratch,
    ) -> None:
        self.matrix = pack(matrix, choices.converts_float8)
        self._bias = None if bias is None else dense(bias)
        self._inputs_dtype, self._dtype = dtype, torch.float32 if wide else dtype
        self._choices = choices
        self._scratch = scratch.rows(matrix.columns, dtype, matrix.codes.device)
        product = Product(
            matrix.form, matrix.outputs, matrix.columns, dtype, wide, choices.capability
        )
        self._ways = {most: way_choice(product, most) for most in (*TILED_TOKENS, None)}
        self._gather = None if matrix.order is None else _Gather(matrix)

    def __call__(self, x: Tensor, /) -> Tensor:
        x = x.to(self._inputs_dtype)
        return self._multiply(dense(self._gather(x) if self._gather else x))

    def fuses(self, tokens: int, gated: bool) -> bool:
        way = self._way(1)
        return tokens == 1 and not (self._gather or isinstance(way, str)) and way.tokens == 1

    def after_norm(
        self,
        x: Tensor,
        norm_weight: Tensor,
        eps: float,
        residual: Tensor | None,
        activation: Activation | None,
    ) -> tuple[Tensor, Tensor]:
        if isinstance(way := self._way(1), str) or not self.fuses(len(x), activation is not None):
            raise ValueError(f"This product does not fuse {len(x)} tokens")
        x = dense(x)
        total = x if residual is None else torch.empty_like(x)
        norm = Norm(norm_weight, eps, None if residual is None else dense(residual), total)
        product = (self.matrix, self._bias, self._dtype, way, self._choices)
        return multiply(x, *product, norm, activation), total

    def compile(self) -> None:
        """The kernels for sizes of batch that a start's dummy steps may not have."""
        if self._scratch.is_cuda:
            widen(self.matrix, self._scratch[:1], 0)
            for tokens in TILED_TOKENS[1:]:
                if isinstance(self._way(tokens), Tiling):
                    self._multiply(self._scratch.new_zeros(tokens, self._scratch.shape[1]))

    def _way(self, most_tokens: int | None) -> Way:
        return self._choices[self._ways[most_tokens]] if self._choices.pipelined else "widened"

    def _multiply(self, x: Tensor) -> Tensor:
        most = next((most for most in TILED_TOKENS if len(x) <= most), None)
        way, matrix = self._way(most), self.matrix
        if not len(x):
            return x.new_empty(0, matrix.rows, dtype=self._dtype)
        if way == "widened":
            return self._widened(x)
        if way == "rounded":
            return multiply_rounded(x, matrix, self._bias, self._choices)
        if way.tokens == 1:
            return multiply(x, matrix, self._bias, self._dtype, way, self._choices)
        # By the largest batch of this way, so that no smaller one needs a kernel of its own.
        programs = self._choices.processors * WARPS_PER_PROCESSOR // way.warps
        splits = count_splits(matrix, way, most or len(x), programs)
        return multiply_packed(x, matrix, self._bias, self._dtype, way, splits, self._choices)

    def _widened(self, x: Tensor) -> Tensor:
        rows = self.matrix.rows
        out = x.new_empty(len(x), rows, dtype=self._dtype)
        # Equal pieces, each of which begins where cuBLAS's fastest kernels can write.
        most = len(self._scratch) // 16
        step = ceil_div(ceil_div(rows, 16), ceil_div(rows, 16 * most)) * 16
        for first in range(0, rows, step):
            piece = out[:, first : first + step]
            weight = widen(self.matrix, self._scratch[: piece.shape[1]], first)
            if out.dtype == x.dtype:
                torch.mm(x, weight.T, out=piece)
            elif x.is_cuda and self._choices.pipelined:
                piece.copy_(torch.mm(x, weight.T, out_dtype=out.dtype))
            else:
                piece.copy_(F.linear(x, weight))
        return out if self._bias is None else out.add_(self._bias)


class _Gather:
    """Puts inputs in the order of a matrix's columns. A column with no input gets a zero."""

    def __init__(self, matrix: QuantizedMatrix) -> None:
        assert matrix.order is not None
        self._pads = bool((matrix.order < 0).any())
        self._order = matrix.order + self._pads

    def __call__(self, x: Tensor) -> Tensor:
        return (F.pad(x, (1, 0)) if self._pads else x).index_select(1, self._order)


def prepare_parts(
    parts: Sequence[Part],
    dtype: torch.dtype,
    bias: Tensor | None,
    wide: bool,
    choices: Choices,
    scratch: Scratch,
) -> Linear:
    sizes = [len(part) if isinstance(part, Tensor) else part.outputs for part in parts]
    biases = [None] * len(parts) if bias is None else list(torch.split(bias, sizes))
    products: list[Linear] = []
    for part, own in zip(parts, biases, strict=True):
        if isinstance(part, Tensor):
            products.append(TritonLinear(part, own, wide, choices))
        else:
            products.append(product := QuantizedLinear(part, dtype, own, wide, choices, scratch))
            product.compile()
    if len(products) == 1:
        return products[0]
    return lambda x: torch.cat([product(x) for product in products], dim=1)


class QuantizedTable:
    def __init__(
        self, matrix: QuantizedMatrix, dtype: torch.dtype, choices: Choices, scratch: Scratch
    ) -> None:
        self._product = QuantizedLinear(matrix, dtype, None, True, choices, scratch)
        self._dtype = dtype

    def embed(self, token_ids: Tensor, first: int | None = None) -> Tensor:
        matrix = self._product.matrix
        out = token_ids.new_empty(len(token_ids), matrix.layout.columns, dtype=self._dtype)
        return widen(matrix, out, first or 0, token_ids.contiguous())

    @cached_property
    def project(self) -> Linear:
        """Only a table that is also a head has its products compiled."""
        self._product.compile()
        return self._product
