"""What an adapter's name means across replicas, and what becomes of a request when that changes."""

import asyncio
from contextlib import nullcontext
from dataclasses import replace

import pytest

from octavo_core.errors import InvalidRequest, ModelNotFound, PermissionDenied, Unavailable
from octavo_core.protocol.adapters import AdapterFault
from octavo_core.protocol.request import End
from router.diagnostics.adapters import check_adapters
from router.diagnostics.snapshot import take_snapshot
from router.routing import adapter_loader, adapter_sync, fleet, requeue
from tests.router.routing.calls import start
from tests.router.scripted import PATIENCE, running_router, spec, until
from tests.router.scripted_adapters import (
    AdapterScheduler,
    adapter_scheduler,
    listed,
    load,
    unload,
    with_slots,
)

ALL = [1, 2, 3, 4, 5, 6]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(adapter_sync, "ROUND_SECONDS", 0.005)
    monkeypatch.setattr(adapter_sync, "FIRST_PAUSE", 0.05)
    monkeypatch.setattr(adapter_loader, "DEPARTURE_SECONDS", 0.01)


async def findings(router):
    found = check_adapters(await take_snapshot(router.dispatcher, 60))
    return {each.code: each for each in found}


async def test_a_request_carries_the_digest_and_shares_no_block_across_a_replacement():
    async with adapter_scheduler(1) as scheduler, running_router(scheduler) as router:

        async def sent(model):
            call = start(router, model)
            _, [request] = await scheduler.submission()
            scheduler.send(request, ALL, end=End.LENGTH)
            await call
            return request, call.deltas[-1].receipt

        await load(router, "x", "/a")
        await load(router, "twin", "/a")
        (base, plain), (old, first), (twin, _) = [await sent(name) for name in ("", "x", "twin")]
        await load(router, "x", "/b", inplace=True)
        new, second = await sent("x")
        assert [each.adapter for each in (base, old, new)] == ["", "digest-a", "digest-b"]
        assert len({each.prompt_hashes[0] for each in (base, old, new)}) == 3
        assert twin.prompt_hashes == old.prompt_hashes
        assert [each.adapter for each in (plain, first, second)] == ["", "x", "x"]
        assert len({each.system_fingerprint for each in (plain, first, second)}) == 3
        await unload(router, "x")
        with pytest.raises(ModelNotFound, match="The models are: m, twin"):
            await start(router, "x")


@pytest.mark.parametrize(
    ("there", "error", "message"),
    [
        (
            AdapterFault.NOT_FOUND,
            ModelNotFound,
            r"/b is not_found \(on 1 of 2 replicas, such as r1",
        ),
        (AdapterFault.NOT_ALLOWED, PermissionDenied, "/b is not_allowed"),
        (AdapterFault.INVALID, InvalidRequest, "lora_path: /b is invalid"),
        (AdapterFault.LIMIT, InvalidRequest, "lora_name: /b is limit"),
        (AdapterFault.UNAVAILABLE, Unavailable, "not read"),
        ("digest-c", InvalidRequest, r"different files there \(digest-b on r0, digest-c on r1"),
    ],
)
async def test_a_replacement_that_fails_on_one_replica_changes_none(there, error, message):
    async with adapter_scheduler(2) as scheduler, running_router(scheduler) as router:
        await load(router, "x", "/a")
        scheduler.files["r1"]["/b"] = there
        with pytest.raises(error, match=f"{message}.* Nothing has changed"):
            await load(router, "x", "/b", inplace=True)
        assert scheduler.served("r0") == scheduler.served("r1") == {"x": "digest-a"}
        assert listed(router) == {"x": ("digest-a", 2)}


async def test_a_load_has_a_time_limit_and_outlasts_the_loss_of_a_scheduler(monkeypatch):
    async with (
        AdapterScheduler(with_slots("r0")) as sound,
        AdapterScheduler(with_slots("r1")) as stuck,
        running_router(sound, stuck) as router,
    ):
        stuck.answering.clear()
        with monkeypatch.context() as patch:
            patch.setattr(adapter_loader, "READ_SECONDS", 0.05)
            with pytest.raises(Unavailable, match=r"no answer came within 0\.05 s"):
                await load(router, "x", "/a")
        assert not sound.changes
        monkeypatch.setattr(adapter_loader, "DEPARTURE_SECONDS", PATIENCE)
        reads = stuck.reads
        loading = asyncio.create_task(load(router, "x", "/a"))
        await until(lambda: stuck.reads > reads)
        await stuck.crash()
        assert (await loading).replicas == 1


