# mypy: allow-untyped-decorators
"""Cutting groups of rows into tiles when only the device knows how large each group is.

A tile may not straddle two groups (requests, or experts), and the host must choose the grid
without reading their sizes. So group i is given the tiles from `start_i // TILE + i` on. That is
always enough, wastes at most one tile a group, and needs no table besides the starts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


def count_tiles(rows: int, groups: int, tile: int) -> int:
    return rows // tile + groups


@triton.jit
def locate_tile(
    tile: tl.tensor, starts: tl.tensor, groups: tl.tensor, SCALE: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """A tile's group, and its first row within that group. A spare tile starts past the end.

    Group i has `SCALE * (starts[i + 1] - starts[i])` rows.
    """
    origin = tl.load(starts)
    group = -1
    for first in range(0, groups, 256):
        index = first + tl.arange(0, 256)
        rows_before = (tl.load(starts + index, index < groups, 0) - origin) * SCALE
        group += tl.sum(((index < groups) & (rows_before // TILE + index <= tile)).to(tl.int32))
    first_tile = (tl.load(starts + group) - origin) * SCALE // TILE + group
    return group, (tile - first_tile) * TILE


def dense(tensor: Tensor) -> Tensor:
    """The tensor as kernels index it: contiguous, and aligned for 16-byte loads."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def dense_rows(matrix: Tensor) -> Tensor:
    """The same for a kernel that is told the stride between rows, so that columns need no copy."""
    if matrix.stride(1) == 1 and matrix.data_ptr() % 16 == 0:
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)


# Triton's own versions of these two cost microseconds a call, which a launch cannot spare.
def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
