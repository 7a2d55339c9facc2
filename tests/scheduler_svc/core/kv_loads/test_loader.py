"""What the planner asks for and loads, and who gets the blocks. A block has 4 tokens."""

from dataclasses import replace

import pytest

from octavo_core.protocol.kv_transfer import STATE, Tier
from octavo_core.protocol.request import End
from octavo_core.protocol.step_stats import BlockedReason
from scheduler_svc.core import preemption
from scheduler_svc.core.kv_loads.loader import LOOKAHEAD
from scheduler_svc.core.kv_loads.prefetches import STALE_SECONDS
from scheduler_svc.core.kv_loads.queries import MAX_EMPTY_ANSWERS
from scheduler_svc.core.kv_loads.rates import MIN_SAMPLES
from tests.support.tiered_planning import (
    KINDS,
    LoadEvents,
    TieredRig,
    assert_all_right,
    computed,
    every_kind,
    evicted,
    prompt,
    start_loads,
)


def places(load):
    return list(zip(load.entries.groups.tolist(), load.entries.depths.tolist(), strict=True))


# ---- Queries ----


def test_request_asks_as_it_arrives_and_only_for_what_the_device_lacks():
    rig = computed(TieredRig(), prompt(0)[:13])
    request_id = rig.submit(prompt(0))
    (query,) = rig.queries
    assert query.names == rig.requests[request_id].prompt_hashes[3:]
    assert rig.plan() is None and rig.planner.load().blocked_by == "kv_load"
    assert_all_right(rig)
    assert rig.loaded(request_id) == [(12, 0, 0)] and not rig.all_loads


def test_nothing_is_asked_where_nothing_could_come():
    cached, empty = computed(TieredRig(), prompt(0)), TieredRig()
    cached.submit(prompt(0))
    cached.submit(prompt(1, 4))  # it has no whole block before its last token
    cached.submit(prompt(2), prompt_logprobs=1)
    empty.report_tiers()
    others = [empty, TieredRig(tiers=False), TieredRig({"enable_prefix_caching": False})]
    for rig in others:
        rig.submit(prompt(0))
    assert not any(rig.queries for rig in [cached, *others])
    evicted(empty, prompt(0)).submit(prompt(0))
    assert empty.queries


def test_prefix_that_is_evicted_during_a_wait_is_loaded():
    rig = computed(TieredRig(num_blocks=16, max_num_seqs=1), prompt(0))
    rig.submit(prompt(1, 3), 60)
    waiting = rig.submit(prompt(0))
    assert_all_right(rig)
    assert rig.loaded(waiting) == [(32, 32, 0)]


def test_stale_answer_is_renewed_without_costing_the_request_its_place():
    rig = evicted(TieredRig(max_num_seqs=1), prompt(0))
    hidden, rig.tiers[0] = rig.tiers[0], {}
    rig.token_seconds[Tier.DEVICE] = STALE_SECONDS
    rig.submit(prompt(1, 3))
    rig.submit(prompt(2, 3), 30)
    waiting = rig.submit(prompt(0))
    rig.answer()
    rig.tiers[0] = hidden
    while not rig.queries:
        rig.step()
    assert not rig.planner.loader.must_wait(rig.planner._requests[waiting])
    assert_all_right(rig)
    assert rig.loaded(waiting) == [(32, 32, 0)]


def test_preempted_request_loads_its_prompt_and_its_output():
    rig = TieredRig(num_blocks=12)
    rig.submit(prompt(0, 4), 44)
    victim = rig.submit(prompt(1, 4), 40)
    assert_all_right(rig)
    cached, restored, _ = rig.loaded(victim)[1]
    assert restored == cached >= 20


# ---- What is loaded ----


