"""The choice between going to a prefix, restoring it, pulling it and computing it."""

import math
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kv_registry.lookup import Holders
from kv_registry.store import MAX_HOLDERS
from octavo_core.protocol.kv_transfer import (
    FAILED_RATE,
    PROBE_EVERY,
    Handover,
    KVRates,
    KVSource,
    KVSpec,
    Role,
)
from router.routing import pool as pools
from router.routing import recent_prefixes, supply
from router.routing.kv_costs import STALE_SECONDS
from router.routing.policy import choose
from router.routing.pool import SUSPECT_SECONDS, Replica
from tests.router.routing import pools as plain
from tests.router.routing.pools import POLICIES, load, pool_of, route_input, text

DEPTH, PREFIX, TAIL = 128, 2048, 40
PROMPT = route_input(text(0, PREFIX + TAIL))
RATES = KVRates(compute=1000.0, host=100_000.0, disk=5000.0, peer=10_000.0)
BUSY = 100  # requests, which outweigh a pull of the prefix but not computing it


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """It stands still unless a test moves it."""
    clock = SimpleNamespace(now=1000.0)
    for module in (pools, supply):
        fake = SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now)
        monkeypatch.setattr(module, "time", fake)
    return clock


def replica(name, running=0, rates=RATES, role=Role.BOTH, **kv):
    kv = {"layout": "one", "block_bytes": 16 << 17, "addresses": (f"{name}:1",)} | kv
    each = Replica(replace(plain.replica(name).spec, kv=KVSpec(**kv), role=role), "scheduler")
    each.report(replace(load(running), kv_rates=rates), 0)
    return each


def slow(way):
    return replace(RATES, **{way: RATES.compute / 2})


def outcome(replicas, holders=None, policy="prefix", asked=PROMPT):
    """Where the prompt goes, why, from whom it pulls and what it computes."""
    pool = pool_of(replicas) if isinstance(replicas, list) else replicas
    route = choose(policy, pool, asked, holders or Holders({"holder": DEPTH}))
    source = route.source and route.source.replica_id
    return route.replica.id, route.reason, source, route.prefill_tokens


GOES = ("holder", "prefix", None, TAIL)
PULLS = ("idle", "pull", "holder", TAIL)
COMPUTES = ("idle", "load", None, PREFIX + TAIL)


@pytest.mark.parametrize(
    ("running", "rates", "expected"),
    [
        (10, RATES, GOES),
        (BUSY, RATES, PULLS),
        (BUSY, slow("peer"), GOES),
        (300, slow("peer"), COMPUTES),
        (BUSY, replace(RATES, peer=1200.0), GOES),
        (250, replace(RATES, peer=1200.0), PULLS),
    ],
)
def test_holders_load_is_weighed_against_the_link(running, rates, expected):
    assert outcome([replica("holder", running), replica("idle", rates=rates)]) == expected


def test_few_blocks_are_not_worth_a_round_trip():
    quick = KVRates(compute=20_000.0, peer=200_000.0)
    replicas = [replica("holder", BUSY, quick), replica("idle", rates=quick)]
    assert outcome(replicas, Holders({"holder": 4})) == COMPUTES
    assert outcome(replicas, Holders({"holder": 16}))[2] == "holder"


@pytest.mark.parametrize("figure", [0.0, -1.0, math.nan, math.inf])
@pytest.mark.parametrize("compute", [0.0, 300.0, 50_000.0])
def test_way_that_is_not_measured_is_tried(compute, figure):
    rates = KVRates(compute=compute, host=figure, disk=figure, peer=figure)
    assert outcome([replica("holder", 250, rates), replica("idle", rates=rates)]) == PULLS
    both = [replica("holder", 1, rates), replica("idle", rates=rates)]
    for tier in ("host", "disk"):
        assert outcome(both, Holders(**{tier: {"holder": DEPTH}}))[:2] == ("holder", "restore")


