"""When a waiting request is taken out of its queue, and where it goes."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from octavo_core.protocol.features import KNOWN_FEATURES
from octavo_core.protocol.request import End, Update
from router.routing import requeue
from tests.router.routing.calls import scheduler_of, start
from tests.router.scripted import ScriptedScheduler, running_router, spec, until
from tests.support.fake_engine import smollm_bundle

FULL = {"running": 64, "waiting": 8}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The time as placements and the requeuer see it, which passes only when a test says so."""
    clock = SimpleNamespace(now=requeue.time.monotonic(), reads=0)

    def read():
        clock.reads += 1
        return clock.now

    monkeypatch.setattr(requeue, "time", SimpleNamespace(monotonic=read))
    for module in ("placement", "scheduler_client"):
        frozen = SimpleNamespace(monotonic=lambda: clock.now)
        monkeypatch.setattr(f"router.routing.{module}.time", frozen)
    monkeypatch.setattr(requeue, "ROUND_SECONDS", 0.005)
    return clock


async def after(clock, seconds):
    """Let so much time pass, and several rounds see it."""
    clock.now += seconds
    reads = clock.reads
    await until(lambda: clock.reads > reads + 5)


async def join(scheduler, router, replica, **loads):
    """Add a replica beside r0, which is full, and wait until the router knows both loads."""
    scheduler.loads = {"r0": FULL, replica.id: loads}
    scheduler.announce(spec("r0"), replica)
    running = FULL["running"] + loads.get("running", 0)
    await until(lambda: router.replicas() == 2)
    await until(lambda: router.metric("model_requests_running", "m") == running)


async def queued(scheduler, router, **params):
    call = start(router, **params)
    return call, *(await scheduler.submission())[1]


async def withdrawn(scheduler, request):
    """Give a request back once it is asked for. Returns its next submission."""
    await until(lambda: request.id in scheduler.withdrawals)
    assert scheduler.submissions.empty()  # it is never in two places
    scheduler.send(request, end=End.WITHDRAWN)
    return await scheduler.submission()


async def test_waiting_request_moves_to_a_new_replica_and_a_running_one_stays(clock):
    async with scheduler_of(1) as scheduler, running_router(scheduler) as router:
        running, started = await queued(scheduler, router)
        scheduler.admit(started)
        call, request = await queued(scheduler, router, max_tokens=1, temperature=1.0)
        await join(scheduler, router, spec("new"))
        await after(clock, 0.2)
        assert not scheduler.claims
        clock.now += 0.1
        replica, [moved] = await withdrawn(scheduler, request)
        assert (replica, moved.sampling) == ("new", request.sampling)
        assert (scheduler.claims, scheduler.requeued) == ([("new", [40])], {moved.id})
        scheduler.send(moved, [5], end=End.LENGTH)
        assert await call == [5]
        receipt = call.deltas[-1].receipt
        assert (receipt.replica, receipt.route_reason, receipt.migrations) == ("new", "requeue", 0)
        assert (scheduler.withdrawals, router.metric("requeued_total", "m")) == ([request.id], 1)
        running.cancel()


async def test_request_keeps_its_place_if_another_router_got_the_room(clock):
    async with scheduler_of(1) as scheduler, running_router(scheduler) as router:
        call, _ = await queued(scheduler, router)
        scheduler.grants = False
        await join(scheduler, router, spec("new"))
        await after(clock, 1)
        assert scheduler.claims and not scheduler.withdrawals
        call.cancel()


async def test_moves_go_on_after_a_scheduler_freezes_with_a_claim_unanswered(clock, monkeypatch):
    monkeypatch.setattr("router.routing.scheduler_client.CLAIM_SECONDS", 3600)
    async with (
        scheduler_of(1) as scheduler,
        scheduler_of(0) as frozen,
        running_router(scheduler, frozen, heartbeat_timeout=1) as router,
    ):
        call, request = await queued(scheduler, router)
        scheduler.loads = {"r0": FULL}
        frozen.answers_claims = False
        frozen.announce(spec("frozen"))
        clock.now += 1
        await until(lambda: frozen.claims)
        frozen.replicas, frozen.silent = (), True
        await until(lambda: router.replicas() == 1)
        await join(scheduler, router, spec("new"))
        assert (await withdrawn(scheduler, request))[0] == "new"
        call.cancel()


async def test_request_that_starts_before_its_withdrawal_arrives_stays(clock):
    async with scheduler_of(1) as scheduler, running_router(scheduler) as router:
        call, request = await queued(scheduler, router, max_tokens=1)
        await join(scheduler, router, spec("new"))
        clock.now += 1
        await until(lambda: scheduler.withdrawals)
        scheduler.admit(request)
        scheduler.send(request, [5], end=End.LENGTH)
        assert (await call, scheduler.submissions.qsize()) == ([5], 0)
        assert router.metric("requeued_total", "m") == 0


async def test_preempted_request_moves_with_its_output_once_its_cache_is_not_worth_the_wait(clock):
    async with scheduler_of(1) as scheduler, running_router(scheduler) as router:
        call, request = await queued(scheduler, router, max_tokens=2001)
        scheduler.admit(request)
        scheduler.send(request, [3] * 2000)
        scheduler.send_all([Update(request.id, 2000, preempted=True)])
        await join(scheduler, router, spec("new"))
        await after(clock, 1.2)
        assert not scheduler.claims
        clock.now += 0.1
        replica, [moved] = await withdrawn(scheduler, request)
        assert (replica, moved.output) == ("new", [3] * 2000)
        scheduler.send(moved, [4], end=End.LENGTH)
        assert await call == [3] * 2000 + [4]


