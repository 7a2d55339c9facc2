"""Quantised weights, as every kernel is given them, whatever file they came from.

A weight is a code of a few bits. Neighbouring weights of one output form a group, which shares a
scale and perhaps a zero point or an offset:

    weight = (value(code) - zero) * scale + offset

That one line covers every format that Octavo reads. So a format is only a loader, which turns its
own tensors into a `QuantizedMatrix`, and each backend packs that in its own way.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

# An integer's code is its value, from 0 up. fp4 is E2M1 and fp8 is E4M3, by their bits.
Element = Literal["int4", "int5", "int6", "int8", "fp4", "fp8"]
SUPER_BLOCK = 256  # columns
# The tensors of a `QuantizedMatrix` that have a row for each output.
BY_ROW = ("codes", "scales", "zeros", "offsets", "super_scales", "super_offsets", "row_scales")
FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
_LARGEST = {"int8": 127, "fp8": 448}
ROWS_AT_ONCE = 1024  # bounds the float32 copy


@dataclass(frozen=True, slots=True, kw_only=True)
class Form:
    """All that a kernel must know of a quantised matrix, but for its size."""

    element: Element
    group: int | None = None  # 16, or a multiple of 32; None for one scale to each output
    scale_dtype: torch.dtype = torch.float32  # or one of 16 bits; int8 under super-blocks
    zeros: bool = False  # each group has its own zero point
    offsets: bool = False  # each group has an offset, and its zero point is 0
    super_blocks: bool = False  # the scales and offsets are themselves quantised
    row_scales: bool = False  # each output has a further scale
    rounds_inputs: bool = False  # it was made to be multiplied with activations of 8 bits or fewer

    @property
    def bits(self) -> int:
        return int(self.element[-1])

    @property
    def zero(self) -> int:
        """The zero point, if groups have none of their own: the middle of an integer's range."""
        return 0 if self.offsets or self.element.startswith("fp") else 1 << self.bits - 1

    def __str__(self) -> str:
        return f"{self.element} by {f'groups of {self.group}' if self.group else 'output'}"


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class QuantizedMatrix:
    """One matrix on its way from a loader to a backend, with a whole byte for each code.

    It is on the model's device, with any strides. The last group or super-block may be short.
    """

    form: Form
    codes: Tensor  # [outputs, columns] uint8
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # [outputs, groups] uint8
    offsets: Tensor | None = None  # [outputs, groups], of the scales' type
    super_scales: Tensor | None = None  # [outputs, super-blocks] float16: multiplies `scales`
    super_offsets: Tensor | None = None  # the same for `offsets`
    row_scales: Tensor | None = None  # [outputs] float32
    # [columns] int32: the input that each column multiplies, or -1 for none. GPTQ may group columns
    # that are no neighbours, and a rank's shard may begin inside a group. Every input occurs once.
    order: Tensor | None = None

    @property
    def outputs(self) -> int:
        return self.codes.shape[0]

    @property
    def columns(self) -> int:
        return self.codes.shape[1]

    @property
    def inputs(self) -> int:
        """At load only: with an `order` it waits for the device."""
        return self.columns if self.order is None else int((self.order >= 0).sum())

    def map_rows(
        self, change: Callable[[Tensor], Tensor], fields: tuple[str, ...] = BY_ROW
    ) -> "QuantizedMatrix":
        """With `change` applied to each of these tensors that it has."""
        tensors = {name: getattr(self, name) for name in fields}
        changed: dict[str, Any] = {name: change(t) for name, t in tensors.items() if t is not None}
        return replace(self, **changed)

    def dequantize(self) -> Tensor:
        """[outputs, inputs] float32. This is the definition that every kernel answers to."""
        form, columns = self.form, self.columns

        def by_column(values: Tensor, supers: Tensor | None = None) -> Tensor:
            spread = values.float().repeat_interleave(form.group or columns, 1)[:, :columns]
            if supers is None:
                return spread
            return spread * supers.float().repeat_interleave(SUPER_BLOCK, 1)[:, :columns]

        weight = code_values(self.codes, form.element)
        weight -= form.zero if self.zeros is None else by_column(self.zeros)
        weight *= by_column(self.scales, self.super_scales)
        if self.offsets is not None:
            weight += by_column(self.offsets, self.super_offsets)
        if self.row_scales is not None:
            weight *= self.row_scales[:, None]
        if self.order is None:
            return weight
        return weight[:, self.order.argsort()[columns - self.inputs :]]


# A run of a product's outputs. A checkpoint may store q, k and v in three ways, or one as floats.
Part = QuantizedMatrix | Tensor


def count_groups(inputs: int, group: int | None) -> int:
    return -(-inputs // (group or inputs))


def code_values(codes: Tensor, element: Element) -> Tensor:
    """In a new float32 tensor."""
    if element == "fp8":
        return codes.view(torch.float8_e4m3fn).float()
    if element == "fp4":
        return torch.tensor(FP4_VALUES, dtype=torch.float32, device=codes.device)[codes.int()]
    return codes.float()


def round_matrix(weight: Tensor, form: Form, device: torch.device) -> QuantizedMatrix:
    """In 8 bits, with a scale for each output that brings its largest weight to the range's end."""
    codes = torch.empty(weight.shape, dtype=torch.uint8, device=device)
    scales = torch.empty(len(weight), 1, dtype=torch.float32, device=device)
    pieces = (torch.split(tensor, ROWS_AT_ONCE) for tensor in (weight, codes, scales))
    for rows, out, scale in zip(*pieces, strict=True):
        wide = rows.to(device).to(torch.float32, copy=True)
        scale.copy_(wide.abs().amax(1, keepdim=True).clamp_(min=1e-30) / _LARGEST[form.element])
        wide /= scale
        if form.element == "fp8":
            out.view(torch.float8_e4m3fn).copy_(wide)
        else:
            out.copy_(wide.round_().add_(form.zero))
    return QuantizedMatrix(form=form, codes=codes, scales=scales)
