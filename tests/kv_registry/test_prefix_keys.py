from kv_registry.prefix_keys import indexed_prefixes, is_indexed_depth


def test_publisher_and_lookup_agree_on_the_indexed_depths():
    prefix_keys = indexed_prefixes([depth.to_bytes(4) for depth in range(1, 8193)])
    assert [prefix_key.depth for prefix_key in prefix_keys] == [
        d for d in range(8192, 0, -1) if is_indexed_depth(d)
    ]
    assert all(prefix_key.hash == prefix_key.depth.to_bytes(4) for prefix_key in prefix_keys)
    assert len(prefix_keys) == 48


def test_match_is_understated_by_less_than_a_fifth():
    assert indexed_prefixes([]) == []
    assert all(indexed_prefixes([b""] * depth)[0].depth > 0.8 * depth for depth in range(1, 1000))
