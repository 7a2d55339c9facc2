"""Codes of fewer bits than their container, and groups whose inputs are no neighbours."""

from dataclasses import replace

import torch
from torch import Tensor

from gpu_worker.kernels.quantized import QuantizedMatrix
from gpu_worker.quantization.formats.tensors import MatrixTensors


def unpack(packed: Tensor, bits: int) -> Tensor:
    """A byte for each code along the last dimension. The lowest bits hold the first code."""
    octets = packed.unsqueeze(-1).view(torch.uint8).flatten(-2)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2)


def words(codes: int, bits: int) -> int:
    """How many int32 hold them."""
    return -(-codes * bits // 32)


def in_group_order(matrix: QuantizedMatrix, tensors: MatrixTensors, part: str) -> QuantizedMatrix:
    """`part` gives the group of each input. Sorting the columns by it makes each group a run."""
    inputs = matrix.columns
    stored = tensors.view(part, (torch.int32, torch.int64), (inputs,))
    runs = torch.arange(inputs, device=stored.device) // (matrix.form.group or inputs)
    if torch.equal(stored.long(), runs):
        return matrix
    groups, order = stored.long().sort(stable=True)
    if not torch.equal(groups, runs):
        raise tensors.fault(part, f"does not give each group {matrix.form.group or inputs} inputs")
    order = tensors.load(order)
    return replace(matrix, codes=matrix.codes.index_select(1, order), order=order.int())
