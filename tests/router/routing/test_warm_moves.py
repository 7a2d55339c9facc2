"""Which source a scripted scheduler is told of when a choice leaves its replica."""

import asyncio
import contextlib
from dataclasses import replace

import pytest

from kv_registry.prefix_keys import indexed_prefixes
from octavo_core.protocol.kv_transfer import Handover, KVSource, KVSpec
from octavo_core.protocol.request import End, Update
from router.routing import requeue, warm_moves
from tests.router.routing.calls import start
from tests.router.scripted import ScriptedScheduler, running_router, spec, until

ALL = [1, 2, 3, 4, 5, 6]
PROMPT = [7] * 400
FROM_A = KVSource(replica_id="a", addresses=("a:1",), handover=Handover.MOVE)


def replica(name, **kv):
    kv = {"layout": "one", "block_bytes": 1024, "addresses": (f"{name}:1",)} | kv
    return replace(spec(name), kv=KVSpec(**kv))


@contextlib.asynccontextmanager
async def begun_on_a(*others, first=None, n=1, runs=True):
    """A call whose first choice has two tokens from replica a. The others join after that."""
    first = first or replica("a")
    async with ScriptedScheduler(first) as scheduler, running_router(scheduler) as router:
        call = start(router, prompt=PROMPT, n=n, temperature=1.0)
        _, requests = await scheduler.submission()
        if runs:
            scheduler.admit(requests[0])
            scheduler.send(requests[0], ALL[:2])
            await until(lambda: call.deltas)
        scheduler.announce(first, *others)
        await until(lambda: router.replicas() == 1 + len(others))
        yield scheduler, router, *requests
        call.cancel()
        await asyncio.gather(call, return_exceptions=True)


async def moved(scheduler, request, end=End.MOVED, at=2):
    """End an attempt. Returns the next one's replica and request."""
    scheduler.send(request, at=at, end=end)
    where, [request] = await scheduler.submission()
    return where, request


async def test_drained_stream_goes_to_a_like_replica_and_pulls_all_that_it_ran():
    others = replica("b"), *(replica(f"unlike{i}", layout="two") for i in range(6))
    async with begun_on_a(*others) as (scheduler, _, request):
        where, request = await moved(scheduler, request)
        assert (where, request.kv_source, list(request.output)) == ("b", FROM_A, ALL[:2])


@pytest.mark.parametrize("kv", [{"layout": "two"}, {"addresses": ()}], ids=["layout", "no-port"])
async def test_stream_is_computed_again_if_its_kv_cannot_be_sent(kv):
    async with begun_on_a(replica("b"), first=replica("a", **kv)) as (scheduler, _, request):
        where, request = await moved(scheduler, request)
        assert (where, request.kv_source) == ("b", None)


@pytest.mark.parametrize("end", [End.LOST, End.FAILED])
async def test_replica_that_died_or_failed_it_is_no_source(end):
    async with begun_on_a(replica("b")) as (scheduler, _, request):
        assert (await moved(scheduler, request, end))[1].kv_source is None


async def test_request_that_never_ran_has_no_source():
    async with begun_on_a(replica("b"), runs=False) as (scheduler, _, request):
        assert (await moved(scheduler, request, at=0))[1].kv_source is None


async def test_waiting_choice_pulls_the_prompt_that_another_has_computed():
    async with begun_on_a(replica("b"), n=2) as (scheduler, _, _, waiting):
        assert (await moved(scheduler, waiting, at=0))[1].kv_source == FROM_A


@pytest.mark.parametrize(("runs_between", "source"), [(False, "a"), (True, "between")])
async def test_second_move_pulls_from_where_it_last_ran(runs_between, source):
    async with begun_on_a(replica("between")) as (scheduler, router, request):
        _, request = await moved(scheduler, request)
        scheduler.announce(*scheduler.replicas, replica("last"))
        await until(lambda: router.replicas() == 2)
        if runs_between:
            scheduler.admit(request)
        where, request = await moved(scheduler, request)
        assert (where, request.kv_source.replica_id) == ("last", source)


async def test_stream_that_fails_after_a_pull_does_not_pull_that_again():
    async with begun_on_a(replica("b"), replica("c")) as (scheduler, router, request):
        scheduler.draining.add("a")
        await until(lambda: router.replicas() == 2)
        [pool] = router.dispatcher.routing.fleet.pools.values()
        pool.recent.add(indexed_prefixes(request.prompt_hashes), "a")
        _, request = await moved(scheduler, request)
        assert (await moved(scheduler, request, End.FAILED))[1].kv_source is None


async def test_stream_follows_its_worker_to_a_new_id():
    others = replica("again", addresses=("a:1",)), *(replica(f"b{i}") for i in range(6))
    async with begun_on_a(*others) as (scheduler, router, request):
        scheduler.loads["again"] = {"running": 20}
        [again] = (
            each for each in router.dispatcher.routing.fleet.replicas() if each.id == "again"
        )
        await until(lambda: again.requests)
        where, request = await moved(scheduler, request)
        assert (where, request.kv_source) == ("again", None)
        assert router.dispatcher.routing.routes["reattached"] == 1


@pytest.mark.parametrize(("patience", "source"), [(60.0, FROM_A), (0.0, None)])
async def test_worker_that_lost_its_scheduler_is_asked_for_a_while(monkeypatch, patience, source):
    monkeypatch.setattr(warm_moves, "GONE_SECONDS", patience)
    async with (
        ScriptedScheduler(replica("a")) as lost,
        ScriptedScheduler() as other,
        running_router(lost, other) as router,
    ):
        call = start(router, prompt=PROMPT)
        _, [request] = await lost.submission()
        lost.admit(request)
        lost.send(request, ALL[:2])
        other.announce(replica("b"))
        await until(lambda: call.deltas and router.replicas() == 2)
        await lost.crash()
        _, [request] = await other.submission()
        assert request.kv_source == source
        other.send(request, ALL[2:], end=End.LENGTH)
        assert await call == ALL


async def test_preempted_stream_that_moves_to_a_sooner_start_pulls_from_its_queue():
    async with begun_on_a(replica("b")) as (scheduler, _, request):
        scheduler.loads["a"] = {"running": 64, "waiting": 1, "free_blocks": 0}
        scheduler.send_all([Update(request.id, 2, preempted=True)])
        await until(lambda: scheduler.withdrawals)
        where, request = await moved(scheduler, request, End.WITHDRAWN)
        assert (where, request.kv_source) == ("b", FROM_A)


async def test_request_with_no_source_stays_while_its_replica_only_waits_for_kv(monkeypatch):
    """It may be waiting for another request's pull of the same prefix."""
    monkeypatch.setattr(requeue, "ROUND_SECONDS", 0.005)
    monkeypatch.setattr(requeue, "MIN_WAIT", 0.0)
    monkeypatch.setattr(requeue, "MAX_WAIT_FOR_CACHE", 0.0)
    async with begun_on_a(replica("b"), runs=False) as (scheduler, router, request):
        scheduler.loads["a"] = {"waiting": 2, "loading": 1}
        [a] = (each for each in router.dispatcher.routing.fleet.replicas() if each.id == "a")
        await until(lambda: a.load.loading)
        await asyncio.sleep(0.05)
        assert not scheduler.claims
        scheduler.loads["a"] |= {"running": 64, "blocked_by": "sequence_cap"}
        await until(lambda: scheduler.withdrawals == [request.id])
