# mypy: allow-untyped-decorators
"""Fused MoE: a mixture of experts in four launches, with no word from the host.

A *pair* is one token with one of its chosen experts, and `sort.py` sorts the pairs by expert.
`_fused_moe` is a grouped GEMM that takes a tile of one expert's pairs through that expert's matrix:
once for gate and up with the activation fused, and once for down. `_moe_sum` adds each token's
pairs. An expert that no token chose is never read, and there are no atomics, so the result is the
same every run. Quantised experts differ only in how a tile of weights is loaded.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels.gpu.activations import activate
from gpu_worker.kernels.gpu.packing import PackedMatrix, as_arguments
from gpu_worker.kernels.gpu.sort import counting_sort
from gpu_worker.kernels.gpu.tiles import ceil_div, count_tiles, dense, locate_tile
from gpu_worker.kernels.gpu.unpack import scale_rows, unpack
from gpu_worker.kernels.moe import Clamp, ExpertActivation, ExpertOptions

COMBINE_TILE = 512  # columns


class Tiling(NamedTuple):
    pairs: int
    outputs: int  # of gate and of up each; down takes twice as many
    input_bytes: int
    warps: int


# With few pairs for each expert the time goes to reading weights, and with many to arithmetic.
FEW = Tiling(pairs=16, outputs=32, input_bytes=256, warps=4)
MANY = Tiling(pairs=128, outputs=64, input_bytes=128, warps=8)


class Product(NamedTuple):
    """One of an expert's two, for all experts."""

    weight: Tensor | PackedMatrix  # dense
    bias: Tensor | None
    activation: ExpertActivation | None = None  # with one, the weight holds gates and then ups


class TritonExperts:
    def __init__(
        self,
        gate_up: Tensor | PackedMatrix,
        down: Tensor | PackedMatrix,
        count: int,
        first_expert: int,
        options: ExpertOptions,
        pipelined: bool,
    ) -> None:
        self._stages = 4 if pipelined else 1
        gate_up_bias, down_bias = (
            None if bias is None else dense(bias)
            for bias in (options.gate_up_bias, options.down_bias)
        )
        self._gate_up = Product(gate_up, gate_up_bias, options.activation)
        self._down = Product(down, down_bias)
        self._first = first_expert
        self._among = options.among or count
        self._count, self._width = count, as_arguments(gate_up)[2] // count // 2

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, /) -> Tensor:
        experts, hidden, width = self._count, x.shape[1], self._width
        (tokens, top_k), pairs = ids.shape, ids.numel()
        ids = dense(ids)
        order, starts = counting_sort(ids, self._first, experts)

        tiling = FEW if pairs <= FEW.pairs * self._among else MANY
        inner, outer = x.new_empty(pairs, width), x.new_empty(pairs, hidden)
        _launch_multiply(dense(x), self._gate_up, inner, order, starts, tiling, self._stages)
        _launch_multiply(inner, self._down, outer, order, starts, tiling, self._stages)

        out = x.new_empty(tokens, hidden)
        _moe_sum[(tokens, ceil_div(hidden, COMBINE_TILE))](
            outer, ids, dense(weights), out, self._first, experts, top_k, hidden, COMBINE_TILE
        )
        return out


def _launch_multiply(
    x: Tensor,
    product: Product,
    out: Tensor,
    order: Tensor,
    starts: Tensor,
    tiling: Tiling,
    stages: int,
) -> None:
    (pairs, outputs), experts = out.shape, len(starts) - 1
    weights, layout, _ = as_arguments(product.weight)
    gated = product.activation is not None
    clamp = product.activation if isinstance(product.activation, Clamp) else None
    tile_outputs = tiling.outputs if gated else 2 * tiling.outputs
    programs = count_tiles(pairs, experts, tiling.pairs) * ceil_div(outputs, tile_outputs)
    _fused_moe[(programs,)](
        x,
        weights,
        product.weight.order if isinstance(product.weight, PackedMatrix) else None,
        product.bias,
        out,
        order,
        starts,
        EXPERTS=experts,
        LAYOUT=layout,
        INPUTS=x.shape[1],
        OUTPUTS=outputs,
        PAIRS_PER_ROW=pairs // x.shape[0],
        GATED=gated,
        ACTIVATION="clamped" if clamp else product.activation,
        ALPHA=clamp.alpha if clamp else None,
        LIMIT=clamp.limit if clamp else None,
        TILE_PAIRS=tiling.pairs,
        TILE_OUTPUTS=tile_outputs,
        TILE_INPUTS=tiling.input_bytes // x.element_size(),
        num_warps=tiling.warps,
        num_stages=stages,
    )


