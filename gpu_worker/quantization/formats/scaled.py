"""Codes in the matrix's own shape, beside a grid of scales. All but AWQ and GPTQ store them so.

weight           [outputs, inputs] as float8 or int8, or two FP4 codes to a byte
weight_packed    compressed-tensors' integers in int32 words, or its FP4 bytes
blocks           gpt-oss's FP4 bytes, as [outputs, groups, 16]
weight_scale     one for the matrix, for each output, for each group or for each block
"""

from dataclasses import replace

import torch
from torch import Tensor

from gpu_worker.checkpoint.quantization.scheme import Scheme
from gpu_worker.kernels.quantized import Form, QuantizedMatrix, count_groups
from gpu_worker.quantization.formats.packing import in_group_order, unpack, words
from gpu_worker.quantization.formats.tensors import SCALE_TYPES, MatrixTensors

CODES = ("weight_packed", "blocks", "weight")
# DeepSeek's name is from the side of the quantiser: like the others, it multiplies the codes.
SCALES = ("weight_scale", "weight_scale_inv", "scales")
_NUMBERS = (torch.float32, torch.float16, torch.bfloat16)


def read_scaled(tensors: MatrixTensors, scheme: Scheme, form: Form) -> QuantizedMatrix:
    codes, part = _codes(tensors, form), tensors.first(*SCALES)
    # Bytes would be read as exponents, which NVFP4's scales never are.
    dtypes = (torch.float8_e4m3fn, *_NUMBERS) if scheme.global_scale else tuple(SCALE_TYPES)
    scales = tensors.as_scales(part, _grid(tensors, part, scheme, dtypes))
    matrix = QuantizedMatrix(
        form=form,
        codes=codes,
        scales=scales,
        zeros=_zeros(tensors, scheme, form),
        row_scales=_global_scales(tensors, scheme) if scheme.global_scale else None,
    )
    if scheme.act_order or tensors.has("weight_g_idx"):
        return in_group_order(matrix, tensors, "weight_g_idx")
    return matrix


def _codes(tensors: MatrixTensors, form: Form) -> Tensor:
    part = tensors.first(*CODES)
    outputs, inputs = tensors.matrix.outputs, tensors.matrix.inputs
    if form.element == "fp4":
        shape = (outputs, inputs // 32, 16) if part == "blocks" else (outputs, inputs // 2)
        packed = tensors.rows(tensors.view(part, (torch.uint8,), shape))
        if 2 * packed.shape[1:].numel() != inputs:
            raise tensors.fault(part, f"cannot hold {inputs} inputs")
        return unpack(packed.flatten(1), 4)
    if form.element == "fp8":
        stored = tensors.view(part, (torch.float8_e4m3fn,), (outputs, inputs))
        codes = tensors.rows(stored.view(torch.uint8))
        if codes.numel() and (codes.view(torch.int8).max() == 0x7F or codes.max() == 0xFF):
            raise tensors.fault(part, "holds NaN")
        return codes
    if part == "weight_packed":
        _check_shape(tensors)
        stored = tensors.view(part, (torch.int32,), (outputs, words(inputs, form.bits)))
        return unpack(tensors.rows(stored), form.bits)[:, :inputs]
    signed = tensors.rows(tensors.view(part, (torch.int8,), (outputs, inputs)))
    return _unsigned(signed, tensors, part, form.bits)


def _check_shape(tensors: MatrixTensors) -> None:
    """The last word of a row may be part empty, so only this tensor tells the true width."""
    if tensors.has("weight_shape"):
        stored = tensors.view("weight_shape", (torch.int64, torch.int32), (2,)).tolist()
        if stored != (wanted := [tensors.matrix.outputs, tensors.matrix.inputs]):
            raise tensors.fault("weight_shape", f"is {stored}, but config.json calls for {wanted}")


def _unsigned(signed: Tensor, tensors: MatrixTensors, part: str, bits: int) -> Tensor:
    codes = signed.view(torch.uint8).add_(1 << bits - 1)  # which wraps around
    if bits < 8 and (codes >> bits).any():
        raise tensors.fault(part, f"holds numbers of more than {bits} bits")
    return codes


def _grid(
    tensors: MatrixTensors, part: str, scheme: Scheme, dtypes: tuple[torch.dtype, ...]
) -> Tensor:
    """[rows, groups], from a tensor in which several outputs may share a row."""
    outputs, inputs = tensors.matrix.outputs, tensors.matrix.inputs
    if scheme.group:
        shape = (-(-outputs // scheme.block_rows), count_groups(inputs, scheme.group))
        return tensors.rows(tensors.view(part, dtypes, shape), scheme.block_rows)
    # Where a stack joins gate and up, each may have kept its own scale.
    halves = [(2, 1)] if tensors.matrix.name.endswith("gate_up_proj") else []
    stored = tensors.view(part, dtypes, (outputs, 1), (1, 1), *halves)
    return tensors.rows(stored, outputs // len(stored))


def _zeros(tensors: MatrixTensors, scheme: Scheme, form: Form) -> Tensor | None:
    part = "weight_zero_point"
    if not scheme.zeros:
        # Older releases of compressed-tensors store them even where all are zero.
        name, weights = tensors.name(part), tensors.weights
        if tensors.has(part) and weights.read_raw(name, weights.shape(name)).float().any():
            raise tensors.fault(part, "is not zero, but config.json says that it is symmetric")
        return None
    if not tensors.has(part) or tensors.weights.stored_dtype(tensors.name(part)) != torch.int32:
        return _unsigned(_grid(tensors, part, scheme, (torch.int8,)), tensors, part, form.bits)
    outputs, inputs = tensors.matrix.outputs, tensors.matrix.inputs
    shape = (words(outputs, form.bits), count_groups(inputs, scheme.group))
    return tensors.rows(unpack(tensors.view(part, (torch.int32,), shape).T, form.bits).T)


def _global_scales(tensors: MatrixTensors, scheme: Scheme) -> Tensor:
    """ModelOpt's multiplies the scales of the groups, and compressed-tensors' divides them."""
    part = "weight_global_scale" if tensors.has("weight_packed") else "weight_scale_2"
    stored = _grid(tensors, part, replace(scheme, group=None), _NUMBERS)[:, 0].float()
    return tensors.as_scales(part, stored if part == "weight_scale_2" else 1 / stored)
