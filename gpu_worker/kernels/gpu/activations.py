# mypy: allow-untyped-decorators
"""SwiGLU (`silu_and_mul`), GeGLU and the soft cap. Each is one sigmoid, computed in float32."""

import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels.gpu.choices import Choices
from gpu_worker.kernels.gpu.overlap import await_inputs
from gpu_worker.kernels.gpu.tiles import ceil_div, dense_rows
from gpu_worker.kernels.ops import Activation

TILE = 1024  # columns


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "sigmoid":
        result = tl.sigmoid(x)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is the sigmoid of 2u, where u = sqrt(2 / pi) * (x + 0.044715 x^3).
        result = x * tl.sigmoid(x * (1.59576912 + 0.0713548163 * x * x))
    else:
        result = x * tl.sigmoid(x)
    return result


def act_and_mul(gate: Tensor, x: Tensor, activation: Activation, choices: Choices) -> Tensor:
    gate, x, (tokens, width) = dense_rows(gate), dense_rows(x), x.shape
    out = x.new_empty(tokens, width)
    _act_and_mul[(tokens, ceil_div(width, TILE))](
        gate, x, out, gate.stride(0), x.stride(0), gate.shape[1], width, activation, TILE,
        **choices.overlap,
    )  # fmt: skip
    return out


@triton.jit
def _act_and_mul(
    gate: tl.tensor, x: tl.tensor, out: tl.tensor, gate_stride: tl.tensor, x_stride: tl.tensor,
    GATES: tl.constexpr, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    if GATES == 1:
        gates = tl.load(gate + token * gate_stride)
    else:
        gates = tl.load(gate + token * gate_stride + columns, inside, 0.0)
    values = tl.load(x + token * x_stride + columns, inside, 0.0).to(tl.float32)
    result = activate(gates.to(tl.float32), ACTIVATION) * values
    tl.store(out + token * WIDTH + columns, result.to(out.dtype.element_ty), inside)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    _soft_cap[(len(x), ceil_div(x.shape[1], TILE))](x, float(cap), x.shape[1], TILE)
    return x


@triton.jit
def _soft_cap(x: tl.tensor, cap: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> None:
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at, inside = x + tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    tanh = 2 * tl.sigmoid(tl.load(at, inside, 0.0).to(tl.float32) * (2 / cap)) - 1
    tl.store(at, (tanh * cap).to(x.dtype.element_ty), inside)
