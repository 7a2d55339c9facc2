# mypy: allow-untyped-decorators
"""Paged attention on a GPU: one kernel for prompt chunks and one for decoding tokens.

Prefill is bound by arithmetic, so it takes tall tiles and masks only along the diagonal. Decoding
is bound by memory, and a small batch has too few (request, head) pairs to keep the memory busy.
So each context is split between programs, and a last kernel merges their results. How many
splits there are depends on the batch's size and never on its contexts, so one CUDA graph serves
every length.

The host's counts only size grids and buffers, so upper bounds will do. Programs read the lengths
from the device, and those left without a query exit at once.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.gpu.flash import (
    NO_PEAK,
    attend,
    empty_state,
    finish,
    head_in_cache,
    is_spare,
    query_rows,
    row_pointers,
)
from gpu_worker.kernels.gpu.tiles import ceil_div, count_tiles, dense, locate_tile, power_of_two
from gpu_worker.kernels.ops import AttentionSpec, KVCache

MAX_SPLITS = 32
PROGRAMS_PER_PROCESSOR = 4  # that splitting aims for
PER_STEP = ["query_start_loc", "seq_lens", "tables", "table_stride", "block_stride"]


class Shape(NamedTuple):
    """What an attention kernel is compiled for."""

    kv_heads: int
    group: int  # query heads for each KV head
    head_dim: int
    padded_dim: int  # a power of two, and at least the 16 that `tl.dot` needs
    block_size: int
    rows: int  # in a tile of queries
    keys: int  # in a tile of keys


def attention(
    queries: Tensor,
    cache: KVCache,
    batch: ForwardBatch,
    spec: AttentionSpec,
    processors: int,
    pipelined: bool = True,
) -> Tensor:
    queries = dense(queries)
    tokens, heads, head_dim = queries.shape
    # The kernels write only tokens that belong to a request.
    all_owned = batch.max_decode_len <= 1 and tokens == batch.num_decodes + sum(batch.prefill_lens)
    allocate = queries.new_empty if all_owned and not batch.bounds_only else queries.new_zeros
    out = allocate(queries.shape)
    tables = batch.block_tables
    shared = (queries, out, cache.keys, batch.query_start_loc, batch.seq_lens, tables)
    scoring = (float(spec.scale), spec.window, spec.softcap and float(spec.softcap))
    sizes = (tables.stride(0), cache.block_stride, *scoring)

    if batch.num_decodes:
        shape = _decode_shape(cache, heads)
        tiles = ceil_div(batch.max_decode_len * shape.group, shape.rows)
        programs = batch.num_decodes * tiles * shape.kv_heads
        splits = min(MAX_SPLITS, max(1, PROGRAMS_PER_PROCESSOR * processors // programs))
        rows = batch.decode_tokens * heads if splits > 1 else 0
        parts = allocate((rows, splits, head_dim), dtype=torch.float32)
        log_totals = allocate((rows, splits), dtype=torch.float32)
        _decode[(programs, splits)](
            *shared, *sizes, parts, log_totals, tiles, shape, num_stages=3 if pipelined else 1
        )
        if splits > 1:
            _merge[(rows,)](parts, log_totals, out, splits, MAX_SPLITS, shape)

    # Chunks go last: with only a bound on the decoding tokens, `_merge` zeroes some of theirs.
    if requests := len(batch.prefill_lens):
        shape = _prefill_shape(cache, heads)
        tiles = count_tiles(sum(batch.prefill_lens) * shape.group, requests, shape.rows)
        # A warp that holds more than 16 rows spills registers in the inner loop. Five stages
        # come to two or three buffers, since some go to fetching block ids. With wider heads
        # that would pass the 99 KiB of shared memory that the smaller Ampere cards have.
        warps, stages = max(4, shape.rows // 16), 5 if shape.padded_dim <= 128 else 3
        _prefill[(tiles * shape.kv_heads,)](
            *shared,
            *sizes,
            batch.num_decodes,
            requests,
            shape,
            num_warps=warps,
            num_stages=stages if pipelined else 1,
        )
    return out


def _prefill_shape(cache: KVCache, heads: int) -> Shape:
    """128 rows by 64 keys for 16-bit heads of up to 128; less where that would not fit."""
    padded_dim = max(16, power_of_two(cache.head_dim))
    if cache.keys.dtype == torch.float32:
        rows, keys = 32, 32 if padded_dim <= 128 else 16
    else:
        rows, keys = (128, 64) if padded_dim <= 128 else (64, 32)
    group = heads // cache.kv_heads
    return Shape(cache.kv_heads, group, cache.head_dim, padded_dim, cache.block_size, rows, keys)


def _decode_shape(cache: KVCache, heads: int) -> Shape:
    return _prefill_shape(cache, heads)._replace(rows=16)


@triton.jit(do_not_specialize=[*PER_STEP, "first_request", "requests"])
def _prefill(
    queries: tl.tensor, out: tl.tensor, cache: tl.tensor, query_start_loc: tl.tensor,
    seq_lens: tl.tensor, tables: tl.tensor, table_stride: tl.tensor, block_stride: tl.tensor,
    scale: tl.tensor, window: tl.tensor, softcap: tl.tensor, first_request: tl.tensor,
    requests: tl.tensor, SHAPE: tl.constexpr,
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
    scoring = (scale, window, softcap)

    state = empty_state(q)
    if window is None:
        first = tl.maximum(tl.minimum(tl.min(positions), end), 0) // SHAPE.keys * SHAPE.keys
        state = attend(state, q, positions, head, table, 0, first, scoring, False, SHAPE)
    state = attend(state, q, positions, head, table, first, end, scoring, True, SHAPE)
    result, _ = finish(state)
    at, inside = row_pointers(out, index, live, SHAPE)
    tl.store(at, result.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=[*PER_STEP, "tiles"])
def _decode(
    queries: tl.tensor, out: tl.tensor, cache: tl.tensor, query_start_loc: tl.tensor,
    seq_lens: tl.tensor, tables: tl.tensor, table_stride: tl.tensor, block_stride: tl.tensor,
    scale: tl.tensor, window: tl.tensor, softcap: tl.tensor, parts: tl.tensor,
    log_totals: tl.tensor, tiles: tl.tensor, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    kv_head = tl.program_id(0) % SHAPE.kv_heads
    tile = tl.program_id(0) // SHAPE.kv_heads
    request, first_row = tile // tiles, tile % tiles * SHAPE.rows
    if is_spare(request, first_row, query_start_loc, SHAPE):
        return
    split, splits = tl.program_id(1), tl.num_programs(1)
    index, live, positions, oldest, end = query_rows(
        request, first_row, kv_head, query_start_loc, seq_lens, window, SHAPE
    )
    at, inside = row_pointers(queries, index, live, SHAPE)
    q = tl.load(at, inside, 0.0)
    head = head_in_cache(cache, block_stride, kv_head, SHAPE)
    table = tables + request.to(tl.int64) * table_stride
    scoring = (scale, window, softcap)

    share = tl.cdiv(tl.maximum(end - oldest, 0), splits * SHAPE.keys) * SHAPE.keys
    first = oldest + split * share
    end = tl.minimum(first + share, end)
    state = attend(empty_state(q), q, positions, head, table, first, end, scoring, True, SHAPE)
    result, log_total = finish(state)
    if splits == 1:
        whole, inside = row_pointers(out, index, live, SHAPE)
        tl.store(whole, result.to(out.dtype.element_ty), inside)
    else:
        part, inside = row_pointers(parts, index * splits + split, live, SHAPE)
        tl.store(part, result, inside)
        tl.store(log_totals + index * splits + split, log_total, live)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor, log_totals: tl.tensor, out: tl.tensor, splits: tl.tensor,
    MAX_SPLITS: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """Average one row's partial results, each weighted by its share of the softmax."""
    row = tl.program_id(0).to(tl.int64)
    index = row * splits + tl.arange(0, MAX_SPLITS)
    live = tl.arange(0, MAX_SPLITS) < splits
    log_total = tl.load(log_totals + index, live, NO_PEAK)
    shares = tl.exp2(log_total - tl.max(log_total))
    at, inside = row_pointers(parts, index, live, SHAPE)
    result = tl.sum(tl.load(at, inside, 0.0) * shares[:, None], 0) / tl.sum(shares)
    dims = tl.arange(0, SHAPE.padded_dim)
    target = out + row * SHAPE.head_dim + dims
    tl.store(target, result.to(out.dtype.element_ty), dims < SHAPE.head_dim)
