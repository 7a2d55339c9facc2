"""Real routers and schedulers, with fake workers that come and go."""

import asyncio
import signal

import pytest

from octavo_core.errors import Overloaded, RequestFailed, Unavailable
from tests.fleet.traffic import Streams, assert_undisturbed, calls, connect, expect_replicas, until
from tests.support.services import PATIENCE

WORKER = {"bundle": b"", "host_blocks": 256}  # ids only, with a tier and peers


async def test_two_routers_serve_two_models_of_two_schedulers_as_they_join_and_leave(cluster):
    schedulers = [cluster.scheduler(), cluster.scheduler()]
    routers = [cluster.router(schedulers, replica_timeout=0) for _ in range(2)]
    for scheduler in schedulers:
        cluster.fake_worker(scheduler, name="a", replicas=2, step_seconds=0.01, **WORKER)
    joiner = cluster.fake_worker(schedulers, name="b", vocab_size=1500, **WORKER)
    asked = calls(16, 30)
    async with (
        await connect(routers[0], 5, model="a") as one,
        await connect(routers[1], 5, model="a") as two,
    ):
        for streams in await asyncio.gather(*(Streams(c, asked).finish() for c in (one, two))):
            assert_undisturbed(streams, asked)
            assert len({receipt.replica for receipt in streams.receipts}) >= 3
        other = await two.generate(*asked[0], model="b")
        assert max(other.outputs[0].token_ids) < 1500

        joiner.signal(signal.SIGTERM)
        await expect_replicas(one, 4)
        with pytest.raises(Unavailable, match="No replica of b"):
            await one.generate(*asked[0], model="b")
        assert await asyncio.to_thread(joiner.wait) == 0
        joiner.start()
        await expect_replicas(one, 5)
        again = await one.generate(*asked[0], model="b")
        assert again.outputs[0].token_ids == other.outputs[0].token_ids
        assert again.outputs[0].receipt.replica != other.outputs[0].receipt.replica


async def test_streams_wait_for_the_only_worker_and_then_the_only_scheduler(cluster):
    scheduler = cluster.scheduler()
    router = cluster.router(scheduler, replica_timeout=PATIENCE)
    worker = cluster.fake_worker(scheduler, step_seconds=0.02, **WORKER)
    asked = calls(32, 120)
    async with await connect(router, 1) as client:
        streams = Streams(client, asked)
        for victim in (worker, scheduler):
            await streams.reach(max(map(len, streams.tokens)) + 10)
            victim.kill()
            await until(lambda: not router.healthy())
            victim.start()
        assert_undisturbed(await streams.finish(), asked)
    assert {receipt.migrations for receipt in streams.receipts} == {2}


async def test_update_to_another_identity_finishes_old_streams_on_the_old_one(cluster):
    scheduler = cluster.scheduler()
    router = cluster.router(scheduler)
    old = cluster.fake_worker(scheduler, step_seconds=0.02, drain_timeout=PATIENCE, **WORKER)
    new = cluster.fake_worker(scheduler, block_size=32, **WORKER)
    asked = calls(8, 100)
    async with await connect(router, 2) as client:
        assert len({(model.name, model.identity) for model in await client.models()}) == 2
        streams = Streams(client, asked)
        await until(lambda: all(streams.deltas))
        old.signal(signal.SIGTERM)
        await expect_replicas(client, 1)
        later = await Streams(client, asked).finish()
        assert_undisturbed(await streams.finish(), asked)
    assert not any(receipt.migrations for receipt in streams.receipts)
    assert all(receipt.replica in new.log for receipt in later.receipts)
    assert await asyncio.to_thread(old.wait) == 0
    assert "two identities" in router.log and "block size" in router.log


async def test_request_that_crashes_workers_takes_down_three_and_no_more(cluster):
    scheduler = cluster.scheduler()
    router = cluster.router(scheduler)
    workers = [cluster.fake_worker(scheduler, crash_on=666, **WORKER) for _ in range(4)]
    async with await connect(router, 4) as client:
        with pytest.raises(RequestFailed, match="3 replicas were lost"):
            await client.generate([1, 666, 2])
        asked = calls(4, 5)
        assert_undisturbed(await Streams(client, asked).finish(), asked)
    await until(lambda: sum(worker.process.poll() is None for worker in workers) == 1)


async def test_sigterm_drains_a_scheduler_and_then_a_router(cluster):
    schedulers = [cluster.scheduler(drain_timeout=0), cluster.scheduler()]
    router = cluster.router(schedulers, drain_timeout=PATIENCE)
    for scheduler in schedulers:
        cluster.fake_worker(scheduler, step_seconds=0.02, **WORKER)
    asked = calls(32, 150)
    async with await connect(router, 2) as client:
        streams = Streams(client, asked)
        await streams.reach(2)
        schedulers[0].signal(signal.SIGTERM)
        router.signal(signal.SIGTERM)
        await until(lambda: not router.healthy())
        with pytest.raises(Unavailable, match="shutting down"):
            await client.generate(*asked[0])
        assert_undisturbed(await streams.finish(), asked)
    assert sum(receipt.migrations for receipt in streams.receipts) >= 8
    assert [await asyncio.to_thread(each.wait) for each in (schedulers[0], router)] == [0, 0]
    assert "Traceback" not in router.log


@pytest.mark.slow
async def test_4000_simultaneous_calls_are_each_served_or_refused_by_name(cluster):
    scheduler = cluster.scheduler(heartbeat_timeout=60)
    roomy = cluster.router(scheduler, heartbeat_timeout=60)
    tight = cluster.router(scheduler, heartbeat_timeout=60, max_open_requests=10)
    cluster.fake_worker(scheduler, replicas=2, no_check_kv=True, heartbeat_timeout=60, **WORKER)
    asked = calls(4000, 2)
    async with await connect(roomy, 2) as client:
        assert_undisturbed(await Streams(client, asked).finish(), asked)
    async with await connect(tight, 2) as client:
        burst = (client.generate(*call) for call in calls(500, 50))
        outcomes = await asyncio.gather(*burst, return_exceptions=True)
    errors = [each for each in outcomes if isinstance(each, Exception)]
    assert {type(error) for error in errors} == {Overloaded} and len(errors) <= 490
