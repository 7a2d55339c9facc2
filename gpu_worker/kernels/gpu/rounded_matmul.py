# mypy: allow-untyped-decorators
"""W8A8 products in FP8 or int8, by PyTorch, for checkpoints that were made for them.

Tensor cores multiply 8-bit numbers twice as fast as 16-bit ones. Each token is rounded to the
weights' type under a scale of its own, or under one for each group if the weights have groups.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels.gpu.choices import Choices
from gpu_worker.kernels.gpu.packed_matmul import finish
from gpu_worker.kernels.gpu.packing import PackedMatrix
from gpu_worker.kernels.gpu.tiles import ceil_div, power_of_two
from gpu_worker.kernels.quantized import Form

BLOCK = 128  # the one size of group that cuBLAS takes


def can_round(form: Form, rows: int, columns: int, dtype: torch.dtype, capability: int) -> bool:
    """Whether PyTorch has a product for this, given more than 16 tokens."""
    plain = not (form.zeros or form.offsets or form.super_blocks)
    if not (form.rounds_inputs and plain and dtype.itemsize == 2 and rows % 16 == 0):
        return False
    if form.group is None:
        return form.element == "int8" or (form.element == "fp8" and capability >= 89)
    blocks = form.element == "fp8" and form.group == BLOCK and not form.row_scales
    return blocks and columns % BLOCK == 0 and capability == 90


def multiply_rounded(
    x: Tensor, matrix: PackedMatrix, bias: Tensor | None, choices: Choices
) -> Tensor:
    """`x` is dense, and in the order of the matrix's columns."""
    planes, (tokens, _) = matrix.planes, x.shape
    rounded, scales = round_inputs(x, matrix)
    if matrix.layout.element == "int8":
        sums = torch._int_mm(rounded, planes.codes.T)
        return finish(sums[None], bias, x.dtype, choices, scales, planes.row_scales)
    if planes.scales is None:
        assert planes.row_scales is not None
        both = scales.view(tokens, 1), planes.row_scales[None]
    else:
        both = scales.T, planes.scales.T.contiguous().float()
    weight = planes.codes.view(torch.float8_e4m3fn).T
    out = torch._scaled_mm(rounded, weight, *both, out_dtype=x.dtype)[:tokens]
    return out if bias is None else out.add_(bias)  # not every version and card takes a bias


def round_inputs(x: Tensor, matrix: PackedMatrix) -> tuple[Tensor, Tensor]:
    """[rows, padded columns] in the weights' type, and their scales as [groups, rows] float32."""
    layout, tokens = matrix.layout, len(x)
    span = layout.group or layout.padded
    # cuBLAS needs each group's scales to begin at a multiple of 16 bytes.
    rows = ceil_div(tokens, 4) * 4 if layout.group else tokens
    dtype, most = (torch.int8, 127) if layout.element == "int8" else (torch.float8_e4m3fn, 448)
    rounded = x.new_empty(rows, layout.padded, dtype=dtype)
    scales = x.new_empty(groups := layout.padded // span, rows, dtype=torch.float32)
    tile = power_of_two(groups), power_of_two(span)
    warps = min(max(tile[0] * tile[1] // 1024, 4), 16)
    _round_inputs[(rows,)](
        x, rounded, scales, tokens, layout.columns, groups, span, *tile, most, num_warps=warps
    )
    return rounded, scales


@triton.jit(do_not_specialize=["tokens"])
def _round_inputs(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, tokens: tl.tensor, COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr, SPAN: tl.constexpr, TILE_GROUPS: tl.constexpr, TILE_SPAN: tl.constexpr,
    MOST: tl.constexpr,
) -> None:  # fmt: skip
    token, group = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_GROUPS)[:, None]
    columns = group * SPAN + tl.arange(0, TILE_SPAN)[None, :]
    given = (columns < COLUMNS) & (token < tokens)
    values = tl.load(x + token * COLUMNS + columns, given, 0.0).to(tl.float32)
    # An integer cannot be NaN, so the scale has to show it.
    sizes = tl.where(values == values, tl.abs(values), float("inf"))
    scale = tl.maximum(tl.max(sizes, 1, keep_dims=True), 1e-30) / MOST
    values *= 1 / scale
    if out.dtype.element_ty == tl.int8:
        values = tl.floor(values + 0.5)
    at = out + token * GROUPS * SPAN + columns
    tl.store(at, values.to(out.dtype.element_ty), columns < GROUPS * SPAN)
    tl.store(scales + group * tl.num_programs(0) + token, scale, group < GROUPS)
