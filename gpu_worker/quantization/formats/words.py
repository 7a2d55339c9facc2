"""AWQ and GPTQ: unsigned codes in int32 words, with the matrix transposed.

           AWQ                            GPTQ
qweight    [inputs, words of outputs]     [words of inputs, outputs]
qzeros     [groups, words of outputs]     the same
scales     [groups, outputs]              the same
g_idx                                     [inputs]: the group of each
"""

import torch
from torch import Tensor

from gpu_worker.checkpoint.quantization.scheme import Scheme
from gpu_worker.kernels.quantized import Form, QuantizedMatrix, count_groups
from gpu_worker.quantization.formats.packing import in_group_order, unpack, words
from gpu_worker.quantization.formats.tensors import MatrixTensors

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of eight outputs lies
_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}


def read_awq(tensors: MatrixTensors, scheme: Scheme, form: Form) -> QuantizedMatrix:
    inputs = tensors.matrix.inputs
    codes = _awq_rows(tensors, "qweight", inputs)
    zeros = _awq_rows(tensors, "qzeros", count_groups(inputs, scheme.group))
    return _matrix(tensors, form, codes, zeros)


def read_gptq(tensors: MatrixTensors, scheme: Scheme, form: Form) -> QuantizedMatrix:
    outputs, inputs, bits = tensors.matrix.outputs, tensors.matrix.inputs, form.bits
    stored = tensors.view("qweight", (torch.int32,), (words(inputs, bits), outputs))
    codes = unpack(tensors.rows(stored.T), bits)[:, :inputs]
    shape = (count_groups(inputs, scheme.group), words(outputs, bits))
    packed = tensors.view("qzeros", (torch.int32,), shape)
    if not form.zeros and (packed == packed[0, 0]).all():
        # Symmetric kernels never read them, so published files fill them in either version's way.
        packed = torch.full_like(packed, _ONE_IN_EACH_CODE[bits]) << bits - 1
    elif scheme.layout == "gptq":
        # The first version stores each zero point less one. A 0 has borrowed from its neighbour.
        packed = packed + _ONE_IN_EACH_CODE[bits]
    matrix = _matrix(tensors, form, codes, tensors.rows(unpack(packed, bits).T))
    _excuse_empty_bias(tensors)
    if scheme.act_order or tensors.has("g_idx"):
        return in_group_order(matrix, tensors, "g_idx")
    return matrix


def _matrix(tensors: MatrixTensors, form: Form, codes: Tensor, zeros: Tensor) -> QuantizedMatrix:
    shape = (zeros.shape[1], tensors.matrix.outputs)
    stored = tensors.view("scales", (torch.float16, torch.bfloat16, torch.float32), shape)
    scales = tensors.as_scales("scales", tensors.rows(stored.T))
    # Both store zero points even where all are in the middle of the range.
    kept = zeros if form.zeros or (zeros != form.zero).any() else None
    return QuantizedMatrix(form=form, codes=codes, scales=scales, zeros=kept)


def _awq_rows(tensors: MatrixTensors, part: str, columns: int) -> Tensor:
    """[rows, columns]. Only the words that hold those rows are read."""
    rows = tensors.matrix.rows
    stored = tensors.view(part, (torch.int32,), (columns, words(tensors.matrix.outputs, 4)))
    first = rows.start // 8
    octets = tensors.load(stored[:, first : words(rows.stop, 4)].T).unsqueeze(-1).view(torch.uint8)
    codes = [(octets[..., place // 2] >> 4 * (place % 2)) & 15 for place in _AWQ_PLACES]
    whole = torch.stack(codes, dim=1).flatten(0, 1)
    return whole[rows.start - 8 * first :: rows.step][: len(rows)]


def _excuse_empty_bias(tensors: MatrixTensors) -> None:
    """AutoGPTQ gave every layer a bias. One that is not zero is left for the layer to ask for."""
    name, weights = tensors.name("bias"), tensors.weights
    is_unread = tensors.has("bias") and name not in weights.used
    if is_unread and weights.read_raw(name, weights.shape(name)).any():
        weights.used.remove(name)
