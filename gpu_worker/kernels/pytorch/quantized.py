"""Quantised products in plain PyTorch, on any device.

Weights stay packed, and each product widens them a few rows at a time. That is slow: these serve
where there is no compiler, or where a faster kernel has failed its check.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.kernels import reference
from gpu_worker.kernels.moe import ExpertOptions
from gpu_worker.kernels.ops import Experts, Linear, Table
from gpu_worker.kernels.quantized import Part, QuantizedMatrix

WIDENED_AT_ONCE = 2**20  # weights


class TorchQuantizedOps:
    def prepare_quantized_linear(
        self, parts: Sequence[Part], dtype: torch.dtype, bias: Tensor | None, wide: bool
    ) -> Linear:
        return _Product(parts, bias, torch.float32 if wide else dtype)

    def prepare_quantized_experts(
        self,
        experts: Iterable[tuple[QuantizedMatrix, QuantizedMatrix]],
        count: int,
        dtype: torch.dtype,
        first_expert: int,
        options: ExpertOptions,
    ) -> Experts:
        return _Experts(experts, dtype, first_expert, options)

    def prepare_quantized_table(self, matrix: QuantizedMatrix, dtype: torch.dtype) -> Table:
        return _Table(matrix, dtype)


class _Packed:
    """A matrix of its own, with two 4-bit codes in a byte."""

    def __init__(self, matrix: QuantizedMatrix) -> None:
        self.outputs, self._columns = matrix.codes.shape
        self._halved = matrix.form.bits == 4
        if self._halved:
            codes = F.pad(matrix.codes, (0, self._columns % 2))
            matrix = replace(matrix, codes=codes[:, ::2] | codes[:, 1::2] << 4)
        self._matrix = matrix.map_rows(lambda t: t.clone(memory_format=torch.contiguous_format))

    def widen(self, rows: Tensor | slice) -> Tensor:
        some = self._matrix.map_rows(lambda tensor: tensor[rows])
        if self._halved:
            pairs = torch.stack([some.codes & 15, some.codes >> 4], dim=2)
            some = replace(some, codes=pairs.flatten(1)[:, : self._columns])
        return some.dequantize()

    def __call__(self, x: Tensor) -> Tensor:
        x, step = x.float(), max(WIDENED_AT_ONCE // self._columns, 1)
        runs = (slice(first, first + step) for first in range(0, self.outputs, step))
        return torch.cat([F.linear(x, self.widen(run)) for run in runs], dim=1)


class _Product:
    def __init__(self, parts: Sequence[Part], bias: Tensor | None, dtype: torch.dtype) -> None:
        self._parts = [part if isinstance(part, Tensor) else _Packed(part) for part in parts]
        self._bias, self._dtype = bias, dtype

    def __call__(self, x: Tensor, /) -> Tensor:
        outs = [F.linear(x, p).float() if isinstance(p, Tensor) else p(x) for p in self._parts]
        out = torch.cat(outs, dim=1)
        return (out if self._bias is None else out + self._bias).to(self._dtype)


class _Experts:
    def __init__(
        self,
        experts: Iterable[tuple[QuantizedMatrix, QuantizedMatrix]],
        dtype: torch.dtype,
        first: int,
        options: ExpertOptions,
    ) -> None:
        self._activation = options.activation
        self._mlps = {
            first + local: [
                _Product([matrix], bias, dtype)
                for matrix, bias in zip(matrices, options.biases(local), strict=True)
            ]
            for local, matrices in enumerate(experts)
        }

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, /) -> Tensor:
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in sorted(self._mlps.keys() & set(ids.flatten().tolist())):
            (gate_up, down), (tokens, places) = self._mlps[expert], torch.where(ids == expert)
            inner = reference.expert_activation(gate_up(x[tokens]), self._activation)
            out.index_add_(0, tokens, down(inner) * weights[tokens, places, None].float())
        return out.to(x.dtype)


class _Table:
    def __init__(self, matrix: QuantizedMatrix, dtype: torch.dtype) -> None:
        self._packed, self._dtype = _Packed(matrix), dtype

    def embed(self, token_ids: Tensor, first: int | None = None) -> Tensor:
        rows = token_ids.long() - (first or 0)
        nearest = rows.clamp(0, self._packed.outputs - 1)
        found = self._packed.widen(nearest).to(self._dtype)
        return found.masked_fill_((rows != nearest)[:, None], 0)

    def project(self, x: Tensor, /) -> Tensor:
        return self._packed(x)
