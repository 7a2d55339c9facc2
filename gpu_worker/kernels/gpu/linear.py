# mypy: allow-untyped-decorators
"""Matrix products on a GPU: cuBLAS, except for a single row.

One row leaves tensor cores nothing to do. All that counts is streaming the weights with enough
programs to occupy every processor, and cuBLAS's tiles are too coarse for that on small layers.
"""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels.gpu.tiles import ceil_div, dense, power_of_two

TILE_ELEMENTS = 4096  # 32 a thread, in four 16-byte loads
MAX_TILE_INPUTS = 1024


class TritonLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._weight = dense(weight)
        self._bias = bias

    def __call__(self, x: Tensor, /) -> Tensor:
        if x.shape[0] != 1:
            return F.linear(x, self._weight, self._bias)
        outputs, inputs = self._weight.shape
        tile_inputs = min(MAX_TILE_INPUTS, power_of_two(inputs))
        tile_outputs = TILE_ELEMENTS // tile_inputs
        out = x.new_empty(1, outputs)
        _matvec[(ceil_div(outputs, tile_outputs),)](
            dense(x), self._weight, self._bias, out, outputs, inputs, tile_outputs, tile_inputs
        )
        return out


@triton.jit
def _matvec(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    live = rows < OUTPUTS
    # Threads keep their own sums, and meet only once, after the loop.
    sums = tl.zeros((TILE_OUTPUTS, TILE_INPUTS), tl.float32)
    for first in range(0, INPUTS, TILE_INPUTS):
        columns = first + tl.arange(0, TILE_INPUTS)[None, :]
        inside = columns < INPUTS
        tile = tl.load(weight + rows[:, None] * INPUTS + columns, live[:, None] & inside, 0.0)
        sums += tile.to(tl.float32) * tl.load(x + columns, inside, 0.0).to(tl.float32)
    result = tl.sum(sums, 1)
    if bias is not None:
        result += tl.load(bias + rows, live, 0.0).to(tl.float32)
    tl.store(out + rows, result.to(out.dtype.element_ty), live)
