"""Each backend's latent attention against the reference, in a pool of NaN with shuffled blocks."""

import pytest
import torch

from gpu_worker.kernels import reference
from gpu_worker.kernels.ops import KVCache, LatentRope
from gpu_worker.kernels.pytorch import latent
from tests.support.latents import latent_inputs, make_latent_cache
from tests.support.paged import make_batch

BATCHES = {
    "decoding_and_padding": {"decodes": [(1, 1), (1, 150), (1, 0), (1, 33)], "spare_tokens": 2},
    "drafts_and_chunks": {"decodes": [(3, 130), (1, 9)], "prefills": [(7, 135), (5, 5)]},
}


@pytest.mark.parametrize("layout", BATCHES)
def test_attention_matches_the_reference(backend, dtype, layout):
    batch = make_batch(**BATCHES[layout], device=backend.device)
    inputs = latent_inputs(backend.ops, batch, 6, 24, 6, dtype)
    for ops in backend.attention_variants():
        backend.assert_close(ops.latent_attention(*inputs), reference.latent_attention(*inputs))


@pytest.mark.parametrize(
    ("heads", "latent_dim", "rope_dim", "block_size"), [(48, 512, 64, 16), (37, 21, 4, 4)]
)
def test_more_heads_than_a_tile_holds(backend, heads, latent_dim, rope_dim, block_size):
    batch = make_batch([(2, 70)], [(2, 20)], block_size=block_size, device=backend.device)
    sizes = heads, latent_dim, rope_dim, torch.float16
    inputs = latent_inputs(backend.ops, batch, *sizes, block_size)
    backend.assert_close(backend.ops.latent_attention(*inputs), reference.latent_attention(*inputs))


def test_pytorch_takes_a_long_chunk_in_pieces(monkeypatch):
    monkeypatch.setattr(latent, "MAX_SCORES", 3 * 4 * 40)
    inputs = latent_inputs(None, make_batch(prefills=[(10, 40)]), 4, 16, 8, torch.float32)
    torch.testing.assert_close(
        latent.latent_attention(*inputs), reference.latent_attention(*inputs)
    )


@pytest.mark.parametrize("interleaved", [True, False])
def test_rope_and_the_write_match_the_reference(backend, dtype, interleaved):
    batch = make_batch([(1, 20), (1, 0)], [(3, 18)], device=backend.device)
    cache = make_latent_cache(backend.ops, 6, 16, 20, 6, dtype, backend.device)
    rows = cache.keys.clone()
    twin = KVCache(rows, rows[..., :20])
    queries = backend.random(5, 17, 16, dtype=dtype)[..., 10:]
    compressed = backend.random(5, 33, dtype=dtype)[:, 7:]
    rope = LatentRope(backend.random(20, dtype=dtype), 1e-2, backend.random(20, 6), interleaved)
    expected = reference.latent_rope_and_store(queries, compressed, rope, twin, batch)
    actual = backend.ops.latent_rope_and_store(queries, compressed, rope, cache, batch)
    backend.assert_close(actual, expected)
    assert torch.equal(cache.keys.isnan(), rows.isnan())
    backend.assert_close(cache.keys.nan_to_num(), rows.nan_to_num())


@pytest.mark.parametrize("tokens", [1, 19])
def test_each_head_has_its_own_matrix(backend, dtype, tokens):
    weight = backend.random(3, 10, 37, dtype=dtype, scale=0.3).mT
    x = backend.random(tokens, 3, 16, dtype=dtype)[..., :10]
    product = backend.ops.prepare_head_linear(weight)(x)
    assert product.is_contiguous()
    backend.assert_close(product, reference.head_linear(x, weight))
