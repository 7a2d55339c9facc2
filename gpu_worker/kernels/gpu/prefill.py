# mypy: allow-untyped-decorators
"""Paged attention for prompt chunks: chunked prefill, after any cached prefix.

Arithmetic bounds it, so tiles are tall and few of them are masked. The host's counts only size the
grid, so upper bounds will do. Programs read the lengths from the device, and those left without a
query exit at once.
"""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

from gpu_worker.kernels.gpu.choices import Choice, Choices
from gpu_worker.kernels.gpu.flash import (
    PER_STEP,
    AttentionCall,
    Heads,
    attend,
    finish,
    first_state,
    head_in_cache,
    is_spare,
    key_scaled,
    query_rows,
    row_pointers,
    value_scaled,
)
from gpu_worker.kernels.gpu.tiles import count_tiles, locate_tile


class PrefillTiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int  # five come to two or three buffers, since some go to fetching block ids


@cache
def prefill_choice(heads: Heads) -> Choice[PrefillTiling]:
    """The first of each list fits the 99 KiB of shared memory that the smaller cards have."""
    wide = heads.padded_dim > 128
    if heads.padded_dim > 256:  # a taller tile's sums would not fit in registers
        tilings = (
            [(16, 16, 8, 1)] if heads.dtype.itemsize == 4 else [(32, 16, 4, 3), (32, 32, 8, 3)]
        )
    elif heads.dtype.itemsize == 4:
        tilings = [(32, 16, 4, 3) if wide else (32, 32, 4, 5)]
    elif wide:
        tilings = [(64, 32, 4, 3), (64, 32, 4, 5)]
    else:
        tilings = [(128, 64, 8, 5), (128, 64, 4, 3), (128, 128, 8, 3), (64, 64, 4, 5)]
    return Choice(f"prefill for {heads}", tuple(map(PrefillTiling._make, tilings)))


def prefill(call: AttentionCall, chunks: range, choices: Choices) -> None:
    """`chunks` count from the batch's first."""
    tiling = choices[prefill_choice(call.heads)]
    shape = call.heads.tiled(tiling.rows, tiling.keys, choices.converts_float8)
    tokens = sum(call.batch.prefill_lens[chunks.start : chunks.stop])
    tiles = count_tiles(tokens * shape.group, len(chunks), shape.rows)
    _paged_prefill[(tiles * shape.kv_heads,)](
        *call.arguments(),
        call.batch.num_decodes + chunks.start,
        len(chunks),
        shape,
        num_warps=tiling.warps,
        num_stages=choices.stages(tiling.stages),
    )


@triton.jit(do_not_specialize=[*PER_STEP, "first_request", "requests"])
def _paged_prefill(
    queries: tl.tensor, out: tl.tensor, cache: tl.tensor, kv_scales: tl.tensor,
    query_start_loc: tl.tensor, seq_lens: tl.tensor, tables: tl.tensor, table_stride: tl.tensor,
    block_stride: tl.tensor, scale: tl.tensor, window: tl.tensor, softcap: tl.tensor,
    sinks: tl.tensor, first_request: tl.tensor, requests: tl.tensor, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    # A request's last tiles see the most keys. Starting them first shortens the tail.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = program % SHAPE.kv_heads
    request, first_row = locate_tile(
        program // SHAPE.kv_heads,
        query_start_loc + first_request,
        requests,
        SHAPE.group,
        SHAPE.rows,
    )
    request += first_request
    if is_spare(request, first_row, query_start_loc, SHAPE):
        return
    index, live, positions, first, end = query_rows(
        request, first_row, kv_head, query_start_loc, seq_lens, window, SHAPE
    )
    at, inside = row_pointers(queries, index, live, SHAPE)
    q = tl.load(at, inside, 0.0)
    head = head_in_cache(cache, block_stride, kv_head, SHAPE)
    table = tables + request.to(tl.int64) * table_stride
    scoring = (key_scaled(scale, kv_scales, kv_head, SHAPE), window, softcap)

    state = first_state(q, sinks, index, live, SHAPE)
    if window is None:
        first = tl.maximum(tl.minimum(tl.min(positions), end), 0) // SHAPE.keys * SHAPE.keys
        state = attend(state, q, positions, head, table, 0, first, scoring, False, SHAPE)
    state = attend(state, q, positions, head, table, first, end, scoring, True, SHAPE)
    result = value_scaled(finish(state)[0], kv_scales, kv_head, SHAPE)
    at, inside = row_pointers(out, index, live, SHAPE)
    tl.store(at, result.to(out.dtype.element_ty), inside)
