"""Prefill and decode apart, as a scripted scheduler sees it: who is sent what, and who is told."""

import asyncio
import contextlib
from dataclasses import replace
from itertools import count

import pytest

from octavo_core.errors import RequestFailed
from octavo_core.protocol.kv_transfer import Handover, KVRates, KVSpec, Role
from octavo_core.protocol.request import IMAGE_ERROR, End, Sampling, Update
from router.routing import ejection, prefill_leg, requeue
from tests.router.routing.calls import start, tokens
from tests.router.scripted import ScriptedScheduler, running_router, spec, until
from tests.router.scripted_adapters import AdapterScheduler

ALL = [1, 2, 3, 4, 5, 6]
RATES = KVRates(compute=1000.0, peer=10_000.0)
_prompts = count(1)


def replica(name, layout="one", **more):
    """Its role goes by the first letter of its name."""
    role = {"p": Role.PREFILL, "d": Role.DECODE, "b": Role.BOTH}[name[0]]
    kv = KVSpec(layout=layout, block_bytes=1024, addresses=(f"{name}:1",)) if layout else None
    return replace(spec(name, **more), role=role, kv=kv)


def long_call(router, **params):
    return start(router, prompt=[next(_prompts)] * 1000, **params)


async def report(scheduler, router, name, **figures):
    """Change a replica's load, and wait until the router has it."""
    scheduler.loads[name] = figures = {"kv_rates": RATES} | figures
    (seen,) = (each for each in router.dispatcher.routing.fleet.replicas() if each.id == name)
    await until(lambda: all(getattr(seen.load, key) == figures[key] for key in figures))


@contextlib.asynccontextmanager
async def fleet(*replicas, scheduler=None, **flags):
    specs = [replica(each) if isinstance(each, str) else each for each in replicas]
    scheduler = scheduler or ScriptedScheduler(*specs)
    scheduler.loads = {each.id: {"kv_rates": RATES} for each in scheduler.replicas}
    async with scheduler, running_router(scheduler, **flags) as router:
        known = router.dispatcher.routing.fleet.replicas()
        await until(lambda: all(each.load.kv_rates for each in known))
        yield scheduler, router
        # Whatever has happened, nothing stays counted against a replica.
        await until(lambda: not router.dispatcher.open_requests)
        await until(lambda: not any(each._own for each in known))  # a probe may be under way
        assert not any(each._own_prefill or each.own_incoming for each in known)
        assert not any(each.own_outgoing for each in known)


async def split(scheduler, on="p"):
    """The next two submissions: the leg, the decoder's id and the choices."""
    (prefiller, [leg]), (decoder, choices) = [await scheduler.submission() for _ in range(2)]
    assert prefiller == on
    sources = {(each.kv_source.replica_id, each.kv_source.handover) for each in choices}
    assert sources == {(on, Handover.SPLIT)}
    return leg, decoder, *choices


async def finish(scheduler, call, *requests):
    for request in requests:
        scheduler.admit(request)
        scheduler.send(request, ALL[len(request.output) :], end=End.LENGTH)
    await until(call.done)
    assert await call == ALL


async def whole(scheduler, call):
    """Finish a call that is not split, and say where it ran."""
    where, requests = await scheduler.submission()
    assert all(each.kv_source is None for each in requests)
    await finish(scheduler, call, *requests)
    assert scheduler.submissions.empty()
    return where


def outcomes(router):
    return {key[1]: n for key, n in router.dispatcher.routing.fleet.long_prompts.items()}


