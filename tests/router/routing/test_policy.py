from collections import Counter
from dataclasses import replace

import pytest

from kv_registry.lookup import Holders
from octavo_core.protocol.adapters import ReplicaAdapters
from router.routing import policy as choosing
from router.routing.pool import Replica
from tests.router.routing.pools import POLICIES, load, pool_of, replica, route_input, text


def choose(policy, pool, asked, on_devices, excluded=()):
    holders = None if on_devices is None else Holders(on_devices)
    return choosing.choose(policy, pool, asked, holders, excluded)


def dispatch(policy, pool, tokens, holders):
    """Choose, and count the request as a scheduler client and a placement would."""
    asked = route_input(tokens)
    route = choose(policy, pool, asked, holders)
    route.replica.add(1, route.prefill_tokens)
    pool.prefixes.add(asked.prefix_keys, route.replica.id)
    return route


def test_longest_cached_prefix_wins_and_only_the_rest_is_counted():
    route = choose(
        "prefix", pool_of(8), route_input(text(0, 1100)), {"r2": 16, "r5": 64, "gone": 64}
    )
    assert (route.replica.id, route.reason, route.prefill_tokens) == ("r5", "prefix", 1100 - 1024)


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (load(running=5, prefill_tokens=500), ("r0", "prefix")),
        (load(running=1, prefill_tokens=20_000), ("r1", "load")),
        (load(running=200), ("r1", "load")),
    ],
)
def test_cached_prefix_is_weighed_against_load(state, expected):
    pool = pool_of(2)
    pool.replicas[0].report(state, 0)
    route = choose("prefix", pool, route_input(text(0, 1100)), {"r0": 64})
    assert (route.replica.id, route.reason) == expected


def test_replica_without_free_kv_or_a_free_row_is_passed_over():
    pool = pool_of([replica("no-kv"), replica("no-row", max_num_seqs=2), replica("busier")])
    pool.replicas[0].report(load(running=2, free_blocks=1), 0)
    pool.replicas[1].report(load(running=2), 0)
    pool.replicas[2].report(load(running=6), 0)
    chosen = {choose("prefix", pool, route_input(text(i, 1000)), {}).replica.id for i in range(20)}
    assert chosen == {"busier"}


@pytest.mark.parametrize("replicas", [2, 8, 64])
@pytest.mark.parametrize("holders", [None, {}, {"r0": 64}], ids=["no-redis", "cold", "one-holder"])
def test_burst_that_shares_a_system_prompt_is_spread(replicas, holders):
    pool, system = pool_of(replicas), text(0, 1024)
    counts = Counter(
        dispatch("prefix", pool, system + text(i + 1, 100), holders).replica.id
        for i in range(32 * replicas)
    )
    assert max(counts.values()) <= 1.25 * 32


def test_second_request_for_a_cold_document_follows_the_first_before_redis_knows():
    pool, document = pool_of(8), text(0, 2048)
    first = dispatch("prefix", pool, document + text(1, 30), {})
    second = dispatch("prefix", pool, document + text(2, 30), {})
    assert (first.reason, second.reason) == ("hash", "prefix")
    assert second.replica is first.replica


def test_conversation_keeps_its_replica_while_its_system_prompt_is_hot():
    pool, system = pool_of(4), text(0, 1024)
    for i in range(40):
        dispatch("prefix", pool, system + text(i + 1, 100), dict.fromkeys(pool.slots, 64))
    pool.replicas[3].add(5, 0)
    holders = dict.fromkeys(pool.slots, 64) | {"r3": 96}
    assert choose("prefix", pool, route_input(system + text(99, 600)), holders).replica.id == "r3"


def test_hashing_is_even_agrees_across_routers_and_moves_only_a_leavers_share():
    names = [f"r{i}" for i in range(8)]
    demands = [route_input(text(i, 300)) for i in range(800)]

    def placements(names):
        pool = pool_of([replica(name) for name in names])
        return [choose("hash-only", pool, each, None).replica.id for each in demands]

    before, after = placements(names), placements(names[1:])
    assert before == placements(names[::-1])
    assert all(65 <= count <= 135 for count in Counter(before).values())
    assert all(old == new for old, new in zip(before, after, strict=True) if old != "r0")


def test_hashing_goes_by_the_leading_blocks_alone():
    pool, lead = pool_of(64), text(0, 256)
    routes = [choose("prefix", pool, route_input(lead + text(i, 50 * i)), None) for i in range(20)]
    assert len({(route.replica.id, route.reason) for route in routes}) == 1
    assert routes[0].reason == "hash"


