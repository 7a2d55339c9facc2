import pytest
import torch
import torch.nn.functional as F

from gpu_worker.kernels import reference
from gpu_worker.kernels.ops import AttentionSpec
from gpu_worker.kernels.pytorch import decode, prefill
from gpu_worker.kernels.pytorch.ops import TorchOps
from tests.support.paged import FAR_BLOCK, make_batch, make_cache, poisoned_cache

BATCHES = {
    "one_token": {"decodes": [(1, 1)]},
    "one_request": {"decodes": [(1, 45)]},
    "one_long_context": {"decodes": [(1, 433)]},
    "many_decodes": {"decodes": [(1, n) for n in (1, 15, 16, 17, 64, 65, 130)]},
    "ragged_drafts": {"decodes": [(4, 18), (1, 7), (9, 70), (2, 2)]},
    "whole_prompt": {"prefills": [(150, 150)]},
    "later_chunks": {"prefills": [(5, 140), (1, 64), (33, 97), (16, 16)]},
    "mixed": {"decodes": [(1, 40), (3, 33)], "prefills": [(20, 90), (7, 7)]},
    "only_padding": {"decodes": [(1, 0)]},
    "graph_padding": {"decodes": [(1, 20), (1, 0), (1, 0)]},
    "graph_padding_with_drafts": {"decodes": [(2, 20), (1, 0), (0, 0)], "spare_tokens": 3},
}


def check(backend, layout, dtype=torch.float32, heads=(6, 2), dim=64, block_size=16, **options):
    batch = make_batch(**layout, block_size=block_size, device=backend.device)
    cache = poisoned_cache(backend.ops, batch, heads[1], dim, dtype, block_size)
    queries = backend.random(len(batch.slot_mapping), heads[0], dim, dtype=dtype)
    spec = AttentionSpec(**{"scale": dim**-0.5} | options)
    expected = reference.attention(queries, cache, batch, spec)
    for out in [ops.attention(queries, cache, batch, spec) for ops in backend.attention_variants()]:
        assert out.is_contiguous()
        backend.assert_close(out, expected)


@pytest.mark.parametrize("layout", BATCHES)
def test_matches_the_reference_over_shuffled_blocks_in_a_pool_of_nan(backend, dtype, layout):
    check(backend, BATCHES[layout], dtype)


@pytest.mark.parametrize("heads", [(1, 1), (9, 3), (15, 5), (4, 4), (7, 1), (20, 1)], ids=str)
def test_any_grouping_of_heads(backend, heads):
    check(backend, {"decodes": [(2, 35)], "prefills": [(9, 20)]}, heads=heads, dim=16)


@pytest.mark.parametrize("dim", [8, 80, 96, 128, 256, 512])
def test_any_head_size(backend, dtype, dim):
    check(backend, {"decodes": [(1, 70)], "prefills": [(20, 90)]}, dtype, heads=(2, 1), dim=dim)


@pytest.mark.parametrize("block_size", [1, 4, 256])
def test_any_block_size(backend, block_size):
    check(backend, BATCHES["mixed"], block_size=block_size)


@pytest.mark.parametrize("window", [1, 40, 1000])
@pytest.mark.parametrize("layout", ["ragged_drafts", "one_long_context", "later_chunks"])
def test_a_sliding_window_matches_the_reference(backend, layout, window):
    check(backend, BATCHES[layout], heads=(2, 1), window=window)


def test_blocks_behind_the_window_are_never_read(backend):
    batch = make_batch([(1, 70), (3, 50)], [(20, 90)], device=backend.device)
    cache = poisoned_cache(backend.ops, batch, 2, 16, torch.float32)
    queries, spec = backend.random(24, 4, 16), AttentionSpec(0.25, window=22)
    expected = reference.attention(queries, cache, batch, spec)
    for table, freed in zip(batch.block_tables, (3, 1, 3), strict=True):
        table[:freed] = FAR_BLOCK
    backend.assert_close(backend.ops.attention(queries, cache, batch, spec), expected)


def test_softcap_with_a_window_and_another_scale(backend, dtype):
    check(backend, BATCHES["mixed"], dtype, scale=0.3, softcap=2.0, window=24)


@pytest.mark.parametrize("window", [None, 24])
@pytest.mark.parametrize("layout", ["one_long_context", "mixed", "graph_padding_with_drafts"])
def test_each_heads_sink_counts_once_however_its_keys_are_split(backend, layout, window):
    sinks = torch.tensor([4, -torch.inf, 0, 200, -200, 6], device=backend.device)
    check(backend, BATCHES[layout], dim=16, window=window, sinks=sinks)