@every_kind
def test_evicted_prefix_is_restored_and_published_again(kind):
    rig = evicted(TieredRig(**kind), prompt(0, 36))
    assert not rig.planner.kv_cache.published.snapshot()
    request_id = rig.submit(prompt(0, 36))
    start_loads(rig)
    load = rig.planner.load()
    assert (load.waiting, load.loading, load.prefill_tokens) == (1, 1, 4)
    assert_all_right(rig)
    assert rig.loaded(request_id) == [(32, 32, 0)]
    published = rig.planner.kv_cache.published.snapshot()
    assert (rig.requests[request_id].prompt_hashes[7], 8) in published


def test_window_loads_only_its_last_blocks_and_state_only_its_last_snapshot():
    rig = evicted(TieredRig(windows=(None, 8), snapshot_blocks=2), prompt(0, 36))
    rig.submit(prompt(0, 36))
    start_loads(rig)
    full = [(0, depth) for depth in range(1, 9)]
    assert sorted(places(rig.all_loads[0])) == [(STATE, 8), *full, (1, 7), (1, 8)]


def test_start_is_pieced_together_from_the_device_the_tiers_and_a_peer():
    peer = computed(TieredRig(attention_ranks=2), prompt(1), prompt(0))
    rig = evicted(TieredRig(peer=peer), prompt(0)[:21])
    computed(rig, prompt(0)[:9])
    request_id = rig.submit(prompt(0), handover="prefix")
    assert [query.peer for query in rig.queries] == [(), ("0",), ("1",)]
    assert_all_right(rig)
    assert places(load := rig.all_loads[-1]) == [(0, depth) for depth in range(3, 9)]
    assert load.peer == ("1",)
    assert rig.loaded(request_id) == [(32, 12, 12)]


def test_source_is_not_waited_for_if_the_tiers_have_everything():
    rig = evicted(TieredRig(peer=TieredRig()), prompt(0))
    request_id = rig.submit(prompt(0), handover="prefix")
    rig.answer()
    rig.run()
    rig.end_load()
    rig.run()
    assert rig.loaded(request_id) == [(32, 32, 0)] and rig.queries[0].peer


def test_moved_request_loads_its_output_too():
    peer = TieredRig()
    ran = peer.submit(prompt(0, 9), 20)
    peer.finish()
    rig = TieredRig(peer=peer, tiers=False)
    moved = rig.submit(prompt(0, 9), 30, output=tuple(peer.outputs[ran]), handover="move")
    assert_all_right(rig)
    assert rig.loaded(moved) == [(28, 0, 28)]


def test_what_a_load_does_not_bring_is_computed():
    rig = evicted(TieredRig(), prompt(0))
    request_id = rig.submit(prompt(0))
    start_loads(rig)
    rig.end_load(arrives=lambda entry: entry != 5)
    assert_all_right(rig)
    assert rig.loaded(request_id) == [(20, 20, 0)] and len(rig.all_loads) == 1


def test_choices_and_shared_prefixes_are_asked_for_and_loaded_once():
    rig = evicted(TieredRig(), prompt(0))
    ids = [*rig.submit_choices(3, prompt(0)), rig.submit(prompt(0)[:20] + prompt(1, 9))]
    assert_all_right(rig)
    assert (len(rig.all_queries), len(rig.all_loads)) == (2, 1)
    assert [rig.loaded(each)[0] for each in ids] == [(32, 32, 0), *[(32, 0, 0)] * 2, (20, 0, 0)]


def test_choice_carries_on_a_load_that_its_aborted_sibling_began():
    rig = evicted(TieredRig(), prompt(0))
    first, second = rig.submit_choices(2, prompt(0))
    start_loads(rig)
    rig.abort(first)
    rig.end_load(arrives=lambda entry: entry < 3)
    assert_all_right(rig)
    assert rig.loaded(second) == [(32, 32, 0)] and len(rig.all_loads[1].entries) == 5


# ---- Splits ----