async def test_a_load_that_names_no_base_waits_for_the_model_whose_replicas_are_away():
    others = spec("r1", name="plain"), spec("r2", name="other")
    scheduler = AdapterScheduler(with_slots("r0"), *others)
    async with scheduler, running_router(scheduler) as router:
        scheduler.announce(*others)
        await until(lambda: router.replicas() == 2)
        loading = asyncio.create_task(load(router, "x", "/a"))
        await asyncio.wait([loading], timeout=0.05)
        scheduler.announce(with_slots("r3"), *others)
        assert (await loading).model_spec.name == "m"


async def test_names_and_base_models_are_checked():
    replicas = with_slots("r0", aliases=("alias",)), spec("r1", name="plain")
    async with AdapterScheduler(*replicas) as scheduler, running_router(scheduler) as router:
        assert (await load(router, "x", "/a")).model_spec.name == "m"  # the only one with slots
        scheduler.announce(*replicas, with_slots("r2", name="other"))
        await until(lambda: router.replicas() == 3)
        for arguments, error, message in [
            (("y", "/a"), InvalidRequest, "base_model_name: must be one of m, other"),
            (("y", "/a", "none"), ModelNotFound, "base models are: m, other, plain"),
            (("y", "/a", "x"), ModelNotFound, "No base model"),
            (("y", "/a", "plain"), PermissionDenied, "--enable-lora"),
            (("plain", "/a", "m"), InvalidRequest, "name of a base model"),
            (("alias", "/a", "m"), InvalidRequest, "name of a base model"),
            (("x", "/b"), InvalidRequest, "has already been loaded"),
            (("x", "/b", "other"), InvalidRequest, "is an adapter of m"),
            (("a\nb", "/a", "m"), InvalidRequest, "lora_name: must be printable"),
            (("y", "", "m"), InvalidRequest, "lora_path: must have 1 to"),
        ]:
            with pytest.raises(error, match=message):
                await load(router, *arguments)
        with pytest.raises(ModelNotFound):
            await unload(router, "m")
        await load(router, "y", "/a", "alias")
        await load(router, "x", "/b", inplace=True)
        assert scheduler.served("r0") == {"x": "digest-b", "y": "digest-a"}
        assert not scheduler.served("r2")


async def test_of_two_loads_under_one_new_name_the_second_is_refused():
    async with adapter_scheduler(2) as scheduler, running_router(scheduler) as router:
        loads = load(router, "x", "/a"), load(router, "x", "/b")
        outcomes = await asyncio.gather(*loads, return_exceptions=True)
        [winner] = [each for each in outcomes if not isinstance(each, InvalidRequest)]
        assert listed(router) == {"x": (winner.adapter.digest, 2)}


async def test_a_restarted_replica_gets_the_loads_and_loses_what_was_unloaded():
    scheduler = adapter_scheduler(1)
    scheduler.start_with("r0", flagged="digest-f")
    async with scheduler, running_router(scheduler) as router:
        for name in ("kept", "gone"):
            await load(router, name, "/a")
        for name in ("gone", "flagged"):
            await unload(router, name)
        scheduler.announce()
        await until(lambda: not router.replicas())
        call = start(router, "kept")
        await until(lambda: router.metric("requests_unplaced", "m") == 1)
        scheduler.start_with("r1", flagged="digest-f")
        scheduler.announce(with_slots("r1"))
        await until(router.replicas)
        assert "flagged" not in listed(router)
        replica_id, [request] = await scheduler.submission()
        assert (replica_id, request.adapter) == ("r1", "digest-a")
        assert scheduler.changes[-1] == ("r1", ["flagged", "kept"])
        assert scheduler.served("r1") == {"kept": "digest-a"}
        call.cancel()


async def test_an_adapter_can_be_unloaded_after_lora_was_turned_off():
    async with adapter_scheduler(1) as scheduler, running_router(scheduler) as router:
        await load(router, "x", "/a")
        scheduler.announce(spec("plain"))
        await until(lambda: not listed(router))
        assert "no --enable-lora" in (await findings(router))["adapter_missing"].evidence
        await unload(router, "x")
        assert not await findings(router)