async def test_long_prompt_has_one_plain_leg_whose_token_is_dropped():
    specs = [replace(replica(name), max_loras=1) for name in "pd"]
    scheduler = AdapterScheduler(*specs)
    for name in "pd":
        scheduler.start_with(name, x="digest-a")
    async with fleet(scheduler=scheduler) as (_, router):
        options = {"n": 2, "temperature": 1.0, "logprobs": 2, "min_tokens": 3}
        call = long_call(router, model="x", tenant="t", weight=3.0, priority=5, **options)
        leg, decoder, *choices = await split(scheduler)
        assert (decoder, len(choices), choices[0].kv_source.addresses) == ("d", 2, ("p:1",))
        assert choices[0].sampling.logprobs and leg.sampling == Sampling(max_tokens=1)
        assert (leg.tenant, leg.weight, leg.priority, leg.adapter) == ("t", 3.0, 5, "digest-a")
        assert leg.prompt_hashes == choices[0].prompt_hashes
        scheduler.admit(leg)
        await asyncio.sleep(0.05)
        assert not scheduler.prefills_ended
        known = router.dispatcher.routing.fleet.replicas()
        owed = {each.id: (each.own_outgoing, each.own_incoming) for each in known}
        assert owed == {"p": (1000, 0), "d": (0, 1000)}
        scheduler.send(leg, [99], end=End.LENGTH)
        await until(lambda: set(scheduler.prefills_ended) == {each.id for each in choices})
        await finish(scheduler, call, *choices)
        assert tokens(call.deltas, 1) == ALL
        ends = [each for each in call.deltas if each.usage]
        assert [(e.usage.prompt_tokens, e.usage.completion_tokens) for e in ends] == [(1000, 6)] * 2
        assert {(e.receipt.replica, e.receipt.migrations) for e in ends} == {("d", 0)}
        assert router.metric("long_prompts_total", "m") == 1


async def test_what_the_leg_sent_counts_as_transferred_and_as_cached():
    async with fleet("p", "d") as (scheduler, router):
        call = long_call(router)
        leg, _, request = await split(scheduler)
        scheduler.admit(leg)
        scheduler.send_all([Update(request.id, 0, cached_tokens=992, transferred_tokens=992)])
        scheduler.send(request, ALL, end=End.LENGTH)
        assert await call == ALL
        assert call.deltas[-1].usage.cached_tokens == 992
        assert call.deltas[-1].receipt.transferred_tokens == 992


async def test_short_prompts_and_those_that_read_no_cache_stay_on_decoders():
    async with fleet("p", "d", "b") as (scheduler, router):
        calls = [start(router, prompt=[n] * 511) for n in range(8)]
        placed = [await scheduler.submission() for _ in calls]
        assert {where for where, _ in placed} == {"d", "b"}
        for call in calls:
            call.cancel()
        assert await whole(scheduler, long_call(router, prompt_logprobs=0)) != "p"


@pytest.mark.parametrize(
    ("replicas", "where"),
    [
        (["p"], "p"),
        (["d"], "d"),
        ([replica("p", layout="other"), "d"], "d"),
        ([replica("p", layout=None), "d"], "d"),  # as without prefix caching
        (["p", replica("d", layout=None)], "d"),
    ],
)
async def test_without_a_fit_pair_one_replica_does_the_whole_job(replicas, where):
    async with fleet(*replicas) as (scheduler, router):
        assert await whole(scheduler, long_call(router)) == where


async def test_leg_goes_to_a_prefill_replica_of_the_decoders_layout():
    async with fleet(replica("p0", layout="other"), "p1", "d") as (scheduler, router):
        for _ in range(4):
            call = long_call(router)
            *_, request = await split(scheduler, on="p1")
            await finish(scheduler, call, request)


@pytest.mark.parametrize(("holder", "other"), ["pd", "dp"])
async def test_side_that_lacks_the_adapter_or_drains_leaves_it_to_the_other(holder, other):
    scheduler = AdapterScheduler(*(replace(replica(name), max_loras=1) for name in "pd"))
    scheduler.start_with(holder, x="digest-a")
    scheduler.files[other].clear()
    async with fleet(scheduler=scheduler) as (_, router):
        assert await whole(scheduler, long_call(router, model="x")) == holder
        scheduler.draining = {other}
        await until(lambda: router.replicas() == 1)
        assert await whole(scheduler, long_call(router)) == holder


@pytest.mark.parametrize("end", [End.REFUSED, End.NO_ADAPTER, End.MOVED, End.LOST, End.FAILED])
async def test_however_the_leg_ends_the_decoder_is_told(end):
    async with fleet("p", "d") as (scheduler, router):
        call = long_call(router)
        leg, _, request = await split(scheduler)
        scheduler.send(leg, end=end, error="it broke")
        await until(lambda: scheduler.prefills_ended == [request.id])
        await finish(scheduler, call, request)
        assert scheduler.submissions.empty()


async def test_decoder_is_told_when_the_legs_scheduler_dies():
    async with (
        ScriptedScheduler(replica("p")) as first,
        ScriptedScheduler(replica("d")) as second,
        running_router(first, second) as router,
    ):
        call = long_call(router)
        _, (_, [request]) = await first.submission(), await second.submission()
        await first.crash()
        await until(lambda: second.prefills_ended == [request.id])
        await finish(second, call, request)


