"""What becomes of a call when its replica refuses it, leaves or dies."""

import asyncio
import time
from dataclasses import replace

import pytest

from octavo_core.api.call import GenerateInput
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.errors import (
    InvalidRequest,
    ModelNotFound,
    Overloaded,
    RequestFailed,
    StartupError,
    Unavailable,
)
from octavo_core.protocol.features import KNOWN_FEATURES
from octavo_core.protocol.request import End, Update
from router.routing.attempts import History
from router.routing.placement import Placement
from tests.router.routing.calls import scheduler_of, start, tokens
from tests.router.scripted import PATIENCE, ScriptedScheduler, running_router, spec, until


async def test_resumed_request_keeps_its_seed_and_output_and_ignores_late_updates():
    async with scheduler_of(2) as scheduler, running_router(scheduler) as router:
        call = start(router, temperature=1.0)
        first_replica, [first] = await scheduler.submission()
        scheduler.send(first, [10, 11])
        scheduler.send(first, end=End.LOST)
        second_replica, [second] = await scheduler.submission()
        scheduler.send(first, [99], at=2)
        scheduler.send(second, [12, 13, 14, 15], end=End.LENGTH)

        assert await call == [10, 11, 12, 13, 14, 15]
        assert second_replica != first_replica
        assert (second.output, second.sampling) == ([10, 11], first.sampling)
        receipt = call.deltas[-1].receipt
        assert (receipt.replica, receipt.migrations) == (second_replica, 1)
        assert receipt.seed == first.sampling.seed


@pytest.fixture
def endless_window(monkeypatch):
    """Every token that may be held is, for longer than any test waits."""
    for name in ("SHORTEST_WINDOW", "MAX_WINDOW"):
        monkeypatch.setattr(f"router.routing.waker.{name}", 3600)


@pytest.mark.parametrize("end", [End.LENGTH, End.FAILED, End.LOST])
async def test_first_token_leaves_at_once_and_an_end_releases_the_held_ones(endless_window, end):
    async with scheduler_of(1) as scheduler, running_router(scheduler) as router:
        call = start(router, max_tokens=4 if end is End.LENGTH else 9)
        _, [request] = await scheduler.submission()
        scheduler.send(request, [1])
        await until(lambda: call.deltas)
        scheduler.send(request, [2], at=1)
        scheduler.send(request, [3], at=2)
        scheduler.send(request, [4], at=3)
        scheduler.send(request, at=4, end=end)
        await until(lambda: len(call.deltas) > 1)
        assert [delta.token_ids for delta in call.deltas] == [[1], [2, 3, 4]]
        call.cancel()
        await asyncio.gather(call, return_exceptions=True)


async def test_reader_that_returns_while_its_last_tokens_are_held_gets_them(endless_window):
    given = GenerateInput(prompt=[1], params=SamplingParams(max_tokens=3))
    async with (
        scheduler_of(1) as scheduler,
        running_router(scheduler) as router,
        router.dispatcher.prepare(given) as call,
    ):
        placement = Placement(router.dispatcher.routing, call.prepared, History())
        first = asyncio.create_task(placement.next())
        _, [request] = await scheduler.submission()
        scheduler.send(request, [1])
        await first
        placement.receive(Update(request.id, 1, [2]), time.monotonic())
        placement.receive(Update(request.id, 2, [3], end=End.LENGTH), time.monotonic())
        assert (await placement.next()).token_ids == [2, 3]
        assert await placement.next() is None


async def test_unknown_end_fails_and_aborts_its_request_and_spares_the_stream():
    async with scheduler_of(1) as scheduler, running_router(scheduler) as router:
        broken = start(router)
        _, [first] = await scheduler.submission()
        sound = start(router, max_tokens=1)
        _, [second] = await scheduler.submission()
        scheduler.send_unknown_end(first)
        scheduler.send(second, [5], end=End.LENGTH)
        with pytest.raises(RequestFailed, match="'paused' is not a valid End"):
            await broken
        assert await sound == [5]
        await until(lambda: scheduler.aborts == [first.id])
        assert scheduler.connections == 1


