"""Requests find their prefix on a peer, in host memory or on disk, through a real Redis.

The workers are fakes with the real KV connector. A fake checks every block that a step reads.
"""

import asyncio
import contextlib
import random
import signal
from itertools import count

import pytest
import redis

from kv_registry.prefix_keys import indexed_prefixes
from octavo import AsyncClient, SamplingParams
from octavo_core.protocol.hashing import cache_root, hash_blocks
from octavo_core.protocol.request import Sampling
from tests.fleet.traffic import connect, expect_replicas, until
from tests.support.fake_engine import expected_output
from tests.support.services import PATIENCE, Cluster

DOCUMENT = 512  # tokens; a replica's pool holds three
KEYS = "keys: [{name: ann, key: sk-ann}, {name: bob, key: sk-bob}]"
# With one row, one stream makes a replica busy.
WORKER = {"identity": "one", "num_blocks": 100, "max_num_seqs": 1, "kv": True}
TIMES = {"step_seconds": 0.02, "token_seconds": 0.0005}
_seeds = count()


def document(tokens=DOCUMENT):
    return random.Random(next(_seeds)).choices(range(9000), k=tokens)


async def ask(client, prefix, **options):
    """One more question after the prefix. Its answer is that of a run with no cache."""
    prompt, params = prefix + document(8), SamplingParams(max_tokens=3, temperature=0)
    [output] = (await client.generate(prompt, params, **options)).outputs
    assert output.token_ids == expected_output(prompt, Sampling(max_tokens=3))
    return output


def origin(output):
    """Its replica, why that, and the tokens that were cached, restored and pulled."""
    receipt = output.receipt
    tokens = output.usage.cached_tokens, receipt.restored_tokens, receipt.transferred_tokens
    return receipt.replica, receipt.route_reason, *tokens


@contextlib.asynccontextmanager
async def occupied(client, prefix):
    """A stream runs where the prefix is cached."""
    params = SamplingParams(max_tokens=1000, ignore_eos=True)
    async with contextlib.aclosing(client.generate_stream([*prefix, 1], params)) as stream:
        await anext(stream)
        yield


class Fleet:
    def __init__(self, cluster, **router):
        self.cluster, self.store = cluster, cluster.redis()
        (keys := cluster.folder / "keys.yaml").write_text(KEYS)
        self.index = redis.Redis("127.0.0.1", self.store.port)
        self.scheduler = cluster.scheduler(redis_url=self.store.url)
        router = {"redis_url": self.store.url, "redis_timeout": 2, "api_keys_file": keys} | router
        self.router = cluster.router(self.scheduler, replica_timeout=PATIENCE, **router)

    def worker(self, **options):
        return self.cluster.fake_worker(self.scheduler, b"", **WORKER | TIMES | options)

    async def connect(self, replicas):
        return await connect(self.router, replicas, api_key="sk-ann")

    def keys(self, prefix, key="ann", salt=""):
        """The prefix's sets of holders in Redis, deepest first."""
        hashes = hash_blocks(cache_root("one", tenant=f"name:{key}", salt=salt), prefix, 16)
        return [b"octavo:p:" + each.hash for each in indexed_prefixes(hashes)]

    def holders(self, prefix):
        key = self.keys(prefix)[0]
        return {each.decode() for each in self.index.sunion(key, key + b"+")}

    async def cached(self, client, tokens=DOCUMENT):
        """A new document and its replica, once Redis knows of them."""
        holder = (await ask(client, prefix := document(tokens))).receipt.replica
        await until(lambda: self.holders(prefix) == {holder})
        return prefix, holder

    async def push_down(self, client, prefix, holder, tier):
        """Fill the caches with other documents, until the whole prefix has sunk to that tier."""
        keys, name = self.keys(prefix), f"{holder}/{tier}"
        async with asyncio.timeout(PATIENCE):
            while self.index.sismember(keys[-1], holder) or not all(
                self.index.sismember(key + b"+", name) for key in keys
            ):
                await asyncio.gather(ask(client, document()), ask(client, document()))


