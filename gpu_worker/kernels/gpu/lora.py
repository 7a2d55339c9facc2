# mypy: allow-untyped-decorators
"""`LoRAOps` on a GPU, after Punica's SGMV: two launches a product, and no word from the host.

`_lora_shrink` takes a tile of one adapter's tokens through its A, and `_lora_expand` through its B.
Both read the rank from the slot's directory, and a program with no tokens or no pair ends at once.
A few tokens would give the shrink few programs, so it cuts the inputs into runs (split-K), whose
results the expand adds up. The cut depends on the width alone and there are no atomics, so a
token's result is the same in any batch.
"""

from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch, SortedTokens
from gpu_worker.kernels.gpu.choices import Choices
from gpu_worker.kernels.gpu.sort import counting_sort
from gpu_worker.kernels.gpu.tiles import ceil_div, count_tiles, dense_rows, locate_tile
from gpu_worker.kernels.lora import LINE, Segments, SlotMemory
from gpu_worker.kernels.pytorch.lora import PlainPairs

FILL_TILE = tl.constexpr(1024)
TILE_TOKENS = tl.constexpr(16)
TILE_RANKS = tl.constexpr(16)
TILE_INPUTS = tl.constexpr(128)
TILE_OUTPUTS = tl.constexpr(256)
MIN_RUN = 512  # inputs
MAX_RUNS = 8


class TritonLoRAOps(PlainPairs):
    choices: Choices

    def find_slots(self, row_slots: Tensor, batch: ForwardBatch, out: Tensor) -> None:
        programs = len(batch.seq_lens) + 1
        _find_slots[(programs,)](row_slots, batch.rows, batch.query_start_loc, out, len(out))

    def sort_by_slot(self, token_slots: Tensor, picks: Tensor | None, slots: int) -> SortedTokens:
        return SortedTokens(*counting_sort(token_slots, 1, slots, picks))

    def add_lora(
        self, out: Tensor, x: Tensor, memory: SlotMemory, segments: Segments, tokens: SortedTokens
    ) -> Tensor:
        one_hot, inputs, widths = x.ndim == 1, segments.inputs, segments.widths
        out, x = dense_rows(out), x if one_hot else dense_rows(x)
        runs = 1 if one_hot else min(ceil_div(inputs, MIN_RUN), MAX_RUNS)
        rank_tiles = ceil_div(memory.max_rank, TILE_RANKS.value)
        # [tokens in sorted order, segments, runs, ranks]
        shape = (len(out), len(widths), runs, rank_tiles * TILE_RANKS.value)
        low = out.new_empty(shape, dtype=torch.float32)
        tiles = count_tiles(len(out), len(memory.data), TILE_TOKENS.value)
        shared = {
            "low": low,
            "weights": memory.data.view(memory.dtype),
            "directories": memory.data.view(torch.int32),
            "order": tokens.order,
            "starts": tokens.starts,
            "slots": len(memory.data),
            "slot_lines": memory.data.stride(0) // LINE,
            "first_entry": segments.first_entry,
            "LINE": LINE,
            "INPUTS": inputs,
            "RUNS": runs,
            "RANKS": shape[3],
            "num_stages": 3 if self.choices.pipelined else 1,
        }
        _lora_shrink[(tiles, len(widths), runs * rank_tiles)](
            x, x.stride(0), ONE_HOT=one_hot, **shared
        )
        _lora_expand[(tiles, len(widths), ceil_div(max(widths), TILE_OUTPUTS.value))](
            out, out.stride(0), segments.device_bounds, MULTIPLE=gcd(16, *segments.bounds), **shared
        )
        return out


@triton.jit(do_not_specialize=["tokens"])
def _find_slots(
    row_slots: tl.tensor, rows: tl.tensor, query_start_loc: tl.tensor, out: tl.tensor,
    tokens: tl.tensor,
) -> None:  # fmt: skip
    """A program for each request, and a last one for the padding behind them."""
    request = tl.program_id(0)
    listed = request < tl.num_programs(0) - 1
    slot = tl.load(row_slots + tl.load(rows + request, listed, 0), listed, 0)
    end = tl.load(query_start_loc + request + 1, listed, tokens)
    for first in range(tl.load(query_start_loc + request), end, FILL_TILE):
        at = first + tl.arange(0, FILL_TILE)
        tl.store(out + at, tl.zeros_like(at) + slot, at < end)


