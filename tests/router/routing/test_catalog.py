"""A model with no replica: what its callers are told, and what a scrape sees."""

import pytest

from octavo_core.errors import ModelNotFound, Unavailable
from router.routing import catalog
from router.routing.catalog import MAX_LOST_MODELS, Catalog
from tests.router.routing.calls import start
from tests.router.scripted import ScriptedScheduler, running_router, spec, until


async def test_lost_model_outlives_its_pool_with_its_aliases_and_gauges(monkeypatch):
    monkeypatch.setattr("router.routing.fleet.RESOLVE_SECONDS", 0.02)
    a, b = spec("r0", name="a"), spec("r1", name="b", aliases=("bee",))
    async with ScriptedScheduler(a, b) as s, running_router(s, replica_timeout=0) as router:
        s.announce(a)
        await until(lambda: len(router.dispatcher.routing.fleet.pools) == 1)
        for name in ("b", "bee"):
            with pytest.raises(Unavailable, match="No replica of b "):
                await start(router, name)
        with pytest.raises(ModelNotFound):
            await start(router, "c")
        assert [router.metric("replicas", name) for name in "abc"] == [1, 0, None]


async def test_demand_is_seen_after_its_calls_gave_up_and_until_a_replica_comes():
    async with ScriptedScheduler() as s, running_router(s, expected_models=("m",)) as router:
        assert (router.metric("replicas", "m"), router.metric("requests_unplaced", "m")) == (0, 0)
        calls = [start(router, name) for name in ("m", "m", "")]
        await until(lambda: router.metric("requests_unplaced", "m") == 3)
        for call in calls:
            call.cancel()
        await until(lambda: not router.dispatcher.open_requests)
        assert router.metric("requests_unplaced", "m") == 3
        call = start(router, "m")
        await until(lambda: router.dispatcher.open_requests)
        s.announce(spec("r0"))
        await s.submission()
        assert (router.metric("replicas", "m"), router.metric("requests_unplaced", "m")) == (1, 0)
        call.cancel()


def test_demand_lapses(monkeypatch):
    monkeypatch.setattr(catalog, "DEMAND_SECONDS", 0)
    model = Catalog(["m"]).models["m"]
    with model.awaited():
        assert model.unplaced == 1
    assert model.unplaced == 0


def test_names_lost_longest_ago_are_dropped_and_expected_ones_never():
    names = Catalog(["expected"])
    for number in range(MAX_LOST_MODELS + 3):
        names.update([spec("r", name=f"{number:04}").model])
    assert len(names.models) == MAX_LOST_MODELS + 2
    assert [bool(names.find(name)) for name in ("expected", "0001", "0002")] == [True, False, True]


def test_model_that_is_expected_by_an_alias_is_not_missing_once_it_is_served():
    names = Catalog(["bee"])
    names.update([spec("r", name="b", aliases=("bee",)).model])
    assert list(names.models) == ["b"]
    assert names.find("bee").expected and names.find("bee").absent_since is None


async def test_load_gauges_cover_all_of_a_models_replicas():
    replicas = spec("r0"), spec("r1"), spec("r2", name="other")
    async with ScriptedScheduler(*replicas) as s, running_router(s) as router:
        s.draining.add("r1")
        s.loads = {
            "r0": {"running": 3, "waiting": 5, "free_blocks": 500},
            "r1": {"running": 1, "free_blocks": 1000},
        }
        await until(lambda: router.metric("model_requests_running", "m"))
        names = "requests_running", "requests_waiting", "kv_cache_usage_perc"
        assert [router.metric(f"model_{name}", "m") for name in names] == [4, 5, 0.25]
        assert [router.metric(f"model_{name}", "other") for name in names] == [0, 0, 0]