async def test_request_goes_only_to_replicas_with_its_features_also_when_it_moves():
    older = [replace(spec(f"old{i}"), features=KNOWN_FEATURES - {"min_p"}) for i in range(4)]
    async with (
        ScriptedScheduler(*older, spec("new")) as scheduler,
        running_router(scheduler, replica_timeout=0.1) as router,
    ):
        calls = [start(router, temperature=1.0, min_p=0.1) for _ in range(5)]
        placed = [await scheduler.submission() for _ in calls]
        assert {replica for replica, _ in placed} == {"new"}
        for _, [request] in placed:
            scheduler.send(request, end=End.MOVED)
        for call in calls:
            with pytest.raises(Unavailable, match="uses min_p, which no replica of m"):
                await call

        plain = start(router, temperature=1.0, max_tokens=1)
        replica, [request] = await scheduler.submission()
        scheduler.send(request, [5], end=End.LENGTH)
        assert replica.startswith("old") and await plain == [5]


async def test_choices_travel_together_and_only_unfinished_ones_move():
    async with scheduler_of(4) as scheduler, running_router(scheduler) as router:
        call = start(router, n=2, max_tokens=2, temperature=1.0)
        _, [zero, one] = await scheduler.submission()
        scheduler.send(zero, [5, 6], end=End.LENGTH)
        scheduler.send(one, [7], end=End.LOST)
        _, [moved] = await scheduler.submission()
        scheduler.send(moved, [8], end=End.LENGTH)
        assert await call == [5, 6]
        assert (moved.sampling.choice, tokens(call.deltas, 1)) == (1, [7, 8])


@pytest.mark.parametrize("outcome", ["placed", "cancelled"])
async def test_running_choices_flow_while_a_sibling_waits_for_a_replica(outcome):
    async with scheduler_of(1) as s, running_router(s, replica_timeout=3600) as router:
        call = start(router, n=2, max_tokens=2, temperature=1.0)
        _, [zero, one] = await s.submission()
        s.send(zero, [5], end=End.MOVED)
        await until(lambda: tokens(call.deltas) == [5] and router.replicas() == 0)
        s.send(one, [7])
        await until(lambda: tokens(call.deltas, 1) == [7])
        s.send(one, [8], at=1, end=End.LENGTH)
        await until(lambda: tokens(call.deltas, 1) == [7, 8])
        if outcome == "placed":
            s.announce(spec("again"))
            _, [moved] = await s.submission()
            s.send(moved, [6], end=End.LENGTH)
            assert await call == [5, 6]
        else:
            call.cancel()
        await until(
            lambda: not any(Placement._place.__qualname__ in repr(t) for t in asyncio.all_tasks())
        )


async def test_choice_that_finds_no_replica_in_time_ends_its_running_siblings():
    async with scheduler_of(1) as s, running_router(s, replica_timeout=0.1) as router:
        call = start(router, n=2, temperature=1.0)
        _, [zero, one] = await s.submission()
        s.send(zero, [5], end=End.MOVED)
        with pytest.raises(Unavailable, match="--replica-timeout"):
            await asyncio.wait_for(call, PATIENCE)
        await until(lambda: s.aborts == [one.id])


async def test_third_crash_ends_a_request_and_drains_do_not_count():
    async with scheduler_of(8) as scheduler, running_router(scheduler) as router:
        call = start(router, max_tokens=100)
        for end in (End.MOVED, End.LOST, End.MOVED, End.LOST, End.MOVED, End.LOST):
            _, [request] = await scheduler.submission()
            scheduler.send(request, [1], end=end)
        with pytest.raises(RequestFailed, match="3 replicas were lost"):
            await call
        assert tokens(call.deltas) == [1] * 6
        assert router.replicas() == 2


async def test_full_queue_sends_a_request_to_the_next_replica_and_then_it_is_overloaded():
    async with scheduler_of(3) as scheduler, running_router(scheduler) as router:
        call, tried = start(router), []
        for _ in range(3):
            replica, [request] = await scheduler.submission()
            scheduler.send(request, end=End.REFUSED)
            tried.append(replica)
        with pytest.raises(Overloaded, match="--max-queued-requests"):
            await call
        assert sorted(tried) == ["r0", "r1", "r2"]
        assert (router.replicas(), router.dispatcher.open_requests) == (3, 0)


