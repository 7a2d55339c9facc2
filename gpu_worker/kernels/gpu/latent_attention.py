# mypy: allow-untyped-decorators
"""Multi-head latent attention (MLA) on a GPU, with absorbed queries.

It is attention with one KV head, so a tile's rows are the heads of a token, and then of the next.
A tile of latents is loaded once and serves all of them, as keys and again as values. The rope part
of queries and keys has tiles of its own, since a tile's width must be a power of two.

Decoding is divided among the programs as in `decode.py`, and prompt chunks as in `prefill.py`.
Both read only the cache, so a chunk needs no memory for the context before it.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.gpu.attention import new_result
from gpu_worker.kernels.gpu.choices import Choice, Choices
from gpu_worker.kernels.gpu.decode import (
    divide,
    items_per_request,
    merge_apart,
    part_row,
    run_bounds,
)
from gpu_worker.kernels.gpu.flash import (
    LOG2_E,
    Heads,
    empty_state,
    finish,
    is_spare,
    key_scaled,
    query_rows,
    row_pointers,
    value_scaled,
)
from gpu_worker.kernels.gpu.kv_float8 import as_bytes, load_stored
from gpu_worker.kernels.gpu.tiles import count_tiles, dense, locate_tile, power_of_two
from gpu_worker.kernels.ops import KVCache

# The cache's stride is specialised on, since only its alignment lets loads take 16 bytes.
PER_STEP = ["query_start_loc", "seq_lens", "tables", "table_stride"]


class LatentTiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int  # five come to two buffers of latents, since some go to fetching block ids
    programs: int = 1  # for each processor, when decoding


class RopePart(NamedTuple):
    dim: int
    padded_dim: int


@cache
def latent_decode_choice(heads: Heads) -> Choice[LatentTiling]:
    """The first of each list fits the 99 KiB of shared memory that the smaller cards have."""
    if heads.dtype.itemsize == 4:
        tilings = [LatentTiling(16, 16, 4, 2, 2)]
    elif heads.group <= 16:
        tilings = [LatentTiling(16, 32, 4, 5, 2), LatentTiling(16, 16, 4, 5, 3)]
    else:
        tilings = [LatentTiling(32, 16, 8, 5), LatentTiling(32, 32, 8, 5)]
        tilings += [LatentTiling(64, 32, 8, 5), LatentTiling(64, 64, 8, 3)] * (heads.group > 32)
    return Choice(f"latent decoding for {heads}", tuple(tilings))


@cache
def latent_prefill_choice(heads: Heads) -> Choice[LatentTiling]:
    tilings = [(32, 16, 8, 5), (32, 32, 8, 5), (64, 32, 8, 5), (64, 64, 8, 3)]
    if heads.dtype.itemsize == 4:
        tilings = [(16, 16, 4, 2)]
    return Choice(f"latent prefill for {heads}", tuple(LatentTiling(*each) for each in tilings))


class LatentCall(NamedTuple):
    """One layer's attention in one step."""

    absorbed: Tensor  # [tokens, heads, latent_dim], dense
    rope_queries: Tensor  # [tokens, heads, rope_dim], dense
    out: Tensor  # [tokens, heads, latent_dim], dense
    cache: KVCache
    batch: ForwardBatch
    scale: float

    @property
    def heads(self) -> Heads:
        return Heads.of(self.cache, self.absorbed)

    def arguments(self) -> tuple[object, ...]:
        """Those that both kernels begin with."""
        batch, keys, dim = self.batch, as_bytes(self.cache), self.rope_queries.shape[2]
        lengths = (batch.query_start_loc, batch.seq_lens)
        paging = (batch.block_tables, batch.block_tables.stride(0), keys, keys.stride(0))
        rope = RopePart(dim, max(16, power_of_two(dim)))
        scales = (self.cache.scales, self.scale)
        return (self.absorbed, self.rope_queries, self.out, *lengths, *paging, *scales, rope)


