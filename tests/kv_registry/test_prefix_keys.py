from kv_registry.prefix_keys import is_rung, ladder


def test_publisher_and_finder_agree_on_a_sparse_ladder():
    rungs = ladder([depth.to_bytes(4) for depth in range(1, 8193)])
    assert [rung.depth for rung in rungs] == [d for d in range(8192, 0, -1) if is_rung(d)]
    assert all(rung.hash == rung.depth.to_bytes(4) for rung in rungs)
    assert len(rungs) == 48


def test_match_is_understated_by_less_than_a_fifth():
    assert ladder([]) == []
    assert all(ladder([b""] * depth)[0].depth > 0.8 * depth for depth in range(1, 1000))
