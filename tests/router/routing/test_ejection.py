"""A replica that fails requests, told apart from a request that fails on any replica."""

import asyncio
from types import SimpleNamespace

import pytest

from octavo_core.errors import GrammarFailed, RequestFailed, Unavailable
from octavo_core.protocol.request import End, Update
from tests.router.routing.calls import scheduler_of, start
from tests.router.scripted import PATIENCE, ScriptedScheduler, running_router, spec, until

NAN = "the logits are not finite"


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr("router.routing.ejection.FIRST_PAUSE", 0.02)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """Nothing here turns on a timeout, however slow the machine."""
    monkeypatch.setattr("router.routing.ejection.VERDICT_SECONDS", 3600)
    monkeypatch.setattr("router.routing.ejection.REST_SECONDS", 0.01)
    monkeypatch.setattr("router.routing.ejection.FIRST_PAUSE", 3600)
    monkeypatch.setattr("router.routing.ejection.MAX_PAUSE", 3600)


def ejected(router):
    return set(router.dispatcher.routing.fleet.ejected)


async def serve(scheduler, call, failing, error=NAN):
    """Answer a call of one token until it ends. Returns the replicas that it went to."""
    visited = []
    while not call.done():
        if scheduler.submissions.empty():
            await asyncio.sleep(0.002)
            continue
        replica, requests = await scheduler.submission()
        visited.append(replica)
        if replica in failing:
            scheduler.send_all([Update(r.id, 0, end=End.FAILED, error=error) for r in requests])
        else:
            scheduler.send_all([Update(r.id, 0, [7], end=End.LENGTH) for r in requests])
    return visited


async def test_stream_goes_on_elsewhere_and_its_replica_is_out_until_it_passes_a_probe(
    short_pauses, caplog
):
    async with scheduler_of(2) as scheduler, running_router(scheduler) as router:
        call = start(router, max_tokens=3, temperature=1.0)
        bad, [first] = await scheduler.submission()
        scheduler.broken.add(bad)
        scheduler.send(first, [1])
        scheduler.send(first, at=1, end=End.FAILED, error=NAN)
        good, [second] = await scheduler.submission()
        assert (good != bad, second.output, second.sampling) == (True, [1], first.sampling)
        assert second.id in scheduler.requeued and first.id not in scheduler.requeued
        scheduler.send(second, [2, 3], end=End.LENGTH)
        assert await call == [1, 2, 3]

        await until(lambda: len(scheduler.probes) >= 4)
        assert (ejected(router), set(scheduler.probes)) == ({bad}, {bad})
        for _ in range(8):
            assert await serve(scheduler, start(router, max_tokens=1), ()) == [good]
        assert router.metric("replicas_ejected", "m") == 1
        assert router.metric("replica_failures_total", "m") == 1

        scheduler.broken.clear()
        await until(lambda: router.replicas() == 2)
        assert not ejected(router)
    assert f"Replica {bad} failed a request: {NAN}" in caplog.text
    assert f"Replica {bad} of m is taken out" in caplog.text


async def test_pause_between_probes_doubles_up_to_a_limit(short_pauses, monkeypatch):
    monkeypatch.setattr("router.routing.ejection.MAX_PAUSE", 0.1)
    async with scheduler_of(2) as scheduler, running_router(scheduler) as router:
        fleet, pauses = router.dispatcher.routing.fleet, []

        async def pause(_, deadline):
            pauses.append(deadline)
            await asyncio.sleep(0)

        monkeypatch.setattr(fleet, "wait_for", pause)
        stopped = SimpleNamespace(monotonic=lambda: 0.0, time=lambda: 0.0)
        monkeypatch.setattr("router.routing.ejection.time", stopped)
        scheduler.broken.add("r0")
        while not ejected(router):
            await serve(scheduler, start(router, max_tokens=1), {"r0"})
        await until(lambda: len(pauses) >= 5)
        assert pauses[:5] == pytest.approx([0.02, 0.04, 0.08, 0.1, 0.1])


async def test_long_pause_is_cut_short_when_the_models_other_replicas_go(short_pauses):
    async with scheduler_of(2) as scheduler, running_router(scheduler) as router:
        scheduler.broken.add("r0")
        scheduler.loads = {"r1": {"running": 50}}
        await until(lambda: router.metric("model_requests_running", "m"))
        while not ejected(router):
            await serve(scheduler, start(router, max_tokens=1), {"r0"})
        [standing] = router.dispatcher.routing.ejector._standings.values()
        standing.pause = 1800  # as after many probes
        await until(lambda: standing.pause == 3600)
        scheduler.broken.clear()
        scheduler.announce(spec("r0"))
        await until(lambda: not ejected(router))


