"""Real routers and schedulers, and fake workers with real KV connectors, as they come and go.

A fake checks every slot that it reads, so KV that was kept or moved wrongly fails its request.
"""

import asyncio
import re
import signal

import pytest
import redis

from gpu_worker.service.scheduler_client import LEAVE_SECONDS
from octavo import SamplingParams
from tests.fleet.traffic import (
    Streams,
    assert_undisturbed,
    connect,
    expect_replicas,
    expect_spread,
    until,
)
from tests.support.scraping import metric
from tests.support.services import PATIENCE, free_port

CALM = {"heartbeat_timeout": 30}
WORKER = {"bundle": b"", "kv": True, "step_seconds": 0.01, "token_seconds": 1e-4, **CALM}
PROMPT_TOKENS, HIT = 260, 256
SNAPSHOT_HIT = 224  # with a registry: the last indexed depth at least 8 tokens before the end
SLOW_LINK = {"token_bytes": 1000, "link_rate": 100_000}  # 100 tokens a second

KINDS = [
    pytest.param({}, id="full"),
    pytest.param({"windows": "0,64"}, id="windows", marks=pytest.mark.slow),
    pytest.param({"snapshot_blocks": 3}, id="recurrent", marks=pytest.mark.slow),
    pytest.param({"spec_tokens": 2}, id="drafts", marks=pytest.mark.slow),
]


def calls(seeds, tokens, prompt_tokens=PROMPT_TOKENS):
    options = {"temperature": 1.0, "max_tokens": tokens, "ignore_eos": True}
    return [([1000 + n] * prompt_tokens, SamplingParams(seed=n, **options)) for n in seeds]


async def ask(client, seed):
    """The last delta of a short call."""
    streams = await Streams(client, asked := calls([seed], 2)).finish()
    assert_undisturbed(streams, asked)
    return streams.deltas[0][-1]


def replica_ids(worker):
    return re.findall(r"Attached to the scheduler at \S+ as ([\w-]+)", worker.log)


async def exit_code(service, timeout=PATIENCE):
    return await asyncio.to_thread(service.process.wait, timeout)


# ---- A worker changes its scheduler ----


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "drained"])
async def test_a_schedulers_restart_keeps_the_cache_and_tells_the_registry(cluster, how, kind):
    registry = cluster.redis().ready()
    scheduler = cluster.scheduler(redis_url=registry.url, drain_timeout=0, **CALM)
    patient = {"redis_timeout": PATIENCE, "replica_timeout": PATIENCE, **CALM}
    router = cluster.router(scheduler, redis_url=registry.url, **patient)
    workers = [cluster.fake_worker(scheduler, **WORKER, **kind) for _ in range(2)]
    async with await connect(router, 2) as client:
        first = await ask(client, 0)
        [holder] = [each for each in workers if first.receipt.replica in replica_ids(each)]
        streams = Streams(client, asked := calls([1], 300))
        await streams.reach(20)
        scheduler.signal(how)
        await exit_code(scheduler)
        scheduler.start()
        assert_undisturbed(await streams.finish(), asked)

        await expect_replicas(client, 2)
        _, new_id = replica_ids(holder)
        with redis.Redis.from_url(registry.url) as store:
            await until(lambda: store.scard(f"octavo:r:{new_id}"))
        again = await ask(client, 0)
    assert (again.receipt.replica, again.receipt.route_reason) == (new_id, "prefix")
    hit = SNAPSHOT_HIT if "snapshot_blocks" in kind else HIT
    assert (again.usage.cached_tokens, again.receipt.transferred_tokens) == (hit, 0)
    cluster.assert_no_traceback()


@pytest.mark.slow
async def test_a_worker_that_moves_to_another_scheduler_keeps_its_pool_and_its_tiers(cluster):
    registry, spare = cluster.redis().ready(), free_port()
    first = cluster.scheduler(**CALM)
    addresses = [first, f"127.0.0.1:{spare}"]
    router = cluster.router(addresses, replica_timeout=PATIENCE, **CALM)
    cluster.fake_worker(addresses, name="stays", rebalance_interval=0, **WORKER)
    limits = {"num_blocks": 80, "host_blocks": 200, "rebalance_interval": 0.2}
    mover = cluster.fake_worker(addresses, name="moves", **limits, **WORKER)
    async with await connect(router, 2, model="moves") as client:
        for seed in range(7):
            await ask(client, seed)
        streams = Streams(client, asked := calls([9], 600, prompt_tokens=40))
        await streams.reach(1)
        second = cluster.scheduler(grpc_port=spare, redis_url=registry.url, **CALM)
        await expect_spread([first, second], [1, 1])
        assert_undisturbed(await streams.finish(), asked)
        in_pool, in_host = await ask(client, 6), await ask(client, 0)
    _, new_id = replica_ids(mover)
    assert in_pool.receipt.replica == in_host.receipt.replica == new_id
    assert (in_pool.usage.cached_tokens, in_pool.receipt.restored_tokens) == (HIT, 0)
    assert (in_host.usage.cached_tokens, in_host.receipt.restored_tokens) == (HIT, HIT)
    with redis.Redis.from_url(registry.url) as store:
        await until(lambda: store.scard(f"octavo:r:{new_id}/host"))
    cluster.assert_no_traceback()


