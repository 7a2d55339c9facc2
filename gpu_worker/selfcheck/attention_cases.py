"""Cases for rope, the KV write and attention, over shuffled blocks in a pool of NaN."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from gpu_worker.checkpoint.config import HeadShape
from gpu_worker.kernels import reference
from gpu_worker.kernels.forward_batch import ForwardBatch, ImageTokens, Piece
from gpu_worker.kernels.ops import HeadNorm, KVCache, Ops
from gpu_worker.kv_cache.layout import BlockLayout
from gpu_worker.kv_cache.pool import KVPool
from gpu_worker.kv_cache.spec import KVCacheSpec, PagedCacheSpec
from gpu_worker.selfcheck.case import Case, Inputs, Result
from gpu_worker.selfcheck.shapes import AttentionShape, RopeShape
from gpu_worker.selfcheck.stored import case_scales, contents, unrounded_copy

Requests = Sequence[tuple[int, int]]  # the tokens in the batch, and the length of the context
MAX_WINDOW = 8192  # that a case slides; the reference would be too slow over a longer one
PIECE_TOKENS = 512  # of a chunk at a time, since the reference holds all their scores


def attention_cases(ops: Ops, inputs: Inputs) -> Iterator[Case]:
    for rope in inputs.shapes.of(RopeShape):
        yield _rope_case(ops, inputs, rope)
    if not inputs.shapes.hidden_size:  # transformers' code applies rope itself
        for heads in dict.fromkeys(shape.heads for shape in inputs.shapes.of(AttentionShape)):
            yield _store_case(ops, inputs, heads)
    # The device's own loops are what a test elsewhere cannot vouch for, so a GPU's go round often.
    on_gpu = inputs.device.type == "cuda"
    many, chunk = (72, 700) if on_gpu else (9, 150)
    for shape in inputs.shapes.of(AttentionShape):
        slid = min(shape.spec.window or 0, MAX_WINDOW) + 300
        batches: dict[str, tuple[Requests, Requests]] = {
            "one long context": ([(1, max(slid, 4200 if on_gpu else 1100))], []),
            f"{many} decoding": ([(1, 1 + 300 * i // many) for i in range(many)], []),
            "drafts and chunks": ([(4, 18), (1, 65)], [(chunk, chunk + 130), (5, 5), (20, slid)]),
        }
        if on_gpu:
            batches["a long context among short"] = ([(1, 90), (1, 16_000), (1, 7), (3, 200)], [])
        if inputs.thorough:
            batches["64 decoding at 1,024"] = ([(1, 1024)] * 64, [])
            batches["a prompt of 2,048"] = ([], [(2048, 2048)])
        window = f", window {shape.spec.window}" if shape.spec.window else ""
        sizes = f"{window}, {shape.heads.heads} x {shape.heads.head_dim}"
        for name, (decodes, chunks) in batches.items():
            yield attention_case(ops, inputs, name + sizes, shape, decodes, chunks)
        if cap := shape.spec.softcap:  # which leaves the scores of those cases almost as they are
            name = f"scores near the cap{sizes}"
            yield attention_case(ops, inputs, name, shape, [(1, 65)] * 4, [(20, 40)], cap / 4)
        if shape.two_way:
            yield _two_way_case(ops, inputs, f"two-way attention{sizes}", shape, slid)


def attention_case(
    ops: Ops,
    inputs: Inputs,
    name: str,
    shape: AttentionShape,
    decodes: Requests,
    chunks: Requests,
    spread: float = 2.0,
) -> Case:
    """Scores `spread` over a few units, so that a key which is left out changes the result."""
    shapes, requests, spec = inputs.shapes, [*decodes, *chunks], shape.spec
    heads, kv_heads, dim = shape.heads
    if shape.sinks:  # from next to nothing to most of a long context's softmax
        spec = replace(spec, sinks=inputs.normal(heads, std=3, dtype=torch.float32) + 4)
    batch, cache = _filled(ops, inputs, shape.heads, decodes, chunks)
    queries = inputs.normal(len(batch.positions), heads, dim, std=spread / (spec.scale * dim**0.5))
    seen = sum(n * min(length - n // 2, spec.window or length) for n, length in requests)
    per_key = 2 * dim
    return Case(
        name,
        partial(ops.attention, queries, cache, batch, spec),
        reference.attention(queries, cache, in_pieces(batch, requests, shapes.block_size), spec),
        bytes_read=0 if chunks else seen * per_key * kv_heads * shapes.cache_dtype.itemsize,
        operations=2 * seen * per_key * heads,
    )


def _two_way_case(ops: Ops, inputs: Inputs, name: str, shape: AttentionShape, context: int) -> Case:
    """One piece opens a prompt, and another lies deep in a long one."""
    batch, cache = _filled(ops, inputs, shape.heads, [(1, 9)], [(30, 30), (50, context)])
    heads, _, dim = shape.heads
    queries = inputs.normal(81, heads, dim, std=2 / (shape.spec.scale * dim**0.5))
    pieces = Piece(1, 1, 0, 25), Piece(2, 36, context - 45, 40)
    batch = replace(batch, images=ImageTokens(batch.token_ids[:0], queries[:0], pieces))

    def run(attend: Callable[..., None]) -> Result:
        attend(queries, cache, replace(batch), shape.spec, out := queries.clone())
        return out

    return Case(name, partial(run, ops.attend_two_way), run(reference.attend_two_way))


def _filled(
    ops: Ops, inputs: Inputs, heads: HeadShape, decodes: Requests, chunks: Requests
) -> tuple[ForwardBatch, KVCache]:
    batch, cache = _paged(ops, inputs, heads, decodes, chunks)
    everything = whole_contexts(batch, [*decodes, *chunks], inputs.shapes.block_size)
    stored = inputs.normal(2, len(everything.positions), heads.kv_heads, heads.head_dim)
    reference.store(stored[0], stored[1], cache, everything)
    return batch, cache


def whole_contexts(batch: ForwardBatch, requests: Requests, size: int) -> ForwardBatch:
    """Every token of the requests' contexts, for filling the cache."""
    return _batch([], [(n, n) for _, n in requests], batch.block_tables, size)


