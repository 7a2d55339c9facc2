"""Whom a full queue refuses, and what a scheduling policy can decide."""

from collections import Counter
from typing import get_args, get_type_hints

import pytest

from octavo_core.protocol.request import End
from octavo_core.settings.scheduler import PlannerSettings
from scheduler_svc.core.queues.fcfs import FCFSQueue
from scheduler_svc.core.queues.policies import POLICIES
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


def test_a_prompt_that_has_started_or_is_resumed_is_never_displaced():
    rig = Rig({"max_queued_requests": 3}, max_num_seqs=1)
    rig.submit_choices(3, PROMPT, tenant="flood")
    rig.step()
    rig.submit(PROMPT, tenant="flood", output=[5])
    other = rig.submit(PROMPT, tenant="other")
    assert refused(rig) == [other]


class LeastServedFirst(FCFSQueue):
    """A policy for this test alone, which orders by key and preempts the second oldest."""

    def __init__(self, limits):
        super().__init__(limits)
        self.served = Counter()

    def candidates(self):
        return iter(sorted(super().candidates(), key=lambda s: self.served[s.request.tenant]))

    def charge(self, scheduled, plan):
        for running, tokens in zip(scheduled, plan.counts.tolist(), strict=True):
            self.served[running.state.request.tenant] += tokens

    def victim(self, running):
        return running[min(1, len(running) - 1)]


def test_a_policy_can_order_requests_by_what_their_keys_were_served(monkeypatch):
    monkeypatch.setitem(POLICIES, "fcfs", LeastServedFirst)
    rig = Rig({"enable_prefix_caching": False}, max_num_seqs=1)
    a, b = ([rig.submit(PROMPT, tenant=tenant) for _ in range(2)] for tenant in "ab")
    rig.finish()
    assert list(rig.ends) == [a[0], b[0], a[1], b[1]]


def test_a_policy_can_preempt_from_the_middle_of_the_batch(monkeypatch):
    monkeypatch.setitem(POLICIES, "fcfs", LeastServedFirst)
    rig = Rig(num_blocks=12)
    requests = [rig.submit([i] * 4, 30) for i in range(4)]
    rig.finish()
    assert rig.preemptions(requests[1]) > 0
    assert [rig.outputs[r] for r in requests] == [rig.expected(r) for r in requests]