@pytest.mark.parametrize("way", ["peer", "host", "disk"])
def test_way_that_was_slow_is_tried_again_until_it_has_a_new_figure(clock, way):
    holders = Holders({"holder": DEPTH}) if way == "peer" else Holders(**{way: {"idle": DEPTH}})
    pool = pool_of([replica("holder", 300), idle := replica("idle", rates=slow(way))])

    def is_used(seconds, rates):
        clock.now += seconds
        idle.report(replace(load(), kv_rates=rates), 0)
        return outcome(pool, holders)[3] == TAIL

    assert not is_used(STALE_SECONDS - 1, slow(way))
    assert is_used(2, replace(slow(way), compute=1001.0))
    assert is_used(600, slow(way))
    assert not is_used(1, still_slow := replace(RATES, **{way: 400.0}))
    assert is_used(STALE_SECONDS + 1, still_slow)


@pytest.mark.parametrize(("rate", "trial"), [(500.0, PROBE_EVERY), (FAILED_RATE, 1)])
def test_trial_of_pulls_that_changes_no_figure_ends_and_comes_again(clock, rate, trial):
    rates = replace(RATES, peer=rate)
    pool = pool_of([replica("holder", 300), idle := replica("idle", rates=rates)])
    for _ in range(2):
        clock.now += STALE_SECONDS + 1
        pulls = []
        for _ in range(trial + 2):
            idle.report(replace(load(), kv_rates=rates), 0)
            pulls.append(outcome(pool) == PULLS)
            if pulls[-1]:
                pool.expect_pull(idle, "holder", 0)
        assert pulls == [True] * trial + [False] * 2


@pytest.mark.parametrize(
    ("holders", "rates", "expected"),
    [
        (Holders({"a": DEPTH}, disk={"b": DEPTH}), RATES, ("a", "prefix", None, TAIL)),
        (Holders({"a": 32}, disk={"b": DEPTH}), RATES, ("b", "restore", None, TAIL)),
        (Holders({"a": 112}, disk={"b": DEPTH}), RATES, ("a", "prefix", None, TAIL + 256)),
        (Holders(host={"a": DEPTH}, disk={"b": DEPTH}), RATES, ("a", "restore", None, TAIL)),
        (Holders({"a": 32}, disk={"b": DEPTH}), slow("disk"), ("a", "prefix", None, TAIL + 1536)),
        (
            Holders(host={"b": 64}, disk={"b": DEPTH}),
            slow("disk"),
            ("b", "restore", None, TAIL + 1024),
        ),
    ],
)
def test_lower_tier_counts_for_the_time_that_it_saves(holders, rates, expected):
    assert outcome([replica(name, 1, rates, addresses=()) for name in "ab"], holders) == expected


def test_source_with_the_prefix_in_memory_beats_a_disk_and_a_slow_disk_is_not_read():
    replicas = [replica("disk", 200), replica("host", 200), replica("idle")]
    assert outcome(replicas, Holders(host={"host": DEPTH}, disk={"disk": DEPTH}))[2] == "host"
    assert outcome(replicas, Holders(disk={"disk": DEPTH}))[2] == "disk"
    replicas[0] = replica("disk", 200, slow("disk"))
    assert outcome(replicas, Holders(disk={"disk": DEPTH})) == COMPUTES


def test_only_what_the_replica_lacks_is_pulled():
    pool = pool_of([replica("holder", BUSY), replica("idle")])
    route = choose("prefix", pool, PROMPT, Holders({"holder": DEPTH}, host={"idle": 32}))
    assert (route.replica.id, route.pulled_tokens, route.prefill_tokens) == ("idle", 1536, TAIL)


def test_holders_own_slow_pulls_do_not_hide_its_prefix():
    replicas = [replica("holder", BUSY, slow("peer")), replica("short", BUSY), replica("idle")]
    assert outcome(replicas, Holders({"short": 4, "holder": DEPTH})) == PULLS


@pytest.mark.parametrize("kv", [{"layout": "two"}, {"addresses": ()}], ids=["layout", "no-port"])
def test_holder_that_cannot_send_is_gone_to_or_its_prefix_computed(kv):
    assert outcome([replica("holder", BUSY, **kv), replica("idle")]) == GOES
    assert outcome([replica("holder", 300, **kv), replica("idle")]) == COMPUTES


def test_replica_that_serves_no_peers_still_pulls():
    assert outcome([replica("holder", BUSY), replica("idle", addresses=())]) == PULLS


