"""Host memory and disks in the index, against a real redis-server."""

import asyncio
import random
import subprocess
import types

import numpy as np
import pytest

from kv_registry import publisher as publishing
from kv_registry import tier_contents
from kv_registry.lookup import Holders, PrefixLookup
from kv_registry.prefix_keys import indexed_prefixes
from kv_registry.publisher import Publisher
from kv_registry.store import BATCH, MAX_HOLDERS, Store
from octavo_core.protocol.hashing import HASH_BYTES
from octavo_core.protocol.kv_transfer import Tier, TierChanges
from tests.kv_registry.caches import Cache, chain
from tests.router.scripted import until
from tests.support import release
from tests.support.programs import ROOT


@pytest.fixture(autouse=True)
def quick_rounds(monkeypatch):
    for name in ("GATHER_SECONDS", "RENEW_SECONDS", "RETRY_SECONDS"):
        monkeypatch.setattr(publishing, name, 0.02)


def move(cache, hashes, tier, rank=0):
    """Report as a worker does. The publisher has no use for depths."""
    tiers, depths = np.full(len(hashes), tier, np.uint8), np.ones(len(hashes), np.int32)
    changes = TierChanges(attention_rank=rank, hashes=hashes, depths=depths, tiers=tiers)
    cache.publisher.record_tiers(cache.name, changes)


def random_hashes(count, seed=0):
    draw = random.Random(seed)
    return [draw.randbytes(HASH_BYTES) for _ in range(count)]


def indexed(store, holder):
    return {each[:HASH_BYTES] for each in store.client.smembers(f"octavo:r:{holder}")}


async def finds(lookup, hashes, **expected):
    keys = indexed_prefixes(hashes)
    async with asyncio.timeout(60):
        while await lookup.find(keys, lower_tiers=True) != Holders(**expected):  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def test_lookup_follows_each_holders_depths_down_the_tiers_and_out(store, run):
    publisher, lookup = run(Publisher(store.url)), run(PrefixLookup(store.url, 5))
    a, b, prompt = Cache(publisher, "pod/a"), Cache(publisher, "b"), chain(range(100))
    a.store(prompt[:8])
    move(a, prompt[8:32], Tier.HOST)
    move(a, prompt[32:], Tier.DISK)
    move(b, prompt[:20], Tier.HOST)
    await finds(
        lookup, prompt, device={"pod/a": 8}, host={"pod/a": 32, "b": 20}, disk={"pod/a": 96}
    )
    assert await lookup.find(indexed_prefixes(prompt)) == Holders({"pod/a": 8})
    move(b, prompt[10:20], Tier.DISK)
    move(a, prompt[16:], Tier.NONE)
    await finds(lookup, prompt, device={"pod/a": 8}, host={"pod/a": 16, "b": 10}, disk={"b": 20})
    publisher.detach("pod/a")
    publisher.detach("b")
    move(a, prompt, Tier.HOST)  # a report that was on its way
    await until(lambda: store.client.dbsize() == 0)


async def test_prefix_stays_until_the_last_attention_rank_loses_it(store, run):
    cache, lookup = Cache(run(Publisher(store.url)), "a"), run(PrefixLookup(store.url, 5))
    prompt = chain(range(8))
    move(cache, prompt, Tier.HOST, rank=0)
    move(cache, prompt[:6], Tier.HOST, rank=70)
    move(cache, prompt, Tier.DISK, rank=0)
    await finds(lookup, prompt, host={"a": 6}, disk={"a": 8})
    move(cache, prompt, Tier.NONE, rank=70)
    await finds(lookup, prompt, disk={"a": 8})


async def test_many_disks_do_not_hide_the_one_device(store, run):
    publisher, lookup = run(Publisher(store.url)), run(PrefixLookup(store.url, 5))
    prompt = chain(range(8))
    Cache(publisher, "hot").store(prompt[:4])
    for i in range(50):
        move(Cache(publisher, f"r{i}"), prompt, Tier.DISK)
    await until(lambda: store.client.scard(b"octavo:p:" + prompt[-1] + b"+") == 50)
    holders = await lookup.find(indexed_prefixes(prompt), lower_tiers=True)
    assert (holders.device, len(holders.disk)) == ({"hot": 4}, MAX_HOLDERS)


@pytest.mark.parametrize("loss", ["flush", "old copy"])
async def test_tiers_are_rebuilt_after_redis_loses_data(store, run, loss):
    cache = Cache(run(Publisher(store.url)), "a")
    old, new = random_hashes(1200), random_hashes(1200, seed=1)
    move(cache, old, Tier.DISK)
    await until(lambda: indexed(store, "a/disk") == set(old))
    store.client.save()
    move(cache, old, Tier.NONE)
    move(cache, new, Tier.DISK)
    await until(lambda: indexed(store, "a/disk") == set(new))
    if loss == "flush":
        store.client.flushall()
    else:
        store.kill()
        await until(lambda: not cache.publisher.reachable)
        store.start()
        await until(lambda: cache.publisher.reachable)
    await until(lambda: indexed(store, "a/disk") == set(new))
    assert len(store.client.keys("octavo:p:*")) == len(new)


