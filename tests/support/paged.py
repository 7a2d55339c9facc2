"""Batches over a paged cache, laid out to expose a kernel that reads what it should not."""

import random

import torch

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.ops import SamplingMetadata
from gpu_worker.kv_cache.layout import BlockLayout
from gpu_worker.kv_cache.pool import KVPool
from gpu_worker.kv_cache.spec import KVCacheSpec

FAR_BLOCK = 2**31 - 1  # fills the tables past each context: following one is a wild read


def make_batch(
    decodes=(), prefills=(), *, block_size=16, blocks=None, spare_tokens=0, device="cpu"
):
    """Requests are (query tokens, context length) and get their blocks in a shuffled order.

    Context 0 is a padding request. `spare_tokens` follow the decoding ones and belong to no
    request. `blocks` are the ids to hand out; by default, from 1 up.
    """
    requests = [*decodes, *prefills]
    needs = [-(-context // block_size) for _, context in requests]
    free = list(blocks or range(1, sum(needs) + 1))
    random.Random(0).shuffle(free)
    tables, positions, slots, starts = [], [], [], [0]
    for (length, context), need in zip(requests, needs, strict=True):
        table = [free.pop() for _ in range(need)]
        tables.append(table + [FAR_BLOCK] * (max(needs) + 1 - need))
        own = range(context - length, context)
        positions += own if context else [0] * length
        slots += [
            table[p // block_size] * block_size + p % block_size if context else -1 for p in own
        ]
        starts.append(starts[-1] + length)

    def ints(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=device)

    return ForwardBatch(
        token_ids=ints([0] * (starts[-1] + spare_tokens)),
        positions=ints(positions + [0] * spare_tokens),
        slot_mapping=ints(slots + [-1] * spare_tokens, torch.int64),
        query_start_loc=ints(starts),
        seq_lens=ints([context for _, context in requests]),
        block_tables=ints(tables),
        num_decodes=len(decodes),
        decode_tokens=starts[len(decodes)] + spare_tokens,
        max_decode_len=max((length for length, _ in decodes), default=1),
        prefill_lens=tuple(length for length, _ in prefills),
        max_context=max(context for _, context in requests),
        prefill_contexts=tuple(context for _, context in prefills),
    )


def make_cache(ops, blocks, block_size, kv_heads, head_dim, dtype, device="cpu"):
    """The second of two layers in a pool of NaN, so that its blocks do not lie end to end."""
    layout = BlockLayout([KVCacheSpec(kv_heads, head_dim, dtype)] * 2, [0, 0], block_size)
    pool = KVPool(layout, blocks, ops, torch.device(device))
    for cache in pool.caches:
        poison_cache(cache)
    return pool.caches[1]


def poison_cache(cache):
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)


def contents(cache):
    """A copy: [2, blocks, kv_heads, block_size, head_dim]."""
    return torch.stack((cache.keys, cache.values))


def poisoned_cache(ops, batch, kv_heads, head_dim, dtype, block_size=16):
    """A cache with random keys and values in the batch's contexts, and NaN everywhere else."""
    blocks = int((batch.block_tables != FAR_BLOCK).sum()) + 2
    cache = make_cache(ops, blocks, block_size, kv_heads, head_dim, dtype, batch.seq_lens.device)
    fill_contexts(cache, batch)
    return cache


def fill_contexts(cache, batch):
    for table, context in zip(batch.block_tables, batch.seq_lens.tolist(), strict=True):
        seen = torch.arange(context, device=table.device)
        for stored in (cache.keys, cache.values):
            noise = torch.randn(context, cache.kv_heads, cache.head_dim).to(stored)
            stored[table[seen // cache.block_size], :, seen % cache.block_size] = noise


def make_metadata(rows, device="cpu", **fields):
    """Each field is one value for all rows, or a value for each."""
    defaults = {
        "temperatures": (1.0, torch.float32),
        "top_ks": (0, torch.int32),
        "top_ps": (1.0, torch.float32),
        "min_ps": (0.0, torch.float32),
        "seeds": (range(rows), torch.int64),
        "choices": (0, torch.int32),
        "positions": (0, torch.int32),
    }
    tensors = {
        name: torch.tensor(fields.pop(name, default), dtype=dtype, device=device)
        .expand(rows)
        .clone()
        for name, (default, dtype) in defaults.items()
    }
    return SamplingMetadata(**tensors, **fields)


def poison_pool(pool):
    """Every byte of its blocks and slots becomes 0xFF, which is NaN in each type of float."""
    with torch.inference_mode():
        pool._memory.fill_(0xFF)
        pool.slots.fill_(0xFF)
