# mypy: allow-untyped-decorators
"""GEMV and skinny GEMM, with the residual add and the norm before and the activation after.

A program takes some tokens through a few rows of the weights. The norm divides a token by one
number, so that division can wait until after the product, and one pass over the inputs gives both
the product and the sum of squares. In a gated product, each gate's row is paired with its up's.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels.gpu.activations import activate
from gpu_worker.kernels.gpu.choices import Choices
from gpu_worker.kernels.gpu.overlap import await_inputs, prefetch_rows
from gpu_worker.kernels.gpu.packing import PackedMatrix, as_arguments
from gpu_worker.kernels.gpu.tiles import ceil_div
from gpu_worker.kernels.gpu.unpack import scale_rows, unpack
from gpu_worker.kernels.ops import Activation


class Tiling(NamedTuple):
    tokens: int
    rows: int  # of the weights
    inputs: int
    warps: int
    stages: int
    ahead: int = 0  # bytes of each row that one token's kernel fetches before it waits


class Norm(NamedTuple):
    weight: Tensor  # [inputs]
    eps: float
    residual: Tensor | None  # [tokens, inputs]
    total: Tensor  # the same: receives x + residual, if there is a residual


def multiply(
    x: Tensor,
    weight: Tensor | PackedMatrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    tiling: Tiling,
    choices: Choices,
    norm: Norm | None = None,
    activation: Activation | None = None,
) -> Tensor:
    """All tensors are dense. With a packed weight or no `norm`, the tiling is for one token."""
    (tokens, inputs), (weights, layout, rows) = x.shape, as_arguments(weight)
    out = x.new_empty(tokens, rows // 2 if activation else rows, dtype=dtype)
    norm_weight, eps, residual, total = norm or (None, None, None, None)
    # A count says whether there is a residual, so that the first layer needs no kernel of its own.
    added = 0 if residual is None else tokens
    stream = (x, x if residual is None else residual, total, tokens, added, norm_weight, eps)
    arguments = (*stream, weights, bias, out, rows, inputs, activation, tiling)
    programs = ceil_div(rows, tiling.rows)
    if tiling.tokens == 1:
        _matvec[(programs,)](*arguments, layout, num_warps=tiling.warps, **choices.overlap)
    else:
        _matmul[(programs, ceil_div(tokens, tiling.tokens))](
            *arguments, num_warps=tiling.warps, num_stages=tiling.stages, **choices.overlap
        )
    return out


@triton.jit(do_not_specialize=["tokens", "added"])
def _matvec(
    x: tl.tensor, residual: tl.tensor, total: tl.tensor, tokens: tl.tensor, added: tl.tensor,
    norm_weight: tl.tensor, eps: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor,
    ROWS: tl.constexpr, INPUTS: tl.constexpr, ACTIVATION: tl.constexpr, TILE: tl.constexpr,
    LAYOUT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One token leaves tensor cores nothing to do."""
    fetch_and_await(weight, tl.program_id(0), ROWS, INPUTS, ACTIVATION, TILE, LAYOUT, PDL)
    rows, live = _weight_rows(ROWS, ACTIVATION, TILE)
    stream = (x, residual, tokens, added)
    # Threads keep their own sums, and meet only once, after the loop.
    sums = _by_eights(tl.full((TILE.rows, TILE.inputs), 0.0, tl.float32))
    squares = _by_eights(tl.full((1, TILE.inputs), 0.0, tl.float32))
    for first in range(0, INPUTS, TILE.inputs):
        columns = first + tl.arange(0, TILE.inputs)[None, :]
        inside = columns < INPUTS
        if LAYOUT is None:
            tile = tl.load(weight + rows[:, None] * INPUTS + columns, live[:, None] & inside, 0.0)
        else:
            tile = unpack(weight, rows * live, first, LAYOUT, TILE.inputs, tl.float32, True)
        if norm_weight is None:
            values = tl.load(x + columns, inside, 0.0).to(tl.float32)
        else:
            values = _summed(stream, first, INPUTS, TILE)
            squares += _by_eights(values * values)
            values *= tl.load(norm_weight + columns, inside, 0.0).to(tl.float32)
        sums += _by_eights(tile.to(tl.float32) * values)
    result = tl.sum(sums, 1)[None, :]
    if LAYOUT is not None:
        result = scale_rows(result, weight, (rows * live)[None, :])
    if norm_weight is not None:
        result *= _inverse_rms(squares, eps, INPUTS)
        _store_total(stream, total, INPUTS, TILE)
    _store_result(result, bias, out, tokens, ROWS, ACTIVATION, TILE)