async def test_each_move_doubles_the_wait_for_the_next(clock):
    async with scheduler_of(1) as scheduler, running_router(scheduler) as router:
        call, request = await queued(scheduler, router)
        await join(scheduler, router, spec("new"))
        clock.now += 0.3
        _, [moved] = await withdrawn(scheduler, request)
        scheduler.loads = {"new": FULL | {"waiting": 1}}
        await until(lambda: router.metric("model_requests_waiting", "m") == 1)
        await after(clock, 0.4)
        assert scheduler.withdrawals == [request.id]
        clock.now += 0.2
        assert (await withdrawn(scheduler, moved))[0] == "r0"
        call.cancel()


@pytest.mark.parametrize(
    ("replica", "loads"),
    [
        (spec("new"), {"running": 64}),
        (spec("new"), {"running": 1, "free_blocks": 3}),
        (spec("new"), {"running": 1, "prefill_tokens": 1024}),
        (spec("new", max_model_len=45), {}),
        (replace(spec("new"), features=KNOWN_FEATURES - {"min_p"}), {}),
    ],
    ids=["rows", "kv", "prefill", "context", "features"],
)
async def test_request_stays_if_the_other_replica_could_not_start_it(clock, replica, loads):
    async with scheduler_of(1) as scheduler, running_router(scheduler) as router:
        call, _ = await queued(scheduler, router, temperature=1.0, min_p=0.1)
        await join(scheduler, router, replica, **loads)
        await after(clock, 10)
        assert not scheduler.claims and not scheduler.withdrawals
        call.cancel()


async def test_request_that_waits_only_for_its_grammar_stays(clock):
    bundle = smollm_bundle()
    async with (
        ScriptedScheduler(
            *(spec(name, bundle=bundle) for name in "ab"), bundle=bundle
        ) as scheduler,
        running_router(scheduler) as router,
    ):
        call = start(router, regex="a+")
        replica, [request] = await scheduler.submission()
        scheduler.loads = {replica: {"waiting": 1}}
        await until(lambda: router.metric("model_requests_waiting", "m"))
        await after(clock, 10)
        assert not scheduler.claims
        scheduler.loads = {replica: FULL}
        assert (await withdrawn(scheduler, request))[0] != replica
        call.cancel()


async def test_scarce_room_goes_to_each_keys_oldest(clock):
    async with scheduler_of(1) as scheduler, running_router(scheduler) as router:
        calls = [await queued(scheduler, router, tenant=tenant) for tenant in "aaaabb"]
        await join(scheduler, router, spec("new"), running=61)
        clock.now += 1
        await until(lambda: scheduler.withdrawals)
        assert scheduler.withdrawals[:3] == [calls[i][1].id for i in (0, 4, 1)]
        assert scheduler.claims[0] == ("new", [40] * 3)
        for call, _ in calls:
            call.cancel()


async def test_choice_waits_for_a_sibling_that_is_computing_their_prompt(clock):
    async with scheduler_of(1) as scheduler, running_router(scheduler) as router:
        call, zero, one = await queued(scheduler, router, n=2, temperature=1.0)
        scheduler.admit(zero)
        await join(scheduler, router, spec("new"))
        await after(clock, 10)
        assert not scheduler.claims
        scheduler.send(zero, [1])
        replica, [moved] = await withdrawn(scheduler, one)
        assert (replica, moved.sampling.choice) == ("new", 1)
        call.cancel()


async def test_each_later_request_that_starts_on_a_busy_replica_moves_one_of_its_key(clock):
    async with (
        scheduler_of(1) as scheduler,
        running_router(scheduler, routing_policy="least-loaded") as router,
    ):
        stuck = [await queued(scheduler, router) for _ in range(3)]
        await join(scheduler, router, spec("busy"), running=64)
        await after(clock, 5)

        async def later(waits, **params):
            call = start(router, **params)
            replica, [request] = await scheduler.submission()
            assert replica == "busy"
            await after(clock, waits)
            scheduler.admit(request)
            scheduler.send(request, [1])
            await until(lambda: call.deltas)
            await after(clock, 0)
            call.cancel()

        await later(0, tenant="another")
        await later(5)  # that queue is not clearly the faster one
        assert not scheduler.withdrawals
        await later(1)
        replica, [moved] = await withdrawn(scheduler, stuck[0][1])
        scheduler.admit(moved)
        await after(clock, 1)
        assert (replica, scheduler.withdrawals) == ("busy", [stuck[0][1].id])
        for call, _ in stuck:
            call.cancel()


async def test_only_a_call_that_never_started_moves_to_another_identity(clock):
    async with scheduler_of(1) as scheduler, running_router(scheduler) as router:
        stream, preempted = await queued(scheduler, router)
        scheduler.send(preempted, [1])
        scheduler.send_all([Update(preempted.id, 1, preempted=True)])
        call, request = await queued(scheduler, router, max_tokens=1)
        await join(scheduler, router, spec("new", identity="two", block_size=32))
        clock.now += 10
        replica, [moved] = await withdrawn(scheduler, request)
        assert (replica, len(moved.prompt_hashes)) == ("new", 1)
        scheduler.send(moved, [5], end=End.LENGTH)
        assert (await call, scheduler.withdrawals) == ([5], [request.id])
        stream.cancel()


async def test_nothing_runs_while_no_request_waits():
    async with scheduler_of(2) as scheduler, running_router(scheduler) as router:
        call, request = await queued(scheduler, router)

        def is_running():
            return any(requeue.Requeuer.__name__ in repr(task) for task in asyncio.all_tasks())

        assert is_running()
        scheduler.admit(request)
        await until(lambda: not is_running())
        call.cancel()