def split(tokens=36, **kind):
    peer = TieredRig({"plan_window": 1}, max_num_batched_tokens=8, tiers=False, **kind)
    rig = TieredRig(peer=peer, tiers=False, **kind)
    peer.submit(prompt(0, tokens), 1)
    return peer, rig, rig.submit(prompt(0, tokens), handover="split")


@every_kind
def test_split_is_pulled_in_rounds_and_its_windows_and_state_last(kind):
    peer, rig, request_id = split(**kind)
    while not peer.ends:
        assert all(query.waits for query in rig.queries) and not rig.cached(request_id)
        peer.step()
        start_loads(rig)
        if rig.loads and not peer.ends and len(rig.all_loads) < 4:
            assert set(rig.loads[0].load.entries.groups) == {0}
            rig.end_load()
    rig.prefill_ended(request_id)
    assert_all_right(rig)
    assert rig.loaded(request_id) == [(32, 0, 32)]
    entries = [place for load in rig.all_loads for place in places(load)]
    assert len(entries) == len(set(entries))
    assert len(rig.all_loads) == 1 if kind == KINDS["windowed"] else len(rig.all_loads) >= 4


def test_split_is_pulled_however_slowly_and_needs_no_word_of_the_end_once_all_has_come():
    peer, rig, request_id = split()
    for _ in range(MIN_SAMPLES):
        rig.planner.loader.rates.loaded({Tier.PEER: 32}, 100.0, 32, 0)
    rig.planner.loader.rates.computed(1000, 0.001)
    peer.finish()
    assert_all_right(rig)
    assert rig.loaded(request_id) == [(32, 0, 32)]


@pytest.mark.parametrize("fault", ["query", "load", "prefill"])
def test_split_keeps_what_has_come_and_computes_the_rest(fault):
    peer, rig, request_id = split()
    peer.step()
    start_loads(rig)
    rig.end_load()
    if fault == "query":
        rig.answer(error="it is gone")
    elif fault == "load":
        peer.step()
        start_loads(rig)
        rig.end_load(arrives=lambda _: False, error="it is gone")
    else:
        rig.prefill_ended(request_id)
    assert_all_right(rig)
    assert rig.loaded(request_id) == [(8, 0, 8)]


def test_split_does_not_ask_for_ever_of_a_source_that_shows_nothing():
    peer, rig, request_id = split()
    while rig.queries:
        assert len(rig.queries) == 1 and len(rig.all_queries) <= MAX_EMPTY_ANSWERS
        start_loads(rig)
    assert (rig.planner.load().loading, rig.planner.load().free_blocks) == (1, 64)
    peer.finish()
    rig.prefill_ended(request_id)
    assert_all_right(rig)
    assert rig.loaded(request_id) == [(32, 0, 32)]


def test_request_waits_for_a_document_that_another_is_pulling_but_not_for_a_greeting():
    peer, rig, _ = split()
    same = rig.submit(prompt(0, 36)[:29] + prompt(1, 4))
    other = rig.submit(prompt(0, 36)[:4] + prompt(1, 29))
    rig.run()
    assert list(rig.ends) == [other]
    peer.finish()
    assert_all_right(rig)
    assert rig.cached(same) == [28]


@pytest.mark.parametrize(("priority", "waits"), [(0, False), (5, True)])
def test_urgent_request_does_not_wait_for_the_prefill_of_a_less_urgent_split(priority, waits):
    rig = TieredRig({"scheduling_policy": "priority"}, peer=TieredRig(), tiers=False)
    rig.submit(prompt(0), handover="split", priority=5)
    request_id = rig.submit(prompt(0), priority=priority)
    start_loads(rig)
    assert (request_id not in rig.ends) == waits


def test_source_with_no_address_is_ignored():
    rig = TieredRig(peer=TieredRig(), tiers=False)
    request = rig.request(prompt(0), handover="split")
    rig.planner.submit([replace(request, kv_source=replace(request.kv_source, addresses=()))])
    rig.run()
    assert rig.outputs[request.id] == rig.expected(request.id)


# ---- Blocks ----


