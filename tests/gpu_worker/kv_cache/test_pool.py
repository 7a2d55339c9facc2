import torch

from gpu_worker.kv_cache.pool import BlockLayout, KVPool
from gpu_worker.kv_cache.spec import KVCacheSpec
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


def test_blocks_copied_into_another_pool_serve_a_prefix_hit(tiny_folder, tiny_reference):
    [prompt] = random_prompts([30])
    source, target = load(tiny_folder), load(tiny_folder)
    driver = Driver(source)
    driver.generate([prompt], Sampling(max_tokens=1))
    used = source.request_table.block_tables[0, 0, :7].long()
    poison(target.model_forward)
    target.model_forward.pool.write_blocks(used, source.model_forward.pool.read_blocks(used))
    driver.engine = target
    [answer] = driver.generate([prompt], Sampling(max_tokens=6))
    assert answer.cached_tokens == 28
    assert answer.token_ids == greedy(tiny_reference, prompt, 6)
