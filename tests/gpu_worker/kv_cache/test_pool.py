import pytest
import torch

from gpu_worker.kv_cache.layout import BlockLayout
from gpu_worker.kv_cache.pool import KVPool
from gpu_worker.kv_cache.spec import KVCacheSpec, LatentCacheSpec, SharedCacheSpec, StateCacheSpec
from octavo_core.protocol.request import Sampling
from tests.support.backends import fastest_ops
from tests.support.checkpoints import greedy
from tests.support.driving import Driver, load, poison, random_prompts

CPU = torch.device("cpu")


def test_the_layers_of_a_group_do_not_overlap_whatever_their_shapes_and_types():
    specs = [
        KVCacheSpec(3, 6, torch.float16),
        KVCacheSpec(1, 80, torch.float32),
        KVCacheSpec(2, 10, torch.bfloat16),
    ]
    pool = KVPool(BlockLayout(specs, [0, 0, 0], 2), 5, fastest_ops(CPU), CPU)
    views = [view for cache in pool.caches for view in (cache.keys, cache.values)]
    for mark, view in enumerate(views):
        view.fill_(mark)
    assert [view.unique().tolist() for view in views] == [[mark] for mark in range(6)]
    assert all(cache.keys.stride(0) % cache.head_dim == 0 for cache in pool.caches)


def test_a_block_is_as_large_as_its_largest_group():
    specs = [KVCacheSpec(2, 16, torch.float32)] * 5
    assert BlockLayout(specs, [0, 1, 0, 1, 0], 4).block_bytes == 3 * 2 * 2 * 4 * 16 * 4


def test_a_shared_layer_has_its_sources_cache_and_a_latent_is_kept_once():
    specs = [LatentCacheSpec(24, 8, torch.float32), SharedCacheSpec(0)]
    layout = BlockLayout(specs, [0, 0], 4)
    own, shared = KVPool(layout, 3, fastest_ops(CPU), CPU).caches
    assert shared is own and layout.block_bytes == 4 * 32 * 4


KV, STATE = KVCacheSpec(1, 8, torch.float32), StateCacheSpec(1000)


@pytest.mark.parametrize("specs", [[STATE, KV, STATE], [STATE], [KV]], ids=["both", "state", "kv"])
def test_state_returns_from_scattered_blocks_on_a_stage_with_either_kind_of_layer(specs):
    layout = BlockLayout(specs, [0] * len(specs), 4, snapshot_blocks=9)
    pool = KVPool(layout, 20, fastest_ops(CPU), CPU, slots=3)
    states = [cache.memory for cache, spec in zip(pool.caches, specs, strict=True) if spec is STATE]
    before = [each.normal_().clone() for each in states]
    ids = torch.randperm(20, dtype=torch.int32)
    pool.blocks.fill_(7)
    pool.save_state(0, ids[:9])
    pool.restore_state(2, ids[:9])
    for now, old in zip(states, before, strict=True):
        assert torch.equal(now, old[[0, 1, 0]])
    assert (pool.blocks[ids[9:]] == 7).all()


def test_blocks_copied_into_another_pool_serve_a_prefix_hit(tiny_folder, tiny_reference):
    [prompt] = random_prompts([30])
    source, target = load(tiny_folder), load(tiny_folder)
    driver = Driver(source)
    driver.generate([prompt], Sampling(max_tokens=1))
    used = source.request_table.block_tables[0, 0, :7].long()
    poison(target.model_forward)
    target.model_forward.pool.blocks[used] = source.model_forward.pool.blocks[used]
    driver.engine = target
    [answer] = driver.generate([prompt], Sampling(max_tokens=6))
    assert answer.cached_tokens == 28
    assert answer.token_ids == greedy(tiny_reference, prompt, 6)