async def test_prefill_replica_that_fails_legs_is_probed_and_taken_out():
    async with fleet("p", "d") as (scheduler, router):
        scheduler.broken = {"p"}
        call = long_call(router)
        leg, _, request = await split(scheduler)
        scheduler.send(leg, end=End.FAILED, error="it broke")
        await until(lambda: router.replicas() == 1)
        await finish(scheduler, call, request)
        assert await whole(scheduler, long_call(router)) == "d"


async def test_broken_image_is_not_held_against_the_prefill_replica():
    async with fleet("p", "d") as (scheduler, router):
        call = long_call(router)
        leg, _, request = await split(scheduler)
        for each in (leg, request):
            scheduler.send(each, end=End.FAILED, error=f"{IMAGE_ERROR}is cut short")
        with pytest.raises(RequestFailed, match="is cut short"):
            await call
        assert not router.dispatcher.routing.fleet.failures


async def test_decoder_is_not_blamed_for_the_kv_of_a_leg_that_failed():
    async with fleet("p", "d0", "d1") as (scheduler, router):
        await report(scheduler, router, "d1", running=50)
        for _ in range(ejection.PROVEN_FAULTS):  # both pass their probes
            call = long_call(router)
            leg, decoder, request = await split(scheduler)
            scheduler.send(leg, end=End.FAILED, error="not finite")
            scheduler.send(request, end=End.FAILED, error="not finite")
            assert (decoder, await whole(scheduler, call)) == ("d0", "d1")
        assert set(router.dispatcher.routing.fleet.ejected) == {"p"}


async def test_decoder_that_fails_on_the_kv_of_a_sound_leg_is_taken_out():
    async with fleet("p", "d0", "d1") as (scheduler, router):
        await report(scheduler, router, "d1", running=50)
        for _ in range(ejection.PROVEN_FAULTS):
            call = long_call(router)
            leg, decoder, request = await split(scheduler)
            scheduler.send(request, end=End.FAILED, error="not finite")
            # It may be that KV after all, so the next decoder does not follow the leg.
            assert (decoder, await whole(scheduler, call)) == ("d0", "d1")
            assert leg.id in scheduler.aborts
        assert set(router.dispatcher.routing.fleet.ejected) == {"d0"}


async def test_call_that_a_decoder_has_failed_is_not_split_again():
    async with fleet("p0", "p1", "d0", "d1") as (scheduler, router):
        call = long_call(router)
        (_, [leg]), (_, [request]) = await scheduler.submission(), await scheduler.submission()
        scheduler.send(leg, [99], end=End.LENGTH)
        scheduler.send(request, end=End.FAILED, error="not finite")
        assert (await whole(scheduler, call))[0] == "d"


async def test_choice_starts_no_second_leg_while_another_waits_for_the_first():
    async with fleet("p", "d0", "d1") as (scheduler, router):
        call = long_call(router, n=2, temperature=1.0)
        leg, _, waiting, shed = await split(scheduler)
        scheduler.send(leg, [99], end=End.LENGTH)
        scheduler.send(shed, end=End.REFUSED)
        where, [again] = await scheduler.submission()
        assert where[0] == "d"
        await finish(scheduler, call, waiting, again)


async def test_failed_leg_proves_nothing_if_its_replica_then_runs_the_call():
    async with fleet("p", "d") as (scheduler, router):
        for _ in range(ejection.PROVEN_FAULTS):
            call = long_call(router)
            leg, _, request = await split(scheduler)
            scheduler.send(leg, end=End.FAILED, error="it broke")
            scheduler.send(request, end=End.REFUSED)
            assert await whole(scheduler, call) == "p"
        assert not router.dispatcher.routing.fleet.ejected


@pytest.mark.parametrize("started", [False, True])
async def test_cancelled_prompt_is_charged_once_its_leg_has_started(started):
    async with fleet("p", "d") as (scheduler, router):
        call = long_call(router, tenant="t")
        leg, _, request = await split(scheduler)
        if started:
            scheduler.admit(leg)
        scheduler.send(leg, end=End.MOVED)
        await until(lambda: scheduler.prefills_ended == [request.id])
        call.cancel()
        await until(lambda: not router.dispatcher.open_requests)
        read = router.dispatcher.metrics.registry.get_sample_value
        assert (read("octavo:key_prompt_tokens_total", {"key": "t"}) or 0) == 1000 * started