def in_pieces(batch: ForwardBatch, requests: Requests, size: int) -> ForwardBatch:
    """The same tokens, with each long chunk as several requests that share its blocks."""
    owners, pieces = [], []
    for request, (count, length) in enumerate(requests):
        for first in range(length - count, length, PIECE_TOKENS):
            end = min(first + PIECE_TOKENS, length)
            owners.append(request)
            pieces.append((end - first, end))
    return _batch([], pieces, batch.block_tables[owners], size)


def _store_case(ops: Ops, inputs: Inputs, heads: HeadShape) -> Case:
    batch, cache = _paged(ops, inputs, heads, [(1, 40)], [(21, 30)])
    exact = unrounded_copy(cache, inputs.shapes.dtype)
    keys, values = inputs.normal(2, 22, heads.kv_heads, heads.head_dim)

    def store() -> Result:
        ops.store(keys, values, cache, batch)
        return contents(cache, exact)

    reference.store(keys, values, exact, batch)
    return Case(f"the KV write, {heads.kv_heads} x {heads.head_dim}", store, contents(exact, exact))


def _rope_case(ops: Ops, inputs: Inputs, shape: RopeShape) -> Case:
    heads, kv_heads, dim = shape.heads
    batch, cache = _paged(ops, inputs, shape.heads, [(1, 40)], [(21, 30)])
    exact = unrounded_copy(cache, inputs.shapes.dtype)
    # Far from a mean square of 1, so that a norm which is left out shows.
    projected = inputs.normal(22, shape.stride, std=3)
    width = (heads + (len(shape.parts) - 1) * kv_heads) * dim
    angles = inputs.normal(40, shape.turned // 2, std=3, dtype=torch.float32)
    cos_sin = torch.cat((angles.cos(), angles.sin()), dim=1)
    scales = inputs.normal(40, dtype=torch.float32) + 5 if shape.query_scales else None
    options = (batch, _head_norm(inputs, shape, len(projected)), shape.parts, scales, shape.spread)

    def run() -> Result:
        queries = ops.rope_and_store(projected.clone()[:, :width], cos_sin, cache, *options)
        return queries.flatten(0, 1), *contents(cache, exact)

    expected = reference.rope_and_store(projected[:, :width], cos_sin, exact, *options)
    name = "rope" if shape.parts == "q" else "rope and the KV write"
    return Case(f"{name}, {heads} x {dim}", run, (expected.flatten(0, 1), *contents(exact, exact)))


def _head_norm(inputs: Inputs, shape: RopeShape, tokens: int) -> HeadNorm | None:
    if shape.norm is None:
        return None
    heads, kv_heads, dim = shape.heads
    widths, mean_squares = (dim, dim), None
    if shape.norm == "projection":
        widths = (heads * dim, kv_heads * dim)
        mean_squares = inputs.normal(tokens, 2, dtype=torch.float32).abs() + 1
    key_weight = None if shape.parts == "q" else inputs.norm_weight(widths[1])
    return HeadNorm(inputs.norm_weight(widths[0]), key_weight, 1e-6, shape.value_norm, mean_squares)


def _paged(
    ops: Ops, inputs: Inputs, heads: HeadShape, decodes: Requests, chunks: Requests
) -> tuple[ForwardBatch, KVCache]:
    scales = case_scales(inputs.shapes, heads.kv_heads)
    layer = KVCacheSpec(heads.kv_heads, heads.head_dim, inputs.shapes.cache_dtype, scales=scales)
    return paged(ops, inputs, layer, decodes, chunks)


def paged(
    ops: Ops, inputs: Inputs, layer: PagedCacheSpec, decodes: Requests, chunks: Requests
) -> tuple[ForwardBatch, KVCache]:
    """A batch with shuffled blocks, and a cache of NaN that shares them with another layer."""
    size = inputs.shapes.block_size
    needs = [-(-length // size) for _, length in (*decodes, *chunks)]
    block_ids = torch.split(1 + inputs.shuffled(sum(needs)).int(), needs)
    tables = torch.nn.utils.rnn.pad_sequence(list(block_ids), batch_first=True)  # with block 0
    pool = KVPool(BlockLayout([layer] * 2, [0, 0], size), 1 + sum(needs), ops, inputs.device)
    for cache in pool.caches:
        cache.keys.fill_(torch.nan)
        cache.values.fill_(torch.nan)
    return _batch(decodes, chunks, tables, size), pool.caches[1]


def _batch(decodes: Requests, chunks: Requests, tables: Tensor, size: int) -> ForwardBatch:
    requests = [*decodes, *chunks]
    lengths = tables.new_tensor([length for _, length in requests])
    starts = tables.new_tensor([0, *accumulate(count for count, _ in requests)])
    # Made on the host, so that no size depends on a value that the device computes.
    owners = torch.repeat_interleave(torch.tensor([n for n, _ in requests])).to(tables.device)
    tokens = torch.arange(len(owners), dtype=torch.int32, device=tables.device)
    positions = tokens + (lengths - starts[1:])[owners]
    return ForwardBatch(
        token_ids=torch.zeros_like(tokens),
        positions=positions,
        slot_mapping=tables[owners, positions // size].long() * size + positions % size,
        query_start_loc=starts,
        seq_lens=lengths,
        block_tables=tables,
        num_decodes=len(decodes),
        decode_tokens=sum(count for count, _ in decodes),
        max_decode_len=max((count for count, _ in decodes), default=1),
        prefill_lens=tuple(count for count, _ in chunks),
        max_context=max(length for _, length in requests),
        prefill_contexts=tuple(length for _, length in chunks),
    )
