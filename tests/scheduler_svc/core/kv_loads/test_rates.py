"""Whether a request loads its KV or computes it, by what has been measured."""

import pytest

from octavo_core.protocol.kv_transfer import PROBE_EVERY, Tier
from scheduler_svc.core.kv_loads.rates import (
    DEADLINE_SECONDS,
    LINK_SAMPLES,
    MIN_SAMPLES,
)
from tests.support.tiered_planning import (
    LoadEvents,
    TieredRig,
    assert_all_right,
    computed,
    evicted,
    prompt,
    start_loads,
)


def timed(source=None, **seconds):
    """Computing takes 10 ms a token."""
    rig = TieredRig(peer=source, num_blocks=128)
    rig.token_seconds = {Tier.DEVICE: 0.01} | {Tier[n.upper()]: s for n, s in seconds.items()}
    return rig


def restored_again(rig, tokens=33, overhead=0.0):
    rig.evict_all()
    request_id = rig.submit(prompt(0, 257)[:tokens], 1)
    start_loads(rig)
    if rig.loads:
        rig.end_load(overhead=overhead)
    rig.finish()
    return rig.loaded(request_id)[0][1] > 0


def test_slow_tier_loses_to_computing_until_a_probe_finds_it_quick():
    observer = LoadEvents(rig := computed(timed(host=0.1), prompt(0)))
    loads = [restored_again(rig) for _ in range(MIN_SAMPLES + PROBE_EVERY - 1)]
    assert loads == [True] * MIN_SAMPLES + [False] * (PROBE_EVERY - 1)
    assert observer.events.count(("declined", Tier.HOST, 32)) == PROBE_EVERY - 1
    rates = rig.planner.load().kv_rates
    assert (rates.compute, rates.host, rates.disk) == pytest.approx((100, 10, 0))
    rig.token_seconds[Tier.HOST] = 0.001
    assert all(restored_again(rig) for _ in range(3))


def test_rate_is_not_reported_before_it_counts():
    rig = computed(timed(host=0.001), prompt(0))
    for _ in range(MIN_SAMPLES):
        assert not rig.planner.load().kv_rates.host and restored_again(rig)
    assert rig.planner.load().kv_rates.host == pytest.approx(1000)


@pytest.mark.parametrize("stalled", range(MIN_SAMPLES + 1))
@pytest.mark.parametrize("tokens", [33, 257])
def test_one_stall_costs_no_later_load(stalled, tokens):
    rig = computed(timed(host=0.004), prompt(0, 257))
    for turn in range(MIN_SAMPLES + 4):
        assert restored_again(rig, *(tokens, 1000.0) if turn == stalled else ())


def test_short_loads_that_are_mostly_fixed_cost_do_not_condemn_a_long_one():
    rig = computed(timed(host=0.0001), prompt(0, 257))
    short = [restored_again(rig, 5, overhead=0.1) for _ in range(MIN_SAMPLES + 1)]
    assert short == [True] * MIN_SAMPLES + [False]
    assert restored_again(rig, 257, overhead=0.1)
    assert restored_again(rig, 257, overhead=0.1) and rig.planner.load().kv_rates.host > 1500


def test_loads_that_share_a_tier_measure_all_of_its_rate():
    prompts = [prompt(seed) for seed in range(8)]
    rig = evicted(timed(), *prompts)
    for each in prompts:
        rig.submit(each, 1)
    start_loads(rig)
    for _ in prompts:
        rig.end_load(overhead=8 * 32 / 400)
    assert 0.7 * 400 < rig.planner.load().kv_rates.host <= 400


def test_a_burst_of_pulls_that_shared_their_link_does_not_make_it_seem_slow():
    prompts = [prompt(seed) for seed in range(1 + LINK_SAMPLES)]
    rig = computed(timed(computed(TieredRig(num_blocks=256), *prompts)), prompt(99))
    reported = []
    for each in prompts:
        rig.submit(each, 1, handover="prefix")
        start_loads(rig)
        rig.end_load(overhead=32 / (500 if reported else 2000))
        rig.finish()
        reported.append(rig.planner.load().kv_rates.peer)
    assert reported[-2:] == pytest.approx([2000, 500])