async def test_stream_under_way_waits_for_room_in_a_full_queue():
    async with scheduler_of(2) as scheduler, running_router(scheduler, replica_timeout=0) as router:
        call = start(router, max_tokens=2)
        for token_ids, end in [([1], End.LOST), *[([], End.REFUSED)] * 2, ([2], End.LENGTH)]:
            _, [request] = await scheduler.submission()
            scheduler.send(request, token_ids, end=end)
        assert await call == [1, 2]


async def test_request_that_is_shed_after_a_move_is_subject_to_the_limits_again():
    async with scheduler_of(3) as scheduler, running_router(scheduler) as router:
        call, requeued = start(router), []
        for end in (End.MOVED, End.REFUSED, End.REFUSED):
            _, [request] = await scheduler.submission()
            requeued.append(request.id in scheduler.requeued)
            scheduler.send(request, end=end)
        with pytest.raises(Overloaded):
            await call
        assert requeued == [False, True, False]


async def test_request_waits_for_a_replica_of_its_own_identity(caplog):
    async with scheduler_of(1) as scheduler, running_router(scheduler) as router:
        call = start(router, max_tokens=2)
        _, [request] = await scheduler.submission()
        newer = spec("newer", identity="two", block_size=32)
        scheduler.announce(spec("r0"), newer)
        scheduler.send(request, [1], end=End.LOST)
        await until(lambda: call.deltas and router.replicas() == 1)
        scheduler.announce(newer, spec("again"))
        replica, [request] = await scheduler.submission()
        scheduler.send(request, [2], end=End.LENGTH)
        assert (replica, await call) == ("again", [1, 2])
    assert "m has come under two identities" in caplog.text
    assert "block size (16 and 32)" in caplog.text


async def test_request_with_no_output_starts_afresh_on_the_identity_that_replaces_its_own():
    async with scheduler_of(1) as scheduler, running_router(scheduler) as router:
        call = start(router, max_tokens=1)
        _, [old] = await scheduler.submission()
        scheduler.send(old, end=End.MOVED)
        scheduler.announce(spec("newer", identity="two", block_size=32))
        replica, [new] = await scheduler.submission()
        scheduler.send(new, [3], end=End.LENGTH)
        assert (replica, await call) == ("newer", [3])
        assert (len(old.prompt_hashes), len(new.prompt_hashes)) == (2, 1)
        assert new.cache_root != old.cache_root


async def test_crashes_still_count_after_a_fresh_start_on_another_identity():
    async with scheduler_of(1) as scheduler, running_router(scheduler) as router:
        call = start(router)
        for identity in ("two", "one", "two"):
            _, [request] = await scheduler.submission()
            scheduler.send(request, end=End.LOST)
            scheduler.announce(spec(f"after-{request.id}", identity=identity))
        with pytest.raises(RequestFailed, match="3 replicas were lost"):
            await asyncio.wait_for(call, PATIENCE)


async def test_wait_for_a_replica_is_bounded():
    async with (
        scheduler_of(1) as scheduler,
        running_router(scheduler, replica_timeout=0.3) as router,
    ):
        call = start(router)
        _, [request] = await scheduler.submission()
        scheduler.send(request, [1], end=End.LOST)
        with pytest.raises(Unavailable, match=r"No replica of m .* 0\.3 s \(--replica-timeout\)"):
            await call
        assert tokens(call.deltas) == [1]
        with pytest.raises(Unavailable, match="--replica-timeout"):
            await start(router)


async def test_model_is_chosen_by_name_and_one_that_has_just_left_is_waited_for():
    a, b = spec("r0", name="a"), spec("r1", name="b")
    async with ScriptedScheduler(a, b) as scheduler, running_router(scheduler) as router:
        with pytest.raises(InvalidRequest, match="model: must be one of a, b"):
            await start(router)
        with pytest.raises(ModelNotFound, match=r"'c'.* a, b"):
            await start(router, "c")
        scheduler.announce(a)
        await until(lambda: router.replicas() == 1)
        call = start(router, "b", max_tokens=1)
        await until(lambda: router.dispatcher.open_requests)
        scheduler.announce(a, spec("r2", name="b"))
        replica, [request] = await scheduler.submission()
        scheduler.send(request, [4], end=End.LENGTH)
        assert (replica, await call) == ("r2", [4])


