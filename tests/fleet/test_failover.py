"""Real workers on a small random model are killed, frozen and replaced under 32 seeded streams."""

import asyncio
import re
import signal

import pytest

from octavo import SamplingParams
from tests.fleet.real_workers import WORKER, small_model
from tests.fleet.traffic import Streams, connect, expect_replicas
from tests.support.services import PATIENCE, Cluster, free_port

TOKENS = 48
PATTERN = r"([a-z]{2,5}[0-9],){200}"
KINDS = [
    {"temperature": 0},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_k": 40},
    {"temperature": 1.0, "regex": PATTERN},
    {"temperature": 0.7, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"temperature": 1.0, "logprobs": 2},
    {"temperature": 0.9, "min_p": 0.05, "regex": PATTERN},
    {"temperature": 0, "presence_penalty": 1.0},
]
CALLS = [
    (
        f"Story number {seed}. " + "Once upon a time, " * (1 + seed % 5),
        SamplingParams(
            seed=seed,
            max_tokens=TOKENS,
            ignore_eos="regex" not in KINDS[seed % len(KINDS)] or None,
            **KINDS[seed % len(KINDS)],
        ),
    )
    for seed in range(32)
]


class Fleet:
    """Two schedulers, a worker on each, and a router. Tests leave it intact."""

    def __init__(self, cluster):
        model = small_model(cluster)
        self.schedulers = [cluster.scheduler() for _ in range(2)]
        self.router = cluster.router(self.schedulers, replica_timeout=PATIENCE)
        self.workers = [
            cluster.worker(model, each, drain_timeout=0, **WORKER) for each in self.schedulers
        ]
        self.undisturbed = None


@pytest.fixture(scope="module")
def fleet():
    with Cluster() as cluster:
        yield Fleet(cluster)
        print(cluster.logs())


@pytest.fixture
async def client(fleet):
    async with await connect(fleet.router, replicas=2) as connected:
        fleet.undisturbed = fleet.undisturbed or await Streams(connected, CALLS).finish()
        yield connected


async def under_way(client):
    streams = Streams(client, CALLS)
    await streams.reach(2)
    return streams


async def assert_unharmed(streams, fleet):
    await streams.finish()
    assert streams.tokens == fleet.undisturbed.tokens
    assert streams.texts == fleet.undisturbed.texts
    migrated = [call for call, r in zip(CALLS, streams.receipts, strict=True) if r.migrations]
    assert len(migrated) >= 8
    for deltas, (_, params) in zip(streams.deltas, CALLS, strict=True):
        assert deltas[-1].usage.completion_tokens == TOKENS
        logprobs = sum(len(delta.logprobs) for delta in deltas)
        assert logprobs == (TOKENS if params.logprobs else 0)
    return migrated


async def test_undisturbed_streams_differ_use_both_replicas_and_obey_their_grammar(fleet, client):
    streams = fleet.undisturbed
    assert len(set(streams.texts)) == len(CALLS)
    assert len({receipt.replica for receipt in streams.receipts}) == 2
    assert not any(receipt.migrations for receipt in streams.receipts)
    for text, (_, params) in zip(streams.texts, CALLS, strict=True):
        assert not params.regex or re.fullmatch(r"([a-z]{2,5}[0-9],)+[a-z]{0,5}[0-9]?", text)


async def test_streams_survive_a_frozen_worker(fleet, client):
    streams = await under_way(client)
    fleet.workers[0].signal(signal.SIGSTOP)
    try:
        await assert_unharmed(streams, fleet)
    finally:
        fleet.workers[0].signal(signal.SIGCONT)


async def test_streams_survive_a_frozen_scheduler(fleet, client):
    streams = await under_way(client)
    fleet.schedulers[1].signal(signal.SIGSTOP)
    try:
        await assert_unharmed(streams, fleet)
    finally:
        fleet.schedulers[1].signal(signal.SIGCONT)


async def test_streams_survive_a_killed_scheduler(fleet, client):
    streams = await under_way(client)
    fleet.schedulers[0].kill()
    try:
        await assert_unharmed(streams, fleet)
    finally:
        fleet.schedulers[0].start()


async def test_streams_survive_a_killed_worker(fleet, client):
    streams = await under_way(client)
    fleet.workers[1].kill()
    fleet.workers[1].start()
    await assert_unharmed(streams, fleet)


@pytest.mark.slow
async def test_streams_survive_a_rolling_restart_of_all_workers(fleet, client):
    migrated = []
    for worker in fleet.workers:
        await expect_replicas(client, 2)
        streams = await under_way(client)
        worker.signal(signal.SIGTERM)
        assert await asyncio.to_thread(worker.wait) == 0
        worker.start()
        migrated += await assert_unharmed(streams, fleet)
    assert any(params.regex for _, params in migrated)


@pytest.mark.slow
async def test_streams_survive_their_workers_move_to_a_new_scheduler(cluster):
    first, spare = cluster.scheduler(), free_port()
    addresses = [first, f"127.0.0.1:{spare}"]
    router, model = cluster.router(addresses, replica_timeout=PATIENCE), small_model(cluster)
    workers = [cluster.worker(model, addresses, rebalance_interval=0.2, **WORKER) for _ in range(2)]
    async with await connect(router, replicas=2) as client:
        undisturbed = await Streams(client, CALLS).finish()
        cluster.scheduler(grpc_port=spare)
        # Two rounds overlap, so that both workers are always in mid-stream.
        rounds = [await under_way(client)]
        async with asyncio.timeout(PATIENCE):
            while not any("Moved from" in worker.log for worker in workers):
                rounds.append(await under_way(client))
                await rounds[-2].finish()
        rounds.append(await Streams(client, CALLS).finish())
        for streams in rounds:
            assert (await streams.finish()).texts == undisturbed.texts
    assert any(receipt.migrations for streams in rounds for receipt in streams.receipts)
    replicas = [{receipt.replica for receipt in each.receipts} for each in (undisturbed, streams)]
    assert len(replicas[1] - replicas[0]) == 1
