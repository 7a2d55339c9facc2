from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_worker.kv_cache.grouping import MAX_GROUPS, PagedLayer, group_layers

W = 1024


def alike(windows):
    return {index: PagedLayer(window, 64) for index, window in enumerate(windows)}


@pytest.mark.parametrize(
    ("windows", "context", "expected", "largest"),
    [
        ([None] * 32, 8192, [None], 32),
        ([W] * 32, 8192, [W], 32),
        ([W, None] * 12, 8192, [None, W], 12),
        (([W] * 5 + [None]) * 8, 32_768, [None] + [W] * 5, 8),
        (([W] * 5 + [None]) * 10 + [W] * 2, 131_072, [None] * 2 + [W] * 11, 5),
        ([W, None] * 12, W, [None], 24),  # the window never slides
    ],
)
def test_published_patterns_get_groups_of_one_size(windows, context, expected, largest):
    groups = group_layers(alike(windows), context)
    assert [spec.window for spec in groups.specs] == expected
    assert max(Counter(groups.of_layer.values()).values()) == largest


def test_groups_are_alike_in_bytes_and_not_in_layers():
    layers = {i: PagedLayer(W, 200) if i % 6 < 5 else PagedLayer(None, 100) for i in range(60)}
    groups = group_layers(layers, 131_072)
    assert [spec.window for spec in groups.specs] == [None] + [W] * 10
    assert Counter(groups.of_layer.values()) == {0: 10} | dict.fromkeys(range(1, 11), 5)


def test_each_stage_spreads_its_own_layers_over_the_groups():
    layers = {i: PagedLayer(W if i % 3 else None, 64, stage=i // 6) for i in range(12)}
    groups = group_layers(layers, 8192)
    assert set(Counter((i // 6, group) for i, group in groups.of_layer.items()).values()) == {2}


LAYERS = st.builds(
    PagedLayer, st.sampled_from([None, 4, 16, 99]), st.sampled_from([8, 24]), st.integers(0, 1)
)


@given(st.lists(LAYERS, min_size=1, max_size=40), st.integers(2, 200))
def test_every_layer_keeps_all_that_it_reads(layers, context):
    groups = group_layers(dict(enumerate(layers)), context)
    assert sorted(set(groups.of_layer.values())) == list(range(len(groups.specs)))
    assert len(groups.specs) <= MAX_GROUPS
    for index, layer in enumerate(layers):
        kept = groups.specs[groups.of_layer[index]].window or context
        assert kept == min(layer.window or context, context)


def test_blocks_of_twice_the_tokens_fit_five_small_layers_to_25_large_ones():
    layers = {i: PagedLayer(W, 200) if i % 6 < 5 else PagedLayer(None, 100) for i in range(30)}
    assert group_layers(layers, 131_072).padding > 1.15
    groups = group_layers(layers, 131_072, span=2)
    assert (groups.padding, groups.pieces) == (1, (2, 1, 1, 1, 1, 1))
    assert [spec.window for spec in groups.specs] == [None] + [W] * 10
