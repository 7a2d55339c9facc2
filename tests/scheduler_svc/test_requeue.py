"""The scheduler's part in moving a waiting request: claims, withdrawals and the queue's front."""

import pytest

from octavo_core.protocol import codec
from octavo_core.protocol.replica import Load
from octavo_core.protocol.request import End
from octavo_core.protocol.room import Room
from scheduler_svc.claims import CLAIM_SECONDS, Claims
from tests.scheduler_svc.bench import Bench
from tests.support.fake_engine import fake_spec


class RequeueBench(Bench):
    def __init__(self, rows, **planning):
        super().__init__(planning, max_num_seqs=rows)
        self.router = self.scheduler.connect()

    def send(self, request_id, requeued=False):
        self.submit(self.router, request_id, [request_id, 2, 3], requeued=requeued)

    async def ends(self):
        """Run to the end. Returns how each request ended, in the order that they did."""
        await self.run()
        updates = codec.decode_updates((await anext(self.router.messages())).updates)
        return [(update.request_id, update.end) for update in updates if update.end]


async def test_only_a_waiting_request_is_withdrawn():
    bench = RequeueBench(rows=1)
    bench.send(1)
    bench.send(2)
    bench.scheduler.receive(bench.router, (), withdrawals=[1, 2, 3])
    assert await bench.ends() == [(2, End.WITHDRAWN), (1, End.LENGTH)]
    assert not bench.router.placements


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
async def test_requeued_requests_go_first_in_their_order_and_no_full_queue_refuses_them(policy):
    bench = RequeueBench(rows=1, max_queued_requests=1, scheduling_policy=policy)
    for request_id, requeued in enumerate([False, False, True, True, False], 1):
        bench.send(request_id, requeued)
    assert await bench.ends() == [(5, End.REFUSED), *((each, End.LENGTH) for each in (1, 3, 4, 2))]


def test_room_is_granted_once_however_many_routers_claim_it(monkeypatch):
    monkeypatch.setattr("scheduler_svc.claims.CLAIM_SECONDS", 3600)
    bench = RequeueBench(rows=4)
    bench.send(1)
    granted = [bench.scheduler.claim_room(bench.replica.id, [3, 3]) for _ in range(3)]
    assert granted == [2, 1, 0]
    bench.send(2, requeued=True)
    assert bench.scheduler.claim_room(bench.replica.id, [3]) == 0
    bench.scheduler.receive(bench.router, (), aborts=[2])
    assert bench.scheduler.claim_room(bench.replica.id, [3, 3]) == 1


def test_draining_or_unknown_replica_grants_nothing():
    bench = RequeueBench(rows=4)
    bench.send(1)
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
