import pytest

from scheduler_svc.core.kv_cache.block_pool import BlockPool


class Pool(BlockPool):
    def __init__(self, num_blocks):
        self.evicted = []
        super().__init__(num_blocks, 2, lambda lost: self.evicted.extend(e.hash for e in lost))

    def compute(self, *hashes, group=0):
        blocks = self.allocate(len(hashes))
        for depth, (block_hash, block) in enumerate(zip(hashes, blocks, strict=True), 1):
            self.cache(group, block_hash, block, depth)
        return blocks


def test_blank_blocks_go_first_and_then_the_least_recently_used():
    pool = Pool(4)
    a, b, c = pool.compute("a", "b", "c")
    pool.free([a, b, c])
    pool.hold([a])
    pool.free([a])
    held = pool.allocate(4)
    assert held[1:] == [b, c, a]
    assert pool.evicted == ["b", "c", "a"]
    pool.check_integrity(held)


def test_a_shared_block_is_free_only_when_its_last_holder_lets_go():
    pool = Pool(2)
    blocks = pool.compute("a")
    pool.hold(blocks)
    pool.free(blocks)
    assert (pool.free_blocks, pool.cached_blocks) == (1, 0)
    pool.free(blocks)
    assert (pool.free_blocks, pool.cached_blocks) == (2, 1)


def test_groups_cache_one_hash_in_different_blocks():
    pool = Pool(2)
    blocks = pool.compute("a", group=0) + pool.compute("a", group=1)
    assert [entries["a"].block for entries in pool.entries] == blocks


def test_a_second_copy_replaces_an_idle_one_but_not_a_held_one():
    pool = Pool(3)
    [first], [second] = pool.compute("a"), pool.compute("a")
    assert pool.entries[0]["a"].block == first
    pool.free([first, second])
    [third] = pool.compute("a")
    assert pool.entries[0]["a"].block == third != first
    assert (pool.cached_blocks, pool.evicted) == (0, [])
    pool.check_integrity([third])


def test_any_number_of_unlikely_blocks_displace_only_their_share():
    pool = Pool(20)
    pool.free(pool.compute(*range(20)))
    for block_hash in range(100, 200):
        pool.free(pool.compute(block_hash), likely=False)
    assert [each for each in pool.evicted if each < 20] == list(range(6))


def test_old_unlikely_blocks_do_not_keep_their_share():
    pool = Pool(20)
    pool.free(pool.compute("a", "b"), likely=False)
    for block_hash in range(20):
        pool.free(pool.compute(block_hash))
    assert pool.evicted == ["a", "b"]


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda pool, held: pool.allocate(1), "reference counts"),
        (lambda pool, held: pool.free(held), "reference counts"),
        (lambda pool, held: pool._blank.pop(), "exactly one of"),
        (lambda pool, held: pool._blank.extend(held), "exactly one of"),
        (lambda pool, held: pool.entries[0].pop("a"), "by hash and by block"),
        (lambda pool, held: pool._blank.append(pool._likely.popitem()[0]), "idle ones"),
    ],
)
def test_the_integrity_check_finds_damage(damage, complaint):
    pool = Pool(4)
    held = pool.compute("a")
    pool.free(pool.compute("b"))
    pool.check_integrity(held)
    damage(pool, held)
    with pytest.raises(AssertionError, match=complaint):
        pool.check_integrity(held)
