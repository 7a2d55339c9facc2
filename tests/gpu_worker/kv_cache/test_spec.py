from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_worker.kv_cache.spec import MAX_GROUPS, group_layers

W = 1024


@pytest.mark.parametrize(
    ("windows", "context", "expected", "largest"),
    [
        ([None] * 32, 8192, [None], 32),
        ([W] * 32, 8192, [W], 32),
        ([W, None] * 12, 8192, [None, W], 12),
        (([W] * 5 + [None]) * 8, 32_768, [None] + [W] * 5, 8),
        (([W] * 5 + [None]) * 10 + [W] * 2, 131_072, [None] + [W] * 6, 10),
        ([W, None] * 12, W, [None], 24),  # the window never slides
    ],
)
def test_published_patterns_get_groups_of_one_size(windows, context, expected, largest):
    groups = group_layers(windows, context)
    assert [spec.window for spec in groups.specs] == expected
    assert max(Counter(groups.of_layer).values()) == largest


@given(st.lists(st.sampled_from([None, 4, 16, 99]), min_size=1, max_size=70), st.integers(2, 200))
def test_every_layer_keeps_all_that_it_reads(windows, context):
    groups = group_layers(windows, context)
    assert sorted(set(groups.of_layer)) == list(range(len(groups.specs)))
    assert len(groups.specs) <= MAX_GROUPS
    for window, group in zip(windows, groups.of_layer, strict=True):
        assert (groups.specs[group].window or context) == min(window or context, context)