@pytest.fixture(scope="module")
def pair():
    """Two replicas with host memory."""
    with Cluster() as cluster:
        fleet = Fleet(cluster)
        fleet.worker(replicas=2, host_blocks=4096)
        yield fleet
        print(cluster.logs())


@pytest.fixture
async def client(pair):
    async with await pair.connect(2) as connected:
        yield connected


async def test_prefix_is_gone_to_until_its_replica_is_busy_and_is_then_pulled(pair, client):
    prefix, holder = await pair.cached(client)
    assert origin(await ask(client, prefix)) == (holder, "prefix", DOCUMENT, 0, 0)
    async with occupied(client, prefix):
        puller, *how = origin(await ask(client, prefix))
    assert puller != holder and how == ["pull", DOCUMENT, 0, DOCUMENT]
    await until(lambda: pair.holders(prefix) == {holder, puller})


async def strangers_get_nothing(fleet, client, prefix):
    assert (await ask(client, prefix, cache_salt="salt")).usage.cached_tokens == 0
    async with AsyncClient(fleet.router.grpc_address, api_key="sk-bob") as bob:
        assert (await ask(bob, prefix)).usage.cached_tokens == 0


async def test_prefix_in_host_memory_draws_its_own_keys_request_and_serves_no_other(pair, client):
    prefix, holder = await pair.cached(client)
    await pair.push_down(client, prefix, holder, "host")
    await strangers_get_nothing(pair, client, prefix)
    assert origin(await ask(client, prefix)) == (holder, "restore", DOCUMENT, DOCUMENT, 0)


async def test_peer_that_redis_wrongly_names_for_another_key_or_salt_sends_nothing(pair, client):
    prefix, holder = await pair.cached(client)
    for key in pair.keys(prefix, key="bob") + pair.keys(prefix, salt="salt"):
        pair.index.sadd(key, holder)
    async with (
        occupied(client, prefix),
        AsyncClient(pair.router.grpc_address, api_key="sk-bob") as bob,
    ):
        assert origin(await ask(bob, prefix))[1:] == ("pull", 0, 0, 0)
        assert origin(await ask(client, prefix, cache_salt="salt"))[1:] == ("pull", 0, 0, 0)
        assert origin(await ask(client, prefix))[1:] == ("pull", DOCUMENT, 0, DOCUMENT)


@pytest.mark.slow
async def test_prefix_in_a_busy_peers_host_memory_is_pulled(pair, client):
    prefix, holder = await pair.cached(client)
    await pair.push_down(client, prefix, holder, "host")
    while (other := await pair.cached(client))[1] != holder:
        pass
    async with occupied(client, other[0]):
        assert origin(await ask(client, prefix))[1:] == ("pull", DOCUMENT, 0, DOCUMENT)


@pytest.mark.slow
async def test_entries_that_are_stale_or_garbled_cost_only_the_hit(pair, client):
    _, holder = await pair.cached(client)
    for suffix, names in [
        (b"", [holder]),
        (b"+", [f"{holder}/host"]),
        (b"+", [f"{holder}/disk"]),
        (b"", ["gone", "", f"{holder}/host"]),
        (b"+", ["gone/disk", f"{holder}/tape", holder, "/", ""]),
        (b"", [b"\xff\x00"]),
    ]:
        for key in pair.keys(prefix := document()):
            pair.index.sadd(key + suffix, *names)
        assert (await ask(client, prefix)).usage.cached_tokens == 0
    assert "Traceback" not in pair.router.log


