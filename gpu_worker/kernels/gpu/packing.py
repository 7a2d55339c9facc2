"""How a quantised matrix lies in a GPU's memory. This one copy serves every kernel.

Each output's codes are a row. Codes of 8 bits are plain bytes, which is how PyTorch's own products
take them. Smaller codes have their low four bits in words, eight columns to a word, and any bits
above those in a plane of their own. Scales keep the type that they came in.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.kernels.gpu.kv_float8 import widening
from gpu_worker.kernels.quantized import SUPER_BLOCK, QuantizedMatrix

ROW_UNIT = 32  # columns; rows are padded to it, so that each is aligned for 16-byte loads


class Planes(NamedTuple):
    """A kernel's argument. Each tensor has a row for each output, as in a `QuantizedMatrix`."""

    codes: Tensor  # int32 words, or int8 with the middle of an integer's range at 0
    high_bits: Tensor | None  # an element for each word
    scales: Tensor | None  # None where `row_scales` are all that there is
    zeros: Tensor | None
    offsets: Tensor | None
    super_scales: Tensor | None
    super_offsets: Tensor | None
    row_scales: Tensor | None  # applied to a product's sums, and not to each weight
    # The bits of the float32 2 ** bits. As a constant, it would cost an instruction a weight more.
    exponent: int


class Layout(NamedTuple):
    """What a kernel is compiled for."""

    element: str
    bits: int
    zero: int
    columns: int
    padded: int  # columns
    group: int  # 0 for a whole row
    run: int  # the largest power of two of columns that always share their scales
    widening: str | None  # of fp8


class PackedMatrix(NamedTuple):
    planes: Planes
    layout: Layout
    order: Tensor | None  # as in a `QuantizedMatrix`; in a stack, a row for each matrix

    @property
    def rows(self) -> int:
        return len(self.planes.codes)


def as_arguments(weight: Tensor | PackedMatrix) -> tuple[Tensor | Planes, Layout | None, int]:
    """For a kernel that takes floats too: the weights, their layout, and the rows in all."""
    if isinstance(weight, PackedMatrix):
        return weight.planes, weight.layout, weight.rows
    return weight, None, weight.numel() // weight.shape[-1]


def pack(matrix: QuantizedMatrix, converts_float8: bool) -> PackedMatrix:
    """It shares no memory with `matrix`, which may be a view of something larger."""
    form, group = matrix.form, matrix.form.group or 0
    codes = F.pad(matrix.codes, (0, -matrix.columns % ROW_UNIT)).contiguous()
    layout = Layout(
        element=form.element,
        bits=form.bits,
        zero=form.zero,
        columns=matrix.columns,
        padded=codes.shape[1],
        group=group,
        run=min(group & -group, SUPER_BLOCK) or 2**30,
        widening=widening(torch.float8_e4m3fn, converts_float8) if form.element == "fp8" else None,
    )

    high_bits = None
    if form.bits == 8:
        codes = (codes ^ (0x80 if form.element == "int8" else 0)).view(torch.int8)
    elif form.bits == 4:
        codes = _pack_bits(codes, 4).view(torch.int32)
    else:
        high_bits = _pack_bits(codes >> 4, form.bits - 4)
        high_bits = high_bits.view(torch.uint8 if form.bits == 5 else torch.int16)
        codes = _pack_bits(codes & 15, 4).view(torch.int32)

    scales: Tensor | None = matrix.scales
    row_scales = matrix.row_scales
    if not (group or form.offsets or form.super_blocks):
        own = matrix.scales[:, 0].float()
        scales, row_scales = None, own if row_scales is None else own * row_scales
    rest = (matrix.zeros, matrix.offsets, matrix.super_scales, matrix.super_offsets)
    copies = map(_copy, (scales, *rest, row_scales))
    planes = Planes._make((codes, high_bits, *copies, 127 + form.bits << 23))
    return PackedMatrix(planes, layout, _copy(matrix.order))


class Stack:
    """Matrices of one form and size, packed as they come into the rows of one."""

    def __init__(self, first: PackedMatrix, count: int) -> None:
        self._count, self._size = count, first.rows
        planes = Planes._make(
            each.new_empty(count * first.rows, *each.shape[1:])
            if isinstance(each, Tensor)
            else each
            for each in first.planes
        )
        self.matrix = PackedMatrix(planes, first.layout, None)

    def put(self, index: int, part: PackedMatrix) -> None:
        for whole, plane in zip(self.matrix.planes, part.planes, strict=True):
            if isinstance(whole, Tensor) and isinstance(plane, Tensor):
                whole[index * self._size : (index + 1) * self._size] = plane
        if part.order is not None:
            order = self.matrix.order
            if order is None:
                order = torch.arange(len(part.order)).to(part.order).repeat(self._count, 1)
            order[index] = part.order
            self.matrix = self.matrix._replace(order=order)


def pack_experts(
    experts: Iterable[tuple[QuantizedMatrix, QuantizedMatrix]], count: int, converts_float8: bool
) -> tuple[PackedMatrix, PackedMatrix]:
    """Every `gate_up`, and every `down`. Only one expert is ever held unpacked."""
    stacks: list[Stack] = []
    for index, matrices in enumerate(experts):
        parts = [pack(matrix, converts_float8) for matrix in matrices]
        stacks = stacks or [Stack(part, count) for part in parts]
        for stack, part in zip(stacks, parts, strict=True):
            stack.put(index, part)
    return stacks[0].matrix, stacks[1].matrix


def _pack_bits(values: Tensor, bits: int) -> Tensor:
    """Bytes, each with its first value in the lowest bits."""
    while bits < 8:
        values, bits = values[:, ::2] | values[:, 1::2] << bits, 2 * bits
    return values.contiguous()


def _copy(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.clone(memory_format=torch.contiguous_format)
