"""GGUF's quantised types. A row is a run of blocks, each with its scales ahead of its codes.

Q8_0, Q5_0, Q4_0   32 weights: a float16 scale, and codes around the middle of their range
Q5_1, Q4_1         the same with a float16 offset
Q4_K, Q5_K         256 weights in 8 groups, whose scales and offsets have 6 bits
Q6_K               256 weights in 16 groups, whose scales have 8 bits
MXFP4              32 weights of E2M1, whose scale is a power of two

A fifth and a sixth bit are kept apart from the low four.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from gpu_worker.checkpoint.config import STACKED_EXPERTS
from gpu_worker.checkpoint.gguf.tensors import GGUFTensors, View
from gpu_worker.checkpoint.gguf.weights import find_view
from gpu_worker.checkpoint.weights import Weights
from gpu_worker.kernels.quantized import Element, Form, QuantizedMatrix
from gpu_worker.quantization.format import StoredMatrix

WEIGHTS_AT_ONCE = 2**20  # bounds the copies that unpacking makes
_EXPERT = re.compile(r"experts\.\d+\.(\w+)$|(input|output)_linear\.weight$")
_DOWN = ("down_proj", "w2", "output")

# From [blocks, bytes] to the fields of a `QuantizedMatrix`, each [blocks, ...].
Fields = dict[str, Tensor]


class GGUFFormat:
    def __init__(self, tensors: GGUFTensors) -> None:
        self._tensors = tensors
        used = {view.type.name for view in tensors.views.values()}
        self.name = " ".join(["GGUF", ", ".join(name for name in TYPES if name in used)]).strip()
        self.forms = frozenset(TYPES[name].form for name in used & TYPES.keys())

    def form(self, module: str) -> Form | None:
        if expert := _EXPERT.search(module):
            module = module[: expert.start()] + STACKED_EXPERTS[(expert[1] or expert[2]) in _DOWN]
        views = self._tensors.views
        view = views.get(f"{module}.weight") or views.get(module)
        return TYPES[view.type.name].form if view and view.type.name in TYPES else None

    def read(self, matrix: StoredMatrix, weights: Weights) -> QuantizedMatrix | None:
        name, shape = f"{matrix.name}.weight", (matrix.outputs, matrix.inputs)
        if matrix.expert is None:
            view = find_view(self._tensors, name, shape)
        else:
            view = find_view(self._tensors, name := matrix.name, (matrix.experts, *shape))
        if view.type.name not in TYPES:
            return None
        weights.used.add(name)
        fields = self._unpack(view, matrix, weights.device)
        if view.columns is not None:
            fields["order"] = torch.from_numpy(view.columns).argsort().int().to(weights.device)
        return QuantizedMatrix(form=TYPES[view.type.name].form, **fields)

    def _unpack(self, view: View, matrix: StoredMatrix, device: torch.device) -> Fields:
        rows, step = matrix.rows, max(WEIGHTS_AT_ONCE // matrix.inputs, 1)
        blocks = matrix.inputs // GGML_QUANT_SIZES[view.type][0]  # in a row
        fields: Fields = {}
        for start in range(0, max(len(rows), 1), step):
            some = rows[start : start + step]
            data = torch.from_numpy(view.read(self._tensors.file, some, matrix.expert or 0))
            for field, values in unpack(data.to(device), view.type).items():
                width = blocks * values.shape[1]
                if field not in fields:
                    fields[field] = values.new_empty(len(rows), width)
                fields[field][start : start + step] = values.reshape(len(some), width)
        return fields


def unpack(data: Tensor, type: GGMLQuantizationType) -> Fields:
    size = GGML_QUANT_SIZES[type][1]
    return TYPES[type.name].unpack(data.reshape(data.numel() // size, size))


def _half(two_bytes: Tensor) -> Tensor:
    return two_bytes.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _planes(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes holds `run` codes in its lowest bits, the next in those above, and on."""
    runs = data.reshape(len(data), data.shape[1] // run, run)
    planes = [(runs >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(planes, dim=2).flatten(1)


def _q8_0(blocks: Tensor) -> Fields:
    return {"scales": _half(blocks[:, :2]), "codes": blocks[:, 2:] ^ 0x80}


def _q4_or_q5(blocks: Tensor, *, offsets: bool = False, fifth_bits: bool = False) -> Fields:
    fields = {"scales": _half(blocks[:, :2]), "codes": _planes(blocks[:, -16:], 4, 16)}
    if offsets:
        fields["offsets"] = _half(blocks[:, 2:4])
    if fifth_bits:
        fields["codes"] |= _planes(blocks[:, -20:-16], 1, 1) << 4
    return fields


def _q4_k_or_q5_k(blocks: Tensor, *, fifth_bits: bool = False) -> Fields:
    codes = _planes(blocks[:, -128:], 4, 32)
    if fifth_bits:
        codes |= _planes(blocks[:, 16:48], 1, 32) << 4

    def six_bits(first: Tensor, low: Tensor) -> Tensor:
        """The first four groups have a byte each, whose top two bits belong to the other four."""
        return torch.cat([first & 63, low | (first >> 6 << 4)], dim=1).view(torch.int8)

    return {
        "codes": codes,
        "scales": six_bits(blocks[:, 4:8], blocks[:, 12:16] & 15),
        "offsets": six_bits(blocks[:, 8:12], blocks[:, 12:16] >> 4),
        "super_scales": _half(blocks[:, :2]),
        "super_offsets": -_half(blocks[:, 2:4]),  # the file's are subtracted
    }


def _q6_k(blocks: Tensor) -> Fields:
    """Only here do the scales come last."""
    return {
        "codes": _planes(blocks[:, :128], 4, 64) | _planes(blocks[:, 128:192], 2, 32) << 4,
        "scales": blocks[:, 192:208].view(torch.int8),
        "super_scales": _half(blocks[:, 208:]),
    }


def _mxfp4(blocks: Tensor) -> Fields:
    """A scale is the exponent of a bfloat16, but for 0, which stands for 2 ** -127."""
    bits = (blocks[:, :1].to(torch.int16) << 7).clamp(min=1 << 6)
    return {"scales": bits.view(torch.bfloat16), "codes": _planes(blocks[:, 1:], 4, 16)}


class _Type(NamedTuple):
    form: Form
    unpack: Callable[[Tensor], Fields]


def _plain(element: Element, offsets: bool = False) -> Form:
    return Form(element=element, group=32, scale_dtype=torch.float16, offsets=offsets)


def _k(element: Element, group: int = 32, offsets: bool = True) -> Form:
    return Form(
        element=element, group=group, scale_dtype=torch.int8, offsets=offsets, super_blocks=True
    )


TYPES = {
    "Q4_0": _Type(_plain("int4"), _q4_or_q5),
    "Q4_1": _Type(_plain("int4", True), partial(_q4_or_q5, offsets=True)),
    "Q4_K": _Type(_k("int4"), _q4_k_or_q5_k),
    "Q5_0": _Type(_plain("int5"), partial(_q4_or_q5, fifth_bits=True)),
    "Q5_1": _Type(_plain("int5", True), partial(_q4_or_q5, offsets=True, fifth_bits=True)),
    "Q5_K": _Type(_k("int5"), partial(_q4_k_or_q5_k, fifth_bits=True)),
    "Q6_K": _Type(_k("int6", 16, offsets=False), _q6_k),
    "Q8_0": _Type(_plain("int8"), _q8_0),
    "MXFP4": _Type(Form(element="fp4", group=32, scale_dtype=torch.bfloat16), _mxfp4),
}