@pytest.mark.parametrize("how", ["abort", "withdraw", "drain"])
def test_blocks_under_a_cancelled_load_are_free_only_once_it_has_ended(how):
    rig = evicted(TieredRig(), prompt(0))
    computed(rig, prompt(0)[:9])
    request_id = rig.submit(prompt(0))
    start_loads(rig)
    assert rig.planner.load().free_blocks == 64 - 9
    if how == "drain":
        rig.planner.evict_all(end_running=None)
    else:
        getattr(rig.planner, how)(request_id)
    rig.run()
    assert rig.loads[0].cancelled and not rig.planner.idle
    assert rig.planner.load().free_blocks == 64 - 6
    rig.end_load()
    rig.finish()
    assert rig.planner.kv_cache.lookup(rig.state(prompt(0))).depth == 8


def test_others_overtake_a_load_but_leave_its_request_room():
    rig = evicted(TieredRig(num_blocks=20), prompt(0)[:17])
    loading = rig.submit(prompt(0))
    small, large = rig.submit(prompt(1, 9)), rig.submit(prompt(2, 49))
    start_loads(rig)
    assert list(rig.ends)[-1] == small and not rig.cached(large)
    assert_all_right(rig)
    assert list(rig.ends)[-2:] == [loading, large] and rig.loaded(loading) == [(16, 16, 0)]


def test_first_few_of_a_queue_load_while_they_wait_for_rows():
    prompts = [prompt(seed, 9) for seed in range(LOOKAHEAD + 4)]
    rig = evicted(TieredRig(max_num_seqs=1), *prompts)
    rig.submit(prompt(99, 3), 20)
    ids = [rig.submit(each) for each in prompts]
    rig.step()
    rig.answer_all()
    rig.step()
    assert len(rig.loads) == LOOKAHEAD
    assert_all_right(rig)
    assert list(rig.ends)[-len(ids) :] == ids
    assert all(rig.loaded(each) == [(8, 8, 0)] for each in ids)


def test_early_load_takes_no_blocks_that_an_earlier_request_needs():
    rig = evicted(TieredRig(num_blocks=20, max_num_seqs=1), prompt(0))
    rig.submit(prompt(1, 3), 8)
    rig.submit(prompt(2, 53))
    rig.submit(prompt(0))
    rig.step()
    rig.answer_all()
    rig.step()
    assert not rig.loads
    assert_all_right(rig)
    assert len(rig.all_loads) == 1


@pytest.mark.parametrize("has_ended", [False, True])
def test_urgent_request_takes_the_blocks_of_a_later_load(has_ended):
    rig = evicted(TieredRig({"scheduling_policy": "priority"}, num_blocks=16), prompt(0))
    later = rig.submit(prompt(0), priority=5)
    start_loads(rig)
    urgent = rig.submit(prompt(1, 49))
    rig.answer()
    if has_ended:
        rig.end_load()
    rig.run()
    assert has_ended or rig.loads[0].cancelled
    assert_all_right(rig)
    assert list(rig.ends)[-2:] == [urgent, later] and rig.cached(later) == [32]


def test_output_takes_the_blocks_of_a_later_load_and_nobody_is_preempted():
    rig = evicted(TieredRig(num_blocks=16), prompt(0))
    streams = [rig.submit(prompt(seed, 3), 24) for seed in (1, 2)]
    rig.step()
    loading = rig.submit(prompt(0))
    start_loads(rig)
    assert rig.loads[0].cancelled
    assert_all_right(rig)
    assert not any(map(rig.preemptions, streams)) and rig.cached(loading) == [32]


def test_output_that_overtook_a_load_is_preempted_in_its_place():
    rig = evicted(TieredRig(num_blocks=16), prompt(0))
    loading = rig.submit(prompt(0))
    start_loads(rig)
    streams = [rig.submit(prompt(seed, 3), 20) for seed in (1, 2)]
    rig.run()
    assert rig.preemptions(streams[1]) and not rig.loads[0].cancelled and not rig.cached(loading)
    assert_all_right(rig)
    assert rig.loaded(loading) == [(32, 32, 0)] and len(rig.all_loads[0].entries) == 8


