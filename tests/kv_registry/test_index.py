"""The publisher and the lookup against a real redis-server."""

import asyncio
import re
import signal
import socket

import pytest
import redis

from kv_registry import publisher as publishing
from kv_registry import store as storing
from kv_registry.lookup import Holders, PrefixLookup
from kv_registry.prefix_keys import indexed_prefixes, is_indexed_depth
from kv_registry.publisher import Publisher
from kv_registry.store import MAX_HOLDERS, Store
from octavo_core.errors import StartupError
from tests.kv_registry.caches import Cache, chain
from tests.router.scripted import until
from tests.support.certificates import write_certificate
from tests.support.programs import ROOT
from tests.support.services import free_port


async def finds(lookup, hashes, expected):
    async with asyncio.timeout(60):
        while await lookup.find(indexed_prefixes(hashes)) != Holders(expected):  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def test_lookup_reports_each_replicas_longest_prefix_through_stores_and_evictions(store, run):
    publisher, lookup = run(Publisher(store.url)), run(PrefixLookup(store.url, 5))
    a, b, prompt = Cache(publisher, "a"), Cache(publisher, "b"), chain(range(100))
    a.store(prompt[:70])
    b.store(chain([*range(13), *range(500, 600)]))
    await finds(lookup, prompt, {"a": 64, "b": 12})
    a.evict(prompt[30:70])
    await finds(lookup, prompt, {"a": 28, "b": 12})
    prompts = [prompt[:length] for length in range(1, 9)] * 20 + [chain([7, 7])]
    answers = await asyncio.gather(*(lookup.find(indexed_prefixes(each)) for each in prompts))
    expected = [{"a": len(each), "b": len(each)} for each in prompts[:-1]] + [{}]
    assert answers == list(map(Holders, expected))


async def test_longest_prompt_is_few_keys_and_a_popular_prefix_a_short_answer(store, run):
    publisher, lookup = run(Publisher(store.url)), run(PrefixLookup(store.url, 5))
    prompt = chain(range(8192))
    Cache(publisher, "long").store(prompt)
    for i in range(50):
        Cache(publisher, f"r{i}").store(prompt[:8])
    await until(lambda: publisher.changes_written >= 48 + 50 * 8 and lookup.reachable)
    holders = (await lookup.find(indexed_prefixes(prompt))).device
    assert holders["long"] == 8192 and MAX_HOLDERS <= len(holders) <= MAX_HOLDERS + 1
    assert len(store.client.keys("octavo:p:*")) == 48


async def test_detached_replica_leaves_nothing_behind(store, run):
    publisher = run(Publisher(store.url))
    cache = Cache(publisher, "a")
    for i in range(200):
        cache.store(chain([i] * 8))
    await until(lambda: store.client.dbsize() == 1600 + 2)
    publisher.detach("a")
    await until(lambda: store.client.dbsize() == 0)


async def test_entries_of_a_dead_scheduler_lapse_and_those_of_a_live_one_do_not(store, run):
    dead, live = (run(Publisher(store.url, lease_seconds=3)) for _ in range(2))
    lookup, prompt = run(PrefixLookup(store.url, 5)), chain(range(8))
    Cache(dead, "dead").store(prompt)
    Cache(live, "live").store(prompt[:4])
    await finds(lookup, prompt, {"dead": 8, "live": 4})
    dead.task.cancel()
    await finds(lookup, prompt, {"live": 4})
    assert store.client.dbsize() == 4 + 2


@pytest.mark.parametrize("loss", ["flush", "restart", "old copy"])
async def test_index_is_rebuilt_after_redis_loses_data(store, run, loss):
    publisher, lookup = run(Publisher(store.url)), run(PrefixLookup(store.url, 5))
    cache, old, new = Cache(publisher, "a"), chain(range(8)), chain(range(1, 9))
    cache.store(old)
    await finds(lookup, old, {"a": 8})
    if loss == "old copy":
        store.client.save()
    cache.evict(old)
    cache.store(new)
    await finds(lookup, new, {"a": 8})
    if loss == "flush":
        store.client.flushall()
    else:
        store.kill()
        await until(lambda: not lookup.reachable and not publisher.reachable)
        store.start()
    await finds(lookup, new, {"a": 8})
    await finds(lookup, old, {})