@triton.jit(do_not_specialize=["tokens", "added"])
def _matmul(
    x: tl.tensor, residual: tl.tensor, total: tl.tensor, tokens: tl.tensor, added: tl.tensor,
    norm_weight: tl.tensor, eps: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor,
    ROWS: tl.constexpr, INPUTS: tl.constexpr, ACTIVATION: tl.constexpr, TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    rows, live = _weight_rows(ROWS, ACTIVATION, TILE)
    stream = (x, residual, tokens, added)
    squares = tl.full((TILE.tokens, TILE.inputs), 0.0, tl.float32)
    # Tensor cores take the inputs in the weights' type. Until they are divided they may lie outside
    # the range of float16, so that type alone needs a pass for the squares first.
    DIVIDES_FIRST: tl.constexpr = x.dtype.element_ty == tl.float16
    if DIVIDES_FIRST:
        for first in range(0, INPUTS, TILE.inputs):
            values = _summed(stream, first, INPUTS, TILE)
            squares += values * values
        inverse = _inverse_rms(squares, eps, INPUTS)

    result = tl.full((TILE.tokens, TILE.rows), 0.0, tl.float32)
    for first in range(0, INPUTS, TILE.inputs):
        columns = first + tl.arange(0, TILE.inputs)[None, :]
        inside = columns < INPUTS
        tile = tl.load(weight + rows[:, None] * INPUTS + columns, live[:, None] & inside, 0.0)
        values = _summed(stream, first, INPUTS, TILE)
        if DIVIDES_FIRST:
            values *= inverse
        else:
            squares += values * values
        values *= tl.load(norm_weight + columns, inside, 0.0).to(tl.float32)
        result = tl.dot(values.to(tile.dtype), tl.trans(tile), result, input_precision="ieee")
    if not DIVIDES_FIRST:
        result *= _inverse_rms(squares, eps, INPUTS)
    _store_total(stream, total, INPUTS, TILE)
    _store_result(result, bias, out, tokens, ROWS, ACTIVATION, TILE)


@triton.jit
def fetch_and_await(
    weight: tl.tensor, tile: tl.tensor, rows: tl.tensor, INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr, TILE: tl.constexpr, LAYOUT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Prefetch the start of each row of a tile, one row a thread, and then wait for the inputs."""
    if PDL and TILE.ahead > 0:
        thread = tl.arange(0, 32 * TILE.warps)
        index = tile.to(tl.int64) * TILE.rows + thread
        row = _stored_rows(index, rows, ACTIVATION)
        wanted = (thread < TILE.rows) & (index < rows)
        if LAYOUT is None:
            prefetch_rows(weight, row, wanted, INPUTS, TILE.ahead)
        else:
            LENGTH: tl.constexpr = LAYOUT.padded // (1 if LAYOUT.bits == 8 else 8)
            prefetch_rows(weight.codes, row, wanted, LENGTH, TILE.ahead)
    await_inputs(PDL)


@triton.jit
def _by_eights(terms: tl.tensor) -> tl.tensor:
    """Sums of the columns that one thread loads at once. Fewer sums leave registers for loads."""
    return tl.sum(tl.reshape(terms, (terms.shape[0], terms.shape[1] // 8, 8)), 2)


@triton.jit
def _weight_rows(ROWS: tl.constexpr, ACTIVATION: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """This program's rows of the weights, and which of them exist."""
    index = tl.program_id(0).to(tl.int64) * TILE.rows + tl.arange(0, TILE.rows)
    return _stored_rows(index, ROWS, ACTIVATION), index < ROWS


@triton.jit
def _stored_rows(index: tl.tensor, rows: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Tiles take a gate and its up in turn, and the matrix has all the gates first."""
    return index if ACTIVATION is None else index // 2 + index % 2 * (rows // 2)


@triton.jit
def _input_tile(first: tl.tensor, INPUTS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """Offsets into [tokens, inputs] from column `first`, their tokens, and which columns exist."""
    token = tl.program_id(1) * TILE.tokens + tl.arange(0, TILE.tokens)[:, None]
    columns = first + tl.arange(0, TILE.inputs)[None, :]
    return token * INPUTS + columns, token, columns < INPUTS


@triton.jit
def _summed(
    stream: tl.tuple, first: tl.tensor, INPUTS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """A tile of x + residual in float32, rounded as it is stored."""
    x, residual, tokens, added = stream
    at, token, inside = _input_tile(first, INPUTS, TILE)
    own = tl.load(x + at, inside & (token < tokens), 0.0)
    earlier = tl.load(residual + at, inside & (token < added), 0.0)
    return (own + earlier).to(tl.float32)


@triton.jit
def _inverse_rms(squares: tl.tensor, eps: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / INPUTS + eps)


@triton.jit
def _store_total(
    stream: tl.tuple, total: tl.tensor, INPUTS: tl.constexpr, TILE: tl.constexpr
) -> None:
    """The first programs each store a tile of x + residual."""
    added, step = stream[3], tl.num_programs(0) * TILE.inputs
    for first in range(tl.program_id(0) * TILE.inputs, INPUTS, step):
        at, token, inside = _input_tile(first, INPUTS, TILE)
        summed = _summed(stream, first, INPUTS, TILE)
        tl.store(total + at, summed.to(total.dtype.element_ty), inside & (token < added))


@triton.jit
def _store_result(
    result: tl.tensor, bias: tl.tensor, out: tl.tensor, tokens: tl.tensor, ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    if bias is not None:
        rows, live = _weight_rows(ROWS, ACTIVATION, TILE)
        result += tl.load(bias + rows, live, 0.0).to(tl.float32)[None, :]
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(result, (TILE.tokens, TILE.rows // 2, 2)))
        result = activate(gate, ACTIVATION) * up
    outputs = ROWS if ACTIVATION is None else ROWS // 2
    token = tl.program_id(1) * TILE.tokens + tl.arange(0, TILE.tokens)[:, None]
    columns = tl.program_id(0).to(tl.int64) * result.shape[1] + tl.arange(0, result.shape[1])
    inside = (token < tokens) & (columns[None, :] < outputs)
    tl.store(out + token * outputs + columns[None, :], result.to(out.dtype.element_ty), inside)
