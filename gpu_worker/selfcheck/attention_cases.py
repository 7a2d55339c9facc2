"""Cases for rope, the KV write and attention, over shuffled blocks in a pool of NaN."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from gpu_worker.kernels import reference
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.ops import AttentionSpec, HeadNorm, KVCache, Ops
from gpu_worker.kv_cache.pool import BlockLayout, KVPool
from gpu_worker.kv_cache.spec import KVCacheSpec
from gpu_worker.selfcheck.case import Case, Inputs

Requests = Sequence[tuple[int, int]]  # the tokens in the batch, and the length of the context
LONGEST_WINDOW = 8192  # that a case slides; the twin would take too long over a longer one
TWIN_TOKENS = 512  # of a chunk at a time, since the twin holds all their scores


def attention_cases(ops: Ops, inputs: Inputs) -> Iterator[Case]:
    yield from _cases_of_one_shape(ops, inputs)
    for other in with_other_heads(inputs):
        for case in _cases_of_one_shape(ops, other):
            yield replace(case, name=f"{case.name}, {other.shapes.heads} x {other.shapes.head_dim}")


def with_other_heads(inputs: Inputs) -> Iterator[Inputs]:
    """For each further shape of attention that some layers have."""
    for heads, kv_heads, head_dim in inputs.shapes.other_heads:
        shapes = replace(inputs.shapes, heads=heads, kv_heads=kv_heads, head_dim=head_dim)
        yield Inputs(shapes, inputs.device, inputs.thorough)


def _cases_of_one_shape(ops: Ops, inputs: Inputs) -> Iterator[Case]:
    yield from _write_cases(ops, inputs)
    # The device's own loops are what a test elsewhere cannot vouch for, so a GPU's go round often.
    on_gpu = inputs.device.type == "cuda"
    many, chunk = (72, 700) if on_gpu else (9, 150)
    for spec in inputs.shapes.attention:
        slid = min(spec.window or 0, LONGEST_WINDOW) + 300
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
        for name, (decodes, chunks) in batches.items():
            window = f", window {spec.window}" if spec.window else ""
            yield attention_case(ops, inputs, name + window, spec, decodes, chunks)


def attention_case(
    ops: Ops, inputs: Inputs, name: str, spec: AttentionSpec, decodes: Requests, chunks: Requests
) -> Case:
    shapes, requests = inputs.shapes, [*decodes, *chunks]
    batch, cache = _paged(ops, inputs, decodes, chunks)
    everything = _batch([], [(n, n) for _, n in requests], batch.block_tables, shapes.block_size)
    stored = inputs.normal(2, len(everything.positions), shapes.kv_heads, shapes.head_dim)
    reference.store(stored[0], stored[1], cache, everything)
    # Scores spread over a few units, so that a key which is left out changes the result.
    spread = 2 / (spec.scale * shapes.head_dim**0.5)
    queries = inputs.normal(len(batch.positions), shapes.heads, shapes.head_dim, std=spread)
    seen = sum(n * min(length - n // 2, spec.window or length) for n, length in requests)
    per_key = 2 * shapes.head_dim
    return Case(
        name,
        partial(ops.attention, queries, cache, batch, spec),
        reference.attention(queries, cache, _in_pieces(batch, requests, shapes.block_size), spec),
        bytes_read=0 if chunks else seen * per_key * shapes.kv_heads * shapes.dtype.itemsize,
        operations=2 * seen * per_key * shapes.heads,
    )


def _in_pieces(batch: ForwardBatch, requests: Requests, size: int) -> ForwardBatch:
    """The same tokens, with each long chunk as several requests that share its blocks."""
    owners, pieces = [], []
    for request, (count, length) in enumerate(requests):
        for first in range(length - count, length, TWIN_TOKENS):
            end = min(first + TWIN_TOKENS, length)
            owners.append(request)
            pieces.append((end - first, end))
    return _batch([], pieces, batch.block_tables[owners], size)


def _write_cases(ops: Ops, inputs: Inputs) -> Iterator[Case]:
    shapes, dim = inputs.shapes, inputs.shapes.head_dim
    batch, cache = _paged(ops, inputs, [(1, 40)], [(21, 30)])
    twin = KVCache(cache.keys.clone(), cache.values.clone())

    def contents(of: KVCache, *more: Tensor) -> Tensor:
        """A row for each head of each slot, and zeros where none was written."""
        rows = [each.reshape(-1, dim) for each in (of.keys, of.values)]
        return torch.cat(
            [*(each.nan_to_num() for each in rows), *(m.reshape(-1, dim) for m in more)]
        )

    if not shapes.hidden_size:  # transformers' code applies rope itself
        keys, values = inputs.normal(2, 22, shapes.kv_heads, dim)

        def store() -> Tensor:
            ops.store(keys, values, cache, batch)
            return contents(cache)

        reference.store(keys, values, twin, batch)
        yield Case("the KV write", store, contents(twin))
        return
    qkv = inputs.normal(22, (shapes.heads + 2 * shapes.kv_heads) * dim)
    angles = inputs.normal(40, dim // 2, std=3, dtype=torch.float32)
    cos_sin = torch.cat((angles.cos(), angles.sin()), dim=1)
    norm = HeadNorm(inputs.normal(dim), inputs.normal(dim), 1e-6) if shapes.qk_norm else None
    yield Case(
        "rope and the KV write",
        lambda: contents(cache, ops.rope_and_store(qkv.clone(), cos_sin, cache, batch, norm)),
        contents(twin, reference.rope_and_store(qkv, cos_sin, twin, batch, norm)),
    )


def _paged(
    ops: Ops, inputs: Inputs, decodes: Requests, chunks: Requests
) -> tuple[ForwardBatch, KVCache]:
    """A batch with shuffled blocks, and a cache of NaN that shares them with another layer."""
    shapes, size = inputs.shapes, inputs.shapes.block_size
    needs = [-(-length // size) for _, length in (*decodes, *chunks)]
    block_ids = torch.split(1 + inputs.shuffled(sum(needs)).int(), needs)
    tables = torch.nn.utils.rnn.pad_sequence(list(block_ids), batch_first=True)  # with block 0
    layer = KVCacheSpec(shapes.kv_heads, shapes.head_dim, shapes.dtype)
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