async def test_full_queue_is_dropped_and_made_good_from_the_block_pool(store, run, monkeypatch):
    monkeypatch.setattr(publishing, "MAX_QUEUED", 20)
    publisher = run(Publisher(store.url))
    cache = Cache(publisher, "a")
    cache.store(chain(range(8)))
    await until(lambda: store.client.scard("octavo:r:a") == 8)
    before = publisher.republications
    cache.evict(chain(range(8)))
    for i in range(100):
        cache.store(chain([i + 1] * 20))
        assert len(publisher._devices["a"].queued) <= 20
    cached = {block_hash for block_hash, depth in cache.blocks.items() if is_indexed_depth(depth)}
    await until(lambda: store.client.smembers("octavo:r:a") == cached)
    assert publisher.republications > before


async def test_frozen_redis_is_given_up_on_and_then_not_asked(store, run):
    lookup, prefix_keys = run(PrefixLookup(store.url, 0.02)), indexed_prefixes(chain(range(8)))
    await finds(lookup, chain(range(8)), {})
    store.signal(signal.SIGSTOP)
    lookup.outcomes.clear()
    assert [await lookup.find(prefix_keys) for _ in range(100)] == [None] * 100
    assert lookup.outcomes["gave_up"] <= 2 and lookup.outcomes["skipped"] >= 98
    await until(lambda: not lookup.reachable)
    store.signal(signal.SIGCONT)
    await finds(lookup, chain(range(8)), {})


async def test_redis_that_is_out_of_memory_costs_only_entries(store, run):
    publisher, lookup = run(Publisher(store.url)), run(PrefixLookup(store.url, 5))
    store.client.config_set("maxmemory", 1)
    Cache(publisher, "a").store(chain(range(8)))
    await until(lambda: "errorstat_OOM" in store.client.info("errorstats"))
    await finds(lookup, chain(range(8)), {})
    store.client.config_set("maxmemory", 0)
    await finds(lookup, chain(range(8)), {"a": 8})


async def test_full_redis_is_still_swept(store, run):
    dead = run(Publisher(store.url, lease_seconds=2))
    Cache(dead, "dead").store(chain(range(8)))
    await until(lambda: store.client.dbsize() == 8 + 2)
    dead.task.cancel()
    store.client.config_set("maxmemory", 1)
    Cache(run(Publisher(store.url)), "live").store(chain(range(8)))
    await until(lambda: store.client.dbsize() == 0)


async def test_the_documented_acl_allows_all_that_the_index_does(store, run):
    rules = re.search(r"^ACL SETUSER .*", (ROOT / "docs/scaling.md").read_text(), re.M)[0]
    store.client.execute_command(*rules.split())
    url = store.url.replace("//", "//octavo:PASSWORD@")
    cache, lookup = Cache(run(Publisher(url)), "a"), run(PrefixLookup(url, 5))
    cache.store(chain(range(8)))
    await finds(lookup, chain(range(8)), {"a": 8})
    cache.publisher.detach("a")
    await until(lambda: store.client.dbsize() == 0)
    assert store.client.acl_log() == []


@pytest.mark.parametrize(
    ("reason", "cause"),
    [
        ("read_only", "REPLICAOF 127.0.0.1 {free_port}"),
        ("denied", "ACL SETUSER default -time"),
        ("full", "CONFIG SET maxmemory 1"),
    ],
)
async def test_redis_that_answers_look_ups_but_takes_no_entries_is_a_fault(
    store, run, reason, cause
):
    store.client.execute_command(*cause.format(free_port=free_port()).split())
    lookup = run(PrefixLookup(store.url, 5))
    await until(lambda: lookup.fault)
    assert (lookup.fault.reason, lookup.reachable) == (reason, True)


