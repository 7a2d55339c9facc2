"""Which adapter has which slot when, with the real planner and the fake engine."""

import pytest

from octavo_core.protocol.request import End
from scheduler_svc.core.adapter_slots import CLOSE_AFTER, PREEMPT_AFTER
from scheduler_svc.core.queues.fair_queue import MAX_CANDIDATES
from tests.support.planning import Rig

PROMPT = list(range(1, 10))
LONG = 3000


def rig_with(slots, settings=None, **limits):
    settings = {"max_plan_steps": 1, "max_queued_requests": 10_000} | (settings or {})
    engine = {"check_kv": False, "step_seconds": 1e-9}
    return Rig(settings, engine, max_loras=slots, **{"num_blocks": 8192} | limits)


def run(rig, steps=1):
    """Each fetch is answered at once. Returns the digests that the plans load."""
    loaded = []
    for _ in range(steps):
        while not (plan := rig.plan()) and rig.fetches:
            rig.fetch()
        while rig.fetches:
            rig.fetch()
        if plan:
            rig.complete()
            loaded += [each.digest for each in plan.adapter_loads]
    return loaded


def steps_until_started(rig, request_id, each_step=lambda: None, most=LONG):
    for step in range(most):
        if rig.outputs[request_id]:
            return step
        each_step()
        run(rig)
    raise AssertionError("it starves")


def test_more_adapters_than_slots_give_their_own_tokens_and_share_no_prefix():
    rig = Rig(max_loras=2)
    ids = [rig.submit(PROMPT, 6, adapter=name) for name in ["", *"abcde"]]
    rig.finish()
    again = rig.submit(PROMPT, 6, adapter="a")
    rig.finish()
    assert [rig.outputs[each] for each in ids] == [rig.expected(each) for each in ids]
    assert len({tuple(rig.outputs[each]) for each in ids}) == len(ids)
    assert [rig.cached(each) for each in (*ids, again)] == [[0]] * len(ids) + [[8]]


def test_the_least_recently_used_adapter_gives_way():
    rig, loaded = rig_with(2), []
    for name in "abacab":
        rig.submit(PROMPT, 2, adapter=name)
        loaded += run(rig, 5)
    assert loaded == list("abcb")
    assert set(rig.planner.load().adapters_in_slots) == {"a", "b"}


def test_no_step_waits_for_a_fetch():
    rig = rig_with(2)
    slow, base = rig.submit(PROMPT, 2, adapter="a"), rig.submit(PROMPT, 5)
    for _ in range(5):
        rig.step()
    assert (rig.ends, len(rig.fetches)) == ({base: End.LENGTH}, 1)
    rig.finish()
    assert rig.outputs[slow] == rig.expected(slow)


@pytest.mark.parametrize("tenant", ["", "other"])
def test_base_requests_and_loaded_adapters_pass_any_number_that_wait(tenant):
    rig = rig_with(1)
    rig.submit(PROMPT, LONG, adapter="a", tenant=tenant)
    run(rig, 2)
    for _ in range(2 * MAX_CANDIDATES):
        rig.submit(PROMPT, 2, adapter="b")
    later = [rig.submit(PROMPT, 9), rig.submit([7], 9, adapter="a")]
    run(rig, 3)
    assert all(rig.outputs[each] for each in later)
    load = rig.planner.load()
    assert (load.waiting, load.blocked_by) == (2 * MAX_CANDIDATES, "adapter_slot")
    assert load.free_adapter_slots == 0


def test_a_plan_does_not_look_at_parked_requests(monkeypatch):
    rig, looks = rig_with(1), []
    rig.submit(PROMPT, LONG, adapter="a")
    for _ in range(100):
        rig.submit(PROMPT, 2, adapter="b")
    run(rig, 3)
    monkeypatch.setattr(rig.planner.adapters, "is_ready", looks.append)
    run(rig, 20)
    assert not looks


@pytest.mark.parametrize("tenant", ["", "other"])
@pytest.mark.parametrize("slots", [1, 3])
def test_no_request_starves_behind_popular_adapters(slots, tenant):
    rig = rig_with(slots)

    def keep_busy():
        for name in range(slots):
            rig.submit(PROMPT, 20, adapter=f"popular {name}")

    keep_busy()
    run(rig, 2)
    rare = rig.submit(PROMPT, 2, adapter="rare", tenant=tenant)
    assert CLOSE_AFTER <= steps_until_started(rig, rare, keep_busy) < 2 * CLOSE_AFTER
    assert not any(map(rig.preemptions, rig.requests))
    parked = {each.request.adapter for each in rig.planner._requests.values() if each.parked}
    assert len(parked) == 1, "only one slot was closed"


