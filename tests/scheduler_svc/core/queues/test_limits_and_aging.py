"""Whom a full queue refuses, and how priorities age."""

from typing import get_args, get_type_hints

import pytest

from octavo_core.protocol.request import End
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.service import ServiceSettings
from scheduler_svc.core.queues.policies import POLICIES
from scheduler_svc.metrics import SchedulerMetrics
from scheduler_svc.scheduler import Scheduler
from tests.support.planning import Rig

PROMPT = [1] * 10


def refused(rig):
    return [request for request, end in rig.ends.items() if end is End.REFUSED]


def test_every_value_of_the_flag_has_a_policy():
    assert set(get_args(get_type_hints(PlannerSettings)["scheduling_policy"])) == set(POLICIES)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("limit", [{"max_queued_requests": 6}, {"max_queued_tokens": 60}])
def test_a_key_that_fills_the_queue_gives_way_until_the_shares_are_equal(policy, limit):
    rig = Rig(limit | {"scheduling_policy": policy})
    flood = [rig.submit(PROMPT, tenant="flood") for _ in range(7)]
    other = [rig.submit(PROMPT, tenant="other") for _ in range(4)]
    assert refused(rig) == [flood[6], flood[5], flood[4], flood[3], other[3]]
    assert "--" + next(iter(limit)).replace("_", "-") in rig.updates[flood[5]][0].error
    rig.finish()
    assert [rig.ends[r] for r in flood[:3] + other[:3]] == [End.LENGTH] * 6
    assert rig.planner.load().prefill_tokens == 0


def test_the_key_that_holds_most_loses_all_choices_of_its_newest_prompt():
    rig = Rig({"max_queued_requests": 8})
    rig.submit_choices(3, PROMPT, tenant="most")
    newest = rig.submit_choices(2, PROMPT, tenant="most")
    rig.submit_choices(3, PROMPT, tenant="less")
    rig.submit(PROMPT, tenant="new")
    assert refused(rig) == newest


def test_a_long_prompt_displaces_as_many_short_ones_as_it_needs():
    rig = Rig({"max_queued_tokens": 100})
    flood = [rig.submit(PROMPT, tenant="flood") for _ in range(10)]
    rig.submit([2] * 25, tenant="other")
    assert refused(rig) == flood[:-4:-1]


def test_a_prompt_that_would_make_its_key_the_largest_displaces_nobody():
    rig = Rig({"max_queued_tokens": 100})
    for _ in range(10):
        rig.submit(PROMPT, tenant="many")
    huge = rig.submit([2] * 80, tenant="huge")
    assert refused(rig) == [huge]


def test_a_prompt_that_has_started_or_is_resumed_is_never_shed_and_locks_nobody_out():
    rig = Rig({"max_queued_requests": 3}, max_num_seqs=1)
    rig.submit_choices(3, PROMPT, tenant="flood")
    rig.step()
    rig.submit(PROMPT, tenant="flood", output=[5])
    others = [rig.submit(PROMPT, tenant=f"other {i}") for i in range(4)]
    assert refused(rig) == [others[3]]  # only at twice the limit
    more = rig.submit(PROMPT, tenant="flood")
    assert refused(rig) == [others[3], more]


def test_a_flood_that_gathers_from_other_replicas_locks_nobody_out():
    rig = Rig({"max_queued_requests": 3})
    flood = [rig.request(PROMPT, tenant="flood") for _ in range(9)]
    for request in flood:
        rig.planner.submit([request], requeued=True)
    rig.submit(PROMPT, tenant="other")
    assert refused(rig) == [request.id for request in flood[:1:-1]]


def test_a_prompt_counts_once_however_many_choices_share_it():
    rig = Rig({"max_queued_tokens": 30}, max_num_seqs=1)
    calls = [rig.submit_choices(16, [i] * 10, 1) for i in range(4)]
    assert refused(rig) == calls[3]
    left = []
    while not rig.planner.idle:
        rig.step()
        left.append(rig.planner.queue.tokens)
    assert left[:48] == [30] * 15 + [20] * 16 + [10] * 16 + [0]


def test_an_urgent_request_takes_the_place_of_the_least_urgent_of_its_own_key():
    rig = Rig({"scheduling_policy": "priority", "max_queued_requests": 3})
    queued = [rig.submit(PROMPT, priority=priority) for priority in (5, 9, 7)]
    rig.submit(PROMPT, priority=-1)
    least = rig.submit(PROMPT, priority=7)
    assert refused(rig) == [queued[1], least]


def test_refusals_are_counted_by_reason_and_limit():
    planning = PlannerSettings(max_queued_requests=4, max_queued_tokens=35)
    scheduler, rig = Scheduler(ServiceSettings(), planning, None), Rig()
    planner = scheduler.attach(rig.spec, b"").planner
    for tenant, n in [("a", 2), ("a", 2), ("a", 3), ("b", 1), ("a", 1), ("c", 1)]:
        planner.submit([rig.request(PROMPT, tenant=tenant) for _ in range(n)])
    planner.submit([rig.request(PROMPT * 3, tenant="d")])
    [family] = (m for m in SchedulerMetrics(scheduler).collect() if m.name.endswith("refusals"))
    assert {(s.labels["reason"], s.labels["limit"]): s.value for s in family.samples} == {
        ("queue_full", "requests"): 3 + 1,
        ("queue_full", "tokens"): 0,
        ("shed", "requests"): 2 + 1,
        ("shed", "tokens"): 0,
    }


def aging(**limits):
    """A rig in which a request is old after 20 steps."""
    settings = {"scheduling_policy": "priority", "priority_aging_seconds": 20 * 2**-20}
    return Rig(settings | {"max_plan_steps": 1}, {"step_seconds": 2**-20}, **limits)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("priority", [1, 2**31 - 1])
def test_no_stream_of_urgent_requests_starves_another(priority, rows):
    rig = aging(max_num_seqs=rows)
    lesser = rig.submit(PROMPT, 30, priority=priority)
    for step in range(20 + 30 + 2):
        for _ in range(rows):
            rig.submit([step % 40], 3, priority=-step)
        rig.step()
        assert step >= 19 or not rig.outputs[lesser]
    assert (rig.ends[lesser], rig.preemptions(lesser)) == (End.LENGTH, 0)
    assert rig.outputs[lesser] == rig.expected(lesser)


def test_an_urgent_request_starts_at_once_though_a_long_queue_has_aged():
    rig = aging(max_num_seqs=8, num_blocks=256)
    for i in range(200):
        rig.submit([i % 40], 25 + i % 11, priority=1)
    aged = []
    for _ in range(100):
        rig.step()
        aged.append(sum(running.state.aged for running in rig.planner.batch.running))
    assert max(aged) == 2
    urgent = rig.submit(PROMPT, priority=0)
    rig.step(), rig.step()
    assert rig.outputs[urgent]


def test_age_changes_nothing_among_equal_priorities():
    rig = aging(max_num_seqs=8, num_blocks=256)
    requests = [rig.submit([i], 30) for i in range(40)]
    rig.finish()
    assert (list(rig.ends), sum(map(rig.preemptions, requests))) == (requests, 0)
