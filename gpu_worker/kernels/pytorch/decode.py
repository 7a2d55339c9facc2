"""Attention for decoding tokens on a CPU, straight from the paged cache.

Gathering each request's keys and values into a padded tensor would cost as much as the attention
itself, and one long request would pad all the others. So the step is cast as sparse algebra. A
matrix has a row for each (token, head) and a column for each key in the cache, with an entry
where the one sees the other. `sampled_addmm` fills the entries with dot products, a softmax runs
along each row, and `embedding_bag` sums the values under those weights. Nothing is copied or
padded, and no unwritten slot is read.
"""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.ops import AttentionSpec, KVCache
from gpu_worker.kernels.pytorch.cache import all_rows, cache_matrix, cache_shape, first_rows, gather

MAX_ENTRIES = 2**21  # in one pattern, give or take a token; bounds the temporaries
MAX_GATHERED = 384  # keys. Copying that few for a lone token is quicker than a sparse product.


@dataclass(frozen=True, slots=True, eq=False)
class Pattern:
    """Which keys each head of some consecutive tokens sees."""

    tokens: slice
    matrix: Tensor  # sparse CSR [tokens * heads, keys], all zeros
    row_starts: Tensor  # [tokens * heads + 1]
    columns: Tensor  # [entries]
    runs: tuple[NDArray[np.int64], NDArray[np.int64]]  # start and length of each row with entries
    # The sparse product takes only float32, so these rows of a narrower cache are copied out and
    # widened first. Columns then count those rows and not the whole cache's.
    widened: Tensor | None


def decode_attention(
    queries: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec
) -> list[Tensor]:
    """The results for the batch's decoding tokens, as consecutive pieces."""
    window, shape = spec.window, cache_shape(cache)
    plain = spec.softcap is None and spec.sinks is None
    if batch.decode_tokens == batch.num_decodes == 1 and plain:
        rows = batch.once(("alone", window, shape), lambda: _rows_alone(batch, cache, window))
        if rows is not None:
            return [_attend_alone(queries[:1], cache, rows, spec.scale)]
    heads = queries.shape[1]
    key = ("decode", heads, window, shape, cache.keys.dtype)
    patterns = batch.once(key, lambda: _patterns(batch, cache, heads, window))
    return [_attend(queries[each.tokens], cache, each, spec) for each in patterns]


def _attend(queries: Tensor, cache: KVCache, pattern: Pattern, spec: AttentionSpec) -> Tensor:
    head_dim, scale, softcap = queries.shape[2], spec.scale, spec.softcap
    if pattern.widened is None:
        matrix, half = cache_matrix(cache), cache.kv_heads * cache.block_size
        keys, values = matrix[:-half], matrix[half:]
    else:
        keys, values = gather(cache, pattern.widened).float().view(2, -1, head_dim).unbind()
    flat = queries.reshape(-1, head_dim).float()
    scores = torch.sparse.sampled_addmm(pattern.matrix, flat, keys.T, alpha=scale).values()
    if softcap is not None:
        scores.div_(softcap).tanh_().mul_(softcap)
    sinks = spec.sinks
    if sinks is not None:
        sinks = sinks.repeat(len(queries))[pattern.row_starts.diff() > 0]
    weights = _softmax(scores, pattern, sinks)
    out, *_ = torch.embedding_bag(
        values, pattern.columns, pattern.row_starts, False, 0, False, weights, True
    )
    return out.view(queries.shape).to(queries.dtype)


def _softmax(scores: Tensor, pattern: Pattern, sinks: Tensor | None) -> Tensor:
    """In place, along rows of unequal length. NumPy reduces those far faster than PyTorch."""
    flat, (starts, lengths) = scores.numpy(), pattern.runs
    with np.errstate(invalid="ignore"):  # a broken request's NaN is for the sampler to report
        peaks = np.maximum.reduceat(flat, starts)
        if sinks is not None:
            peaks = np.maximum(peaks, sinks.numpy())
        flat -= peaks.repeat(lengths)
        scores.exp_()
        totals = np.add.reduceat(flat, starts)
        if sinks is not None:
            totals += np.exp(sinks.numpy() - peaks)
        flat /= totals.repeat(lengths)
    return scores