def test_only_output_that_ran_out_of_blocks_behind_a_load_gives_way_when_that_ends():
    rig = evicted(TieredRig(num_blocks=16), prompt(0))
    loading = rig.submit(prompt(0))
    start_loads(rig)
    stream = rig.submit(prompt(1, 3), 40)
    rig.run()
    assert stream not in rig.ends and not rig.preemptions(stream)
    assert_all_right(rig)
    assert rig.preemptions(stream) and rig.loaded(loading) == [(32, 32, 0)]


def test_another_keys_load_is_not_cancelled_but_starts_before_one_that_lacks_blocks():
    rig = evicted(TieredRig(num_blocks=16), prompt(0))
    loading = rig.submit(prompt(0), tenant="a")
    start_loads(rig)
    large = rig.submit(prompt(1, 49), tenant="b")
    rig.planner.queue.shares.charge(rig.planner.queue._keys["a"].slot, 1000)
    start_loads(rig)
    assert not rig.loads[0].cancelled
    assert_all_right(rig)
    assert rig.loaded(loading)[0] == (32, 32, 0) and rig.ends[large] is End.LENGTH


def test_request_that_is_parked_for_its_adapter_gives_its_blocks_up():
    rig = TieredRig(num_blocks=16, max_loras=1)
    rig.submit(prompt(0), 1, adapter="x")
    rig.finish()
    rig.evict_all()
    rig.submit(prompt(1, 3), 1, adapter="y")
    rig.finish()
    parked = rig.submit(prompt(0), adapter="x")
    rig.answer()
    rig.plan()
    rig.end_load()
    large = rig.submit(prompt(2, 49))
    rig.answer()
    rig.plan()
    assert rig.cached(large) and not rig.cached(parked)
    assert_all_right(rig)


def test_loaded_snapshot_outlasts_the_requests_that_overtake_it():
    rig = evicted(TieredRig(num_blocks=24, snapshot_blocks=4, max_num_seqs=1), prompt(0, 36))
    rig.submit(prompt(1, 3), 36)
    rig.step()
    waiting = rig.submit(prompt(0, 36))
    rig.answer()
    rig.step()
    rig.end_load()
    assert_all_right(rig)
    assert rig.loaded(waiting) == [(32, 32, 0)] and len(rig.all_loads) == 1


@pytest.mark.parametrize("tenant", ["", "other"])
def test_long_prompt_is_not_starved_by_a_stream_of_loads(tenant, monkeypatch):
    monkeypatch.setattr(preemption, "MAX_OVERTAKEN", 4)
    prompts = [prompt(seed, 13) for seed in range(24)]
    rig = evicted(TieredRig(num_blocks=16), *prompts)
    for turn, each in enumerate(prompts):
        rig.submit(each, 2)
        if turn == 3:
            long = rig.submit(prompt(99, 57), tenant=tenant)
        rig.answer_all()
        for pending in rig.loads[:1]:
            rig.end_load(pending)
        for _ in range(2):
            if rig.plan() is not None:
                rig.complete()
        assert turn < 12 or rig.cached(long)
    assert_all_right(rig)


def test_pool_that_is_always_full_keeps_nothing_of_the_keys_that_have_left():
    rig = TieredRig(num_blocks=16)
    while len(rig.ends) < 40:
        while len(rig.planner.queue) < 4:
            rig.submit(prompt(number := len(rig.requests)), 2, tenant=str(number % 8))
        rig.answer_all()
        rig.step()
    assert len(rig.planner.loader._due_keys) <= 8


# ---- A frozen peer ----


