# mypy: allow-untyped-decorators
"""Weight-only quantised products (W4A16, W8A16), and the dequantising of rows into memory.

A product of a few tokens is bound by reading the weights, and a narrow matrix has too few tiles of
rows to keep a card reading. So the inputs are split between programs too (split-K). Each stores its
partial sums, and a second kernel adds them in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels.gpu.choices import Choices
from gpu_worker.kernels.gpu.matmul import Tiling
from gpu_worker.kernels.gpu.overlap import await_inputs
from gpu_worker.kernels.gpu.packing import PackedMatrix
from gpu_worker.kernels.gpu.tiles import ceil_div
from gpu_worker.kernels.gpu.unpack import scale_rows, unpack

MIN_STEPS = 4  # of a program's loop, or its loads could not run ahead
WIDEN_ROWS, WIDEN_COLUMNS = 8, 512
FINISH_TILE = 1024  # outputs


def count_splits(matrix: PackedMatrix, tiling: Tiling, tokens: int, programs: int) -> int:
    """The most runs of the inputs that give no more than so many programs."""
    tiles = ceil_div(matrix.rows, tiling.rows) * ceil_div(tokens, tiling.tokens)
    steps = ceil_div(matrix.layout.columns, tiling.inputs)
    splits = max(1, min(programs // tiles, steps // MIN_STEPS))
    return ceil_div(steps, ceil_div(steps, splits))  # so that none is empty


def multiply_packed(
    x: Tensor,
    matrix: PackedMatrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    tiling: Tiling,
    splits: int,
    choices: Choices,
) -> Tensor:
    """`x` is dense, and in the order of the matrix's columns."""
    tokens, rows = len(x), matrix.rows
    sums = x.new_empty(splits, tokens, rows, dtype=dtype if splits == 1 else torch.float32)
    # Neighbouring programs take the same weights, which the cache then holds.
    grid = (ceil_div(tokens, tiling.tokens) * ceil_div(rows, tiling.rows), splits)
    _packed_matmul[grid](
        x, matrix.planes, bias if splits == 1 else None, sums, tokens, rows, matrix.layout, tiling,
        num_warps=tiling.warps, num_stages=tiling.stages, **choices.overlap,
    )  # fmt: skip
    return sums[0] if splits == 1 else finish(sums, bias, dtype, choices)


def finish(
    sums: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    choices: Choices,
    token_scales: Tensor | None = None,
    row_scales: Tensor | None = None,
) -> Tensor:
    """[splits, tokens, outputs] -> [tokens, outputs]: added up, scaled, and with the bias."""
    splits, tokens, outputs = sums.shape
    out = sums.new_empty(tokens, outputs, dtype=dtype)
    _sum_splits[(tokens, ceil_div(outputs, FINISH_TILE))](
        sums, token_scales, row_scales, bias, out, splits, outputs, FINISH_TILE, **choices.overlap
    )
    return out


def widen(matrix: PackedMatrix, out: Tensor, first: int, ids: Tensor | None = None) -> Tensor:
    """Fills `out` with the rows from `first` on, or else with rows `ids - first`, or zeros."""
    grid = (ceil_div(len(out), WIDEN_ROWS), ceil_div(out.shape[1], WIDEN_COLUMNS))
    _dequantize[grid](
        matrix.planes, ids, out, first, len(out), matrix.rows, matrix.layout, WIDEN_ROWS,
        WIDEN_COLUMNS,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _packed_matmul(
    x: tl.tensor, planes: tl.tuple, bias: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    outputs: tl.tensor, LAYOUT: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    across = tl.cdiv(tokens, TILE.tokens)
    token = (tl.program_id(0) % across * TILE.tokens + tl.arange(0, TILE.tokens))[:, None]
    index = (tl.program_id(0) // across).to(tl.int64) * TILE.rows + tl.arange(0, TILE.rows)
    rows = tl.minimum(index, outputs - 1)
    span = tl.cdiv(tl.cdiv(LAYOUT.columns, TILE.inputs), tl.num_programs(1))
    start = tl.program_id(1) * span

    result = tl.full((TILE.tokens, TILE.rows), 0.0, tl.float32)
    for step in range(start, tl.minimum(start + span, tl.cdiv(LAYOUT.columns, TILE.inputs))):
        tile = unpack(planes, rows, step * TILE.inputs, LAYOUT, TILE.inputs, x.dtype.element_ty)
        columns = (step * TILE.inputs + tl.arange(0, TILE.inputs))[None, :]
        inside = (token < tokens) & (columns < LAYOUT.columns)
        values = tl.load(x + token * LAYOUT.columns + columns, inside, 0.0)
        result = tl.dot(values, tl.trans(tile), result, input_precision="ieee")
    result = scale_rows(result, planes, rows[None, :])
    if bias is not None:
        result += tl.load(bias + rows[None, :]).to(tl.float32)
    at = (tl.program_id(1) * tokens + token).to(tl.int64) * outputs + index[None, :]
    stored = (token < tokens) & (index[None, :] < outputs)
    tl.store(out + at, result.to(out.dtype.element_ty), stored)


@triton.jit(do_not_specialize=["splits"])
def _sum_splits(
    sums: tl.tensor, token_scales: tl.tensor, row_scales: tl.tensor, bias: tl.tensor,
    out: tl.tensor, splits: tl.tensor, outputs: tl.tensor, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    rows = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = rows < outputs
    total = tl.zeros((TILE,), tl.float32)
    for split in range(splits):
        at = (split * tl.num_programs(0) + token) * outputs + rows
        total += tl.load(sums + at, inside, 0).to(tl.float32)
    if token_scales is not None:
        total *= tl.load(token_scales + token) * tl.load(row_scales + rows, inside, 0.0)
    if bias is not None:
        total += tl.load(bias + rows, inside, 0.0).to(tl.float32)
    tl.store(out + token * outputs + rows, total.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["ids", "first", "count", "outputs"])
def _dequantize(
    planes: tl.tuple, ids: tl.tensor, out: tl.tensor, first: tl.tensor, count: tl.tensor,
    outputs: tl.tensor, LAYOUT: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    if ids is None:
        rows = index + first
    else:
        rows = tl.load(ids + index, index < count, 0).to(tl.int64) - first
    held = (rows >= 0) & (rows < outputs)
    rows = tl.where(held, rows, 0)
    start = tl.program_id(1) * WIDTH
    tile = unpack(planes, rows, start, LAYOUT, WIDTH, tl.float32, True)
    tile = tl.where(held[:, None], scale_rows(tile, planes, rows[:, None]), 0.0)
    columns = start + tl.arange(0, WIDTH)[None, :]
    inside = (index[:, None] < count) & (columns < LAYOUT.columns)
    tl.store(out + index[:, None] * LAYOUT.columns + columns, tile.to(out.dtype.element_ty), inside)
