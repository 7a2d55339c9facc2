# mypy: allow-untyped-decorators
"""The start of a step on a GPU: update the request table, and prepare the inputs from it."""

import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels.step import BatchTensors, Requests, TableTensors, Writes

TILE = tl.constexpr(1024)


def apply_writes(memory: Tensor, writes: Writes) -> None:
    _apply_writes[(1,)](memory, writes)


@triton.jit
def _apply_writes(memory: tl.tensor, writes: Writes) -> None:
    length = tl.load(writes.length)
    for first in range(0, length, TILE):
        at = first + tl.arange(0, TILE)
        index = tl.load(writes.pairs + 2 * at, at < length, 0)
        word = tl.load(writes.pairs + 2 * at + 1, at < length, 0)
        tl.store(memory + index, word.to(tl.int32), at < length)
    tl.debug_barrier()  # every thread has read the length
    tl.store(writes.length, 0)


def build_batch(
    table: TableTensors,
    block_size: int,
    requests: Requests,
    out: BatchTensors,
    drafting: bool = False,
) -> None:
    groups, rows, max_blocks = table.block_tables.shape
    _, count, out_blocks = out.block_tables.shape
    sizes = (rows, table.tokens.shape[1], max_blocks, len(out.token_ids), out_blocks)
    _build_batch[(count + 1,)](table, requests, out, *sizes, int(drafting), groups, block_size)


@triton.jit(do_not_specialize=["rows", "max_len", "max_blocks", "tokens", "out_blocks", "drafting"])
def _build_batch(
    table: TableTensors, requests: Requests, out: BatchTensors, rows: tl.tensor,
    max_len: tl.tensor, max_blocks: tl.tensor, tokens: tl.tensor, out_blocks: tl.tensor,
    drafting: tl.tensor, GROUPS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each request, and a last one for the padding behind them."""
    request, count = tl.program_id(0), tl.num_programs(0) - 1
    listed = request < count
    row = tl.load(requests.rows + request, listed, rows - 1).to(tl.int64)
    live = row < rows - 1
    start = tl.load(requests.query_start_loc + request)
    length = tl.load(requests.query_start_loc + request + 1, listed, tokens) - start
    computed = tl.load(table.computed + row)
    first = computed + tl.load(requests.offsets + request, listed, 0)
    first += drafting * tl.load(table.drafted + row)
    shift = tl.load(table.rope_shifts + row, live, 0)
    context = tl.where(live, first + length, 0)
    tl.store(out.seq_lens + request, context, listed)

    for done in range(0, length, TILE):
        at = done + tl.arange(0, TILE)
        inside = at < length
        positions = tl.where(live, first + at, 0)
        token_ids = tl.load(table.tokens + row * max_len + positions, inside & live, 0)
        tl.store(out.token_ids + start + at, token_ids, inside)
        tl.store(out.positions + start + at, positions + shift, inside)
        for group in tl.static_range(GROUPS):
            own = table.block_tables + (group * rows + row) * max_blocks
            blocks = tl.load(own + positions // BLOCK_SIZE, inside & live, 0).to(tl.int64)
            slots = tl.where(live, blocks * BLOCK_SIZE + positions % BLOCK_SIZE, -1)
            tl.store(out.slot_mappings + group * tokens + start + at, slots, inside)

    for group in tl.static_range(GROUPS):
        source = table.block_tables + (group * rows + row) * max_blocks
        target = out.block_tables + (group * count + request).to(tl.int64) * out_blocks
        _copy(source, target, tl.cdiv(context, BLOCK_SIZE))
    tl.debug_barrier()  # every thread has read `computed`
    known = length - tl.load(requests.drafts + request, live, 0)
    tl.store(table.computed + row, computed + known, live & (drafting == 0))


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, count: tl.tensor) -> None:
    for done in range(0, count, TILE):
        at = done + tl.arange(0, TILE)
        tl.store(target + at, tl.load(source + at, at < count), at < count)