@pytest.fixture
def moving_name(monkeypatch):
    """Sets the port of loopback that connections to `redis://localhost:1` reach, as DNS would."""
    ports, resolve = {}, socket.getaddrinfo
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda _, port, *rest: resolve("127.0.0.1", ports.get(port, port), *rest),
    )
    return lambda server: ports.update({1: server.port})


@pytest.mark.parametrize("demoted", [True, False])
async def test_index_follows_a_name_to_the_new_primary(
    cluster, store, run, moving_name, monkeypatch, demoted
):
    monkeypatch.setattr(storing, "CHECK_SECONDS", 0.05)
    monkeypatch.setattr(storing, "RECONNECT_SECONDS", 3600 if demoted else 0.2)
    successor, url = cluster.redis().ready(), "redis://localhost:1"
    moving_name(store)
    cache, lookup = Cache(run(Publisher(url)), "a"), run(PrefixLookup(url, 5))
    cache.store(chain(range(8)))
    await finds(lookup, chain(range(8)), {"a": 8})
    moving_name(successor)
    if demoted:
        store.client.replicaof("127.0.0.1", free_port())
    cache.store(chain(range(1, 9)))
    with redis.Redis(port=successor.port, host="127.0.0.1") as client:
        await until(lambda: client.scard("octavo:r:a") == 16)
        client.sadd(b"octavo:p:" + chain([7])[0], "only on the successor")
    await finds(lookup, chain([7]), {"only on the successor": 1})
    await until(lambda: lookup.fault is None and cache.publisher.fault is None)


async def test_entry_that_cannot_be_read_costs_only_its_look_up(store, run):
    lookup, hashes = run(PrefixLookup(store.url, 5)), chain(range(8))
    await finds(lookup, hashes, {})
    store.client.sadd(b"octavo:p:" + hashes[0], b"\xff is no replica's id")
    assert await lookup.find(indexed_prefixes(hashes)) is None
    await finds(lookup, chain(range(1, 9)), {})


async def test_publisher_outlives_an_error_that_is_not_redis_own(store, run, monkeypatch):
    async def closed(*_):
        monkeypatch.undo()
        raise RuntimeError("the handler is closed")  # as uvloop's transports say

    monkeypatch.setattr(Store, "write", closed)
    Cache(run(Publisher(store.url)), "a").store(chain(range(8)))
    await finds(run(PrefixLookup(store.url, 5)), chain(range(8)), {"a": 8})


async def test_cancellation_is_never_lost_amid_a_command(store):
    for turns in range(40):
        task = asyncio.create_task(PrefixLookup(store.url, 5).run())
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        assert (await asyncio.wait([task], timeout=10))[0]


async def test_index_works_with_a_password_over_tls_and_logs_no_password(cluster, run, caplog):
    (cert, key), port = write_certificate(cluster.folder), free_port()
    tls = ["--tls-port", str(port), "--tls-cert-file", cert, "--tls-key-file", key]
    cluster.redis("--requirepass", "s3cret", "--tls-auth-clients", "no", *tls).ready()
    url = f"rediss://:s3cret@127.0.0.1:{port}/2?ssl_ca_certs={cert}"
    Cache(run(Publisher(url)), "a").store(chain(range(8)))
    await finds(run(PrefixLookup(url, 5)), chain(range(8)), {"a": 8})

    for bad in (url.replace("s3cret", "gue55"), url.partition("?")[0]):
        caplog.clear()
        lookup = run(PrefixLookup(bad, 5))
        await until(lambda: "Redis failed" in caplog.text)
        assert await lookup.find(indexed_prefixes(chain(range(8)))) is None
        assert "gue55" not in caplog.text and "s3cret" not in caplog.text


@pytest.mark.parametrize(
    "url", ["127.0.0.1:6379", "redis://:s3cret@127.0.0.1:port", "redis://:s3cret@127.0.0.1?x=1"]
)
def test_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(StartupError, match="--redis-url") as caught:
        Publisher(url)
    assert "s3cret" not in str(caught.value)