def test_peer_that_is_too_slow_for_any_deadline_loses_to_computing():
    prompts = [prompt(seed) for seed in range(MIN_SAMPLES + 2)]
    rig = computed(timed(computed(TieredRig(), *prompts)), prompt(99))
    for each in prompts:
        rig.submit(each, 1, handover="prefix")
        start_loads(rig)
        if rig.loads:
            seconds = rig.loads[0].load.seconds
            rig.end_load(arrives=lambda entry: entry < 1, error="late", overhead=seconds)
        rig.finish()
    assert len(rig.all_loads) == MIN_SAMPLES and 0 < rig.planner.load().kv_rates.peer < 10


def test_unreachable_peers_are_reported_as_slow_until_a_pull_works():
    rig = computed(timed(computed(TieredRig(), prompt(0)), peer=0.001), prompt(99))

    def fail():
        for _ in range(MIN_SAMPLES):
            rig.submit(prompt(len(rig.requests)), 1, handover="prefix")
            rig.answer(rig.queries[-1], error="refused")
            rig.finish()
        return rig.planner.load().kv_rates.peer

    assert 0 < fail() < 10
    request_id = rig.submit(prompt(0), handover="prefix")
    rig.finish()
    assert rig.loaded(request_id) == [(32, 0, 32)] and fail() > 800


def test_peer_that_freezes_under_many_loads_does_not_condemn_the_next():
    prompts = [prompt(seed) for seed in range(2 * MIN_SAMPLES)]
    rig = computed(timed(computed(TieredRig(), *prompts)), prompt(99))
    for each in prompts[1:]:
        rig.submit(each, 1, handover="prefix")
    start_loads(rig)
    while rig.loads:
        rig.end_load(arrives=lambda entry: entry < 1, error="it is silent", overhead=10.0)
        rig.run()
    request_id = rig.submit(prompts[0], handover="prefix")
    assert_all_right(rig)
    assert rig.loaded(request_id) == [(32, 0, 32)]


def test_wait_for_a_frozen_peer_is_not_charged_to_the_host_tier():
    rig = computed(timed(computed(TieredRig(), prompt(0)), host=0.001), prompt(0)[:17])
    assert all(restored_again(rig, 17) for _ in range(MIN_SAMPLES))
    rig.evict_all()
    rig.submit(prompt(0), handover="prefix")
    start_loads(rig)
    rig.end_load(arrives=lambda entry: entry < 4, error="it is silent", overhead=2.0)
    assert rig.planner.load().kv_rates.host == pytest.approx(1000)


def test_quick_tier_is_loaded_where_the_slow_one_behind_it_is_not():
    rig = TieredRig()
    rig.token_seconds, rig.evicts_to = {Tier.DEVICE: 0.01, Tier.DISK: 0.1}, Tier.DISK
    computed(rig, prompt(0))
    assert all(restored_again(rig) for _ in range(MIN_SAMPLES))
    rig.evict_all()
    for name in (request := rig.request(prompt(0))).prompt_hashes[:3]:
        rig.tiers[0][0, name] = Tier.HOST, rig.tiers[0][0, name][1]
    rig.planner.submit([request])
    rig.plan()
    assert_all_right(rig)
    assert rig.loaded(request.id) == [(12, 12, 0)]


def test_deadline_follows_what_computing_would_cost():
    rig = TieredRig()
    rig.token_seconds[Tier.DEVICE] = 0.5
    computed(evicted(rig, prompt(0), prompt(1, 65)), prompt(0), prompt(1, 65))
    assert [load.seconds - DEADLINE_SECONDS for load in rig.all_loads] == pytest.approx([32, 64])