def latent_attention(
    absorbed: Tensor,
    rope_queries: Tensor,
    cache: KVCache,
    batch: ForwardBatch,
    scale: float,
    choices: Choices,
) -> Tensor:
    out = new_result(absorbed, batch)
    call = LatentCall(dense(absorbed), dense(rope_queries), out, cache, batch, float(scale))
    if batch.num_decodes:
        _launch_decode(call, choices)
    if batch.prefill_lens:
        _launch_prefill(call, choices)
    return out


def _launch_decode(call: LatentCall, choices: Choices) -> None:
    batch, tiling = call.batch, choices[latent_decode_choice(call.heads)]
    shape = call.heads.tiled(tiling.rows, tiling.keys, choices.converts_float8)
    runs = tiling.programs * choices.processors
    work = batch.once(("work", None, shape, runs), lambda: divide(batch, None, shape, runs))
    log_totals = call.out.new_empty((2 * runs, shape.rows), dtype=torch.float32)
    parts = log_totals.new_empty((*log_totals.shape, shape.head_dim))
    counts = (len(work.starts) - 1, items_per_request(batch, shape))
    _latent_decode[(runs,)](
        *call.arguments(),
        work.starts,
        work.spans,
        *counts,
        parts,
        log_totals,
        shape,
        num_warps=tiling.warps,
        num_stages=choices.stages(tiling.stages),
    )
    merge_apart(call.out, batch, work, parts, log_totals, shape, choices)


def _launch_prefill(call: LatentCall, choices: Choices) -> None:
    lens, tiling = call.batch.prefill_lens, choices[latent_prefill_choice(call.heads)]
    shape = call.heads.tiled(tiling.rows, tiling.keys, choices.converts_float8)
    _latent_prefill[(count_tiles(sum(lens) * shape.group, len(lens), shape.rows),)](
        *call.arguments(),
        call.batch.num_decodes,
        len(lens),
        shape,
        num_warps=tiling.warps,
        num_stages=choices.stages(tiling.stages),
    )