async def test_leg_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(prefill_leg, "OVERDUE_SECONDS", 0.02)
    async with fleet("p", "d") as (scheduler, router):
        call = long_call(router)
        leg, _, request = await split(scheduler)
        await asyncio.sleep(0.1)
        assert not scheduler.aborts  # at its replica's rate it has seconds to go
        await report(scheduler, router, "p", kv_rates=KVRates(compute=1e6))
        await until(
            lambda: (scheduler.aborts, scheduler.prefills_ended) == ([leg.id], [request.id])
        )
        await finish(scheduler, call, request)


async def test_leg_is_aborted_with_its_call_and_once_its_decoder_has_no_use_for_it():
    async with fleet("p", "d") as (scheduler, router):
        call = long_call(router)
        leg, _, request = await split(scheduler)
        call.cancel()
        await until(lambda: set(scheduler.aborts) == {leg.id, request.id})

        call = long_call(router)
        leg, _, request = await split(scheduler)
        scheduler.admit(request)
        await until(lambda: leg.id in scheduler.aborts and request.id in scheduler.prefills_ended)
        await finish(scheduler, call, request)


@pytest.mark.parametrize("end", [End.LOST, End.MOVED, End.REFUSED])
async def test_next_decoder_follows_the_same_leg(end):
    async with fleet("p", "d0", "d1") as (scheduler, router):
        call = long_call(router)
        leg, first, request = await split(scheduler)
        scheduler.send(request, end=end)
        second, [again] = await scheduler.submission()
        assert {first, second} == {"d0", "d1"} and again.kv_source == request.kv_source
        scheduler.send(leg, [99], end=End.LENGTH)
        await until(lambda: scheduler.prefills_ended == [again.id])
        await finish(scheduler, call, again)
        assert leg.id not in scheduler.aborts


@pytest.mark.parametrize("end", [End.LOST, End.REFUSED])
async def test_prefill_replica_takes_over_from_the_only_decoder(end):
    async with fleet("p", "d") as (scheduler, router):
        call = long_call(router)
        leg, _, request = await split(scheduler)
        scheduler.send(request, end=end)
        assert await whole(scheduler, call) == "p"
        assert leg.id in scheduler.aborts


async def test_prefill_replica_is_tried_however_many_decoders_are_full():
    async with fleet("p", *(f"d{i}" for i in range(12))) as (scheduler, router):
        call = start(router)
        while (submitted := await scheduler.submission())[0] != "p":
            scheduler.send(*submitted[1], end=End.REFUSED)
        await finish(scheduler, call, *submitted[1])


async def test_stream_that_lost_its_decoder_is_split_again_with_its_output():
    async with fleet("p", "d0", "d1") as (scheduler, router):
        call = long_call(router)
        _, _, request = await split(scheduler)
        scheduler.admit(request)
        scheduler.send(request, ALL[:2], end=End.LOST)
        leg, _, again = await split(scheduler)
        assert (list(leg.output), leg.sampling.max_tokens) == (ALL[:2], 3)
        await finish(scheduler, call, again)


@pytest.mark.parametrize(("started", "decoders_lost"), [(True, 2), (False, 3)])
async def test_lost_leg_counts_as_a_crash_only_if_it_ran(started, decoders_lost):
    async with fleet("p0", "p1", "d0", "d1", "d2", "d3") as (scheduler, router):
        call = long_call(router)
        (_, [leg]), (_, [request]) = await scheduler.submission(), await scheduler.submission()
        if started:
            scheduler.admit(leg)
        scheduler.send(leg, end=End.LOST)
        for _ in range(decoders_lost - 1):
            scheduler.send(request, end=End.LOST)
            where, [request] = await scheduler.submission()
            assert where[0] == "d" and request.kv_source is None  # the other is not put at risk
        scheduler.send(request, end=End.LOST)
        with pytest.raises(RequestFailed, match="3 replicas were lost"):
            await call


