# mypy: allow-untyped-decorators
"""A stable counting sort, which groups tokens by expert or by LoRA slot with no word from the host.

It does the work of vLLM's `moe_align_block_size`, but pads nothing: see `tiles.py`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = tl.constexpr(1024)


def counting_sort(
    keys: Tensor, first_key: int, groups: int, picks: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Sorts dense `keys`, or `keys[picks]`. Key `first_key + i` is group i; others are left out.

    Gives the indices in order, [count], and where each group's begin in them, [groups + 1].
    """
    count = keys.numel() if picks is None else len(picks)
    order, starts = (keys.new_empty(size, dtype=torch.int32) for size in (count, groups + 1))
    _counting_sort[(groups,)](keys, picks, order, starts, count, first_key)
    return order, starts


@triton.jit(do_not_specialize=["count"])
def _counting_sort(
    keys: tl.tensor, picks: tl.tensor, order: tl.tensor, starts: tl.tensor, count: tl.tensor,
    FIRST_KEY: tl.constexpr,
) -> None:  # fmt: skip
    """Each program finds where its group begins, then lists its members."""
    group = tl.program_id(0)
    before = tl.zeros((TILE,), tl.int32)
    for first in range(0, count, TILE):
        own = _keys_from(keys, picks, first, count) - FIRST_KEY
        before += ((own >= 0) & (own < group)).to(tl.int32)
    cursor = tl.sum(before)
    tl.store(starts + group, cursor)
    for first in range(0, count, TILE):
        mine = _keys_from(keys, picks, first, count) - FIRST_KEY == group
        places = cursor + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(order + places, first + tl.arange(0, TILE), mine)
        cursor += tl.sum(mine.to(tl.int32))
    tl.store(starts + group + 1, cursor, group == tl.num_programs(0) - 1)


@triton.jit
def _keys_from(keys: tl.tensor, picks: tl.tensor, first: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A tile of keys, with -1 past the end."""
    at = first + tl.arange(0, TILE)
    indices = at
    if picks is not None:
        indices = tl.load(picks + at, at < count, 0)
    return tl.load(keys + indices, at < count, -1)