def test_a_sink_as_strong_as_the_only_key_halves_its_value(backend, dtype):
    batch = make_batch([(1, 1)], [(1, 1)], device=backend.device)
    cache = poisoned_cache(backend.ops, batch, 1, 16, dtype)
    queries = torch.zeros(2, 1, 16, dtype=dtype, device=backend.device)
    spec = AttentionSpec(1.0, softcap=5.0, sinks=torch.zeros(1, device=backend.device))
    values = cache.values[batch.block_tables[:, 0], :, 0]
    backend.assert_close(backend.ops.attention(queries, cache, batch, spec), values / 2)


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_far_from_zero_neither_overflow_nor_vanish(backend, sign):
    batch = make_batch([(1, 70)], [(3, 40)], device=backend.device)
    cache = poisoned_cache(backend.ops, batch, 1, 16, torch.float32)
    cache.keys.mul_(0).add_(8)
    queries = torch.full((4, 2, 16), sign * 8.0, device=backend.device)
    out = backend.ops.attention(queries, cache, batch, AttentionSpec(1.0))
    backend.assert_close(out, reference.attention(queries, cache, batch, AttentionSpec(1.0)))


def test_queries_may_be_a_transposed_view(backend):
    batch = make_batch([(1, 9)], [(6, 6)], device=backend.device)
    cache = poisoned_cache(backend.ops, batch, 2, 16, torch.float32)
    queries = backend.random(4, 7, 16).transpose(0, 1)
    out = backend.ops.attention(queries, cache, batch, AttentionSpec(0.25))
    backend.assert_close(out, reference.attention(queries, cache, batch, AttentionSpec(0.25)))


def test_layers_with_different_windows_and_heads_share_a_batch(backend):
    batch = make_batch([(1, 30)], [(6, 20)], device=backend.device)
    for kv_heads, window in [(2, None), (2, 4), (1, 4), (2, None)]:
        cache = poisoned_cache(backend.ops, batch, kv_heads, 16, torch.float32)
        queries = backend.random(7, 4, 16)
        out = backend.ops.attention(queries, cache, batch, AttentionSpec(0.25, window))
        backend.assert_close(
            out, reference.attention(queries, cache, batch, AttentionSpec(0.25, window))
        )


def test_one_requests_nan_reaches_no_other(backend):
    batch = make_batch([(1, 9), (1, 20)], [(6, 6), (5, 8)], device=backend.device)
    cache = poisoned_cache(backend.ops, batch, 1, 16, torch.float32)
    cache.keys[batch.block_tables[[0, 2], 0]] = cache.values[batch.block_tables[[0, 2], 0]] = (
        torch.nan
    )
    out = backend.ops.attention(backend.random(13, 2, 16), cache, batch, AttentionSpec(0.25))
    assert out.isfinite().flatten(1).all(1).tolist() == [False, True] + [False] * 6 + [True] * 5


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
@pytest.mark.parametrize("layout", ["ragged_drafts", "many_decodes", "later_chunks"])
@pytest.mark.parametrize("window", [None, 9])
def test_cpu_gives_the_same_in_small_pieces(backend, monkeypatch, layout, window):
    monkeypatch.setattr(decode, "MAX_ENTRIES", 100)
    monkeypatch.setattr(prefill, "MAX_SCORES", 2000)
    check(backend, BATCHES[layout], window=window)


def test_cpu_does_not_pad_short_requests_to_a_long_one():
    batch = make_batch([(1, 8000)] + [(1, 4)] * 200)
    cache = poisoned_cache(TorchOps(), batch, 1, 64, torch.float32)
    queries = torch.randn(201, 2, 64)
    with torch.profiler.profile(profile_memory=True) as profile:
        TorchOps().attention(queries, cache, batch, AttentionSpec(0.125))
    allocated = sum(max(0, event.self_cpu_memory_usage) for event in profile.events())
    assert 0 < allocated < 2 * cache.keys.nbytes  # padded, the keys alone would be 60 times that


def test_the_reference_agrees_with_pytorchs_own_attention():
    batch = make_batch(prefills=[(12, 12)], block_size=4)
    cache = make_cache(TorchOps(), 5, 4, 2, 16, torch.float32)
    queries, keys, values = torch.randn(12, 6, 16), torch.randn(12, 2, 16), torch.randn(12, 2, 16)
    reference.store(keys, values, cache, batch)
    by_head = [each.transpose(0, 1) for each in (queries, keys, values)]
    expected = F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
    out = reference.attention(queries, cache, batch, AttentionSpec(0.25))
    torch.testing.assert_close(out, expected.transpose(0, 1))
