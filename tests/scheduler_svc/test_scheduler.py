"""The scheduler between routers and replicas, with time and results fed by hand."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.request import End, Update
from octavo_core.protocol.updates import REQUEST_ID_LIMIT, UpdateBatch
from scheduler_svc.streams import MAX_UPDATES, RouterStream
from tests.scheduler_svc.bench import Bench, heard
from tests.support.examples import example


async def test_two_routers_may_use_the_same_request_id():
    bench = Bench()
    routers = [bench.scheduler.connect() for _ in range(2)]
    expected = [bench.submit(router, 7, [i, 2, 3]) for i, router in enumerate(routers)]
    await bench.run()
    assert [(await heard(router))[0] for router in routers] == [{7: each} for each in expected]
    assert [router.placements for router in routers] == [{}, {}]


async def test_a_router_that_leaves_frees_its_blocks_and_harms_no_other():
    bench = Bench()
    leaving, staying = bench.scheduler.connect(), bench.scheduler.connect()
    bench.submit(leaving, 1, [1] * 9, 100)
    expected = bench.submit(staying, 1, [1] * 9)
    bench.scheduler.disconnect(leaving)
    await bench.run()
    assert await heard(staying) == ({1: expected}, {1: End.LENGTH})
    assert bench.replica.planner.load().free_blocks == bench.rig.spec.num_blocks


@pytest.mark.parametrize(("heartbeats", "limit"), [(False, 5), (True, 20)])
async def test_a_replica_is_lost_if_it_is_silent_or_its_step_never_ends(heartbeats, limit):
    bench = Bench()
    router = bench.scheduler.connect()
    bench.submit(router, 1, [1, 2])
    for _ in range(limit + 1):
        assert bench.scheduler.replicas
        if heartbeats:
            bench.replica.silent_seconds = 0
        bench.scheduler.tick(1)
    assert not bench.scheduler.replicas
    assert (await heard(router))[1] == {1: End.LOST}


async def test_a_draining_replica_finishes_what_runs_and_moves_the_rest():
    bench = Bench(max_num_seqs=1)
    router = bench.scheduler.connect()
    bench.submit(router, 1, [1, 2], 5)
    bench.submit(router, 2, [3, 4])
    bench.scheduler.drain(bench.replica, 3)
    bench.submit(router, 3, [5, 6])
    await bench.run()
    assert (await heard(router))[1] == {1: End.LENGTH, 2: End.MOVED, 3: End.MOVED}
    assert not bench.scheduler.replicas


async def test_when_the_time_to_drain_is_up_running_requests_move_at_no_cost():
    bench = Bench()
    router = bench.scheduler.connect()
    bench.submit(router, 1, [1, 2], 50)
    bench.scheduler.drain(bench.replica, 3)
    bench.scheduler.tick(3)
    assert (await heard(router))[1] == {1: End.MOVED}


async def test_a_request_that_needs_a_missing_feature_fails_alone_and_by_name():
    bench = Bench()
    router = bench.scheduler.connect()
    bench.submit(router, 1, [1, 2], features=["novelty"])
    expected = bench.submit(router, 2, [3, 4])
    await bench.run()
    failed, *rest = codec.decode_updates((await anext(router.messages())).updates)
    assert (failed.request_id, failed.end) == (1, End.FAILED)
    assert f"it uses novelty, which replica {bench.replica.id} does not support" == failed.error
    assert {update.request_id for update in rest} == {2}
    assert [token for update in rest for token in update.token_ids] == expected


async def test_a_feature_that_the_scheduler_would_drop_is_not_offered_to_routers():
    bench = Bench()
    later = replace(bench.rig.spec, id="later", features=frozenset({"min_p", "novelty"}))
    bench.scheduler.attach(later, b"")
    message = await anext(bench.scheduler.connect().messages())
    assert list(message.replica_list.replicas[1].features) == ["min_p"]


async def test_a_submission_that_cannot_be_read_fails_alone():
    bench = Bench()
    router, request = bench.scheduler.connect(), bench.rig.request([1, 2], 2)
    broken, sound = (
        codec.encode_submission(bench.replica.id, [replace(request, id=number)])
        for number in (1, 2)
    )
    broken.prompt = b"odd"
    submissions = router.decode_submissions(pb.FromRouter(submissions=[broken, sound]))
    bench.scheduler.receive(router, submissions)
    await bench.run()
    assert (await heard(router))[1] == {1: End.FAILED, 2: End.LENGTH}
    assert router.submissions_seen == 2


async def test_the_backlog_of_a_router_goes_out_in_order_in_bounded_messages():
    router = RouterStream(0)
    updates = [Update(1, offset, [7]) for offset in range(MAX_UPDATES + 5)]
    for start in range(0, len(updates), 1000):
        router.send_updates(UpdateBatch.of(updates[start : start + 1000]))
    router.close()
    offsets = [
        codec.decode_updates(message.updates).offsets.tolist()
        async for message in router.messages()
    ]
    assert offsets == [list(range(MAX_UPDATES)), list(range(MAX_UPDATES, MAX_UPDATES + 5))]


async def test_a_message_holds_one_set_of_prompt_logprobs_at_most():
    router, scored = RouterStream(0), example(Update).prompt_logprobs
    updates = [Update(i, 0, [7], prompt_logprobs=scored if i % 2 else None) for i in range(5)]
    router.send_updates(UpdateBatch.of(updates))
    router.close()
    batches = [codec.decode_updates(message.updates) async for message in router.messages()]
    assert [batch.request_ids.tolist() for batch in batches] == [[0, 1], [2, 3], [4]]


async def test_a_router_gets_nothing_that_was_in_flight_for_the_one_whose_number_it_has():
    bench = Bench()
    gone = bench.scheduler.connect()
    bench.submit(gone, 1, [1, 2], 50)
    bench.scheduler.disconnect(gone)
    router = bench.scheduler.connect()
    expected = bench.submit(router, 1, [3, 4])
    await bench.run()
    assert router.number == gone.number
    assert await heard(router) == ({1: expected}, {1: End.LENGTH})


async def test_an_id_that_would_be_taken_for_another_routers_is_refused():
    bench = Bench()
    with pytest.raises(ValueError, match="must lie below"):
        bench.submit(bench.scheduler.connect(), REQUEST_ID_LIMIT, [1, 2])


async def test_the_round_trip_is_the_wait_for_a_result_less_its_time_at_the_worker(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 100.0, time=lambda: 0.0)
    monkeypatch.setattr("scheduler_svc.streams.time", clock)
    bench = Bench()
    bench.submit(bench.scheduler.connect(), 1, [1, 2], 50)
    clock.monotonic = lambda: 110.0
    for _ in range(2):
        plan = codec.decode_plan(await anext(bench.plans))
        bench.scheduler.complete(bench.replica, bench.rig.engine.launch(plan).output, 7.0)
    assert bench.replica.planner.pacing.round_trip == 3.0
