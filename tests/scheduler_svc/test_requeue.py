"""The scheduler's part in moving a waiting request: claims, withdrawals and the queue's front."""

from dataclasses import replace

import pytest

from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.replica import Load
from octavo_core.protocol.request import End
from octavo_core.protocol.room import Room
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.service import ServiceSettings
from scheduler_svc.claims import CLAIM_SECONDS, Claims
from scheduler_svc.scheduler import Scheduler
from tests.support.fake_engine import fake_spec
from tests.support.planning import Rig


class Bench:
    def __init__(self, rows, **planning):
        self.rig = Rig(max_num_seqs=rows)
        self.scheduler = Scheduler(ServiceSettings(), PlannerSettings(**planning), None)
        self.replica = self.scheduler.attach(self.rig.spec, b"")
        self.router = self.scheduler.connect()

    def submit(self, request_id, requeued=False):
        request = replace(self.rig.request([request_id, 2, 3], 2), id=request_id)
        submission = codec.encode_submission(self.replica.id, [request], requeued)
        message = pb.FromRouter(submissions=[submission])
        self.scheduler.receive(self.router, self.router.decode_submissions(message))

    async def ends(self):
        """Run to the end. Returns how each request ended, in the order that they did."""
        plans = self.replica.messages()
        while self.replica.planner.in_flight:
            plan = codec.decode_plan(await anext(plans))
            self.scheduler.complete(self.replica, self.rig.engine.launch(plan).output, 0.0)
        updates = codec.decode_updates((await anext(self.router.messages())).updates)
        return [(update.request_id, update.end) for update in updates if update.end]


async def test_only_a_waiting_request_is_withdrawn():
    bench = Bench(rows=1)
    bench.submit(1)
    bench.submit(2)
    bench.scheduler.receive(bench.router, (), withdrawals=[1, 2, 3])
    assert await bench.ends() == [(2, End.WITHDRAWN), (1, End.LENGTH)]
    assert not bench.router.placements


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
async def test_requeued_requests_go_first_in_their_order_and_no_full_queue_refuses_them(policy):
    bench = Bench(rows=1, max_queued_requests=1, scheduling_policy=policy)
    for request_id, requeued in enumerate([False, False, True, True, False], 1):
        bench.submit(request_id, requeued)
    assert await bench.ends() == [(5, End.REFUSED), *((each, End.LENGTH) for each in (1, 3, 4, 2))]


def test_room_is_granted_once_however_many_routers_claim_it(monkeypatch):
    monkeypatch.setattr("scheduler_svc.claims.CLAIM_SECONDS", 3600)
    bench = Bench(rows=4)
    bench.submit(1)
    granted = [bench.scheduler.claim_room(bench.replica.id, [3, 3]) for _ in range(3)]
    assert granted == [2, 1, 0]
    bench.submit(2, requeued=True)
    assert bench.scheduler.claim_room(bench.replica.id, [3]) == 0
    bench.scheduler.receive(bench.router, (), aborts=[2])
    assert bench.scheduler.claim_room(bench.replica.id, [3, 3]) == 1


def test_draining_or_unknown_replica_grants_nothing():
    bench = Bench(rows=4)
    bench.submit(1)
    bench.scheduler.drain(bench.replica, 60)
    assert [bench.scheduler.claim_room(each, [3]) for each in (bench.replica.id, "gone")] == [0, 0]


def idle(spec):
    figures = {"running": 0, "waiting": 0, "prefill_tokens": 0, "free_blocks": spec.num_blocks}
    return Room(spec, Load(replica_id=spec.id, **figures))


def test_claim_that_nothing_comes_for_lapses():
    spec, claims = fake_spec(max_num_seqs=1), Claims()
    times = 0, CLAIM_SECONDS / 2, CLAIM_SECONDS
    assert [claims.grant(idle(spec), [3], now) for now in times] == [1, 0, 1]


def test_idle_replica_has_room_for_one_request_of_its_whole_context():
    spec = fake_spec(num_blocks=8, windows=(32, 32), max_num_batched_tokens=16)
    assert spec.model.max_model_len > 8 * 16
    assert Claims().grant(idle(spec), [spec.model.max_model_len, 1], 0) == 1