@pytest.mark.parametrize(("replicas", "tries"), [(1, 1), (2, 2), (6, 3)])
async def test_request_that_fails_everywhere_gets_the_error_and_ejects_nobody(replicas, tries):
    async with scheduler_of(replicas) as scheduler, running_router(scheduler) as router:
        everywhere = {each.id for each in scheduler.replicas}
        for _ in range(8):
            call = start(router, max_tokens=1, n=2, temperature=1.0)
            assert len(set(await serve(scheduler, call, everywhere))) == tries
            with pytest.raises(RequestFailed, match=NAN):
                await call
        assert scheduler.probes and router.replicas() == replicas


async def test_failed_grammar_is_not_tried_again_and_counts_against_no_replica():
    async with scheduler_of(2) as scheduler, running_router(scheduler) as router:
        call = start(router, max_tokens=1)
        visited = await serve(scheduler, call, {"r0", "r1"}, "the grammar failed: too ambiguous")
        with pytest.raises(GrammarFailed):
            await call
        assert (len(visited), scheduler.probes) == (1, [])
        assert router.metric("replica_failures_total", "m") == 0


async def test_request_outlasts_any_number_of_replicas_that_fail_their_probes():
    async with scheduler_of(8) as scheduler, running_router(scheduler) as router:
        scheduler.broken = {f"r{i}" for i in range(7)}
        scheduler.loads = {"r7": {"running": 50}}  # so that the others are tried first
        await until(lambda: router.metric("model_requests_running", "m"))
        while router.replicas() > 1:
            await serve(scheduler, call := start(router, max_tokens=1), scheduler.broken)
            assert await call == [7]
        assert ejected(router) == scheduler.broken


async def test_replicas_that_pass_probes_go_for_proven_faults_but_never_over_half():
    async with (
        scheduler_of(4) as scheduler,
        running_router(scheduler, routing_policy="round-robin") as router,
    ):
        for bad in ("r0", "r1", "r2"):
            failures = 0
            while failures < 3:
                assert bad not in ejected(router)
                visited = await serve(scheduler, call := start(router, max_tokens=1), {bad})
                assert await call == [7]
                failures += bad in visited
        assert ejected(router) == {"r0", "r1"}

        # When the rest are lost, what clients have shown is no reason to serve nobody.
        scheduler.announce(spec("r0"), spec("r1"))
        await until(lambda: len(ejected(router)) < 2 and router.dispatcher.ready)


async def test_mended_replica_is_not_taken_out_again_for_what_it_failed_before(short_pauses):
    async with scheduler_of(2) as scheduler, running_router(scheduler) as router:
        scheduler.loads = {"r1": {"running": 50}}  # so that r0 is tried first
        await until(lambda: router.metric("model_requests_running", "m"))
        calls = [start(router, max_tokens=1) for _ in range(3)]
        failing = [await scheduler.submission() for _ in calls]
        assert {replica for replica, _ in failing} == {"r0"}
        scheduler.broken.add("r0")
        scheduler.send_all([Update(r.id, 0, end=End.FAILED, error=NAN) for _, [r] in failing])
        moved = [await scheduler.submission() for _ in calls]
        await until(lambda: ejected(router))
        scheduler.broken.clear()
        await until(lambda: not ejected(router))
        probes = len(scheduler.probes)
        scheduler.send_all([Update(r.id, 0, [7], end=End.LENGTH) for _, [r] in moved])
        await asyncio.gather(*calls)
        assert (ejected(router), len(scheduler.probes)) == (set(), probes)


async def test_image_that_only_one_replica_fails_goes_on_elsewhere_and_takes_nobody_out():
    error = "image 1 is too large for the memory that the vision tower has"
    async with (
        scheduler_of(2) as scheduler,
        running_router(scheduler, routing_policy="round-robin") as router,
    ):
        for _ in range(3):
            visited = []
            while "r0" not in visited:
                visited = await serve(scheduler, call := start(router, max_tokens=1), {"r0"}, error)
                assert await call == [7]
        assert not ejected(router)


async def test_one_key_of_several_cannot_take_out_a_replica_that_passes_probes():
    async with (
        scheduler_of(2) as scheduler,
        running_router(scheduler, routing_policy="round-robin") as router,
    ):

        async def fail_on_r0(tenant, times):
            while times:
                call = start(router, tenant=tenant, max_tokens=1)
                times -= "r0" in await serve(scheduler, call, {"r0"})
                assert await call == [7]

        await serve(scheduler, start(router, tenant="a", max_tokens=1), ())
        await fail_on_r0("b", 10)
        assert not ejected(router)
        await fail_on_r0("a", 1)
        assert ejected(router) == {"r0"}