def test_a_slot_opens_again_when_the_request_that_waits_for_it_goes():
    rig = rig_with(1)
    rig.submit(PROMPT, LONG, adapter="a")
    waiting = rig.submit(PROMPT, 2, adapter="b")
    run(rig, 2 * CLOSE_AFTER)
    late = rig.submit(PROMPT, 2, adapter="a")
    run(rig, 5)
    assert not rig.outputs[late]
    rig.abort(waiting)
    assert steps_until_started(rig, late) == 1


def test_each_load_serves_all_that_wait_for_it():
    rig = rig_with(1)
    for name in "abc" * 20:
        rig.submit(PROMPT, 100, adapter=name)
    assert run(rig, 320) == list("abc")
    assert len(rig.ends) == 60


def test_abort_releases_the_slot():
    rig = rig_with(1)
    first, second = rig.submit(PROMPT, LONG, adapter="a"), rig.submit(PROMPT, 2, adapter="b")
    run(rig, 5)
    rig.abort(first)
    assert steps_until_started(rig, second) == 1


def test_keys_take_turns_at_the_slots():
    rig = rig_with(1)
    for name in range(50):
        rig.submit(PROMPT, 5, adapter=f"flood {name}", tenant="flood")
    run(rig, 3)
    rig.submit(PROMPT, 5, adapter="modest", tenant="modest")
    assert "modest" in run(rig, 30)[:2]


def test_a_key_with_no_slot_does_not_wait_for_the_end_of_anothers_long_request():
    rig = rig_with(1)
    long = rig.submit(PROMPT, 1000, adapter="a", tenant="first")
    run(rig, 2)
    own, other = (rig.submit(PROMPT, 2, adapter=name, tenant=name) for name in ("first", "other"))
    assert PREEMPT_AFTER <= steps_until_started(rig, other) < PREEMPT_AFTER + 20
    assert not rig.outputs[own]
    rig.finish()
    assert (rig.preemptions(long), rig.outputs[long]) == (1, rig.expected(long))


def test_a_light_key_waits_longer_for_a_heavy_keys_slot():
    rig = rig_with(1)
    rig.submit(PROMPT, LONG, adapter="a", tenant="heavy", weight=3)
    run(rig, 2)
    light = rig.submit(PROMPT, 2, adapter="b", tenant="light")
    assert 3 * PREEMPT_AFTER <= steps_until_started(rig, light) < 3 * PREEMPT_AFTER + 20


def test_an_urgent_request_preempts_only_a_slot_whose_requests_it_outranks():
    rig = rig_with(2, {"scheduling_policy": "priority"})
    equal = [rig.submit(PROMPT, 50, adapter="a", priority=priority) for priority in (0, 5)]
    lower = [rig.submit(PROMPT, 50, adapter="b", priority=5) for _ in range(3)]
    run(rig, 4)
    assert steps_until_started(rig, rig.submit(PROMPT, 2, adapter="c", priority=0)) <= 3
    rig.finish()
    assert list(map(rig.preemptions, equal + lower)) == [0, 0, 1, 1, 1]
    assert all(rig.outputs[each] == rig.expected(each) for each in rig.requests)


def test_urgent_requests_join_a_closed_slot_until_the_one_that_waits_has_aged():
    aging = 4 * CLOSE_AFTER
    rig = rig_with(1, {"scheduling_policy": "priority", "priority_aging_seconds": aging * 1e-9})
    rig.submit(PROMPT, 20, adapter="a")
    run(rig, 2)
    lazy = rig.submit(PROMPT, 2, adapter="b", priority=9)
    waited = steps_until_started(rig, lazy, lambda: rig.submit(PROMPT, 20, adapter="a"))
    assert aging <= waited < aging + CLOSE_AFTER


def test_plans_of_several_steps_count_towards_a_wait():
    rig = rig_with(1, {"max_plan_steps": 8})
    rig.submit(PROMPT, LONG, adapter="a", tenant="first")
    other = rig.submit(PROMPT, 2, adapter="b", tenant="other")
    assert steps_until_started(rig, other) < PREEMPT_AFTER / 4


def test_parked_requests_count_towards_the_queues_limit_and_can_be_shed():
    rig = rig_with(1, {"max_queued_requests": 3})
    rig.submit(PROMPT, LONG, adapter="a")
    run(rig, 2)
    parked = [rig.submit(PROMPT, 2, adapter="b") for _ in range(3)]
    run(rig, 2)
    refused = rig.submit(PROMPT, 2)
    rig.submit(PROMPT, 2, tenant="other")
    assert rig.ends == {refused: End.REFUSED, parked[-1]: End.REFUSED}


@pytest.mark.parametrize("slots", [0, 1])
def test_an_adapter_that_the_replica_lacks_ends_only_its_own_requests(slots):
    rig = rig_with(slots)
    rig.missing.add("gone")
    lacking, base = rig.submit(PROMPT, 2, adapter="gone"), rig.submit(PROMPT, 2)
    rig.finish()
    assert rig.ends == {lacking: End.NO_ADAPTER, base: End.LENGTH}
    assert rig.planner.load().adapters_in_slots == ()
