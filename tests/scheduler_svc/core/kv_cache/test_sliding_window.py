"""Cache groups with a window, seen through the planner."""

import random

import pytest

from octavo_core.protocol.replica import KVGroupSpec
from octavo_core.protocol.request import End
from tests.support.planning import Rig

MIXED, ONLY_WINDOWED = (16, 16, None), (16,)


def text(length, seed):
    return random.Random(seed).choices(range(40), k=length)


def serve(rig, prompt, max_tokens=2):
    """Returns the tokens that were found cached."""
    request = rig.submit(prompt, max_tokens)
    rig.finish()
    assert rig.outputs[request] == rig.expected(request)
    return rig.cached(request)[0]


def small_rig(windows, num_blocks):
    return Rig(windows=windows, num_blocks=num_blocks, max_num_batched_tokens=16)


def test_a_32000_token_request_with_five_windowed_groups_of_six_holds_under_a_quarter():
    quarter = 6 * 2000 // 4
    rig = Rig(
        engine={"check_kv": False},
        windows=(1024,) * 5 + (None,),
        block_size=16,
        num_blocks=6 * 2000,
        max_model_len=40_000,
        max_num_batched_tokens=512,
    )
    kv_cache, used = rig.planner.kv_cache, []
    slide = kv_cache.plan_made  # a plan's blocks are at their most just before this
    kv_cache.plan_made = lambda: (used.append(kv_cache.used_blocks), slide())
    assert serve(rig, text(32_000, 0), 40) == 0
    assert 2000 + 5 * 64 < max(used) < quarter
    assert serve(rig, text(32_000, 0) + text(50, 1)) == 32_000


@pytest.mark.parametrize("windows", [MIXED, ONLY_WINDOWED, (5, 18), (1,)])
@pytest.mark.parametrize("budget", [1, 7, 16])
@pytest.mark.parametrize("prompt", [3, 99])
def test_a_request_is_served_in_exactly_the_blocks_that_the_spec_asks_for(windows, budget, prompt):
    blocks = sum(KVGroupSpec(window=each).max_blocks(100, budget, 4) for each in windows)
    rig = Rig(
        {"plan_window": 3},
        windows=windows,
        num_blocks=blocks,
        max_num_batched_tokens=budget,
        spec_tokens=4,
    )
    rig.planner._drafting.choose = lambda decoders: [4] * len(decoders)
    for _ in range(2):  # the second time with whatever the first left cached
        serve(rig, text(prompt, 0), 101 - prompt)


def test_a_request_too_long_for_the_full_group_is_refused_with_both_numbers():
    rig = small_rig(MIXED, 2 * 9 + 25)
    request = rig.submit(text(100, 0), 2)
    assert rig.ends[request] is End.FAILED
    assert rig.updates[request][0].error == "the request needs 102 tokens; this replica holds 101"


@pytest.mark.parametrize("windows", [MIXED, ONLY_WINDOWED])
def test_a_long_request_leaves_the_prefixes_of_others_cached(windows):
    # With no window, its 200 blocks in each group would flush this pool.
    rig = small_rig(windows, 400 if None in windows else 100)
    serve(rig, text(41, 1))
    serve(rig, text(800, 2))
    assert serve(rig, text(41, 1)) == 40


@pytest.mark.parametrize("windows", [MIXED, ONLY_WINDOWED])
@pytest.mark.parametrize("keeps_reply", [True, False])
def test_a_second_turn_hits_though_a_long_request_came_between(windows, keeps_reply):
    rig = small_rig(windows, 500 if None in windows else 100)
    first = text(150, 1)
    serve(rig, first, 61)
    serve(rig, text(800, 2))
    second = first + rig.outputs[0] if keeps_reply else first[:-3]
    assert serve(rig, second + [45] * 9) == (208 if keeps_reply else 144)


def test_a_system_prompt_whose_window_was_lost_hits_from_its_third_use():
    rig, system = small_rig(MIXED, 500), text(108, 0)
    hits = [serve(rig, [*system, 40 + i, *text(800, i)]) for i in range(4)]
    assert hits == [0, 16, 108, 108]  # the second finds only the first window


def test_with_no_full_group_a_system_prompt_within_the_first_window_always_hits():
    rig, system = small_rig(ONLY_WINDOWED, 100), text(12, 0)
    hits = [serve(rig, [*system, 40 + i, *text(800, i)]) for i in range(3)]
    assert hits == [0, 12, 12]


@pytest.mark.parametrize("windows", [MIXED, ONLY_WINDOWED])
def test_a_system_prompt_before_short_questions_hits_at_once_in_a_full_pool(windows):
    rig, system = small_rig(windows, 200), text(108, 0)
    for seed in range(1, 30):
        serve(rig, text(41, seed))
    assert [serve(rig, [*system, 40 + i, *text(40, i)]) for i in range(3)] == [0, 108, 108]


@pytest.mark.parametrize("windows", [MIXED, ONLY_WINDOWED])
def test_requests_that_arrive_together_compute_a_prefix_longer_than_the_window_once(windows):
    rig = small_rig(windows, 150 if None in windows else 40)
    requests = [rig.submit([*text(200, 0), 40 + i, *text(59, i)], 1) for i in range(4)]
    rig.finish()
    assert rig.engine.computed_tokens == 200 + 4 * 60
    assert [rig.outputs[r] for r in requests] == [rig.expected(r) for r in requests]


@pytest.mark.parametrize("windows", [MIXED, ONLY_WINDOWED])
def test_prompts_that_crowd_a_pool_are_never_preempted_for_each_other(windows):
    rig = small_rig(windows, 90 if None in windows else 20)
    requests = [rig.submit(text(20 * (i % 3), 0) + text(30 + 9 * i, i), 1) for i in range(12)]
    rig.finish()
    assert sum(map(rig.preemptions, requests)) == 0
    assert [rig.outputs[r] for r in requests] == [rig.expected(r) for r in requests]


def test_the_registry_hears_of_a_prefix_once_and_only_while_it_would_hit():
    rig, prompt = small_rig(MIXED, 300), text(610, 0)
    serve(rig, prompt)
    published = rig.planner.kv_cache.published
    stored = [depth for _, depth, stored in published.take_changes() if stored]
    assert len(stored) == len(set(stored))
    depths = [depth for _, depth in published.snapshot()]
    assert max(depths) == 128  # the deepest indexed depth of its 152
    assert 64 in stored and 64 not in depths
    for depth in depths:
        state = rig.state([*prompt[: 4 * depth], 45])
        assert rig.planner.kv_cache.lookup(state).depth == depth


def test_the_fake_engine_notices_a_window_that_is_freed_too_soon(monkeypatch):
    monkeypatch.setattr(
        "scheduler_svc.core.kv_cache.groups.SlidingWindow.first_column",
        lambda self, position: max(0, position - 8) // 4,
    )
    with pytest.raises(AssertionError, match="a wrong or unwritten slot"):
        serve(
            Rig({"enable_prefix_caching": False}, windows=(16,), max_num_batched_tokens=8),
            text(60, 0),
        )
