# mypy: allow-untyped-decorators
"""N-gram drafting (prompt lookup): a program for each row scores every earlier place in it."""

import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels import step
from gpu_worker.kernels.step import TableTensors

TILE = tl.constexpr(2048)
MAX_SPAN = tl.constexpr(step.MAX_SPAN)
SHORTEST_MATCH = tl.constexpr(step.SHORTEST_MATCH)
MAX_MATCH = tl.constexpr(step.MAX_MATCH)
LOOK_BACK = tl.constexpr(step.LOOK_BACK)


def draft_ngrams(table: TableTensors, rows: Tensor, wanted: Tensor) -> None:
    _draft_ngrams[(len(rows),)](table, rows, wanted, table.tokens.shape[1], num_warps=8)


@triton.jit(do_not_specialize=["max_len"])
def _draft_ngrams(
    table: TableTensors, rows: tl.tensor, wanted: tl.tensor, max_len: tl.tensor
) -> None:
    most = tl.load(wanted + tl.program_id(0))
    if most > 0:
        row = tl.load(rows + tl.program_id(0)).to(tl.int64)
        before = tl.load(table.computed + row)
        newest = table.tokens + row * max_len + before
        reach = tl.minimum(before, LOOK_BACK)
        # One number ranks the matches: the longest wins, and then the nearest.
        ranks = tl.zeros((TILE,), tl.int32)
        for first in range(0, reach, TILE):
            distances = 1 + first + tl.arange(0, TILE)
            agree = distances <= reach
            lengths = tl.zeros((TILE,), tl.int32)
            for back in tl.static_range(MAX_MATCH):
                agree &= distances + back <= before
                recent = tl.load(newest - back, back <= before, 0)
                agree &= tl.load(newest - back - distances, agree, 0) == recent
                lengths += agree.to(tl.int32)
            ranks = tl.maximum(ranks, lengths * LOOK_BACK + LOOK_BACK - distances)
        best = tl.max(ranks)
        length, distance = best // LOOK_BACK, LOOK_BACK - best % LOOK_BACK

        earned = tl.where(length == MAX_MATCH, most, tl.minimum(most, length - 1))
        count = tl.where(length >= SHORTEST_MATCH, earned, 0)
        ahead = tl.arange(0, MAX_SPAN)
        drafts = tl.load(newest + 1 - distance + ahead % distance, ahead < count)
        tl.store(newest + 1 + ahead, drafts, ahead < count)
        tl.store(table.drafted + row, count)
