"""Real routers and schedulers, and fake workers that even themselves out under traffic."""

import asyncio
import signal
from contextlib import asynccontextmanager
from itertools import count

import pytest

from octavo import SamplingParams
from octavo_core.protocol.request import Sampling
from tests.fleet.traffic import Streams, connect, expect_spread, until
from tests.support.fake_engine import expected_output
from tests.support.services import PATIENCE, free_port

CALM = {"heartbeat_timeout": 30}
WORKER = {"bundle": b"", "step_seconds": 0.02, "rebalance_interval": 0.2, "host_blocks": 256} | CALM
TOKENS = 60


@asynccontextmanager
async def traffic(client):
    """Streams that run throughout the block. Each is checked, and yields its receipt."""
    receipts, seeds, over = [], count(), asyncio.Event()

    async def call_again_and_again():
        while not over.is_set():
            seed = next(seeds)
            prompt, settings = [1000 + seed % 99] * 20, {"seed": seed, "temperature": 1.0}
            params = SamplingParams(max_tokens=TOKENS, ignore_eos=True, **settings)
            stream = await Streams(client, [(prompt, params)]).finish()
            assert stream.tokens == [
                expected_output(prompt, Sampling(max_tokens=TOKENS, **settings))
            ]
            receipts.extend(stream.receipts)

    async with asyncio.TaskGroup() as group:
        for _ in range(12):
            group.create_task(call_again_and_again())
        await until(lambda: receipts)
        yield receipts
        over.set()


def moves(*workers):
    return sum(worker.log.count("Moved from") for worker in workers)


@pytest.mark.parametrize("processes", [1, pytest.param(6, marks=pytest.mark.slow)])
async def test_schedulers_even_out_after_a_joint_start_an_eviction_and_a_scale_up(
    cluster, processes
):
    schedulers = [cluster.scheduler(drain_timeout=0, **CALM) for _ in range(2)]
    spare = free_port()
    addresses = [*schedulers, f"127.0.0.1:{spare}"]
    router = cluster.router(addresses, replica_timeout=PATIENCE, **CALM)
    many = {"replicas": 6} if processes == 1 else {}
    workers = [cluster.fake_worker(addresses, **many, **WORKER) for _ in range(processes)]
    async with await connect(router, 6) as client, traffic(client) as receipts:
        await expect_spread(schedulers, [3, 3])

        schedulers[0].signal(signal.SIGTERM)
        assert await asyncio.to_thread(schedulers[0].wait) == 0
        await expect_spread(schedulers[1:], [6])
        before = moves(*workers)
        schedulers[0].start()
        await expect_spread(schedulers, [3, 3])

        schedulers.append(cluster.scheduler(grpc_port=spare, **CALM))
        await expect_spread(schedulers, [2, 2, 2])
    assert moves(*workers) - before == 3 + 2
    assert any(receipt.migrations for receipt in receipts)
    assert not any("its stream ended" in each.log for each in cluster.services)
    cluster.assert_no_traceback()


@pytest.mark.slow
async def test_only_replica_of_a_model_moves_with_no_gap(cluster):
    first, spare = cluster.scheduler(**CALM), free_port()
    addresses = [first, f"127.0.0.1:{spare}"]
    router = cluster.router(addresses, replica_timeout=1, **CALM)
    cluster.fake_worker(addresses, name="stays", **WORKER | {"rebalance_interval": 0})
    mover = cluster.fake_worker(addresses, name="moves", **WORKER)
    async with await connect(router, 2, model="moves") as client, traffic(client) as receipts:
        await expect_spread([first, cluster.scheduler(grpc_port=spare, **CALM)], [1, 1])
    assert moves(mover) == 1 and max(receipt.migrations for receipt in receipts) == 1
