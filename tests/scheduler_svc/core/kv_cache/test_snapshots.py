"""Where a recurrent model's state is saved, and what is kept. The fake checks every restore."""

import random
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pytest

from octavo_core.protocol.codec import decode_plan, encode_plan
from tests.support.fake_engine import FakeEngine, extend
from tests.support.planning import VOCAB_SIZE, Rig

SNAPSHOT = 100  # blocks, as at published shapes


def hybrid(settings=None, engine=None, **limits):
    defaults = {"block_size": 16, "num_blocks": 4096, "snapshot_blocks": SNAPSHOT}
    return Rig(settings, engine, **defaults | limits)


def text(seed, length):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


def serve(rig, prompt, max_tokens=1, **options):
    """The tokens that it found cached, and the whole text."""
    request_id = rig.submit(prompt, max_tokens, **options)
    rig.finish()
    assert rig.outputs[request_id] == rig.expected(request_id)
    return rig.cached(request_id)[0], [*prompt, *rig.outputs[request_id]]


def kept(rig):
    return len(rig.planner.kv_cache.pool.snapshots)


def published(rig):
    return sorted(depth for _, depth in rig.planner.kv_cache.published.snapshot())


def with_drafts(**limits):
    chance = random.Random(0)
    engine = {"accept": lambda drafts: chance.randint(0, drafts)}
    rig = hybrid({"plan_window": 3}, engine, spec_tokens=5, **limits)
    rig.planner._drafting.choose = lambda running: [chance.randint(0, 5) for _ in running]
    return rig


def with_long_plans(**limits):
    rig = hybrid({"plan_window": 3, "max_plan_steps": 64}, **limits)
    rig.planner.pacing.steps = lambda *_: 23
    return rig


RIGS = {
    "plain": hybrid,
    "drafts": with_drafts,
    "long plans": with_long_plans,
    "pipeline": lambda: with_drafts(pp_size=3),
    "windows": lambda: hybrid(windows=(None, 40)),
}


@pytest.mark.parametrize("make", RIGS.values(), ids=RIGS)
def test_the_next_turn_resumes_near_the_end_of_a_reply_and_few_snapshots_are_left(make):
    rig = make()
    _, first = serve(rig, text(0, 100), 500, temperature=1.0)
    assert kept(rig) == 3  # near the prompt's end, at the last indexed depth, and the last one
    assert serve(rig, [*first, 1, 2])[0] == 576


def test_a_next_turn_that_drops_the_reply_and_respells_the_prompts_end_still_hits():
    rig, prompt = hybrid(), text(0, 1954)
    serve(rig, prompt, 100)
    assert serve(rig, [*prompt[:-6], *text(1, 40)])[0] == 1936


def test_a_next_turn_that_lacks_the_last_tokens_of_the_reply_has_the_snapshot_before():
    rig = hybrid()
    _, first = serve(rig, text(0, 10), 700)
    assert serve(rig, [*first[:700], *text(1, 40)])[0] == 640


def test_tokens_planned_past_a_stop_leave_no_snapshot():
    rig = with_long_plans()
    _, whole = serve(hybrid(), prompt := text(3, 50), 20)
    stop = whole[61]
    serve(rig, prompt, 100, stop_ids=frozenset({stop}))
    assert not kept(rig) and rig.planner.kv_cache.cached_blocks <= 4