async def test_request_that_breaks_its_replica_for_a_moment_is_not_tried_without_end(short_pauses):
    async with scheduler_of(1) as scheduler, running_router(scheduler) as router:
        call = start(router, max_tokens=1)
        for _ in range(2):
            _, [request] = await scheduler.submission()
            scheduler.broken.add("r0")
            scheduler.send(request, end=End.FAILED, error=NAN)
            await until(lambda: ejected(router))
            scheduler.broken.clear()
        with pytest.raises(RequestFailed, match=NAN):
            await asyncio.wait_for(call, PATIENCE)
        assert scheduler.submissions.empty()


@pytest.mark.parametrize("recovered", [True, False])
async def test_stream_goes_back_to_a_replica_that_failed_it_when_no_other_is_left(recovered):
    async with scheduler_of(2) as scheduler, running_router(scheduler, replica_timeout=0) as router:
        call = start(router, max_tokens=2)
        first, [request] = await scheduler.submission()
        scheduler.send(request, end=End.FAILED, error=NAN)
        _, [request] = await scheduler.submission()
        scheduler.send(request, [1], end=End.MOVED)
        await until(lambda: call.done() or not scheduler.submissions.empty())
        assert not call.done(), call.result()
        replica, [request] = await scheduler.submission()
        assert (replica, request.output) == (first, [1])
        if recovered:
            scheduler.send(request, [2], end=End.LENGTH)
            assert await call == [1, 2]
        else:
            scheduler.send(request, end=End.FAILED, error=NAN)
            with pytest.raises(RequestFailed, match=NAN):
                await call


async def test_sibling_that_finishes_proves_nothing_of_the_choice_that_failed():
    async with scheduler_of(2) as scheduler, running_router(scheduler) as router:
        for _ in range(8):
            call = start(router, n=2, max_tokens=1, temperature=1.0)
            _, [zero, one] = await scheduler.submission()
            scheduler.send(one, end=End.FAILED, error=NAN)
            _, [again] = await scheduler.submission()
            scheduler.send(zero, [7], end=End.LENGTH)
            scheduler.send(again, end=End.FAILED, error=NAN)
            with pytest.raises(RequestFailed, match=NAN):
                await call
        assert not ejected(router)


async def test_last_replica_that_fails_its_probes_is_out_and_the_router_unhealthy(short_pauses):
    async with scheduler_of(1) as scheduler, running_router(scheduler) as router:
        scheduler.broken.add("r0")
        call = start(router, max_tokens=1)
        _, [request] = await scheduler.submission()
        scheduler.send(request, end=End.FAILED, error=NAN)
        await until(lambda: router.metric("requests_unplaced", "m"))
        assert (router.dispatcher.ready, router.dispatcher.connected) == (False, True)
        scheduler.broken.clear()
        assert await serve(scheduler, call, ()) == ["r0"]
        assert await call == [7]


async def test_probe_that_passed_before_a_replica_broke_costs_no_later_request(monkeypatch):
    monkeypatch.setattr("router.routing.ejection.REST_SECONDS", 0.3)
    async with scheduler_of(1) as scheduler, running_router(scheduler, replica_timeout=0) as router:
        await serve(scheduler, call := start(router, max_tokens=1), {"r0"})
        with pytest.raises(RequestFailed):
            await call
        scheduler.broken.add("r0")
        await serve(scheduler, call := start(router, max_tokens=1), {"r0"})
        with pytest.raises(Unavailable, match="taken out for failing"):
            await call


async def test_ejected_replica_that_goes_is_forgotten():
    async with scheduler_of(1) as scheduler, running_router(scheduler, replica_timeout=0) as router:
        scheduler.broken.add("r0")
        await serve(scheduler, call := start(router, max_tokens=1), {"r0"})
        for each in (call, start(router)):
            with pytest.raises(Unavailable, match=r"taken out for failing: 1 \(the probe broke"):
                await each
        scheduler.announce()
        await until(lambda: not ejected(router))


@pytest.mark.parametrize("passes_probes", [True, False])
async def test_call_with_no_output_leaves_a_broken_identity_for_a_sound_one(passes_probes):
    old, new = spec("old"), spec("new", identity="two", block_size=32)
    async with ScriptedScheduler(old, new) as scheduler, running_router(scheduler) as router:
        scheduler.broken = set() if passes_probes else {"new"}
        scheduler.loads = {"old": {"running": 9}}
        await until(lambda: router.metric("model_requests_running", "m"))
        while not ejected(router):
            call = start(router, max_tokens=1, n=2, temperature=1.0)
            assert (await serve(scheduler, call, {"new"}))[-1] == "old"
            assert await call == [7]
        assert ejected(router) == {"new"}