@triton.jit
def _fused_moe(
    x: tl.tensor, weight: tl.tensor, input_order: tl.tensor, bias: tl.tensor, out: tl.tensor,
    order: tl.tensor, starts: tl.tensor, EXPERTS: tl.constexpr, LAYOUT: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, GATED: tl.constexpr,
    ACTIVATION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, TILE_PAIRS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """x is [pairs / PAIRS_PER_ROW, INPUTS] and out [pairs, OUTPUTS], both in unsorted order."""
    across = tl.cdiv(OUTPUTS, TILE_OUTPUTS)
    expert, offset = locate_tile(tl.program_id(0) // across, starts, EXPERTS, 1, TILE_PAIRS)
    first, end = tl.load(starts + expert) + offset, tl.load(starts + expert + 1)
    if first >= end:
        return
    ranks = first + tl.arange(0, TILE_PAIRS)
    live = (ranks < end)[:, None]
    pair = tl.load(order + ranks, ranks < end, 0).to(tl.int64)[:, None]
    own = tl.program_id(0) % across * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    columns = own[None, :]
    rows = x + pair // PAIRS_PER_ROW * INPUTS
    base = expert.to(tl.int64) * (2 if GATED else 1) * OUTPUTS
    outputs = base + columns
    if LAYOUT is None:
        matrix = weight + outputs * INPUTS
    else:
        held = base + tl.minimum(own, OUTPUTS - 1)
    DEPTH: tl.constexpr = INPUTS if LAYOUT is None else LAYOUT.columns

    result = tl.zeros((TILE_PAIRS, TILE_OUTPUTS), tl.float32)
    up = tl.zeros((TILE_PAIRS, TILE_OUTPUTS), tl.float32)
    for start in range(0, DEPTH, TILE_INPUTS):
        dims = start + tl.arange(0, TILE_INPUTS)
        if input_order is None:
            a = tl.load(rows + dims[None, :], live & (dims[None, :] < INPUTS), 0.0)
        else:
            inputs = tl.load(input_order + expert * DEPTH + dims, dims < DEPTH, -1)[None, :]
            a = tl.load(rows + inputs, live & (inputs >= 0) & (inputs < INPUTS), 0.0)
        inside = (dims[:, None] < INPUTS) & (columns < OUTPUTS)
        if LAYOUT is None:
            b = tl.load(matrix + dims[:, None], inside, 0.0)
        else:
            b = tl.trans(unpack(weight, held, start, LAYOUT, TILE_INPUTS, a.dtype))
        result = tl.dot(a, b, result, input_precision="ieee")
        if GATED:
            if LAYOUT is None:
                b = tl.load(matrix + OUTPUTS * INPUTS + dims[:, None], inside, 0.0)
            else:
                b = tl.trans(unpack(weight, held + OUTPUTS, start, LAYOUT, TILE_INPUTS, a.dtype))
            up = tl.dot(a, b, up, input_precision="ieee")
    if LAYOUT is not None:
        result = scale_rows(result, weight, held[None, :])
        if GATED:
            up = scale_rows(up, weight, held[None, :] + OUTPUTS)
    if bias is not None:
        result += tl.load(bias + outputs, columns < OUTPUTS, 0.0).to(tl.float32)
        if GATED:
            up += tl.load(bias + OUTPUTS + outputs, columns < OUTPUTS, 0.0).to(tl.float32)
    if ACTIVATION == "clamped":
        result = tl.where(result > LIMIT, LIMIT, result)  # unlike tl.minimum, this keeps a NaN
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        result *= tl.sigmoid(ALPHA * result) * (up + 1)
    elif GATED:
        result = activate(result, ACTIVATION) * up
    target = out + pair * OUTPUTS + columns
    tl.store(target, result.to(out.dtype.element_ty), live & (columns < OUTPUTS))


@triton.jit
def _moe_sum(
    outer: tl.tensor, ids: tl.tensor, weights: tl.tensor, out: tl.tensor, FIRST: tl.constexpr,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, HIDDEN: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        expert = tl.load(ids + pair) - FIRST
        # The row of a pair whose expert lives elsewhere was never written.
        written = (expert >= 0) & (expert < EXPERTS) & (columns < HIDDEN)
        row = tl.load(outer + pair * HIDDEN + columns, written, 0.0).to(tl.float32)
        total += row * tl.load(weights + pair).to(tl.float32)
    tl.store(out + token * HIDDEN + columns, total.to(out.dtype.element_ty), columns < HIDDEN)