def test_least_loaded_and_round_robin_ignore_the_cache():
    pool = pool_of(3)
    pool.replicas[0].add(2, 0)
    pool.replicas[2].add(1, 0)
    asked = route_input(text(0, 1100))
    assert choose("least-loaded", pool, asked, {"r0": 64}).replica.id == "r1"
    turns = [choose("round-robin", pool, asked, {"r0": 64}).replica.id for _ in range(6)]
    assert turns[:3] == turns[3:] and set(turns) == {"r0", "r1", "r2"}


@pytest.mark.parametrize("policy", POLICIES)
def test_no_policy_picks_a_refuser_or_a_context_that_is_too_short(policy):
    pool = pool_of([replica("full"), replica("short", max_model_len=512), *map(replica, "ab")])
    for each in pool.replicas[2:]:
        each.add(50, 0)
    holders = {"full": 64, "short": 64}
    for i in range(20):
        assert (
            choose(policy, pool, route_input(text(i, 1100)), holders, {"full"}).replica.id in "ab"
        )
    assert choose(policy, pool, route_input(text(0, 1100)), holders, {"full", "a", "b"}) is None
    assert pool.model.max_model_len == 512


def test_report_adds_other_routers_load_to_what_it_could_not_have_seen():
    pool = pool_of(1)
    pool.replicas[0].add(5, 500)
    # The scheduler has seen three of our five, and has four from elsewhere.
    pool.replicas[0].report(load(running=7, prefill_tokens=512 + 700), 2)
    assert (pool.requests[0], pool.backlog[0]) == (9, 500 + 400)
    pool.replicas[0].add(-1, 0)
    pool.set_replicas([replica("new"), *pool.replicas])
    assert list(pool.requests) == [0, 8]


def test_open_prefixes_forget_a_call_that_has_closed():
    prefixes, prefix_keys = pool_of(1).prefixes, route_input(text(0, 100)).prefix_keys
    for replica_id in "aab":
        prefixes.add(prefix_keys, replica_id)
    prefixes.remove(prefix_keys, "a")
    prefixes.remove(prefix_keys, "b")
    assert prefixes.holders(prefix_keys) == {"a": 6}
    prefixes.remove(prefix_keys, "a")
    assert (
        prefixes.holders(prefix_keys),
        prefixes.sharers(prefix_keys[0].hash),
        prefixes.calls,
    ) == ({}, 0, 0)


def with_adapter(name, in_slots=(), free_slots=2, held=("x",), running=0):
    each = Replica(replace(replica(name).spec, max_loras=2), "scheduler")
    each.report_adapters(ReplicaAdapters(held=frozenset(held)))
    each.report(
        replace(load(running), adapters_in_slots=in_slots, free_adapter_slots=free_slots), 0
    )
    return each


def dispatch_with_adapter(policy, pool, tokens, holders, adapter="x"):
    route = choose(policy, pool, replace(route_input(tokens), adapter=adapter), holders)
    route.replica.add(1, 0)
    route.replica.add_adapter_calls(adapter, 1)
    return route


@pytest.mark.parametrize("policy", POLICIES[:3])
def test_an_adapter_goes_to_its_slot_until_a_burst_spreads_it(policy):
    pool = pool_of(
        [
            with_adapter("lacking", held=()),
            with_adapter("taken", ("y", "z"), free_slots=0, running=2),
            with_adapter("free"),
            with_adapter("loaded", ("x",), running=1),
        ]
    )
    routes = [dispatch_with_adapter(policy, pool, text(seed, 64), {}) for seed in range(120)]
    assert {(each.replica.id, each.reason) for each in routes[:3]} == {("loaded", "adapter")}
    early, late = (Counter(each.replica.id for each in routes[:n]) for n in (30, 120))
    assert early.keys() == {"loaded", "free"} and early["free"] >= 12
    assert late.keys() == {"loaded", "free", "taken"}


def test_a_long_cached_prefix_is_worth_loading_the_adapter_for():
    def chosen(cached_blocks):
        pool = pool_of([with_adapter("cached"), with_adapter("loaded", ("x",))])
        return dispatch_with_adapter("prefix", pool, text(0, 1024), {"cached": cached_blocks})

    assert [chosen(blocks).replica.id for blocks in (1, 64)] == ["loaded", "cached"]


@pytest.mark.parametrize("policy", POLICIES[:3])
def test_a_burst_of_adapters_shares_out_the_slots_before_any_report(policy):
    pool = pool_of([with_adapter(f"r{i}", held="abcdefgh") for i in range(4)])
    places = {
        (adapter, dispatch_with_adapter(policy, pool, text(seed, 64), {}, adapter).replica.id)
        for seed, adapter in enumerate("abcdefgh" * 2)
    }
    assert sorted(Counter(replica_id for _, replica_id in places).values()) == [2, 2, 2, 2]