def frozen(rig, stage, **options):
    """Submit a request whose source stops answering at this stage."""
    request_id = rig.submit(prompt(0), handover="prefix", **options)
    rig.answer()
    if stage == "load":
        rig.answer()
    rig.run()
    return request_id, rig.loads[0] if stage == "load" else rig.queries[0]


def run_without(rig, stuck):
    for _ in range(4):
        for query in [each for each in rig.queries if each is not stuck]:
            rig.answer(query)
        for pending in [each for each in rig.loads if each is not stuck]:
            rig.end_load(pending)
        rig.run()


@pytest.mark.parametrize("stage", ["query", "load"])
def test_frozen_peer_holds_up_no_other_request_and_is_not_tried_again(stage):
    rig = evicted(TieredRig(peer=computed(TieredRig(), prompt(0))), prompt(0)[:9])
    request_id, stuck = frozen(rig, stage)
    # The first would load the same blocks from its own tiers.
    others = [rig.submit(prompt(0)[:8] + prompt(1, 25)), rig.submit(prompt(2))]
    run_without(rig, stuck)
    assert all(each in rig.ends for each in others) and not rig.cached(request_id)
    asked = len(rig.all_queries), len(rig.all_loads)
    if stage == "load":
        rig.end_load(stuck, arrives=lambda _: False, error="it is silent")
    else:
        rig.answer(stuck, error="it is silent")
    assert_all_right(rig)
    assert rig.loaded(request_id) == [(8, 0, 0)]
    assert (len(rig.all_queries), len(rig.all_loads)) == asked


def test_many_loads_from_a_frozen_peer_hold_up_no_load_from_the_tiers():
    prompts = [prompt(seed, 9) for seed in range(1, LOOKAHEAD + 4)]
    rig = evicted(TieredRig(peer=computed(TieredRig(), *prompts), max_num_seqs=1), prompt(0))
    for each in prompts:
        rig.submit(each, handover="prefix")
    start_loads(rig)
    assert len(rig.loads) == 1 + LOOKAHEAD
    request_id = rig.submit(prompt(0))
    start_loads(rig)
    rig.end_load(rig.loads[-1])
    rig.run()
    assert rig.loaded(request_id) == [(32, 32, 0)]
    assert_all_right(rig)


def fill_pool_with_pulls(tenants, **limits):
    """Four loads take all the blocks, and as many wait for them."""
    prompts = [prompt(seed, 13) for seed in range(8)]
    rig = TieredRig(peer=computed(TieredRig(), *prompts), tiers=False, num_blocks=16, **limits)
    for each, tenant in zip(prompts, tenants, strict=False):
        rig.submit(each, handover="prefix", tenant=tenant)
        start_loads(rig)
    assert len(rig.loads) == 4 and not rig.planner.load().free_blocks
    return rig


def end_cancelled(rig):
    rig.run()
    for pending in (cancelled := [each for each in rig.loads if each.cancelled]):
        rig.end_load(pending, arrives=lambda _: False, error="it was cancelled")
    rig.run()
    return [pending.load.id for pending in cancelled]


@pytest.mark.parametrize(("tokens", "loads"), [(9, [3]), (25, [2, 3])])
def test_key_gets_its_share_from_one_whose_loads_from_a_frozen_peer_fill_the_pool(tokens, loads):
    rig = fill_pool_with_pulls("a" * 8)
    request_id = rig.submit(prompt(99, tokens), 1, tenant="b")
    assert end_cancelled(rig) == loads
    assert request_id in rig.ends
    assert_all_right(rig)


def test_loads_give_way_only_above_their_keys_share_and_to_a_key_within_its_own():
    rig = fill_pool_with_pulls("aaab")
    request_id = rig.submit(prompt(98, 9), 1, tenant="c")
    assert end_cancelled(rig) == [2] and request_id in rig.ends
    rig = fill_pool_with_pulls("aaab")
    rig.submit(prompt(99, 25), 1, tenant="b")
    assert not end_cancelled(rig)
    assert_all_right(rig)