def test_replica_of_a_release_without_a_connector_neither_sends_nor_pulls():
    (old := plain.replica("holder")).report(load(300), 0)
    assert outcome([old, replica("idle")]) == COMPUTES
    assert outcome([replica("holder", 300), plain.replica("idle")]) == COMPUTES


def test_pull_goes_to_the_holders_layout_though_another_is_idler():
    replicas = [replica("holder", BUSY), replica("unlike", layout="two"), replica("idle", 5)]
    assert outcome(replicas) == PULLS


def test_source_names_every_rank_of_the_holder():
    ranks = tuple(f"holder:{port}" for port in range(1, 5))
    replicas = [replica("holder", BUSY, shards=2, addresses=ranks), replica("idle", shards=2)]
    route = choose("prefix", pool_of(replicas), PROMPT, Holders({"holder": DEPTH}))
    assert route.source == KVSource(replica_id="holder", addresses=ranks, handover=Handover.PREFIX)


@pytest.mark.parametrize("others", [1, 2])
@pytest.mark.parametrize("draining", [True, False], ids=["draining", "lost"])
def test_holder_that_is_leaving_sends_while_it_drains_unless_another_can(draining, others):
    holder, pool = replica("holder"), pool_of([replica("idle"), replica("stays", BUSY)][:others])
    holder.report(replace(load(), draining=draining), 0)
    holder.leaving = True
    pool.set_leaving([holder])
    assert outcome(pool)[2] == ("holder" if draining else None)
    if others == 2:
        assert outcome(pool, Holders({"holder": DEPTH, "stays": DEPTH}))[2] == "stays"


def test_holder_that_has_failed_a_request_is_not_pulled_from_for_a_while(clock):
    replicas = [holder := replica("holder", 300), replica("idle")]
    assert outcome(replicas, asked=replace(PROMPT, distrusted={"holder"})) == COMPUTES
    holder.failed_at = clock.now
    assert outcome(replicas) == COMPUTES
    clock.now += SUSPECT_SECONDS + 1
    assert outcome(replicas) == PULLS


def test_decoders_and_prefill_replicas_pull_from_each_other():
    replicas = [replica("holder", role=Role.PREFILL), replica("idle"), replica("other", 5)]
    assert outcome(replicas) == PULLS
    for_prefill = replace(PROMPT, for_prefill=True)
    routed = outcome(replicas, Holders({"idle": DEPTH}), asked=for_prefill)
    assert routed == ("holder", "only", "idle", TAIL)


def test_entries_of_replicas_that_are_gone_are_ignored():
    stale = Holders({"holder": DEPTH}, {"holder": DEPTH}, {"holder": DEPTH})
    assert outcome([replica("idle"), replica("other", 5)], stale) == COMPUTES


@pytest.mark.parametrize("policy", POLICIES[1:])
def test_other_policies_choose_as_ever_and_then_pull(policy):
    def routes(holders):
        pool = pool_of([replica("holder", 1), replica("a"), replica("b", 1)])
        return [choose(policy, pool, route_input(text(i, 2100)), holders) for i in range(12)]

    cold, warm = routes(Holders()), routes(Holders({"holder": DEPTH}))
    assert [each.replica.id for each in cold] == [each.replica.id for each in warm]
    assert not any(each.source for each in cold)
    assert all(bool(each.source) == (each.replica.id != "holder") for each in warm)


def burst(policy, pool, holders, count):
    """Route calls that share the prefix, and count each as a placement would."""
    routes = []
    for _ in range(count):
        routes.append(route := choose(policy, pool, PROMPT, holders))
        route.replica.add(1, route.prefill_tokens + route.pulled_tokens)
        pool.prefixes.add(PROMPT.prefix_keys, route.replica.id)
        if route.source:
            pool.expect_pull(route.replica, route.source.replica_id, route.pulled_tokens)
    return routes


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("holders", [1, 2])
@pytest.mark.parametrize("speed_up", [4, 30])
def test_holder_of_a_hot_prefix_is_asked_for_no_more_than_beats_computing(
    policy, holders, speed_up, clock
):
    rates = replace(RATES, peer=speed_up * RATES.compute)
    pool = pool_of([replica(f"r{i}", rates=rates) for i in range(80)])
    known = Holders({f"r{i}": DEPTH for i in range(holders)})
    routes = burst(policy, pool, known, 320)
    assert len({each.replica for each in routes}) > 64
    pulls = [each for each in routes if each.source]
    assert len({each.replica for each in pulls}) == len(pulls)
    asked = Counter(each.source.replica_id for each in pulls)
    assert asked == dict.fromkeys(known.device, speed_up - 1)

    clock.now += PREFIX / RATES.compute
    pool.set_replicas([*pool.replicas, replica("new", rates=rates)])
    assert choose(policy, pool, PROMPT, known, excluded=pool.slots.keys() - {"new"}).source