async def test_model_that_stays_away_keeps_its_name():
    a, b = spec("r0", name="a"), spec("r1", name="b")
    async with ScriptedScheduler(a, b) as s, running_router(s, replica_timeout=0) as router:
        s.announce(a)
        await until(lambda: len(router.dispatcher.routing.fleet.pools) == 1)
        with pytest.raises(Unavailable, match="No replica of b"):
            await start(router, "b")


async def test_draining_replica_gets_no_new_request():
    async with scheduler_of(2) as scheduler, running_router(scheduler) as router:
        scheduler.draining.add("r0")
        await until(lambda: router.replicas() == 1)
        calls = [start(router) for _ in range(6)]
        assert {(await scheduler.submission())[0] for _ in calls} == {"r1"}
        for call in calls:
            call.cancel()


async def test_failed_choice_aborts_its_siblings_and_no_other_call():
    async with scheduler_of(1) as scheduler, running_router(scheduler) as router:
        broken = start(router, n=2, temperature=1.0)
        _, [zero, one] = await scheduler.submission()
        bystander = start(router, max_tokens=1)
        _, [request] = await scheduler.submission()
        scheduler.send(zero, end=End.FAILED, error="its grammar broke")
        with pytest.raises(RequestFailed, match="its grammar broke"):
            await broken
        await until(lambda: scheduler.aborts == [one.id])
        scheduler.send(request, [1], end=End.LENGTH)
        assert await bystander == [1]


@pytest.mark.parametrize("failure", ["crash", "silence"])
async def test_requests_of_a_lost_scheduler_go_to_another(failure, caplog):
    async with (
        ScriptedScheduler(spec("a")) as first,
        ScriptedScheduler() as second,
        running_router(
            first, second, heartbeat_timeout=1 if failure == "silence" else 30
        ) as router,
    ):
        call = start(router, max_tokens=2)
        _, [request] = await first.submission()
        first.send(request, [1])
        second.announce(spec("b"))
        await until(lambda: call.deltas)
        if failure == "crash":
            await first.crash()
        else:
            first.silent = True
        _, [request] = await second.submission()
        second.send(request, [2], end=End.LENGTH)
        assert await call == [1, 2]
    assert f"Lost the scheduler at {first.address}" in caplog.text


async def test_last_crash_of_several_choices_at_once_harms_no_other_call():
    async with scheduler_of(3) as scheduler, running_router(scheduler) as router:
        doomed = start(router, n=3, temperature=1.0)
        for _ in range(2):
            _, requests = await scheduler.submission()
            scheduler.send_all([Update(each.id, 0, end=End.LOST) for each in requests])
        await scheduler.submission()
        bystander = start(router, max_tokens=1)
        await scheduler.submission()
        scheduler.send_uneven_lists()
        with pytest.raises(RequestFailed, match="3 replicas were lost"):
            await doomed
        _, [request] = await scheduler.submission()
        scheduler.send(request, [1], end=End.LENGTH)
        assert (await bystander, scheduler.connections) == ([1], 2)


async def test_authority_that_is_unreadable_for_a_moment_only_delays_a_connection(
    monkeypatch, caplog
):
    def dial(*_):
        monkeypatch.undo()
        raise StartupError("Cannot read ca.pem: No such file or directory.")

    monkeypatch.setattr("octavo_core.runtime.rpc.dial_scheduler", dial)
    async with scheduler_of(1) as scheduler, running_router(scheduler):
        assert "Cannot read ca.pem" in caplog.text


