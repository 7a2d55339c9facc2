"""Latent caches for kernel tests, laid out as those of `paged.py` are."""

import torch

from gpu_worker.kv_cache.layout import BlockLayout
from gpu_worker.kv_cache.pool import KVPool
from gpu_worker.kv_cache.spec import LatentCacheSpec
from tests.support.paged import FAR_BLOCK, poison_cache


def make_latent_cache(ops, blocks, block_size, latent_dim, rope_dim, dtype, device="cpu"):
    """The second of two layers in a pool of NaN."""
    layout = BlockLayout([LatentCacheSpec(latent_dim, rope_dim, dtype)] * 2, [0, 0], block_size)
    pool = KVPool(layout, blocks, ops, torch.device(device))
    for cache in pool.caches:
        poison_cache(cache)
    return pool.caches[1]


def latent_inputs(ops, batch, heads, latent_dim, rope_dim, dtype, block_size=16):
    """The arguments of `Ops.latent_attention`. Only the batch's contexts hold numbers."""
    device, width = batch.seq_lens.device, latent_dim + rope_dim
    blocks = int((batch.block_tables != FAR_BLOCK).sum()) + 2
    cache = make_latent_cache(ops, blocks, block_size, latent_dim, rope_dim, dtype, device)
    for table, context in zip(batch.block_tables, batch.seq_lens.tolist(), strict=True):
        seen = torch.arange(context, device=device)
        noise = torch.randn(context, width).to(cache.keys)
        cache.keys[table[seen // block_size], 0, seen % block_size] = noise
    absorbed, turned = (
        torch.randn(len(batch.positions), heads, dim).to(cache.keys)
        for dim in (latent_dim, rope_dim)
    )
    return absorbed, turned, cache, batch, 2 * width**-0.5