@triton.jit
def _locate(
    weights: tl.tensor, directories: tl.tensor, starts: tl.tensor, slots: tl.tensor,
    slot_lines: tl.tensor, first_entry: tl.tensor, LINE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A program's run of sorted tokens, its rank, which is 0 if it has no work, and its pair."""
    slot, offset = locate_tile(tl.program_id(0), starts, slots, 1, TILE_TOKENS)
    first, end = tl.load(starts + slot) + offset, tl.load(starts + slot + 1)
    origin = slot.to(tl.int64) * slot_lines
    entry = directories + origin * (LINE // 4) + 2 * (first_entry + tl.program_id(1))
    rank, line = tl.load(entry, first < end, 0), tl.load(entry + 1, first < end, 0)
    per_line: tl.constexpr = LINE * 8 // weights.dtype.element_ty.primitive_bitwidth
    return first, end, rank, weights + (origin + line) * per_line


@triton.jit(do_not_specialize=["slots", "slot_lines", "first_entry"])
def _lora_shrink(
    x: tl.tensor, stride: tl.tensor, low: tl.tensor, weights: tl.tensor, directories: tl.tensor,
    order: tl.tensor, starts: tl.tensor, slots: tl.tensor, slot_lines: tl.tensor,
    first_entry: tl.tensor, LINE: tl.constexpr, INPUTS: tl.constexpr, RUNS: tl.constexpr,
    RANKS: tl.constexpr, ONE_HOT: tl.constexpr,
) -> None:  # fmt: skip
    first, end, rank, a = _locate(
        weights, directories, starts, slots, slot_lines, first_entry, LINE
    )
    run, first_rank = tl.program_id(2) % RUNS, tl.program_id(2) // RUNS * TILE_RANKS
    if first_rank >= rank:
        return
    places = (first + tl.arange(0, TILE_TOKENS)).to(tl.int64)[:, None]
    ranks = (first_rank + tl.arange(0, TILE_RANKS))[None, :]
    rows = x + tl.load(order + places, places < end, 0).to(tl.int64) * stride
    a += ranks.to(tl.int64) * INPUTS
    if ONE_HOT:
        sums = tl.load(a + tl.load(rows), (places < end) & (ranks < rank), 0.0).to(tl.float32)
    else:
        length: tl.constexpr = (
            (INPUTS + RUNS * TILE_INPUTS - 1) // (RUNS * TILE_INPUTS) * TILE_INPUTS
        )
        sums = tl.zeros((TILE_TOKENS, TILE_RANKS), tl.float32)
        for done in range(0, length, TILE_INPUTS):
            dims = run * length + done + tl.arange(0, TILE_INPUTS)
            own = tl.load(rows + dims[None, :], (places < end) & (dims[None, :] < INPUTS), 0.0)
            matrix = tl.load(a + dims[:, None], (dims[:, None] < INPUTS) & (ranks < rank), 0.0)
            sums = tl.dot(own.to(matrix.dtype), matrix, sums, input_precision="ieee")
    target = (places * tl.num_programs(1) + tl.program_id(1)) * RUNS + run
    tl.store(low + target * RANKS + ranks, sums, places < end)


@triton.jit(do_not_specialize=["slots", "slot_lines", "first_entry"])
def _lora_expand(
    out: tl.tensor, stride: tl.tensor, bounds: tl.tensor, low: tl.tensor, weights: tl.tensor,
    directories: tl.tensor, order: tl.tensor, starts: tl.tensor, slots: tl.tensor,
    slot_lines: tl.tensor, first_entry: tl.tensor, LINE: tl.constexpr, INPUTS: tl.constexpr,
    RUNS: tl.constexpr, RANKS: tl.constexpr, MULTIPLE: tl.constexpr,
) -> None:  # fmt: skip
    first, end, rank, a = _locate(
        weights, directories, starts, slots, slot_lines, first_entry, LINE
    )
    # Knowing what divides the bounds, the compiler can load 16 bytes at a time.
    start = tl.load(bounds + tl.program_id(1)) // MULTIPLE * MULTIPLE
    width = tl.load(bounds + tl.program_id(1) + 1) // MULTIPLE * MULTIPLE - start
    if (rank == 0) | (tl.program_id(2) * TILE_OUTPUTS >= width):
        return
    places = (first + tl.arange(0, TILE_TOKENS)).to(tl.int64)[:, None]
    columns = (tl.program_id(2) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
    b = a + rank.to(tl.int64) * INPUTS + columns
    source = low + (places * tl.num_programs(1) + tl.program_id(1)) * (RUNS * RANKS)

    sums = tl.zeros((TILE_TOKENS, TILE_OUTPUTS), tl.float32)
    for first_rank in range(0, rank, TILE_RANKS):
        ranks = first_rank + tl.arange(0, TILE_RANKS)
        own = tl.zeros((TILE_TOKENS, TILE_RANKS), tl.float32)
        for run in tl.static_range(RUNS):
            own += tl.load(source + run * RANKS + ranks[None, :], places < end, 0.0)
        inside = (ranks[:, None] < rank) & (columns < width)
        matrix = tl.load(b + ranks[:, None].to(tl.int64) * width, inside, 0.0)
        sums = tl.dot(own.to(matrix.dtype), matrix, sums, input_precision="ieee")
    rows = tl.load(order + places, places < end, 0).to(tl.int64)
    target, live = out + rows * stride + start + columns, (places < end) & (columns < width)
    total = tl.load(target, live, 0.0).to(tl.float32) + sums
    tl.store(target, total.to(out.dtype.element_ty), live)