def _attend_alone(queries: Tensor, cache: KVCache, rows: Tensor, scale: float) -> Tensor:
    """One token. The heads that share a KV head are taken as a run of queries."""
    keys, values = gather(cache, rows)[None].chunk(2, dim=1)
    grouped = queries.reshape(1, cache.kv_heads, -1, cache.head_dim)
    out = F.scaled_dot_product_attention(grouped.to(keys.dtype), keys, values, scale=scale)
    return out.view(queries.shape).to(queries.dtype)


def _rows_alone(batch: ForwardBatch, cache: KVCache, window: int | None) -> Tensor | None:
    """The keys and values that the batch's only decoding token sees, if they are few."""
    context = int(batch.seq_lens[0])
    oldest = 0 if window is None else max(0, context - window)
    if not 0 < context - oldest <= MAX_GATHERED:
        return None
    return all_rows(first_rows(batch, 0, torch.arange(oldest, context), cache), cache)


def _patterns(batch: ForwardBatch, cache: KVCache, heads: int, window: int | None) -> list[Pattern]:
    tokens = torch.arange(batch.decode_tokens)
    query_ends = batch.query_start_loc[1 : batch.num_decodes + 1].long()
    requests = torch.searchsorted(query_ends, tokens, right=True).clamp_(max=batch.num_decodes - 1)
    later = query_ends[requests] - 1 - tokens  # tokens of its request that come after each
    ends = (batch.seq_lens[requests] - later).clamp_(min=0) * (later >= 0)
    lengths = ends if window is None else ends.clamp(max=window)

    pieces = (lengths.cumsum(0) - lengths) * heads // MAX_ENTRIES
    patterns, first = [], 0
    for count in torch.unique_consecutive(pieces, return_counts=True)[1].tolist():
        part = slice(first, first + count)
        owners, positions = _ranges(ends[part] - lengths[part], lengths[part])
        slots = first_rows(batch, requests[part][owners], positions, cache)
        patterns.append(_pattern(part, slots, lengths[part], cache, heads))
        first += count
    return patterns


def _pattern(tokens: slice, slots: Tensor, lengths: Tensor, cache: KVCache, heads: int) -> Pattern:
    """`slots` holds the `first_rows` that each token sees, `lengths` of them, token after token."""
    widened, head_stride = None, cache.block_size
    width = len(cache_matrix(cache)) - cache.kv_heads * cache.block_size
    if cache.keys.dtype != torch.float32:
        distinct, slots = torch.unique(slots, return_inverse=True)
        widened, head_stride = all_rows(distinct, cache), len(distinct)
        width = cache.kv_heads * len(distinct)
    row_lengths = lengths.repeat_interleave(heads)
    rows, seen = _ranges((lengths.cumsum(0) - lengths).repeat_interleave(heads), row_lengths)
    kv_heads = torch.arange(len(row_lengths)) % heads // (heads // cache.kv_heads)
    columns = slots.index_select(0, seen).add_((kv_heads * head_stride).index_select(0, rows))
    row_starts = torch.cat((row_lengths.new_zeros(1), row_lengths.cumsum(0)))
    shape = (len(row_lengths), width)
    zeros = torch.zeros(len(columns), dtype=torch.float32)
    with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
        matrix = torch.sparse_csr_tensor(row_starts, columns, zeros, shape, check_invariants=False)
    filled = row_lengths > 0
    runs = row_starts[:-1][filled].numpy(), row_lengths[filled].numpy()
    return Pattern(tokens, matrix, row_starts, columns, runs, widened)


def _ranges(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Many ranges end to end: which range each element is from, and the element."""
    owners = torch.repeat_interleave(lengths)
    shifts = starts - (lengths.cumsum(0) - lengths)
    return owners, torch.arange(len(owners)).add_(shifts.index_select(0, owners))
