# mypy: allow-untyped-decorators
"""A GEMM whose tiles the tensor memory accelerator (TMA) copies, from compute capability 9.0.

Two things set them apart from cuBLAS's. A gated product applies its activation, so gates and ups
never reach memory, and the weights are fetched while the kernel before still runs. Programs are
persistent: each loads the start of its next tile while it stores the last.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from gpu_worker.kernels.gpu.activations import activate
from gpu_worker.kernels.gpu.choices import Choices
from gpu_worker.kernels.gpu.matmul import fetch_and_await
from gpu_worker.kernels.gpu.tiles import ceil_div
from gpu_worker.kernels.ops import Activation

BAND = tl.constexpr(16)  # tiles of tokens that go through the weights together, and so stay in L2


class GemmTiling(NamedTuple):
    tokens: int
    rows: int  # of the weights
    inputs: int
    warps: int
    stages: int
    ahead: int = 0  # as in a `Tiling`
    programs: int = 1  # for each processor


def can_gemm(rows: int, inputs: int, dtype: torch.dtype, capability: int) -> bool:
    """TMA needs every row of the inputs, weights and outputs to begin at a multiple of 16 bytes."""
    return capability >= 90 and dtype.itemsize == 2 and rows % 16 == 0 and inputs % 8 == 0


def gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    tiling: GemmTiling,
    choices: Choices,
    activation: Activation | None = None,
) -> Tensor:
    """All tensors are dense."""
    (tokens, inputs), parts = x.shape, 2 if activation else 1
    outputs, width = len(weight) // parts, tiling.rows // parts
    out = x.new_empty(tokens, outputs, dtype=dtype)
    by_part = [parts, outputs, inputs], [outputs * inputs, inputs, 1], [parts, width, tiling.inputs]
    tiles = ceil_div(tokens, tiling.tokens) * ceil_div(outputs, width)
    _gemm[(min(tiles, tiling.programs * choices.processors),)](
        TensorDescriptor.from_tensor(x, [tiling.tokens, tiling.inputs]),
        TensorDescriptor(weight, *by_part),
        TensorDescriptor.from_tensor(out, [tiling.tokens, width]),
        *(weight, bias, tokens, outputs, inputs, activation, tiling),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **choices.overlap,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _gemm(
    x: tl.tensor_descriptor, weights: tl.tensor_descriptor, out: tl.tensor_descriptor,
    weight: tl.tensor, bias: tl.tensor, tokens: tl.tensor, OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr, ACTIVATION: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of the weights holds some gates' rows and then their ups', if there are both."""
    PARTS: tl.constexpr = 1 if ACTIVATION is None else 2
    WIDTH: tl.constexpr = TILE.rows // PARTS
    ACROSS: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    down = tl.cdiv(tokens, TILE.tokens)
    _, own = _place(tl.program_id(0), down, ACROSS)
    fetch_and_await(weight, own, PARTS * OUTPUTS, INPUTS, ACTIVATION, TILE, None, PDL)

    # The stores count tiles for themselves, or the compiler would not start the next loads first.
    stored = tl.program_id(0)
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        row, column = _place(tile, down, ACROSS)
        result = tl.full((TILE.tokens, TILE.rows), 0.0, tl.float32)
        for first in range(0, INPUTS, TILE.inputs):
            both = tl.reshape(weights.load([0, column * WIDTH, first]), (TILE.rows, TILE.inputs))
            result = tl.dot(x.load([row * TILE.tokens, first]), tl.trans(both), result)
        row, column = _place(stored, down, ACROSS)
        stored += tl.num_programs(0)
        if bias is not None:
            index = tl.arange(0, TILE.rows)
            output = column * WIDTH + index % WIDTH
            biases = tl.load(bias + index // WIDTH * OUTPUTS + output, output < OUTPUTS, 0.0)
            result += biases.to(tl.float32)[None, :]
        if ACTIVATION is None:
            values = result
        else:
            gate, up = tl.split(tl.permute(tl.reshape(result, (TILE.tokens, 2, WIDTH)), (0, 2, 1)))
            values = activate(gate, ACTIVATION) * up
        out.store([row * TILE.tokens, column * WIDTH], values.to(out.dtype))


@triton.jit
def _place(tile: tl.tensor, down: tl.tensor, ACROSS: tl.constexpr) -> tl.tuple:
    """Which tile of the tokens and which of the outputs."""
    top = tile // (BAND * ACROSS) * BAND
    within = tile - top * ACROSS
    height = tl.minimum(down - top, BAND)
    return top + within % height, within // height
