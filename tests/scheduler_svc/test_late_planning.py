"""After a long step, a replica that keys share is planned for as late as will do."""

import asyncio
from dataclasses import replace

import pytest

from octavo_core.protocol import codec
from octavo_core.protocol.request import Submission
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.service import ServiceSettings
from scheduler_svc.scheduler import Scheduler
from tests.support.planning import Rig


class Bench:
    """One request decodes, and its steps are reported to take `seconds`."""

    def __init__(self, seconds, tenants, **planning):
        self.seconds, self.rig = seconds, Rig()
        self.scheduler = Scheduler(ServiceSettings(), PlannerSettings(**planning), None)
        self.replica = self.scheduler.attach(self.rig.spec, b"")
        self.router, self.plans = self.scheduler.connect(), self.replica.messages()
        self.submit(tenants[0], 1)
        self.submit(tenants[1], 100)

    def submit(self, tenant, max_tokens):
        request = self.rig.request([1, 2], max_tokens, tenant=tenant)
        submission = Submission(replica_id=self.replica.id, requests=[request])
        self.scheduler.receive(self.router, [submission])

    async def next_plan(self):
        return codec.decode_plan(await asyncio.wait_for(anext(self.plans), 60))

    async def run(self, plans):
        for _ in range(plans):
            result = self.rig.engine.launch(await self.next_plan()).output
            result = replace(result, device_seconds=self.seconds)
            self.scheduler.complete(self.replica, result, held_seconds=0.0)


async def test_a_request_that_arrives_during_a_long_step_is_in_the_very_next():
    bench = Bench(1000.0, "ab")
    await bench.run(6)
    bench.submit("a", 1)
    assert bench.replica.planner.in_flight == 1
    await bench.run(1)
    assert (await bench.next_plan()).new_requests


async def test_the_next_plan_does_not_wait_for_the_result():
    bench = Bench(0.5, "ab")
    await bench.run(6)
    assert [(await bench.next_plan()).number for _ in range(2)] == [6, 7]


@pytest.mark.parametrize(
    ("seconds", "tenants", "planning"),
    [(1000.0, "aa", {}), (0.004, "ab", {}), (1000.0, "ab", {"plan_window": 2})],
    ids=["one key", "short steps", "fixed window"],
)
async def test_otherwise_the_window_is_filled_at_once(seconds, tenants, planning):
    bench = Bench(seconds, tenants, **planning)
    await bench.run(6)
    assert bench.replica.planner.in_flight >= 2