def test_request_does_not_wait_for_a_long_load_of_which_it_needs_little():
    rig = evicted(TieredRig(), prompt(0), other := prompt(0)[:4] + prompt(1, 29))
    rig.submit(prompt(0))
    start_loads(rig)
    request_id = rig.submit(other)
    run_without(rig, rig.loads[0])
    assert rig.loaded(request_id) == [(32, 32, 0)]


@pytest.mark.parametrize("stage", ["query", "load"])
def test_urgent_request_preempts_though_the_one_before_it_waits_for_a_peer(stage):
    peer = computed(TieredRig(), prompt(0))
    rig = TieredRig({"scheduling_policy": "priority"}, peer=peer, max_num_seqs=1)
    idle = rig.submit(prompt(1, 3), 100, priority=5)
    rig.step()
    rig.submit(prompt(0), handover="prefix")
    rig.answer()
    if stage == "load":
        rig.answer()
    rig.step()
    assert not rig.preemptions(idle)
    urgent = rig.submit(prompt(2, 3))
    rig.step()
    assert rig.cached(urgent) and rig.preemptions(idle)
    assert_all_right(rig)


# ---- What the observer hears ----


@pytest.mark.parametrize(
    ("blocks", "events"),
    [
        (8, [("complete", Tier.PEER, 32), ("reused", {Tier.DISK: 8, Tier.PEER: 24})]),
        (2, [("partial", Tier.DISK, 8), ("reused", {Tier.DISK: 8})]),
        (0, [("failed", Tier.PEER, 0)]),
    ],
)
def test_observer_hears_of_each_load_and_of_what_its_request_used(blocks, events):
    rig = TieredRig(peer=computed(TieredRig(), prompt(0)))
    rig.evicts_to = Tier.DISK
    observer = LoadEvents(evicted(rig, prompt(0)[:9]))
    rig.submit(prompt(0), handover="prefix")
    start_loads(rig)
    rig.end_load(arrives=lambda entry: entry < blocks)
    assert_all_right(rig)
    assert observer.events == events


def test_cancelled_load_is_reported_once_and_counts_as_no_reuse():
    observer = LoadEvents(rig := evicted(TieredRig(), prompt(0)))
    request_id = rig.submit(prompt(0))
    start_loads(rig)
    rig.abort(request_id)
    rig.end_load(arrives=lambda entry: entry < 3)
    assert_all_right(rig)
    assert observer.events == [("cancelled", Tier.HOST, 12)]


def test_loaded_tokens_that_another_request_computed_first_are_only_cached():
    rig = evicted(TieredRig(), prompt(0))
    loading = rig.submit(prompt(0))
    start_loads(rig)
    rig.submit(prompt(0)[:13], prompt_logprobs=0)  # which never waits for a prefix
    rig.run()
    assert_all_right(rig)
    assert rig.loaded(loading) == [(32, 20, 0)]


@every_kind
def test_steps_are_blocked_by_a_load_only_while_it_lasts(kind):
    observer = LoadEvents(rig := evicted(TieredRig(**kind), prompt(0, 36)))
    rig.submit(prompt(1, 3), 40)
    rig.submit(prompt(0, 36))
    for action in (rig.answer_all, rig.end_load, list):
        rig.step()
        action()
    assert observer.blocked_by == [BlockedReason.KV_LOAD] * 2 + [BlockedReason.NOTHING]
    assert (rig.planner.load().blocked_by, rig.planner.load().loading) == ("", 0)


def test_loaded_request_that_lacks_a_row_is_blocked_by_that():
    rig = evicted(TieredRig(max_num_seqs=1), prompt(0))
    rig.submit(prompt(1, 3), 40)
    rig.submit(prompt(0))
    rig.answer()
    rig.step()
    rig.end_load()
    rig.step()
    assert (rig.planner.load().blocked_by, rig.planner.load().loading) == ("sequence_cap", 0)
