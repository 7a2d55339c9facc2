# mypy: allow-untyped-decorators
"""Paged attention for decoding tokens: split-KV (Flash-Decoding), in equal shares of the batch.

Memory bounds it, so a step is as slow as the program that reads the most. An *item* is one tile of
a request's query rows, and its work is the tiles of keys that those rows see. `_divide_decoding`
lays the items' work end to end and gives each program of a fixed grid an equal *run* of it, as
Stream-K does for products (Osama and others, arXiv 2301.03598). So a program may take many short
contexts or a piece of a long one, and since only the device reads lengths, one CUDA graph serves
them all.

An item that lies in several runs leaves a *part* in each. The program that finishes last merges
them, or else a kernel of its own does. Both add in a fixed order, so no result depends on timing.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.gpu.choices import Choice, Choices
from gpu_worker.kernels.gpu.flash import (
    NO_PEAK,
    PER_STEP,
    AttentionCall,
    Heads,
    Shape,
    attend,
    empty_state,
    finish,
    first_state,
    head_in_cache,
    key_scaled,
    keys_seen,
    query_rows,
    row_indices,
    row_pointers,
    value_scaled,
)
from gpu_worker.kernels.gpu.overlap import await_inputs
from gpu_worker.kernels.gpu.tiles import ceil_div, power_of_two

ROWS = 16  # of an item: the fewest that tensor cores take
SCAN_TILE = tl.constexpr(256)  # items
REGISTERS = 65_536 // 128  # a processor's, over the threads of a program


class DecodeTiling(NamedTuple):
    keys: int
    # Two stages go to each buffer of keys, since block ids are fetched first. So five is the
    # fewest at which one tile loads while another is multiplied.
    stages: int
    programs: int  # for each processor; best if that many fit in its shared memory at once
    merges_apart: bool = False


class Work(NamedTuple):
    """How one step's decoding is divided. All are int32."""

    starts: Tensor  # [items + 1]: where each item's work begins, in tiles of keys
    spans: Tensor  # [runs, 2]: the first item that a run touches, and the one after its last
    arrivals: Tensor  # [runs, kv_heads]: parts stored of the item that begins here; 0 in between


