"""Real routers and schedulers, with replicas that are stuck, broken or missing."""

import asyncio
import math
import signal

import grpc
import httpx2
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from safetensors.torch import load_file, save_file

from octavo import AsyncClient, SamplingParams
from octavo_core.errors import Unavailable
from tests.fleet.traffic import (
    Streams,
    assert_undisturbed,
    calls,
    connect,
    expect_replicas,
    until,
)
from tests.support.checkpoints import write_checkpoint
from tests.support.fake_worker import BROKEN
from tests.support.scraping import get, metric
from tests.support.services import PATIENCE

WORKER = {"bundle": b"", "host_blocks": 256}  # ids only, with a tier and peers


async def test_stuck_queue_of_two_routers_moves_to_a_worker_on_another_scheduler(cluster):
    first, second = cluster.scheduler(), cluster.scheduler(max_queued_requests=1)
    routers = [cluster.router([first, second]) for _ in range(2)]
    cluster.fake_worker(first, max_num_seqs=2, step_seconds=0.2, **WORKER)
    asked = calls(12, 10)
    async with await connect(routers[0], 1) as one, await connect(routers[1], 1) as two:
        endless = Streams(one, calls(2, 8000))
        await endless.reach(1)
        waiting = [Streams(client, asked) for client in (one, two)]
        await until(lambda: metric(routers[0], "model_requests_waiting") == 24)
        cluster.fake_worker(second, max_num_seqs=4, step_seconds=0.005, **WORKER)
        async with asyncio.timeout(PATIENCE):
            for streams in waiting:
                assert_undisturbed(await streams.finish(), asked)
                assert {(r.route_reason, r.migrations) for r in streams.receipts} == {
                    ("requeue", 0)
                }
        # Each moved once, and its prompt was taken in once.
        assert sum(metric(router, "requeued_total") for router in routers) == 24
        admitted = sum(metric(each, "prefix_cache_queries_total") for each in (first, second))
        assert admitted == sum(len(prompt) for prompt, _ in [*calls(2, 1), *asked, *asked])
        await endless.cancel()


async def test_no_client_sees_a_replica_fail_from_the_start_or_in_mid_stream(cluster):
    scheduler = cluster.scheduler()
    router = cluster.router(scheduler)
    cluster.fake_worker(scheduler, step_seconds=0.01, **WORKER)
    bad = cluster.fake_worker(scheduler, step_seconds=0.05, fail_all=True, **WORKER)
    short, long = calls(48, 4), calls(16, 120)
    async with await connect(router, 2) as client:
        assert_undisturbed(await Streams(client, short).finish(), short)
        await expect_replicas(client, 1)
        assert metric(router, "replicas_ejected", model_name="fake") == 1
        failures = metric(router, "replica_failures_total")
        assert failures == router.log.count(f"failed a request: {BROKEN}") > 0

        bad.signal(signal.SIGUSR1)
        await expect_replicas(client, 2)
        streams = Streams(client, long)
        await streams.reach(2)
        bad.signal(signal.SIGUSR1)
        assert_undisturbed(await streams.finish(), long)
        moved = sum(receipt.migrations for receipt in streams.receipts)
        assert moved == metric(router, "replica_failures_total") - failures > 0
    assert "Traceback" not in router.log


@pytest.mark.slow
async def test_no_client_sees_a_rollout_with_a_nan_that_only_their_prompts_meet(cluster):
    token, sizes = 900, {"vocab_size": 1000, "hidden_size": 24, "num_hidden_layers": 2}
    sound, broken = (write_checkpoint(cluster.folder / name, **sizes) for name in ("a", "b"))
    weights = load_file(broken / "model.safetensors")
    weights["model.embed_tokens.weight"][token, 0] = math.nan
    save_file(weights, broken / "model.safetensors", metadata={"format": "pt"})
    scheduler = cluster.scheduler()
    router = cluster.router(scheduler)
    options = {"device": "cpu", "num_gpu_blocks_override": 256, "served_model_name": "m"}
    cluster.worker(sound, scheduler, env={"OMP_NUM_THREADS": "1"}, **options)
    asked = [
        ([seed, token, 5], SamplingParams(seed=seed, temperature=1.0, max_tokens=8))
        for seed in range(32)
    ]
    async with await connect(router, 1) as client:
        undisturbed = await Streams(client, asked).finish()
        cluster.worker(broken, scheduler, env={"OMP_NUM_THREADS": "1"}, **options)
        await expect_replicas(client, 2)
        assert (await Streams(client, asked).finish()).tokens == undisturbed.tokens
    assert "failed a request: no token can be chosen" in router.log
    assert "is taken out" in router.log


async def test_router_with_no_replica_is_ready_and_gives_503_for_an_expected_model(cluster):
    scheduler = cluster.scheduler()
    router = cluster.router(scheduler, expected_models="m", replica_timeout=0, api_key="k")

    def readiness():
        try:
            return get(router, "/health/ready").status_code
        except httpx2.ConnectError:
            return None

    await until(lambda: readiness() == 200)
    async with (
        grpc.aio.insecure_channel(router.grpc_address) as channel,
        AsyncClient(router.grpc_address, api_key="k") as client,
        httpx2.AsyncClient(base_url=router.http_url, headers={"x-api-key": "k"}) as http,
    ):

        async def serving(service):
            request = health_pb2.HealthCheckRequest(service=service)
            reply = await health_pb2_grpc.HealthStub(channel).Check(request, wait_for_ready=True)
            return reply.status == reply.SERVING

        assert (await serving("ready"), await serving(""), router.healthy()) == (True, False, False)
        reply = await http.post("/v1/completions", json={"model": "m", "prompt": [1]})
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        assert (await http.get("/v1/models/m")).status_code == 503
        with pytest.raises(Unavailable, match="No replica of m"):
            await client.generate([1], model="m")
        assert metric(router, "request_failure_total", model_name="m", reason="Unavailable") >= 2
        assert metric(router, "replicas", model_name="m") == 0
        assert metric(router, "requests_unplaced", model_name="m") == 1
        scheduler.kill()
        await until(lambda: readiness() == 503)
        assert not await serving("ready")