@pytest.mark.parametrize(
    ("prefiller", "its_streams", "where"),
    [
        (replica("p"), 4, "p"),
        (replica("p"), 5, "d"),
        (replace(replica("p"), max_num_seqs=4), 4, "d"),
    ],
)
async def test_over_a_slow_link_the_call_runs_whole_where_it_holds_up_fewer_streams(
    prefiller, its_streams, where
):
    async with fleet(prefiller, "d") as (scheduler, router):
        await report(scheduler, router, "d", running=5, kv_rates=replace(RATES, peer=10.0))
        await report(scheduler, router, "p", running=its_streams)
        assert await whole(scheduler, long_call(router)) == where
        assert outcomes(router) == {"slow_link": 1}


async def test_call_that_has_claimed_room_on_a_decoder_goes_there_over_a_slow_link(monkeypatch):
    monkeypatch.setattr(requeue, "ROUND_SECONDS", 0.005)
    monkeypatch.setattr(requeue, "MIN_WAIT", 0.0)
    monkeypatch.setattr(requeue, "MAX_WAIT_FOR_CACHE", 0.0)
    slow = {"kv_rates": replace(RATES, peer=10.0)}
    async with fleet("p", "d0", "d1") as (scheduler, router):
        for name, running in ("p", 9), ("d0", 1), ("d1", 8):
            await report(scheduler, router, name, running=running, **slow)
        call = long_call(router)
        first, [request] = await scheduler.submission()
        await report(scheduler, router, "p")
        await report(scheduler, router, "d0", running=64, waiting=1, **slow)
        await until(lambda: scheduler.withdrawals == [request.id])
        scheduler.send(request, end=End.WITHDRAWN)
        assert (first, await whole(scheduler, call)) == ("d0", "d1")


async def test_call_for_one_token_runs_whole_on_a_prefill_replica_unless_that_is_swamped():
    async with fleet(replica("p", layout="other"), "d") as (scheduler, router):

        async def scored(prompt):
            call = start(router, prompt=prompt, max_tokens=1, prompt_logprobs=0)
            where, [request] = await scheduler.submission()
            assert (request.kv_source, request.sampling.prompt_logprobs) == (None, 0)
            scheduler.send(request, [7], end=End.LENGTH)
            assert await call == [7]
            return where

        assert (await scored([1] * 1000), await scored([1] * 100)) == ("p", "d")
        await report(scheduler, router, "p", waiting=20, prefill_tokens=20_000)
        assert await scored([2] * 1000) == "d"
        assert outcomes(router) == {"whole": 1, "busy": 1}


async def test_requeuer_leaves_a_request_that_waits_for_kv_and_moves_one_that_is_stuck(monkeypatch):
    monkeypatch.setattr(requeue, "ROUND_SECONDS", 0.005)
    monkeypatch.setattr(requeue, "MIN_WAIT", 0.0)
    monkeypatch.setattr(requeue, "MAX_WAIT_FOR_CACHE", 0.0)
    async with fleet("p", "d0", "d1") as (scheduler, router):
        call = long_call(router)
        leg, decoder, request = await split(scheduler)
        await report(scheduler, router, decoder, running=5, waiting=1)
        await asyncio.sleep(0.05)
        await report(scheduler, router, decoder, running=5, waiting=1, loading=1)
        scheduler.send(leg, [99], end=End.LENGTH)
        await until(lambda: scheduler.prefills_ended)
        await asyncio.sleep(0.05)
        assert not scheduler.claims
        await report(scheduler, router, decoder, running=64, waiting=1, blocked_by="sequence_cap")
        await until(lambda: scheduler.withdrawals == [request.id])
        assert {where for where, _ in scheduler.claims} == {"d0", "d1"} - {decoder}
        call.cancel()


async def test_requeuer_moves_no_stream_to_a_prefill_replica(monkeypatch):
    monkeypatch.setattr(requeue, "ROUND_SECONDS", 0.005)
    monkeypatch.setattr(requeue, "MIN_WAIT", 0.0)
    prefills = [replica(f"p{i}") for i in range(requeue.MAX_TARGETS)]
    async with fleet(*prefills, "d0") as (scheduler, router):
        call = start(router)
        _, [request] = await scheduler.submission()
        await report(scheduler, router, "d0", running=64, waiting=1)
        await asyncio.sleep(0.05)
        assert not scheduler.claims
        scheduler.loads["d1"] = {"running": 3}  # less room than each of the idle ones
        scheduler.announce(*scheduler.replicas, replica("d1"))
        await until(lambda: scheduler.withdrawals == [request.id])
        assert scheduler.claims == [("d1", [40])]
        call.cancel()