async def test_a_new_router_takes_the_newest_records_to_a_replica_that_was_cut_off():
    async with (
        AdapterScheduler(with_slots("r0")) as one,
        AdapterScheduler(with_slots("r1")) as cut_off,
    ):
        async with running_router(one, cut_off) as router:
            await load(router, "x", "/a")
            await load(router, "y", "/a")
        async with running_router(one) as router:
            await load(router, "x", "/b", inplace=True)
            await unload(router, "y")
        async with running_router(cut_off, one) as router:
            await until(lambda: listed(router) == {"x": ("digest-b", 2)})
            await until(lambda: cut_off.served("r1") == {"x": "digest-b"})


async def test_a_replica_that_cannot_read_an_adapter_is_reported_and_tried_again():
    async with adapter_scheduler(1) as scheduler, running_router(scheduler) as router:
        await load(router, "x", "/a")
        scheduler.files["r1"]["/a"] = "digest-c"
        scheduler.announce(with_slots("r0"), with_slots("r1"))
        await until(lambda: [each for each, _ in scheduler.changes].count("r1") > 1)
        missing = (await findings(router))["adapter_missing"]
        assert (missing.severity, missing.replicas) == ("warning", ("r1",))
        assert "x is on 1 of 2 replicas (not r1: /a is not what it was)" in missing.evidence
        assert router.metric("adapters_missing", "m") == 1

        scheduler.announce(with_slots("r1"))
        await until(lambda: router.replicas() == 1)
        assert (await findings(router))["adapter_missing"].severity == "outage"
        with pytest.raises(Unavailable, match="No replica of m can serve adapter x") as raised:
            await start(router, "x")
        assert "/a" not in str(raised.value)

        scheduler.files["r1"]["/a"] = "digest-a"
        await until(lambda: listed(router) == {"x": ("digest-a", 1)})
        assert not await findings(router)


async def test_differing_files_under_one_name_are_not_mixed():
    scheduler = adapter_scheduler(3)
    for replica_id, digest in (("r0", "common"), ("r1", "rare"), ("r2", "common")):
        scheduler.start_with(replica_id, x=digest, m="hidden")
    async with scheduler, running_router(scheduler, routing_policy="round-robin") as router:
        calls = [start(router, "x") for _ in range(4)] + [start(router, "m")]
        sent = [await scheduler.submission() for _ in calls]
        assert {(at, r.adapter) for at, [r] in sent[:4]} == {("r0", "common"), ("r2", "common")}
        assert sent[4][1][0].adapter == ""
        found = await findings(router)
        assert found.keys() == {"adapter_differs", "adapter_hidden"}
        assert found["adapter_differs"].replicas == ("r1",)
        for call in calls:
            call.cancel()


async def test_a_start_up_adapter_is_forgotten_only_while_its_model_is_served(monkeypatch):
    monkeypatch.setattr(fleet, "RESOLVE_SECONDS", 0.01)
    scheduler = adapter_scheduler(1)
    scheduler.start_with("r0", x="digest-a")
    async with scheduler, running_router(scheduler, replica_timeout=0.05) as router:
        scheduler.announce()
        await until(lambda: not router.dispatcher.routing.fleet.pools)
        with pytest.raises(Unavailable, match="No replica of m with adapter x"):
            await start(router, "x")
        scheduler.announce(with_slots("r1"))
        await until(lambda: not router.dispatcher.routing.fleet.adapters.served)
        with pytest.raises(ModelNotFound):
            await start(router, "x")


async def test_a_start_up_adapters_name_follows_an_update_to_another_base_model():
    scheduler = AdapterScheduler(old := with_slots("r0", name="v1"))
    scheduler.start_with("r0", x="digest-a")
    scheduler.start_with("r1", x="digest-b")
    async with scheduler, running_router(scheduler) as router:
        scheduler.announce(old, new := with_slots("r1", name="v2"))
        await until(lambda: router.replicas() == 2)
        assert listed(router) == {"x": ("digest-a", 1)}
        assert "x of v2" in (await findings(router))["adapter_hidden"].evidence
        scheduler.announce(new)
        await until(lambda: router.replicas() == 1)
        assert listed(router) == {"x": ("digest-b", 1)}
        assert not await findings(router)


