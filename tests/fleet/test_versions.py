"""Real processes of the release that spoke protocol 1, mixed with this one's.

The old release comes from the repository's history, so a shallow clone cannot run these.
"""

import asyncio
import signal
import time
from itertools import product
from types import SimpleNamespace

import httpx2
import pytest

from octavo import Client, SamplingParams
from octavo_core.errors import ModelNotFound, Unavailable
from octavo_core.protocol.request import Sampling
from octavo_core.protocol.version import PROTOCOL_VERSION
from tests.fleet.traffic import Streams, connect
from tests.support.fake_engine import expected_output
from tests.support.release import unpack_release
from tests.support.services import Cluster, wait_for

pytestmark = pytest.mark.slow

OLD, NEW = VERSIONS = 1, PROTOCOL_VERSION
FAKE_WORKERS = {OLD: "tests.support.standin_worker", NEW: "tests.support.fake_worker"}
MODEL = {"name": "m", "identity": "one", "step_seconds": 0.02}
PROMPT = list(range(1000, 1100))


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """By protocol version, the options that start a service of that release."""
    return {OLD: unpack_release(tmp_path_factory.mktemp("protocol-1")), NEW: {}}


@pytest.fixture(scope="module")
def mixes(release):
    """A scheduler of each version, and for each a router and a worker of each version."""
    with Cluster() as cluster:
        schedulers = {version: cluster.scheduler(**release[version]) for version in VERSIONS}
        routers, workers = {}, {}
        for own, at in product(VERSIONS, repeat=2):
            routers[own, at] = cluster.router(schedulers[at], replica_timeout=1, **release[own])
            workers[own, at] = cluster.fake_worker(
                schedulers[at], b"", FAKE_WORKERS[own], name=f"protocol-{own}", **release[own]
            )
        for (own, at), service in (*routers.items(), *workers.items()):
            if own == at:
                service.ready()
            else:
                wait_for_refusal(service, scheduler=at, caller=own)
        yield SimpleNamespace(schedulers=schedulers, routers=routers, workers=workers)


def sentence(scheduler, caller):
    return f"speaks internal protocol {scheduler} and its caller speaks protocol {caller}"


def wait_for_refusal(service, scheduler, caller):
    wait_for(lambda: sentence(scheduler, caller) in service.log, "a refusal in the log", 90)


def call(max_tokens):
    return PROMPT, SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)


def answer(max_tokens):
    return expected_output(PROMPT, Sampling(max_tokens=max_tokens))


def generate(router, model=""):
    with Client(router.grpc_address, model=model) as client:
        return list(client.generate(*call(8)).outputs[0].token_ids)


@pytest.mark.parametrize(("router", "scheduler", "worker"), list(product(VERSIONS, repeat=3)))
def test_a_mix_answers_rightly_or_not_at_all(mixes, router, scheduler, worker):
    asked = mixes.routers[router, scheduler], f"protocol-{worker}"
    if router == scheduler == worker:
        assert generate(*asked) == answer(8)
    else:
        with pytest.raises(ModelNotFound if router == scheduler else Unavailable):
            generate(*asked)


def test_a_refused_service_is_unready_and_logs_it_once_however_often_it_tries(mixes):
    time.sleep(2)  # several more tries
    for own, at in (OLD, NEW), (NEW, OLD):
        for service in mixes.routers[own, at], mixes.workers[own, at]:
            assert service.process.poll() is None and not service.healthy()
            # A request that fails for it has a line of its own.
            lines = [line for line in service.log.splitlines() if "[request " not in line]
            assert sum(sentence(at, own) in line for line in lines) == 1
    assert mixes.schedulers[NEW].log.count(sentence(NEW, OLD)) == 1


def test_a_worker_never_becomes_a_replica_of_the_other_versions_scheduler(mixes):
    for own, other in (OLD, NEW), (NEW, OLD):
        assert f"serves protocol-{own}" in mixes.schedulers[own].log
        assert f"serves protocol-{other}" not in mixes.schedulers[own].log


def test_a_router_with_only_an_old_scheduler_tells_its_clients_and_the_doctor(mixes):
    router = mixes.routers[NEW, OLD]
    with pytest.raises(Unavailable, match=sentence(OLD, NEW)):
        generate(router)
    with httpx2.Client(base_url=router.http_url, trust_env=False, timeout=60) as http:
        reply = http.post("/v1/completions", json={"model": "protocol-1", "prompt": PROMPT})
        findings = http.get("/doctor").json()["findings"]
    assert reply.status_code == 503 and sentence(OLD, NEW) in reply.json()["error"]["message"]
    assert any(sentence(OLD, NEW) in finding["evidence"] for finding in findings)


async def test_fleets_that_reach_each_other_and_share_redis_hand_over_with_no_failure(release):
    with Cluster() as cluster:
        registry = {"redis_url": cluster.redis().url}
        both = [cluster.scheduler(**registry, **release[version]) for version in VERSIONS]
        cluster.ready()  # so that each worker meets both
        routers, workers, clients = {}, {}, {}
        for version, options in release.items():
            routers[version] = cluster.router(both, drain_timeout=600, **registry, **options)
            workers[version] = cluster.fake_worker(
                both, b"", FAKE_WORKERS[version], replicas=2, **MODEL, **options
            )
        for version in VERSIONS:
            clients[version] = await connect(routers[version], replicas=2)
        wait_for_refusal(workers[NEW], scheduler=OLD, caller=NEW)

        old = Streams(clients[OLD], [call(200)] * 2)
        await old.reach(20)
        routers[OLD].signal(signal.SIGTERM)
        # Redis now lists old replicas under this very prefix.
        new = Streams(clients[NEW], [call(40)] * 2)
        assert (await new.finish()).tokens == [answer(40)] * 2
        assert (await old.finish()).tokens == [answer(200)] * 2
        assert all(receipt.replica in workers[NEW].log for receipt in new.receipts)
        assert await asyncio.to_thread(routers[OLD].wait) == 0
        for client in clients.values():
            await client.close()


async def test_replacing_the_scheduler_in_place_ends_old_streams_with_an_error(release):
    with Cluster() as cluster:
        scheduler = cluster.scheduler(drain_timeout=0, **release[OLD])
        routers = {v: cluster.router(scheduler, replica_timeout=1, **release[v]) for v in VERSIONS}
        for version, options in release.items():
            cluster.fake_worker(scheduler, b"", FAKE_WORKERS[version], **MODEL, **options)
        async with await connect(routers[OLD], replicas=1) as client:
            streams = Streams(client, [call(4000)])
            await streams.reach(5)
            scheduler.signal(signal.SIGTERM)
            await asyncio.to_thread(scheduler.wait)
            cluster.scheduler(port=scheduler.port, grpc_port=scheduler.grpc_port)
            with pytest.raises(Unavailable):
                await streams.finish()
        [tokens] = streams.tokens
        assert tokens == answer(len(tokens))
        assert generate(routers[NEW].ready()) == answer(8)
        wait_for_refusal(routers[OLD], scheduler=NEW, caller=OLD)