async def test_stall_of_the_router_is_not_taken_for_a_frozen_scheduler():
    async with scheduler_of(1) as s, running_router(s, heartbeat_timeout=1) as router:
        call = start(router, max_tokens=1)
        _, [request] = await s.submission()
        time.sleep(2)  # noqa: ASYNC251
        await asyncio.sleep(0.3)
        s.send(request, [1], end=End.LENGTH)
        assert (await call, s.connections) == ([1], 1)


async def test_submissions_that_arrive_together_share_a_message():
    async with scheduler_of(2) as scheduler, running_router(scheduler) as router:
        calls = [start(router) for _ in range(100)]
        await until(lambda: scheduler.submissions.qsize() == 100)
        for call in calls:
            call.cancel()
        await until(lambda: len(scheduler.aborts) == 100)
        assert scheduler.messages == 2


async def test_a_message_closes_once_it_is_large_and_aborts_go_with_the_last(monkeypatch):
    monkeypatch.setattr("router.routing.scheduler_client.MESSAGE_BYTES", 1)
    async with scheduler_of(1) as scheduler, running_router(scheduler) as router:
        calls = [start(router) for _ in range(5)]
        await until(lambda: scheduler.submissions.qsize() == 5)
        for call in calls:
            call.cancel()
        await until(lambda: len(scheduler.aborts) == 5)
        assert scheduler.messages == 6


async def test_prefill_is_counted_from_dispatch_to_the_first_token():
    async with scheduler_of(1) as scheduler, running_router(scheduler) as router:
        [pool] = router.dispatcher.routing.fleet.pools.values()
        served, cancelled = start(router, n=2, temperature=1.0), start(router)
        _, [request, _] = await scheduler.submission()
        assert (pool.requests[0], pool.backlog[0]) == (3, 80)
        scheduler.send(request, [1])
        await until(lambda: served.deltas)
        assert (pool.requests[0], pool.backlog[0]) == (3, 40)
        served.cancel()
        cancelled.cancel()
        await until(lambda: len(scheduler.aborts) == 3)
        assert (pool.requests[0], pool.backlog[0]) == (0, 0)


async def test_admission_counts_choices_and_frees_them():
    async with scheduler_of(1) as s, running_router(s, max_open_requests=3) as router:
        call = start(router, n=2, temperature=1.0)
        await s.submission()
        with pytest.raises(Overloaded, match=r"limit of 3 requests \(--max-open-requests\)"):
            await start(router, n=2, temperature=1.0)
        call.cancel()
        await until(lambda: router.dispatcher.open_requests == 0)
        call = start(router, n=3, temperature=1.0)
        assert len((await s.submission())[1]) == 3
        call.cancel()


async def test_drain_refuses_new_calls_lets_open_ones_finish_and_fails_the_last():
    async with scheduler_of(1) as scheduler, running_router(scheduler) as router:
        quick = start(router, max_tokens=1)
        _, [request] = await scheduler.submission()
        endless = start(router)
        _, [unanswered] = await scheduler.submission()
        draining = asyncio.create_task(router.dispatcher.drain(2))
        with pytest.raises(Unavailable, match="shutting down"):
            await start(router)
        assert not router.dispatcher.ready
        scheduler.send(request, [1], end=End.LENGTH)
        assert await quick == [1]
        with pytest.raises(Unavailable, match="--drain-timeout"):
            await endless
        await draining
        await until(lambda: scheduler.aborts == [unanswered.id])


async def test_schedulers_are_found_on_a_timer_and_one_that_leaves_dns_keeps_its_stream(
    monkeypatch,
):
    records, lookups = set(), []

    async def resolve(_):
        lookups.append(set(records))
        return set(records)

    monkeypatch.setattr("octavo_core.runtime.rpc.resolve", resolve)
    monkeypatch.setattr("router.routing.fleet.RESOLVE_SECONDS", 0.05)
    async with scheduler_of(1) as scheduler, running_router(scheduler, wait=False) as router:
        call = start(router, max_tokens=1)
        await until(lambda: lookups)
        records.add(scheduler.address)
        _, [request] = await scheduler.submission()
        records.clear()
        lookups.clear()
        await until(lambda: len(lookups) > 2)
        scheduler.send(request, [1], end=End.LENGTH)
        assert (await call, scheduler.connections) == ([1], 1)
