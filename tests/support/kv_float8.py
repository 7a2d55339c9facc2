"""Float8 caches for kernel tests, and checks of them that rest on PyTorch's own conversions."""

import torch

from gpu_worker.kernels import reference
from gpu_worker.kernels.ops import AttentionSpec, KVCache
from gpu_worker.kv_cache.layout import BlockLayout
from gpu_worker.kv_cache.pool import KVPool
from gpu_worker.kv_cache.spec import KVCacheSpec, LatentCacheSpec
from tests.support.paged import FAR_BLOCK, fill_contexts, make_batch, poison_pool

FLOAT8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def float8_cache(ops, batch, kv_heads, dim, kv_dtype, block_size=16, scales=None, rope_dim=0):
    """The second of two layers in a pool of NaN. With a `rope_dim` it is latent."""
    keys = tuple(0.7 + head / 5 for head in range(kv_heads))
    if rope_dim:
        spec = LatentCacheSpec(dim, rope_dim, kv_dtype, scales=(keys, keys))
    else:
        scales = scales or (keys, tuple(0.6 * each for each in keys))
        spec = KVCacheSpec(kv_heads, dim, kv_dtype, scales=scales)
    blocks = int((batch.block_tables != FAR_BLOCK).sum()) + 2
    pool = KVPool(BlockLayout([spec] * 2, [0, 0], block_size), blocks, ops, batch.seq_lens.device)
    poison_pool(pool)
    return pool.caches[1]


def filled(cache, batch):
    """Gives it random keys and values. Returns what they stand for, in a float32 cache."""
    whole = KVCache(cache.keys, cache.keys) if cache.values.shape != cache.keys.shape else cache
    fill_contexts(whole, batch)
    keys, values = cache.scales[:, :, None, None]
    return KVCache(cache.keys.float() * keys, cache.values.float() * values)


def attention_and_expected(ops, batch, heads, dim, dtype, kv_dtype, spec, block_size=16):
    cache = float8_cache(ops, batch, heads[1], dim, kv_dtype, block_size)
    widened = filled(cache, batch)
    queries = torch.randn(len(batch.positions), heads[0], dim).to(cache.keys.device, dtype)
    return (queries, cache, batch, spec), reference.attention(queries, widened, batch, spec)


def latent_and_expected(ops, batch, heads, dims, dtype, kv_dtype, block_size=16):
    cache = float8_cache(ops, batch, 1, dims[0], kv_dtype, block_size, rope_dim=dims[1])
    widened, scale = filled(cache, batch), 2 * sum(dims) ** -0.5
    both = [torch.randn(len(batch.positions), heads, n).to(cache.keys.device, dtype) for n in dims]
    return (*both, cache, batch, scale), reference.latent_attention(*both, widened, batch, scale)


def assert_rounds_as_pytorch(ops, kv_dtype, device="cpu"):
    """Every value, every tie, their neighbours in float32, and all that lies out of range."""
    largest, scales = torch.finfo(kv_dtype).max, (1.0, 0.37)
    sizes = torch.arange(128, dtype=torch.uint8).view(kv_dtype).float()
    ties = (sizes[1:] + sizes[:-1]) / 2
    extremes = torch.tensor([1e-40, 1e-20, largest * 1.04, largest * 1.2, 3e38, torch.inf])
    points = torch.cat((sizes, ties, extremes))
    points = torch.cat([points, *(points.nextafter(points * side) for side in (0, 2))])
    points = torch.cat((points, -points))
    x = torch.nn.functional.pad(points, (0, -len(points) % 250)).view(-1, 1, 250)
    batch = make_batch([], [(len(x), len(x))], device=device)
    cache = float8_cache(ops, batch, 1, 250, kv_dtype, scales=(scales[:1], scales[1:]))
    ops.store(*((x * scale).to(device) for scale in scales), cache, batch)
    blocks, offsets = batch.slot_mapping // 16, batch.slot_mapping % 16
    for stored, scale in zip((cache.keys, cache.values), scales, strict=True):
        actual, numbers = stored[blocks, :, offsets].cpu(), ~x.isnan()
        expected = (x * scale / torch.tensor([scale])).clamp(-largest, largest).to(kv_dtype)
        assert torch.equal(actual.float().isnan(), ~numbers)
        assert torch.equal(actual.view(torch.uint8)[numbers], expected.view(torch.uint8)[numbers])


def assert_reads_every_byte(ops, kv_dtype, dtype, device="cpu", heads=1):
    """A token that sees one key gets its value."""
    batch = make_batch([(1, 1)], device=device)
    cache = float8_cache(ops, batch, 1, 256, kv_dtype, scales=((1.0,), (0.5,)))
    every = torch.arange(256).to(device, torch.uint8).view(kv_dtype)
    cache.keys[1, 0, 0], cache.values[1, 0, 0] = 0, every
    queries = torch.ones(1, heads, 256, dtype=dtype, device=device)
    out = ops.attention(queries, cache, batch, AttentionSpec(1.0))
    expected = (every.float() / 2).to(dtype).expand_as(out)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