# ---- A worker drains ----


class Drain:
    """Streams on one worker, and another that has come since."""

    async def start(self, cluster, leaving, staying, prompt_tokens=PROMPT_TOKENS):
        self.scheduler = cluster.scheduler(**CALM)
        router = cluster.router(self.scheduler, **CALM)
        self.leaving = cluster.fake_worker(self.scheduler, drain_timeout=0, **WORKER | leaving)
        self.client = await connect(router, 1)
        self._asked = calls(range(3), 400, prompt_tokens)
        self.streams = Streams(self.client, self._asked)
        await self.streams.reach(1)
        self.leaving.signal(signal.SIGSTOP)  # however long the other takes, no stream ends
        self.staying = cluster.fake_worker(self.scheduler, **WORKER | {"step_seconds": 0} | staying)
        await expect_replicas(self.client, 2)
        self.leaving.signal(signal.SIGCONT)
        await self.streams.reach(70)
        self.leaving.signal(signal.SIGTERM)
        return self

    async def pulling(self):
        await until(lambda: metric(self.scheduler, "num_requests_loading"))

    async def finish(self):
        """The tokens that were pulled for each stream."""
        async with self.client:
            assert_undisturbed(await self.streams.finish(), self._asked)
        assert {each.migrations for each in self.streams.receipts} == {1}
        return [each.transferred_tokens for each in self.streams.receipts]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_drain_moves_streams_with_the_kv_of_their_prompts_and_outputs(cluster, kind):
    drain = await Drain().start(cluster, kind, kind)
    assert min(await drain.finish()) >= HIT
    pulled = metric(drain.scheduler, "prompt_tokens_by_source_total", source="peer")
    assert pulled >= 3 * (HIT + 64)
    assert await exit_code(drain.leaving) == 0
    cluster.assert_no_traceback()


@pytest.mark.slow
async def test_a_drain_to_another_layout_computes_the_kv_again(cluster):
    drain = await Drain().start(cluster, {}, {"layout": "other"})
    assert await drain.finish() == [0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
async def test_streams_go_on_if_the_draining_worker_is_lost_in_mid_transfer(cluster, how):
    drain = await Drain().start(cluster, SLOW_LINK, SLOW_LINK)
    await drain.pulling()
    drain.leaving.signal(how)
    assert sum(await drain.finish()) < 3 * HIT
    await until(lambda: metric(drain.scheduler, "kv_cache_usage_perc") == 0)
    cluster.assert_no_traceback()


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", [None, signal.SIGSTOP, signal.SIGKILL], ids=["slow", "frozen", "dead"]
)
async def test_a_draining_worker_leaves_in_time_whatever_its_peer_does(cluster, how):
    drain = await Drain().start(cluster, SLOW_LINK, SLOW_LINK, prompt_tokens=4000)  # two minutes
    await drain.pulling()
    if how:
        drain.staying.signal(how)
    assert await exit_code(drain.leaving, timeout=3 * LEAVE_SECONDS) == 0
    if how:
        await drain.streams.cancel()
        await drain.client.close()
    else:
        assert sum(await drain.finish()) < 3 * 4000
    assert "Traceback" not in drain.leaving.log


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
async def test_a_drained_worker_finds_its_pool_on_disk_when_it_starts_again(cluster, kind):
    scheduler = cluster.scheduler(**CALM)
    router = cluster.router(scheduler, replica_timeout=PATIENCE, **CALM)
    worker = cluster.fake_worker(scheduler, disk_path=cluster.folder / "kv", **WORKER, **kind)
    async with await connect(router, 1) as client:
        await ask(client, 0)
        hit = (await ask(client, 0)).usage.cached_tokens
        worker.signal(signal.SIGTERM)
        assert await exit_code(worker) == 0
        worker.start()
        again = await ask(client, 0)
    assert again.usage.cached_tokens == again.receipt.restored_tokens == hit > 0
    cluster.assert_no_traceback()
