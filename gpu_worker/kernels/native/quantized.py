"""Quantised weights for the C kernels. `csrc/quantized.h` describes the layout."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.kernels.native.linear import pack
from gpu_worker.kernels.native.structs import DTYPES, ELEMENTS, Fields
from gpu_worker.kernels.quantized import SUPER_BLOCK, Form, Part, QuantizedMatrix, count_groups

SMALLEST_TOP = 1e-30  # as in csrc/quantized_inputs.c


def rounded_inputs(matrix: QuantizedMatrix, x: Tensor) -> Tensor:
    """[tokens, inputs] in float32, as the kernels multiply it with this matrix.

    FP8 weights take it as it is. For all others, each run of 32 columns of each token is rounded to
    whole multiples of 1/127 of its largest size. Runs are 16 for 6 bits and for groups of 16.
    """
    form, x = matrix.form, x.float()
    if form.element == "fp8":
        return x
    run = 16 if form.group == 16 or form.element == "int6" else 32
    columns = x if matrix.order is None else pad(x, (0, 1))[:, matrix.order]
    runs = torch.unflatten(pad(columns, (0, -matrix.columns % run)), 1, (-1, run))
    tops = runs.abs().amax(2, keepdim=True).clamp(min=SMALLEST_TOP)
    whole = (runs * torch.div(tops.new_tensor(127), tops)).round()
    rounded = (whole * (tops / 127)).flatten(1)[:, : matrix.columns]
    if matrix.order is None:
        return rounded
    return rounded[:, matrix.order.argsort()[matrix.columns - matrix.inputs :]]


def pack_part(launcher: Launcher, part: Part) -> Fields:
    """A `PackedWeight`, which keeps nothing of `part` but its row scales and order."""
    if isinstance(part, Tensor):
        return pack(launcher, part)
    packed = {
        "panels": None,
        "scales": _row_scales(part),
        "storage": 0,
        "outputs": part.outputs,
        "inputs": part.columns,
        "form": _form_fields(part.form, part.columns) | {"order": _own(part.order, torch.int32)},
    }
    panels = {"panels": launcher.allocate_panels(packed)}
    launcher.launch("pack_quantized", part.outputs, packed=packed | panels, **_arrays(part))
    return packed | panels


def _form_fields(form: Form, columns: int) -> dict[str, int]:
    group = form.group or columns + -columns % 32
    if (
        (group != 16 and group % 32)
        or (form.element.startswith("fp") and (form.zeros or form.offsets))
        or (form.element == "int5" and group == 16)
        or (form.super_blocks and SUPER_BLOCK % group)
    ):
        raise ValueError(f"The native CPU kernels have no product for {form!r}")
    return {
        "element": ELEMENTS.index(form.element),
        "group": group,
        "scale_dtype": (*DTYPES, torch.int8).index(form.scale_dtype),
        "zeros": form.zeros,
        "offsets": form.offsets,
        "super_blocks": form.super_blocks,
    }


def _row_scales(matrix: QuantizedMatrix) -> Tensor | None:
    """The kernels would read FP8's two NaNs as numbers, so a row with one gets a scale of NaN."""
    scales = _own(matrix.row_scales, torch.float32)
    if matrix.form.element != "fp8":
        return scales
    broken = (matrix.codes.amax(1) == 0xFF) | (matrix.codes.view(torch.int8).amax(1) == 0x7F)
    if not broken.any():
        return scales
    scales = torch.ones(len(broken), dtype=torch.float32) if scales is None else scales
    return scales.masked_fill_(broken, torch.nan)


def _arrays(matrix: QuantizedMatrix) -> dict[str, Tensor | None]:
    """C reads them by the form alone, so one that does not fit it must not get that far."""
    form, columns = matrix.form, matrix.columns
    groups, supers = count_groups(columns, form.group), count_groups(columns, SUPER_BLOCK)
    layouts = {
        "codes": (True, columns, torch.uint8),
        "scales": (True, groups, form.scale_dtype),
        "zeros": (form.zeros, groups, torch.uint8),
        "offsets": (form.offsets, groups, form.scale_dtype),
        "super_scales": (form.super_blocks, supers, torch.float16),
        "super_offsets": (form.super_blocks and form.offsets, supers, torch.float16),
    }
    arrays = {}
    for name, (has, width, dtype) in layouts.items():
        array, expected = getattr(matrix, name), ((matrix.outputs, width), dtype) if has else None
        if (None if array is None else (array.shape, array.dtype)) != expected:
            raise ValueError(f"The {name} of a matrix of {form} must be {expected}")
        arrays[name] = array.contiguous() if has else None
    return arrays


def _own(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """A copy, since a view would keep all of a loader's tensor alive."""
    return None if tensor is None else torch.empty(len(tensor), dtype=dtype).copy_(tensor)