@pytest.mark.parametrize("make", [with_drafts, with_long_plans])
def test_no_copy_stands_in_for_one_that_was_evicted_in_flight_or_lies_past_a_stop(make):
    rig = make(block_size=2, snapshot_blocks=3, num_blocks=200)
    pool, chance, state_of, checked = rig.planner.kv_cache.pool, random.Random(1), {}, set()
    for seed in range(20):
        stops = frozenset(range(VOCAB_SIZE // 40))
        request_id = rig.submit(prompt := text(seed, 5), 90, temperature=1.0, stop_ids=stops)
        whole = [*prompt, *rig.expected(request_id)]
        states = list(accumulate(whole, extend, initial=0))[2::2]
        state_of.update(zip(rig.state(whole).hashes(2), states, strict=True))
        while request_id not in rig.ends:
            while rig.plan() is not None:
                if chance.random() < 0.3:
                    pool.free(pool.allocate(pool.free_blocks))
            rig.complete()
            for name, snapshot in pool.snapshots.items():
                rig.engine.check_snapshot([snapshot.block, *snapshot.rest], state_of[name])
                checked.add(name)
    assert len(checked) > 5


def test_a_snapshot_is_found_only_under_its_own_cache_root():
    rig = hybrid()
    _, first = serve(rig, text(0, 100), 100, salt="a")
    assert [serve(rig, [*first, 1], salt=salt)[0] for salt in ("b", "a")] == [0, 192]


def test_a_system_prompt_gets_a_snapshot_when_it_is_seen_again():
    rig, system = hybrid(), text(0, 520)
    hits = [serve(rig, system + text(seed, 200))[0] for seed in range(1, 5)]
    assert hits == [0, 0, 512, 512]


def test_requests_that_arrive_together_compute_their_system_prompt_once():
    rig, system = hybrid(max_num_batched_tokens=256), text(0, 520)
    ids = [rig.submit(system + text(seed, 200)) for seed in range(1, 6)]
    rig.finish()
    assert [rig.cached(each) for each in ids] == [[0], *[[512]] * 4]


@pytest.mark.parametrize("budget", [2048, 64])
def test_choices_wait_for_the_first_ones_snapshot(budget):
    rig = hybrid(max_num_batched_tokens=budget)
    ids = rig.submit_choices(4, text(0, 600), 5, temperature=1.0)
    rig.finish()
    assert [rig.cached(each) for each in ids] == [[0], *[[592]] * 3]
    assert all(rig.outputs[each] == rig.expected(each) for each in ids)


def test_a_waiting_request_goes_on_when_the_one_that_it_waits_for_is_aborted():
    rig = hybrid(max_num_batched_tokens=64)
    first, second = rig.submit_choices(2, text(0, 600))
    for _ in range(3):
        rig.step()
    rig.abort(first)
    rig.finish()
    assert rig.outputs[second] == rig.expected(second)


def test_a_short_prompt_takes_one_step_and_no_snapshot():
    rig = hybrid()
    rig.submit(text(0, 60))
    plan = rig.step()
    assert plan.counts.tolist() == [60] and not plan.saves


@pytest.mark.parametrize(("publishes", "chunks"), [(True, [1792, 192, 16]), (False, [1984, 16])])
def test_only_a_registry_earns_a_snapshot_at_an_indexed_depth(publishes, chunks):
    rig = hybrid()
    rig.planner.kv_cache._snapshots._publishes = publishes
    rig.submit(text(0, 2000))
    assert [rig.step().counts.item() for _ in chunks] == chunks


def test_a_prefix_is_published_once_its_snapshot_is_written_and_withdrawn_with_it():
    rig = hybrid(num_blocks=400)
    rig.submit(text(0, 2000), 1)
    rig.plan()
    assert published(rig) == []
    rig.finish()
    assert published(rig) == [112]
    serve(rig, text(1, 50), 1)
    rig.planner.kv_cache.pool.free(rig.planner.kv_cache.pool.allocate(400 - 125 - 3))
    assert not kept(rig) and published(rig) == []
    assert rig.planner.kv_cache.lookup(rig.state(text(0, 2000))).seen_depth == 124  # KV goes last


def test_a_preempted_request_resumes_from_its_own_output():
    rig = hybrid({"scheduling_policy": "priority"}, max_num_seqs=1)
    victim = rig.submit(text(0, 20), 400, priority=1)
    while len(rig.outputs[victim]) < 300:
        rig.step()
    serve(rig, text(1, 20), priority=0)
    assert rig.cached(victim) == [0, 256] and rig.outputs[victim] == rig.expected(victim)


def test_snapshots_delay_nobody_and_are_done_without_in_a_small_pool():
    plans = {}
    for size in (0, SNAPSHOT):
        rig = hybrid(num_blocks=90, snapshot_blocks=size)
        ids = [rig.submit(text(seed, 300), 100) for seed in range(3)]
        rig.finish()
        assert not kept(rig) and not any(map(rig.preemptions, ids))
        plans[size] = rig.planner._next_number
    assert plans[0] == plans[SNAPSHOT]


def test_many_running_outputs_do_not_flush_a_finished_conversation():
    rig = hybrid(num_blocks=2000)
    _, first = serve(rig, text(0, 1000), 10)
    for seed in range(1, 21):  # their snapshots would fill the pool twice
        rig.submit(text(seed, 10), 400)
    while len(rig.outputs[20]) < 200:
        rig.step()
    assert rig.planner.kv_cache.lookup(rig.state([*first, 1])).depth == 62


def test_without_prefix_caching_no_state_is_copied():
    rig = hybrid({"enable_prefix_caching": False})
    rig.submit(text(0, 300), 100)
    while not rig.planner.idle:
        assert not rig.step().saves


def test_copies_cross_the_wire():
    rig, prompt = hybrid(), text(0, 100)
    serve(rig, prompt)
    rig.submit(prompt + text(1, 100))
    sent = rig.plan()
    received = decode_plan(encode_plan(sent))
    for own, theirs in ((sent.restores, received.restores), (sent.saves, received.saves)):
        assert theirs[0].block_ids.tolist() == own[0].block_ids.tolist()


@pytest.mark.parametrize("fault", ["a step late", "never", "over KV"])
def test_the_fake_catches_a_bad_save(fault):
    rig, launch = with_long_plans(), FakeEngine.launch

    def faulty(plan):
        saves = [replace(each, step=(each.step + 1) % plan.steps) for each in plan.saves]
        if fault == "over KV":
            saves = [replace(each, block_ids=np.arange(SNAPSHOT)) for each in plan.saves]
        return launch(rig.engine, replace(plan, saves=[] if fault == "never" else saves))

    rig.engine.launch = faulty
    with pytest.raises(AssertionError, match="a wrong or unwritten"):
        serve(rig, [*serve(rig, text(0, 10), 100)[1], 1])