@pytest.mark.parametrize("is_expected", [False, True])
async def test_a_retired_model_keeps_no_name_unless_it_is_expected(monkeypatch, is_expected):
    monkeypatch.setattr(fleet, "RESOLVE_SECONDS", 0.01)
    flags = {"replica_timeout": 0.05, "expected_models": ("m",) * is_expected}
    async with adapter_scheduler(1) as scheduler, running_router(scheduler, **flags) as router:
        for name in "xy":
            await load(router, name, "/a")
        scheduler.announce(with_slots("r1", name="next"))
        pools = router.dispatcher.routing.fleet.pools
        await until(lambda: [name for name, _ in pools] == ["next"])
        for call, refusal in [
            (load(router, "x", "/b", inplace=True), Unavailable),
            (unload(router, "y"), Unavailable),
            (load(router, "m", "/a"), InvalidRequest),
        ]:
            with pytest.raises(refusal) if is_expected else nullcontext():
                await call
        wanted = {"m": ("digest-a", 1), "x": ("digest-b", 1)}
        assert listed(router) == ({} if is_expected else wanted)
        assert ("y" in router.dispatcher.routing.fleet.adapters.served) == is_expected


@pytest.mark.parametrize("is_held", [True, False])
async def test_a_stream_never_goes_on_with_the_weights_that_replaced_its_own(is_held):
    async with adapter_scheduler(2) as scheduler, running_router(scheduler) as router:
        await load(router, "x", "/a")
        call = start(router, "x")
        first, [request] = await scheduler.submission()
        scheduler.send(request, ALL[:2])
        [other] = {"r0", "r1"} - {first}
        scheduler.retired[other] = {"digest-a"} if is_held else set()
        await load(router, "x", "/b", inplace=True)
        scheduler.send(request, at=2, end=End.LOST)
        if is_held:
            second, [request] = await scheduler.submission()
            assert (second, request.adapter, list(request.output)) == (other, "digest-a", ALL[:2])
            scheduler.send(request, ALL[2:], end=End.LENGTH)
            assert await call == ALL
        else:
            with pytest.raises(Unavailable, match="x was replaced while the request ran"):
                await call
            assert scheduler.submissions.empty()


async def test_a_request_with_no_output_takes_the_new_weights_if_the_old_are_gone():
    async with adapter_scheduler(1) as scheduler, running_router(scheduler) as router:
        await load(router, "x", "/a")
        call = start(router, "x")
        _, [old] = await scheduler.submission()
        scheduler.send(old, end=End.NO_ADAPTER)  # before the report that says so
        await load(router, "x", "/b", inplace=True)
        _, [new] = await scheduler.submission()
        assert new.adapter == "digest-b" and new.cache_root != old.cache_root
        scheduler.send(new, ALL, end=End.LENGTH)
        assert await call == ALL


async def test_a_request_that_waits_for_a_slot_moves_only_to_where_it_gets_one(monkeypatch):
    monkeypatch.setattr(requeue, "MIN_WAIT", 0.0)
    monkeypatch.setattr(requeue, "ROUND_SECONDS", 0.005)
    scheduler = adapter_scheduler(1)
    for replica_id in ("r0", "taken", "free"):
        scheduler.start_with(replica_id, x="digest-a")
    scheduler.loads = {
        "r0": {"running": 2, "waiting": 1, "blocked_by": "adapter_slot"},
        "taken": {"running": 2},
        "lacking": {"free_adapter_slots": 2},
        "free": {"running": 9, "free_adapter_slots": 1},
    }
    async with scheduler, running_router(scheduler) as router:
        call = start(router, "x")
        _, [request] = await scheduler.submission()
        replicas = [with_slots(name) for name in ("r0", "taken", "lacking", "free")]
        replicas[1] = replace(replicas[1], max_num_seqs=512)  # it has the most room
        scheduler.announce(*replicas)
        await until(lambda: scheduler.withdrawals)
        scheduler.send(request, end=End.WITHDRAWN)
        replica_id, [moved] = await scheduler.submission()
        assert (replica_id, moved.adapter) == ("free", "digest-a")
        call.cancel()