async def test_long_resync_lets_new_changes_pass_and_ends_true_despite_them(
    store, run, monkeypatch
):
    monkeypatch.setattr(publishing, "MAX_QUEUED", 300)
    monkeypatch.setattr(publishing, "BATCH", 50)
    publisher, hashes = Publisher(store.url), random_hashes(6000)
    big, other, draw = Cache(publisher, "big"), Cache(publisher, "other"), random.Random(0)
    move(big, hashes, Tier.DISK)
    truth = dict.fromkeys(hashes, Tier.DISK)
    run(publisher)
    await until(lambda: store.client.scard("octavo:r:big/disk"))
    other.store(chain(range(8)))
    await until(lambda: store.client.scard("octavo:r:other") == 8)
    assert store.client.scard("octavo:r:big/disk") < len(hashes)
    for turn in range(40):
        changed = draw.sample(hashes, 1000 if turn == 20 else 40)  # once, past the queue's limit
        tier = draw.choice([Tier.NONE, Tier.HOST, Tier.DISK])
        move(big, changed, tier)
        truth |= dict.fromkeys(changed, tier)
        await asyncio.sleep(0.003)
    for tier in (Tier.HOST, Tier.DISK):
        held = {each for each in hashes if truth[each] is tier}
        await until(lambda: indexed(store, f"big/{tier.name.lower()}") == held)  # noqa: B023


async def test_hashes_of_a_wrong_length_or_past_the_limit_are_left_out(store, run, monkeypatch):
    monkeypatch.setattr(tier_contents, "MAX_PREFIXES", 2 * tier_contents.TABLES)
    cache, alike = Cache(run(Publisher(store.url)), "a"), [b"x" + h[1:] for h in random_hashes(3)]
    move(cache, [b"", b"short", *alike], Tier.HOST)
    await until(lambda: indexed(store, "a/host") == set(alike[:2]))


@pytest.mark.slow
async def test_large_disk_is_published_and_swept_in_small_commands(store, run, monkeypatch):
    sizes, write = [], Store.write

    async def measured(self, holder, lease_seconds, stored, evicted):
        sizes.append(len(stored) + len(evicted))
        return await write(self, holder, lease_seconds, stored, evicted)

    monkeypatch.setattr(Store, "write", measured)
    cache, count = Cache(run(Publisher(store.url)), "a"), 25 * 4096
    for seed in range(25):
        move(cache, random_hashes(4096, seed), Tier.DISK)
        await asyncio.sleep(0)
    await until(lambda: store.client.scard("octavo:r:a/disk") == count)
    assert max(sizes) <= BATCH
    cache.publisher.detach("a")
    await until(lambda: store.client.dbsize() == 0)


@pytest.mark.slow
async def test_disk_too_large_for_redis_is_thinned_so_that_devices_still_fit(
    store, run, monkeypatch, caplog
):
    cache, lookup = (
        Cache(run(Publisher(store.url, lease_seconds=2)), "a"),
        PrefixLookup(store.url, 5),
    )
    await finds(run(lookup), chain(range(8)))
    store.client.config_set("maxmemory", store.client.info("memory")["used_memory"] + (2 << 20))
    hashes = random_hashes(40_000)
    move(cache, hashes, Tier.DISK)
    await until(lambda: "Raise its maxmemory" in caplog.text)
    cache.store(chain(range(8)))
    await finds(lookup, chain(range(8)), device={"a": 8})
    await until(
        lambda: 0 < store.client.scard("octavo:r:a/disk") < 21_000 and not cache.publisher.fault
    )
    store.client.config_set("maxmemory", 0)
    monkeypatch.setattr(publishing, "REGROW_SECONDS", 0.1)
    await until(lambda: store.client.scard("octavo:r:a/disk") == len(hashes))


@pytest.fixture
def released(store):
    """The `Store` of the release that knew no tiers, from the git history."""
    show = ["git", "show", f"{release.COMMIT}:kv_registry/store.py"]
    source = subprocess.run(show, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    module = types.ModuleType("released_store")
    exec(source.replace("octavo_core.hashing", "octavo_core.protocol.hashing"), module.__dict__)
    return module.Store(store.url)


@pytest.mark.slow
async def test_release_without_tiers_shares_the_index_and_each_sweeps_the_other(
    store, run, released
):
    publisher, lookup = run(Publisher(store.url, lease_seconds=2)), run(PrefixLookup(store.url, 5))
    cache, prompt = Cache(publisher, "new"), chain(range(8))
    cache.store(prompt[:2])
    move(cache, prompt[2:5], Tier.HOST)
    move(cache, prompt[5:], Tier.DISK)
    await released.write("old", 60, prompt[:4], ())
    await finds(lookup, prompt, device={"old": 4, "new": 2}, host={"new": 5}, disk={"new": 8})
    assert await released.find([prompt[::-1]]) == [{"old": 4, "new": 6}]  # positions

    await released.end_lease("old")
    await finds(lookup, prompt, device={"new": 2}, host={"new": 5}, disk={"new": 8})
    publisher.task.cancel()
    async with asyncio.timeout(60):
        while store.client.dbsize():
            await released.sweep()
            await asyncio.sleep(0.1)
    await released.close()
