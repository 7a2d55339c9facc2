"""Loads a rank's shards of a checkpoint of any `Format`, and hands them to the backend packed.

The format is asked for each matrix in turn, so a checkpoint may leave any of them as floats. At
no time is more than one product, or one expert, held with a byte for each code.
"""

from dataclasses import replace

import torch
from torch import Tensor

from gpu_worker.checkpoint.weights import Weights
from gpu_worker.kernels.ops import Experts, Linear, Ops, Table
from gpu_worker.kernels.quantized import Part, QuantizedMatrix
from gpu_worker.quantization.cutting import join, pad_rows, take_inputs
from gpu_worker.quantization.format import Format, StoredMatrix
from gpu_worker.quantization.method import ExpertsSpec, LinearSpec, Projection
from gpu_worker.quantization.quantized_experts import load_quantized_experts
from gpu_worker.quantization.unquantized import UnquantizedMethod, read_bias
from octavo_core.errors import StartupError


class QuantizedMethod:
    def __init__(self, format: Format) -> None:
        self._format, self._floats = format, UnquantizedMethod()

    def load_linear(self, spec: LinearSpec, weights: Weights, ops: Ops) -> Linear:
        # A packed matrix that is cut from a larger block, which unpacking has left in PyTorch's
        # cache, keeps all of that block from the KV pool. For 70B weights that is gigabytes.
        torch.cuda.empty_cache()
        parts, bias = self._parts(spec, weights), read_bias(spec, weights)
        torch.cuda.empty_cache()
        if spec.float32 or all(isinstance(part, Tensor) for part in parts):
            return ops.prepare_linear(_widened(parts, spec, weights), bias, spec.wide)
        return ops.prepare_quantized_linear(parts, weights.dtype, bias, spec.wide)

    def load_matrix(self, spec: LinearSpec, weights: Weights) -> Tensor:
        return _widened(self._parts(spec, weights), spec, weights)

    def load_table(self, spec: LinearSpec, weights: Weights, ops: Ops) -> Table:
        if (matrix := self._read(spec.parts[0], spec, weights)) is None:
            return self._floats.load_table(spec, weights, ops)
        if matrix.order is not None:
            raise StartupError(
                f"{spec.name} cannot be looked up, since its groups of weights are reordered, or "
                f"cut by a pipeline stage."
            )
        return ops.prepare_quantized_table(pad_rows(matrix, spec.padding), weights.dtype)

    def load_experts(self, spec: ExpertsSpec, weights: Weights, ops: Ops) -> Experts:
        experts = load_quantized_experts(self._format, spec, weights, ops)
        return experts or self._floats.load_experts(spec, weights, ops)

    def _parts(self, spec: LinearSpec, weights: Weights) -> list[Part]:
        parts: list[Part] = []
        for index, part in enumerate(spec.parts, start=1):
            padding = spec.padding if index == len(spec.parts) else 0
            if matrix := self._read(part, spec, weights):
                parts.append(pad_rows(matrix, padding))
            else:
                alone = replace(spec, parts=(part,), padding=padding)
                parts.append(self._floats.load_matrix(alone, weights))
        return join(parts)

    def _read(self, part: Projection, spec: LinearSpec, weights: Weights) -> QuantizedMatrix | None:
        stored = StoredMatrix(part.name, part.outputs, spec.inputs, part.rows, exact=spec.exact)
        matrix = self._format.read(stored, weights)
        return matrix and take_inputs(matrix, spec.columns)


def _widened(parts: list[Part], spec: LinearSpec, weights: Weights) -> Tensor:
    dtype = torch.float32 if spec.float32 else weights.dtype
    wide = [part if isinstance(part, Tensor) else part.dequantize().to(dtype) for part in parts]
    return torch.cat(wide) if len(wide) > 1 else wide[0]