def test_burst_pulls_once_to_a_replica():
    pool = pool_of([replica("holder", BUSY), replica("idle")])
    routes = burst("least-loaded", pool, Holders({"holder": DEPTH}), 4)
    assert [bool(each.source) for each in routes] == [True, False, False, False]
    assert {each.prefill_tokens for each in routes} == {TAIL}


def test_prefix_with_more_holders_than_redis_lists_is_named_evenly_and_charged_to_none(clock):
    pool = pool_of([replica(f"r{i}") for i in range(4 * MAX_HOLDERS)])
    sample = Holders({f"r{i}": DEPTH for i in range(MAX_HOLDERS)})
    sources = Counter()
    for _ in range(4 * MAX_HOLDERS):
        clock.now += 0.001
        [route] = burst("round-robin", pool, sample, 1)
        assert (route.pulled_tokens, route.prefill_tokens) == (0, TAIL)
        sources[route.source and route.source.replica_id] += 1
    assert sources == dict.fromkeys(sample.device, 3) | {None: MAX_HOLDERS}


def test_without_redis_the_source_is_where_this_router_last_saw_the_prefix_computed():
    pool = pool_of([replica("holder", BUSY), replica("idle")])
    assert choose("least-loaded", pool, PROMPT, None).source is None
    pool.recent.add(route_input(text(0, PREFIX) + text(1, 900)).prefix_keys, "holder")
    route = choose("least-loaded", pool, PROMPT, None)
    assert (route.source.replica_id, route.pulled_tokens) == ("holder", PREFIX)
    assert choose("least-loaded", pool, PROMPT, Holders()).source is None


def test_recent_prefixes_are_bounded_and_keep_those_in_use(monkeypatch):
    monkeypatch.setattr(recent_prefixes, "MAX_PREFIXES", 40)
    recent = recent_prefixes.RecentPrefixes()
    once, often = (route_input(text(seed, 64)).prefix_keys for seed in (-1, 0))
    recent.add(once, "r")
    for i in range(2, 42):
        recent.add(route_input(text(i, 64)).prefix_keys, "r")
        recent.add(often, f"r{i}")
    assert recent.holders(once) == Holders({})
    latest = range(42 - recent_prefixes.MAX_REPLICAS, 42)
    assert recent.holders(often) == Holders({f"r{i}": 4 for i in latest})


@pytest.mark.parametrize("policy", POLICIES)
def test_any_fleet_gives_a_route_that_its_replica_can_follow(policy):
    draw, depths = random.Random(0), [key.depth for key in PROMPT.prefix_keys]
    for _ in range(100):
        replicas = [
            replica(
                f"r{i}",
                draw.choice([0, 3, BUSY]),
                KVRates(**{way: draw.choice([0, 50, 1e3, 1e5]) for way in KVRates.__slots__}),
                draw.choice(list(Role)),
                layout=draw.choice(["one", "two"]),
                addresses=draw.choice([(), (f"r{i}:1",), (f"r{i}:1",)]),
            )
            for i in range(draw.randint(1, 6))
        ]
        tiers = [{f"r{draw.randrange(7)}": draw.choice(depths) for _ in range(2)} for _ in range(3)]
        pool = pool_of(replicas)
        for route in burst(policy, pool, Holders(*tiers), 3):
            assert route.prefill_tokens >= TAIL and route.pulled_tokens >= 0
            assert route.prefill_tokens + route.pulled_tokens <= PREFIX + TAIL
            if route.source:
                source = pool.sources[route.source.replica_id]
                assert source is not route.replica and source.layout == route.replica.layout
                assert any(source.id in tier for tier in tiers)
                assert route.replica.rates.peer > route.replica.rates.compute
