# mypy: allow-untyped-decorators
"""What both attention kernels share, above all an online softmax over keys in the paged cache.

A program holds a tile of query rows and walks the keys a tile at a time (FlashAttention: Dao and
others, arXiv 2205.14135). For each row it keeps the largest score so far, the sum of
exponentials under that peak, and the values weighted by them, and rescales when the peak rises.
Scores are in base 2, because `exp2` is one instruction.

A row is one head of one token. The heads that share a KV head (GQA) sit in the same tile, so a
key that has been loaded serves all of them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.gpu.kv_float8 import as_bytes, load_stored, read_scale, widening
from gpu_worker.kernels.gpu.tiles import power_of_two
from gpu_worker.kernels.ops import AttentionSpec, KVCache

PER_STEP = ["query_start_loc", "seq_lens", "tables", "table_stride", "block_stride"]
LOG2_E = tl.constexpr(1.4426950408889634)
# Finite, so that a row which has seen no key yet subtracts no infinity from an infinity.
NO_PEAK = tl.constexpr(-1e30)


class Shape(NamedTuple):
    """What an attention kernel is compiled for."""

    kv_heads: int
    group: int
    head_dim: int
    padded_dim: int
    block_size: int
    rows: int  # in a tile of queries
    keys: int  # in a tile of keys
    widening: str | None = None  # of a float8 cache: see `kv_float8.py`


class Heads(NamedTuple):
    """What a layer's tiles are chosen for."""

    kv_heads: int
    group: int  # query heads for each KV head
    head_dim: int
    block_size: int
    dtype: torch.dtype  # of queries
    kv_dtype: torch.dtype | None = None  # if the cache is float8

    @staticmethod
    def of(cache: KVCache, queries: Tensor) -> "Heads":
        (_, heads, dim), kv_heads = queries.shape, cache.kv_heads
        kv_dtype = None if cache.scales is None else cache.keys.dtype
        return Heads(kv_heads, heads // kv_heads, dim, cache.block_size, queries.dtype, kv_dtype)

    def __str__(self) -> str:
        sizes = f"{self.kv_heads} x {self.group} heads of {self.head_dim}"
        cache = f" over {self.kv_dtype}" if self.kv_dtype else ""
        return f"{sizes}, blocks of {self.block_size}, {self.dtype}{cache}"

    @property
    def padded_dim(self) -> int:
        return max(16, power_of_two(self.head_dim))  # `tl.dot` needs at least 16

    def tiled(self, rows: int, keys: int, converts_float8: bool = False) -> Shape:
        sizes = (self.kv_heads, self.group, self.head_dim, self.padded_dim, self.block_size)
        return Shape(*sizes, rows, keys, widening(self.kv_dtype, converts_float8))


class AttentionCall(NamedTuple):
    """One layer's attention in one step. Each backend writes its own requests' part of `out`."""

    queries: Tensor  # [tokens, heads, head_dim], dense
    out: Tensor  # the same
    cache: KVCache
    batch: ForwardBatch
    spec: AttentionSpec
    heads: Heads

    def arguments(self) -> tuple[object, ...]:
        """Those that both kernels begin with."""
        batch, spec, tables = self.batch, self.spec, self.batch.block_tables
        cache = (as_bytes(self.cache), self.cache.scales)
        tensors = (self.queries, self.out, *cache, batch.query_start_loc, batch.seq_lens)
        scoring = (float(spec.scale), spec.window, spec.softcap and float(spec.softcap), spec.sinks)
        return (*tensors, tables, tables.stride(0), self.cache.block_stride, *scoring)


@triton.jit
def is_spare(
    request: tl.tensor, first_row: tl.tensor, query_start_loc: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Whether a tile starts past its request's last row."""
    length = tl.load(query_start_loc + request + 1) - tl.load(query_start_loc + request)
    return first_row >= length * SHAPE.group


@triton.jit
def query_rows(
    request: tl.tensor, first_row: tl.tensor, kv_head: tl.tensor, query_start_loc: tl.tensor,
    seq_lens: tl.tensor, window: tl.tensor, SHAPE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Describe the tile of rows that starts at `first_row` of a request.

    Returns each row's index in [tokens * heads], whether it exists, and its position; and the
    range of keys that any of them sees.
    """
    row = first_row + tl.arange(0, SHAPE.rows)
    index, live = row_indices(request, row, kv_head, query_start_loc, SHAPE)
    length = tl.load(query_start_loc + request + 1) - tl.load(query_start_loc + request)
    context = tl.load(seq_lens + request)
    oldest, end = keys_seen(first_row, length, context, window, SHAPE)
    return index, live, context - length + row // SHAPE.group, oldest, end


@triton.jit
def row_indices(
    request: tl.tensor, row: tl.tensor, kv_head: tl.tensor, query_start_loc: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Where some rows of a request lie in [tokens * heads], and whether they exist."""
    token = tl.load(query_start_loc + request) + row // SHAPE.group
    index = (token.to(tl.int64) * SHAPE.kv_heads + kv_head) * SHAPE.group + row % SHAPE.group
    return index, token < tl.load(query_start_loc + request + 1)


@triton.jit
def keys_seen(
    first_row: tl.tensor, length: tl.tensor, context: tl.tensor, window: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The range of keys that some row of a tile sees, in a request of `length` tokens."""
    earlier = context - length
    oldest = 0
    if window is not None:
        oldest = tl.maximum(earlier + first_row // SHAPE.group + 1 - window, 0)
    return oldest, tl.minimum(earlier + (first_row + SHAPE.rows - 1) // SHAPE.group + 1, context)


@triton.jit
def head_in_cache(
    cache: tl.tensor, block_stride: tl.tensor, kv_head: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """Where one KV head's keys and values begin in block 0, and the rows to the next block."""
    run = SHAPE.block_size * SHAPE.head_dim
    return cache + kv_head * run, cache + (SHAPE.kv_heads + kv_head) * run, block_stride


@triton.jit
def key_scaled(
    scale: tl.tensor, kv_scales: tl.tensor, kv_head: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """The scale of the scores, times that of a float8 cache's keys."""
    if kv_scales is not None:
        scale *= read_scale(kv_scales + kv_head, SHAPE)
    return scale


@triton.jit
def value_scaled(
    result: tl.tensor, kv_scales: tl.tensor, kv_head: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    if kv_scales is not None:
        result *= read_scale(kv_scales + SHAPE.kv_heads + kv_head, SHAPE)
    return result


@triton.jit
def row_pointers(
    base: tl.tensor, index: tl.tensor, live: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """Pointers to rows `index` of a [n, head_dim] array, and their mask."""
    dims = tl.arange(0, SHAPE.padded_dim)[None, :]
    return base + index[:, None] * SHAPE.head_dim + dims, live[:, None] & (dims < SHAPE.head_dim)


@triton.jit
def empty_state(q: tl.tensor) -> tl.tuple:
    """Weighted values, peaks and totals before any key."""
    totals = tl.zeros((q.shape[0],), tl.float32)
    return tl.zeros(q.shape, tl.float32), totals + NO_PEAK, totals


@triton.jit
def first_state(
    q: tl.tensor, sinks: tl.tensor, index: tl.tensor, counted: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """The empty state, after the sink of each row that is `counted`: a key whose value is zero."""
    weighted, peak, total = empty_state(q)
    if sinks is not None:
        sink = tl.load(sinks + index % (SHAPE.kv_heads * SHAPE.group)) * LOG2_E
        peak = tl.where(counted, tl.maximum(sink, NO_PEAK), peak)
        total = tl.where(counted, 1.0, total)
    return weighted, peak, total


@triton.jit
def attend(
    state: tl.tuple, q: tl.tensor, positions: tl.tensor, head: tl.tuple, table: tl.tensor,
    first: tl.tensor, end: tl.tensor, scoring: tl.tuple, MASKED: tl.constexpr, SHAPE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Fold keys `first` to `end` into the state.

    Without `MASKED` they must be whole tiles that every row sees.
    """
    weighted, peak, total = state
    keys, values, block_stride = head
    scale, window, softcap = scoring
    for start in range(first, end, SHAPE.keys):
        seen = start + tl.arange(0, SHAPE.keys)
        # Slots past the end may hold NaN, which a zero weight would not cancel: never load them.
        live = seen < end if MASKED else tl.full(seen.shape, True, tl.int1)
        blocks = tl.load(table + seen // SHAPE.block_size, live, 0)
        slots = blocks.to(tl.int64) * block_stride + seen % SHAPE.block_size
        at, inside = row_pointers(keys, slots, live, SHAPE)
        k = load_stored(at, inside, q.dtype, SHAPE)
        # Without "ieee", float32 would be multiplied as TF32, which has 10 bits of fraction.
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if softcap is None:
            scores *= scale * LOG2_E
        else:
            tanh = 2 * tl.sigmoid(scores * (2 * scale / softcap)) - 1
            scores = tanh * (softcap * LOG2_E)
        if MASKED:
            age = positions[:, None] - seen[None, :]
            visible = live[None, :] & (age >= 0)
            if window is not None:
                visible &= age < window
            scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        probs = tl.exp2(scores - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        at, inside = row_pointers(values, slots, live, SHAPE)
        v = load_stored(at, inside, q.dtype, SHAPE)
        weighted = tl.dot(probs.to(v.dtype), v, weighted * shrink[:, None], input_precision="ieee")
        total = total * shrink + tl.sum(probs, 1)
        peak = new_peak
    return weighted, peak, total


@triton.jit
def finish(state: tl.tuple) -> tl.tuple:
    """Each row's result, and the base-2 log of its softmax's denominator. No keys give zeros."""
    weighted, peak, total = state
    total = tl.where(total == 0, 1.0, total)
    return weighted * (1 / total)[:, None], peak + tl.log2(total)