@cache
def decode_choice(heads: Heads) -> Choice[DecodeTiling]:
    keys = max(16, min(64, 2**14 // (heads.padded_dim * heads.dtype.itemsize)))
    tilings: tuple[DecodeTiling, ...] = (
        DecodeTiling(keys, 5, 3),
        DecodeTiling(keys, 5, 2),
        DecodeTiling(keys, 5, 3, merges_apart=True),
        DecodeTiling(max(16, keys // 2), 7, 4, merges_apart=True),
        DecodeTiling(keys, 3, 4, merges_apart=True),  # one buffer: other programs hide the wait
    )
    if heads.padded_dim > 256:  # at most two programs fit a processor, and in float32 one buffer
        stages, programs = (3, 1) if heads.dtype.itemsize == 4 else (5, 2)
        tilings = (
            DecodeTiling(keys, stages, programs),
            DecodeTiling(keys, 3, 2, merges_apart=True),
        )
    return Choice(f"decoding for {heads}", tilings)


def decode(call: AttentionCall, choices: Choices) -> None:
    batch, window, tiling = call.batch, call.spec.window, choices[decode_choice(call.heads)]
    shape = call.heads.tiled(ROWS, tiling.keys, choices.converts_float8)
    runs = max(1, tiling.programs * choices.processors // shape.kv_heads)
    work = batch.once(("work", window, shape, runs), lambda: divide(batch, window, shape, runs))
    # A run holds at most two parts: of an item that began before it, and of one that ends after.
    # A part is its rows' results, and the base-2 log-sum-exp (LSE) of their scores.
    log_totals = call.out.new_empty((2 * runs, shape.kv_heads, ROWS), dtype=torch.float32)
    parts = log_totals.new_empty((*log_totals.shape, shape.head_dim))
    shared = (*work, len(work.starts) - 1, items_per_request(batch, shape), parts, log_totals)

    apart = tiling.merges_apart or not choices.pipelined  # a step down also does without atomics
    _paged_decode[(shape.kv_heads, runs)](
        *call.arguments(),
        *shared,
        not apart,
        shape,
        *_merge_tile(shape, apart),
        num_stages=choices.stages(tiling.stages),
        # Equal runs end together only if all of a processor's programs fit in it at once.
        maxnreg=min(255, REGISTERS // tiling.programs // 8 * 8),
        **choices.overlap,
    )
    if apart:
        merge_apart(call.out, batch, work, parts, log_totals, shape, choices)


def merge_apart(
    out: Tensor, batch: ForwardBatch, work: Work, parts: Tensor, log_totals: Tensor, shape: Shape,
    choices: Choices,
) -> None:  # fmt: skip
    grid = (shape.kv_heads, len(work.spans), min(shape.rows, batch.max_decode_len * shape.group))
    shared = (*work, len(work.starts) - 1, items_per_request(batch, shape), parts, log_totals)
    tile = _merge_tile(shape, apart=True)
    _merge_attention[grid](out, batch.query_start_loc, *shared, shape, *tile, **choices.overlap)


def divide(batch: ForwardBatch, window: int | None, shape: Shape, runs: int) -> Work:
    per_request = items_per_request(batch, shape)
    items, ints = batch.num_decodes * per_request, batch.seq_lens.new_empty
    work = Work(ints(items + 1), ints(runs, 2), ints(runs, shape.kv_heads))
    lengths, heads = (batch.query_start_loc, batch.seq_lens, window), power_of_two(shape.kv_heads)
    _divide_decoding[(runs,)](*lengths, *work, items, per_request, shape, heads)
    return work


def _merge_tile(shape: Shape, apart: bool) -> tuple[int, int]:
    """The rows and the parts that are loaded at once: at most 64 values a thread."""
    rows = 1 if apart else min(4, power_of_two(shape.group))
    return rows, min(64, 8192 // (rows * shape.padded_dim))


def items_per_request(batch: ForwardBatch, shape: Shape) -> int:
    return ceil_div(batch.max_decode_len * shape.group, shape.rows)


@triton.jit(do_not_specialize=["query_start_loc", "seq_lens", "items", "per_request"])
def _divide_decoding(
    query_start_loc: tl.tensor, seq_lens: tl.tensor, window: tl.tensor, starts: tl.tensor,
    spans: tl.tensor, arrivals: tl.tensor, items: tl.tensor, per_request: tl.tensor,
    SHAPE: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program finds one run's span. They all repeat the sums, so that none waits."""
    run = tl.program_id(0)
    total = 0
    for first in range(0, items, SCAN_TILE):
        item = first + tl.arange(0, SCAN_TILE)
        total += tl.sum(_work(item, items, per_request, query_start_loc, seq_lens, window, SHAPE))
    low, high, _ = run_bounds(total, run, tl.num_programs(0))

    earlier, finished, begun = 0, 0, 0
    for first in range(0, items, SCAN_TILE):
        item = first + tl.arange(0, SCAN_TILE)
        work = _work(item, items, per_request, query_start_loc, seq_lens, window, SHAPE)
        ends = earlier + tl.cumsum(work, 0)
        tl.store(starts + item, ends - work, (item < items) & (run == 0))
        finished += tl.sum(((item < items) & (ends <= low)).to(tl.int32))
        begun += tl.sum(((item < items) & (ends - work < high)).to(tl.int32))
        earlier += tl.sum(work)
    tl.store(starts + items, total, run == 0)
    tl.store(spans + 2 * run, finished)
    tl.store(spans + 2 * run + 1, begun)
    kv_head = tl.arange(0, HEADS)
    tl.store(arrivals + run * SHAPE.kv_heads + kv_head, 0, kv_head < SHAPE.kv_heads)


@triton.jit
def _work(
    item: tl.tensor, items: tl.tensor, per_request: tl.tensor, query_start_loc: tl.tensor,
    seq_lens: tl.tensor, window: tl.tensor, SHAPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Nothing for an item with no rows. Padding has rows and no keys, and its zeros count as 1."""
    request, first_row, live = item // per_request, item % per_request * SHAPE.rows, item < items
    bounds = query_start_loc + request
    length = tl.load(bounds + 1, live, 0) - tl.load(bounds, live, 0)
    oldest, end = keys_seen(first_row, length, tl.load(seq_lens + request, live, 0), window, SHAPE)
    tiles = tl.cdiv(tl.maximum(end - oldest, 1), SHAPE.keys)
    return tl.where(first_row < length * SHAPE.group, tiles, 0)


@triton.jit
def run_bounds(total: tl.tensor, run: tl.tensor, runs: tl.tensor) -> tl.tuple:
    """Where a run begins and ends, and the length of a whole one."""
    share = tl.cdiv(total, runs)
    return run * share, tl.minimum((run + 1) * share, total), share


@triton.jit(do_not_specialize=[*PER_STEP, "items", "per_request"])
def _paged_decode(
    queries: tl.tensor, out: tl.tensor, cache: tl.tensor, kv_scales: tl.tensor,
    query_start_loc: tl.tensor, seq_lens: tl.tensor, tables: tl.tensor, table_stride: tl.tensor,
    block_stride: tl.tensor, scale: tl.tensor, window: tl.tensor, softcap: tl.tensor,
    sinks: tl.tensor, starts: tl.tensor, spans: tl.tensor, arrivals: tl.tensor, items: tl.tensor,
    per_request: tl.tensor, parts: tl.tensor, log_totals: tl.tensor, MERGES: tl.constexpr,
    SHAPE: tl.constexpr, MERGED_ROWS: tl.constexpr, MERGED_PARTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    kv_head, run = tl.program_id(0), tl.program_id(1)
    low, high, share = run_bounds(tl.load(starts + items), run, tl.num_programs(1))
    head = head_in_cache(cache, block_stride, kv_head, SHAPE)
    scoring = (key_scaled(scale, kv_scales, kv_head, SHAPE), window, softcap)
    for item in range(tl.load(spans + 2 * run), tl.load(spans + 2 * run + 1)):
        start, stop = tl.load(starts + item), tl.load(starts + item + 1)
        request, first_row = item // per_request, item % per_request * SHAPE.rows
        index, live, positions, oldest, end = query_rows(
            request, first_row, kv_head, query_start_loc, seq_lens, window, SHAPE
        )
        at, inside = row_pointers(queries, index, live, SHAPE)
        q = tl.load(at, inside, 0.0)
        table = tables + tl.cast(request, tl.int64) * table_stride
        first = oldest + (tl.maximum(low, start) - start) * SHAPE.keys
        end = tl.minimum(oldest + (tl.minimum(high, stop) - start) * SHAPE.keys, end)
        state = first_state(q, sinks, index, live & (low <= start), SHAPE)  # in one part only
        state = attend(state, q, positions, head, table, first, end, scoring, True, SHAPE)
        result, log_total = finish(state)
        result = value_scaled(result, kv_scales, kv_head, SHAPE)
        if (low <= start) & (stop <= high):
            whole, inside = row_pointers(out, index, live, SHAPE)
            tl.store(whole, result.to(out.dtype.element_ty), inside)
        else:
            first_run, last_run = start // share, (stop - 1) // share
            part = part_row(run, first_run, kv_head, SHAPE) + tl.arange(0, SHAPE.rows)
            partial, inside = row_pointers(parts, part, live, SHAPE)
            tl.store(partial, result, inside)
            tl.store(log_totals + part, log_total, live)
            if MERGES:
                counter = arrivals + first_run * SHAPE.kv_heads + kv_head
                tl.debug_barrier()  # one thread counts, once all have stored
                if tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == last_run - first_run:
                    tl.store(counter, 0)  # for the next layer
                    for row in range(0, tl.sum(live.to(tl.int32)), MERGED_ROWS):
                        _merge_rows(
                            out, query_start_loc, parts, log_totals, request, first_row, row,
                            kv_head, first_run, last_run, SHAPE, MERGED_ROWS, MERGED_PARTS,
                        )  # fmt: skip


@triton.jit(do_not_specialize=["query_start_loc", "items", "per_request"])
def _merge_attention(
    out: tl.tensor, query_start_loc: tl.tensor, starts: tl.tensor, spans: tl.tensor,
    arrivals: tl.tensor, items: tl.tensor, per_request: tl.tensor, parts: tl.tensor,
    log_totals: tl.tensor, SHAPE: tl.constexpr, MERGED_ROWS: tl.constexpr,
    MERGED_PARTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One row of the item that begins in a run and ends after it, if there is one."""
    await_inputs(PDL)
    kv_head, run, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    low, high, share = run_bounds(tl.load(starts + items), run, tl.num_programs(1))
    if low >= high:
        return
    item = tl.load(spans + 2 * run + 1) - 1
    start, stop = tl.load(starts + item), tl.load(starts + item + 1)
    if (low <= start) & (high < stop):
        request, first_row = item // per_request, item % per_request * SHAPE.rows
        _merge_rows(
            out, query_start_loc, parts, log_totals, request, first_row, row, kv_head, run,
            (stop - 1) // share, SHAPE, MERGED_ROWS, MERGED_PARTS,
        )  # fmt: skip


@triton.jit
def part_row(
    run: tl.tensor, first_run: tl.tensor, kv_head: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """The first row of a run's part of the item that begins in `first_run`."""
    return ((2 * run + (run == first_run).to(tl.int32)) * SHAPE.kv_heads + kv_head) * SHAPE.rows


@triton.jit
def _merge_rows(
    out: tl.tensor, query_start_loc: tl.tensor, parts: tl.tensor, log_totals: tl.tensor,
    request: tl.tensor, first_row: tl.tensor, row: tl.tensor, kv_head: tl.tensor,
    first_run: tl.tensor, last_run: tl.tensor, SHAPE: tl.constexpr, ROWS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Average the parts of an item's rows from `row` on, each by its share of the softmax."""
    rows = row + tl.arange(0, ROWS)
    index, live = row_indices(request, first_row + rows, kv_head, query_start_loc, SHAPE)
    dims = tl.arange(0, SHAPE.padded_dim)[None, None, :]
    weighted, peak, total = empty_state(tl.full((ROWS, SHAPE.padded_dim), 0.0, tl.float32))
    for first in range(first_run, last_run + 1, PARTS):
        runs = first + tl.arange(0, PARTS)[:, None]
        part = part_row(runs, first_run, kv_head, SHAPE) + rows[None, :]  # [parts, rows]
        stored = (runs <= last_run) & live[None, :]
        inside = stored[:, :, None] & (dims < SHAPE.head_dim)
        # Other processors wrote these, so the loads pass this one's own cache by.
        log_total = tl.load(log_totals + part, stored, NO_PEAK, cache_modifier=".cg")
        at = parts + part[:, :, None] * SHAPE.head_dim + dims
        results = tl.load(at, inside, 0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, tl.max(log_total, 0))
        shares, shrink = tl.exp2(log_total - new_peak[None, :]), tl.exp2(peak - new_peak)
        weighted = weighted * shrink[:, None] + tl.sum(results * shares[:, :, None], 0)
        total = total * shrink + tl.sum(shares, 0)
        peak = new_peak
    merged, _ = finish((weighted, peak, total))
    target, owned = row_pointers(out, index, live, SHAPE)
    tl.store(target, merged.to(out.dtype.element_ty), owned)