@triton.jit(do_not_specialize=[*PER_STEP, "items", "per_request"])
def _latent_decode(
    absorbed: tl.tensor, rope_queries: tl.tensor, out: tl.tensor, query_start_loc: tl.tensor,
    seq_lens: tl.tensor, tables: tl.tensor, table_stride: tl.tensor, cache: tl.tensor,
    block_stride: tl.tensor, kv_scales: tl.tensor, scale: tl.tensor, ROPE: tl.constexpr,
    starts: tl.tensor, spans: tl.tensor, items: tl.tensor, per_request: tl.tensor, parts: tl.tensor,
    log_totals: tl.tensor, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    run = tl.program_id(0)
    low, high, share = run_bounds(tl.load(starts + items), run, tl.num_programs(0))
    for item in range(tl.load(spans + 2 * run), tl.load(spans + 2 * run + 1)):
        start, stop = tl.load(starts + item), tl.load(starts + item + 1)
        request, first_row = item // per_request, item % per_request * SHAPE.rows
        index, live, positions, _, end = query_rows(
            request, first_row, 0, query_start_loc, seq_lens, None, SHAPE
        )
        paged = (cache, kv_scales, block_stride, tables + tl.cast(request, tl.int64) * table_stride)
        first = (tl.maximum(low, start) - start) * SHAPE.keys
        end = tl.minimum((tl.minimum(high, stop) - start) * SHAPE.keys, end)
        queries = _load_queries(absorbed, rope_queries, index, live, SHAPE, ROPE)
        result, log_total = _attend(queries, positions, paged, first, end, scale, SHAPE, ROPE)
        if (low <= start) & (stop <= high):
            whole, inside = row_pointers(out, index, live, SHAPE)
            tl.store(whole, result.to(out.dtype.element_ty), inside)
        else:
            part = part_row(run, start // share, 0, SHAPE) + tl.arange(0, SHAPE.rows)
            partial, inside = row_pointers(parts, part, live, SHAPE)
            tl.store(partial, result, inside)
            tl.store(log_totals + part, log_total, live)


@triton.jit(do_not_specialize=[*PER_STEP, "first_request", "requests"])
def _latent_prefill(
    absorbed: tl.tensor, rope_queries: tl.tensor, out: tl.tensor, query_start_loc: tl.tensor,
    seq_lens: tl.tensor, tables: tl.tensor, table_stride: tl.tensor, cache: tl.tensor,
    block_stride: tl.tensor, kv_scales: tl.tensor, scale: tl.tensor, ROPE: tl.constexpr,
    first_request: tl.tensor, requests: tl.tensor, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    # A request's last tiles see the most keys. Starting them first shortens the tail.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    request, first_row = locate_tile(
        tile, query_start_loc + first_request, requests, SHAPE.group, SHAPE.rows
    )
    request += first_request
    if is_spare(request, first_row, query_start_loc, SHAPE):
        return
    index, live, positions, _, end = query_rows(
        request, first_row, 0, query_start_loc, seq_lens, None, SHAPE
    )
    paged = (cache, kv_scales, block_stride, tables + request.to(tl.int64) * table_stride)
    queries = _load_queries(absorbed, rope_queries, index, live, SHAPE, ROPE)
    result, _ = _attend(queries, positions, paged, 0, end, scale, SHAPE, ROPE)
    at, inside = row_pointers(out, index, live, SHAPE)
    tl.store(at, result.to(out.dtype.element_ty), inside)


@triton.jit
def _load_queries(
    absorbed: tl.tensor, rope_queries: tl.tensor, index: tl.tensor, live: tl.tensor,
    SHAPE: tl.constexpr, ROPE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    at, inside = _rows(absorbed + index * SHAPE.head_dim, live, SHAPE.head_dim, SHAPE.padded_dim)
    rope_at, rope_inside = _rows(rope_queries + index * ROPE.dim, live, ROPE.dim, ROPE.padded_dim)
    return tl.load(at, inside, 0.0), tl.load(rope_at, rope_inside, 0.0)


@triton.jit
def _rows(starts: tl.tensor, live: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr) -> tl.tuple:
    """Pointers to the rows that begin at `starts`, and their mask."""
    dims = tl.arange(0, PADDED)[None, :]
    return starts[:, None] + dims, live[:, None] & (dims < DIM)


@triton.jit
def _attend(
    queries: tl.tuple, positions: tl.tensor, paged: tl.tuple, first: tl.tensor, end: tl.tensor,
    scale: tl.tensor, SHAPE: tl.constexpr, ROPE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The online softmax of `flash.py` over keys `first` to `end`, finished."""
    absorbed, rope_queries = queries
    cache, kv_scales, block_stride, table = paged
    scale = key_scaled(scale, kv_scales, 0, SHAPE)
    weighted, peak, total = empty_state(absorbed)
    for start in range(first, end, SHAPE.keys):
        seen = start + tl.arange(0, SHAPE.keys)
        live = seen < end  # slots past the end may hold NaN: never load them
        blocks = tl.load(table + seen // SHAPE.block_size, live, 0).to(tl.int64)
        row = cache + blocks * block_stride + seen % SHAPE.block_size * (SHAPE.head_dim + ROPE.dim)
        at, inside = _rows(row, live, SHAPE.head_dim, SHAPE.padded_dim)
        latents = load_stored(at, inside, absorbed.dtype, SHAPE)
        at, inside = _rows(row + SHAPE.head_dim, live, ROPE.dim, ROPE.padded_dim)
        rope_keys = load_stored(at, inside, absorbed.dtype, SHAPE)
        scores = tl.dot(rope_queries, tl.trans(rope_keys), input_precision="ieee")
        scores = tl.dot(absorbed, tl.trans(latents), scores, input_precision="ieee")
        visible = live[None, :] & (seen[None, :] <= positions[:, None])
        scores = tl.where(visible, scores * (scale * LOG2_E), float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        probs, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        weighted *= shrink[:, None]
        weighted = tl.dot(probs.to(latents.dtype), latents, weighted, input_precision="ieee")
        total = total * shrink + tl.sum(probs, 1)
        peak = new_peak
    result, log_total = finish((weighted, peak, total))
    return value_scaled(result, kv_scales, 0, SHAPE), log_total
