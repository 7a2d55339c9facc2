"""After a long step, a replica that keys share is planned for as late as will do."""

import asyncio
from dataclasses import replace

import pytest

from octavo_core.protocol import codec
from tests.scheduler_svc.bench import Bench


class TimedBench(Bench):
    """One request decodes, and its steps are reported to take `seconds`."""

    def __init__(self, seconds, tenants, **planning):
        super().__init__(planning)
        self.seconds, self.router = seconds, self.scheduler.connect()
        self.send(tenants[0], 1)
        self.send(tenants[1], 100)

    def send(self, tenant, max_tokens):
        self.submit(self.router, len(self.rig.requests), [1, 2], max_tokens, tenant=tenant)

    async def next_plan(self):
        return codec.decode_plan(await asyncio.wait_for(anext(self.plans), 60))

    async def complete(self, plans):
        for _ in range(plans):
            result = self.rig.engine.launch(await self.next_plan()).output
            result = replace(result, device_seconds=self.seconds)
            self.scheduler.complete(self.replica, result, held_seconds=0.0)


async def test_a_request_that_arrives_during_a_long_step_is_in_the_very_next():
    bench = TimedBench(1000.0, "ab")
    await bench.complete(6)
    bench.send("a", 1)
    assert bench.replica.planner.in_flight == 1
    await bench.complete(1)
    assert (await bench.next_plan()).new_requests


async def test_the_next_plan_does_not_wait_for_the_result():
    bench = TimedBench(0.5, "ab")
    await bench.complete(6)
    assert [(await bench.next_plan()).number for _ in range(2)] == [6, 7]


@pytest.mark.parametrize(
    ("seconds", "tenants", "planning"),
    [(1000.0, "aa", {}), (0.004, "ab", {}), (1000.0, "ab", {"plan_window": 2})],
    ids=["one key", "short steps", "fixed window"],
)
async def test_otherwise_the_window_is_filled_at_once(seconds, tenants, planning):
    bench = TimedBench(seconds, tenants, **planning)
    await bench.complete(6)
    assert bench.replica.planner.in_flight >= 2