@pytest.mark.slow
async def test_lower_tiers_are_found_again_after_redis_is_flushed_or_lost(cluster):
    fleet = Fleet(cluster)
    fleet.worker(replicas=2, host_blocks=4096)
    async with await fleet.connect(2) as client:
        known = [await fleet.cached(client) for _ in range(3)]
        for prefix, holder in known:
            await fleet.push_down(client, prefix, holder, "host")

        async def is_restored(prefix, holder):
            await until(lambda: fleet.holders(prefix) == {f"{holder}/host"})
            assert origin(await ask(client, prefix)) == (holder, "restore", DOCUMENT, DOCUMENT, 0)

        fleet.index.flushall()
        await is_restored(*known[0])
        fleet.store.kill()
        await ask(client, known[1][0])
        await until(lambda: "Redis failed" in fleet.router.log)
        await asyncio.to_thread(fleet.store.start().ready)
        await until(lambda: fleet.router.log.count("Redis is reachable") >= 2)
        await is_restored(*known[2])


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["prefix", "least-loaded", "round-robin"])
async def test_without_redis_a_prefix_is_pulled_from_where_the_router_saw_it(cluster, policy):
    fleet = Fleet(cluster, redis_url=None, routing_policy=policy)
    fleet.worker(replicas=2)
    async with await fleet.connect(2) as client:
        holder = (await ask(client, prefix := document())).receipt.replica
        outputs = await asyncio.gather(*(ask(client, prefix) for _ in range(6)))
    assert {each.usage.cached_tokens for each in outputs} == {DOCUMENT}
    pulled = [each.receipt.transferred_tokens for each in outputs if each.receipt.replica != holder]
    assert sum(pulled) == DOCUMENT


@pytest.mark.slow
async def test_prefix_on_disk_draws_its_request_also_after_restarts(cluster):
    fleet = Fleet(cluster)
    workers = [fleet.worker(host_blocks=200, disk_path=cluster.folder / name) for name in "ab"]
    async with await fleet.connect(2) as client:
        known = [await fleet.cached(client) for _ in range(3)]
        for prefix, holder in known:
            await fleet.push_down(client, prefix, holder, "disk")
        prefix, holder = known[0]
        await strangers_get_nothing(fleet, client, prefix)
        assert origin(await ask(client, prefix)) == (holder, "restore", DOCUMENT, DOCUMENT, 0)

        for (prefix, _), services in zip(known[1:], (workers, [fleet.scheduler]), strict=True):
            for service in services:
                service.signal(signal.SIGTERM)
                await asyncio.to_thread(service.wait)
            await expect_replicas(client, 0)
            before = fleet.holders(prefix)
            for service in services:
                service.start()
            await expect_replicas(client, 2)
            await until(lambda: fleet.holders(prefix) - before)  # noqa: B023
            holder, *how = origin(await ask(client, prefix))
            assert how == ["restore", DOCUMENT, DOCUMENT, 0]
            assert f"{holder}/disk" not in before


@pytest.mark.slow
async def test_replica_of_another_layout_computes_the_prefix(cluster):
    fleet = Fleet(cluster)
    for layout in "ab":
        fleet.worker(layout=layout)
    async with await fleet.connect(2) as client:
        prefix, holder = await fleet.cached(client)
        async with occupied(client, prefix):
            replica, _, *tokens = origin(await ask(client, prefix))
    assert replica != holder and tokens == [0, 0, 0]


@pytest.mark.slow
async def test_burst_on_a_hot_prefix_pulls_only_as_much_as_its_holder_sends_in_time(cluster):
    """The link is three times as quick as computing, so a third pull would come too late."""
    fleet, replicas = Fleet(cluster), 12
    costs = {"token_seconds": 0.004, "token_bytes": 666_000, "link_rate": 5e8}
    fleet.worker(replicas=replicas, max_num_seqs=8, num_blocks=512, **costs)
    async with await fleet.connect(replicas) as client:
        measured = set()
        while len(measured) < replicas:
            outputs = await asyncio.gather(*(ask(client, document(256)) for _ in range(replicas)))
            measured |= {each.receipt.replica for each in outputs}
        prefix, _ = await fleet.cached(client, 1024)
        outputs = await asyncio.gather(*(ask(client, prefix) for _ in range(8 * replicas)))
    assert len({each.receipt.replica for each in outputs}) == replicas
    pullers = {each.receipt.replica for each in outputs if each.receipt.transferred_tokens}
    assert 1 <= len(pullers) <= replicas // 2, sorted(map(origin, outputs))
