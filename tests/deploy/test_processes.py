"""Real processes from the very commands, variables and probes of the Compose file and the chart."""

import ssl
import subprocess
import sys
import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest
import redis

from octavo import Client, SamplingParams
from tests.deploy import chart, compose
from tests.deploy.containers import Engine
from tests.deploy.examples import SPLIT
from tests.deploy.tiny import NEW_TOKENS, PROMPT
from tests.support.certificates import write_certificate
from tests.support.fake_engine import MODEL
from tests.support.scraping import samples
from tests.support.services import PATIENCE, wait_for

GREEDY = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
EAGER_TO_SPLIT = ["--split-min-tokens=32", "--split-patience=1000"]
CPU_WORKER = {"device": "cpu", "env": [{"name": "OMP_NUM_THREADS", "value": "1"}]}


def client_of(engine, host):
    return Client(engine.address(host, 50051))


def wait_for_log(process, words):
    wait_for(lambda: words in process.log, f"{process.log_path.stem} to say {words!r}")


def generate(client):
    return list(client.generate(PROMPT, GREEDY).outputs[0].token_ids)


def tls_secret(folder):
    cert, key = (Path(each).read_text() for each in write_certificate(folder))
    return {"tls.crt": cert, "tls.key": key, "ca.crt": cert}


def helm_test(address, own_secrets, **values):
    """The exit status and the output of the chart's test pod, with its router at this address."""
    [pod] = chart.render("octavo", "--show-only", "templates/test.yaml", **values)
    [spec] = pod["spec"]["containers"]
    env = {each["name"]: chart.value_of(each, {}, own_secrets) for each in spec["env"]}
    command = [sys.executable, *spec["command"][1:]]
    ran = subprocess.run(command, env=env | {"ADDRESS": address}, capture_output=True, text=True)
    return ran.returncode, ran.stdout + ran.stderr


def assert_redis_is_used(engine, password):
    [host] = engine.hosts("redis")
    url = f"redis://{engine.address(host, 6379)}"
    with redis.from_url(url) as stranger, pytest.raises(redis.AuthenticationError):
        stranger.ping()
    with redis.from_url(url, password=password) as index:
        wait_for(lambda: index.keys("octavo:p:*"), "the scheduler to publish a prefix")
    for host in engine.hosts("router"):
        wait_for_log(engine.processes[host], "Redis is reachable")


def test_the_compose_file_serves_and_stops_in_good_order(cluster, tiny):
    engine = Engine(cluster, compose.containers(compose.configure()), {MODEL: tiny.folder})
    [router] = engine.hosts("router")
    engine.start(router, *engine.hosts("scheduler"), *engine.hosts("redis"))
    wait_for_log(engine.processes[router], "Listening")
    assert not engine.probe(router, "health")

    engine.start(*engine.hosts("worker"))
    engine.wait(*engine.hosts())
    with client_of(engine, router) as client:
        wait_for(lambda: client.models()[0].replicas == 2, "both workers")
        assert generate(client) == tiny.answer
    assert_redis_is_used(engine, "local-only")

    for service in ("router", "worker", "scheduler", "redis"):
        assert set(engine.stop(*engine.hosts(service))) == {0}


def complete_over_tls(address, authority, api_key):
    """The text, or the status of a refusal."""
    context = ssl.create_default_context(cadata=authority)
    context.check_hostname = False  # the certificate names no container's address
    body = {"model": "tiny", "prompt": PROMPT, "max_tokens": NEW_TOKENS, "temperature": 0}
    options = {"headers": {"Authorization": f"Bearer {api_key}"}, "timeout": PATIENCE}
    reply = httpx2.post(f"https://{address}/v1/completions", json=body, verify=context, **options)
    return reply.json()["choices"][0]["text"] if reply.is_success else reply.status_code


def start_with_the_scheduler_last(engine):
    """Until it comes, Kubernetes must send the router and the worker nothing, nor restart them."""
    [router], [worker] = engine.hosts("router"), engine.hosts("worker")
    engine.start(router, worker)
    engine.wait(router, kinds=["startup", "liveness"])
    engine.wait(worker, kinds=["liveness"])
    for host, kind in [(router, "readiness"), (worker, "readiness"), (worker, "startup")]:
        assert not engine.probe(host, kind)
    engine.start(*engine.hosts("scheduler"), *engine.hosts("redis"))
    engine.wait(*engine.hosts())


def four_releases(router):
    shared = {"internal": {"tlsSecret": "private"}, "redis": {"urlSecret": "the-redis-redis"}}
    named = CPU_WORKER | {"args": ["--served-model-name", "tiny"]}
    return [
        *chart.alone("router", router=router, **shared),
        *chart.alone("scheduler", **shared),
        *chart.alone("worker", worker=named, **shared),
        *chart.alone("redis"),
    ]


@pytest.mark.slow
def test_four_releases_with_keys_and_tls_form_one_fleet(cluster, tiny):
    tls = tls_secret(cluster.folder)
    own_secrets = {
        "public": tls,
        "private": tls,
        "clients": {"keys": "first-key second-key\n"},
        "teams": {"keys.yaml": "keys: [{name: team, key: team-key}]"},
    }
    router_values = {"replicas": 1, "tlsSecret": "public", "apiKeySecret": "clients"}
    router_values["apiKeysFileSecret"] = "teams"
    objects = four_releases(router_values)
    engine = Engine(cluster, chart.containers(objects, own_secrets), {MODEL: tiny.folder})
    start_with_the_scheduler_last(engine)

    [router] = engine.hosts("router")
    ask = partial(helm_test, address := engine.address(router, 8000), own_secrets)
    wait_for(lambda: ask(router=router_values) == (0, "tiny answers.\n"), "`helm test` to pass")
    complete = partial(complete_over_tls, address, tls["ca.crt"])
    assert complete("first-key") == complete("second-key") == complete("team-key") == tiny.text
    assert complete("third-key") == 401
    assert_redis_is_used(engine, chart.secrets(objects)["the-redis-redis"]["password"])

    new_keys = {"keys.yaml": "keys: [{name: new, key: new-key}]"}
    engine.update_secret(router, "/etc/octavo/keys", new_keys)
    wait_for(lambda: complete("new-key") == tiny.text, "the router to read the new keys")
    assert complete("team-key") == 401
    status, said = ask(router=router_values | {"apiKeySecret": ""})
    assert status == 1 and said.endswith("Set router.testKeySecret.\n")

    # With no worker the router must stay in its Service, to say why calls fail.
    engine.stop(*engine.hosts("worker"))
    wait_for(lambda: "no worker" in ask(router=router_values)[1], "`helm test` to fail")
    assert engine.probe(router, "readiness")


@pytest.mark.slow
def test_two_pods_of_the_chart_form_one_replica_over_tls(cluster, tiny):
    objects = chart.render(
        internal={"tlsSecret": "private", "rankTlsSecret": "ranks"},
        router={"replicas": 1},
        scheduler={"replicas": 1},
        worker=CPU_WORKER | {"nodes": 2, "pipelineParallelSize": 2},
    )
    own_secrets = dict.fromkeys(["private", "ranks"], tls_secret(cluster.folder))
    engine = Engine(cluster, chart.containers(objects, own_secrets), {MODEL: tiny.folder})
    engine.start(*engine.hosts())
    engine.wait(*engine.hosts())
    host, port = engine.address(engine.hosts("worker")[0], 29500).split(":")
    assert ssl.get_server_certificate((host, int(port))) == own_secrets["ranks"]["tls.crt"]
    with client_of(engine, *engine.hosts("router")) as client:
        assert [model.replicas for model in wait_for(client.models, "the model")] == [1]
        assert generate(client) == tiny.answer
        assert_redis_is_used(engine, chart.secrets(objects)["octavo-redis"]["password"])

        # As in an upgrade: both pods are deleted together, and the stream that they run completes.
        stream = client.generate_stream(PROMPT, replace(GREEDY, max_tokens=100))
        deltas = [next(stream)]
        assert engine.stop(*engine.hosts("worker")) == [0, 0]
        deltas += stream
    assert sum(len(delta.token_ids) for delta in deltas) == 100


def assert_kv_passes_between_the_roles(engine, tiny):
    """Once the fleet is up. Both tiers must be on."""
    engine.wait(*engine.hosts())
    [scheduler] = engine.hosts("scheduler")
    with client_of(engine, *engine.hosts("router")) as client:
        wait_for(lambda: [each.replicas for each in client.models()] == [2], "both workers")

        def transferred():
            [output] = client.generate(PROMPT, GREEDY, cache_salt=uuid.uuid4().hex).outputs
            assert list(output.token_ids) == tiny.answer
            return output.receipt.transferred_tokens

        wait_for(transferred, "a prompt to be split", 60)
    page = SimpleNamespace(http_url=f"http://{engine.address(scheduler, 8001)}")
    capacities = [s.value for s in samples(page) if s.name == "octavo:kv_tier_capacity_blocks"]
    assert len(capacities) == 4 and min(capacities) > 0


@pytest.mark.slow
def test_compose_runs_the_split_and_the_tiers(cluster, tiny):
    sizes = {"WORKER_KV_HOST_GIB": "0.01", "WORKER_KV_DISK_GIB": "0.02"}
    services = compose.configure("docker-compose.split.yml", **sizes)
    services["worker"]["deploy"]["replicas"] = 1
    services["router"]["command"] += EAGER_TO_SPLIT
    engine = Engine(cluster, compose.containers(services), {MODEL: tiny.folder})
    engine.start(*engine.hosts())
    assert_kv_passes_between_the_roles(engine, tiny)


@pytest.mark.slow
def test_compose_runs_an_embedder_and_a_reranker_beside_a_chat_model_with_tiers(cluster, tiny):
    sizes = {"WORKER_KV_HOST_GIB": "0.01", "WORKER_KV_DISK_GIB": "0.02"}
    services = compose.configure("docker-compose.retrieval.yml", **sizes)
    services["worker"]["deploy"]["replicas"] = 1
    engine = Engine(cluster, compose.containers(services), {MODEL: tiny.folder})
    engine.start(*engine.hosts())
    engine.wait(*engine.hosts())
    with client_of(engine, *engine.hosts("router")) as client:
        wait_for(lambda: len(client.models()) == 3, "all three models")
        assert generate(client) == tiny.answer
    status, output = helm_test(engine.address(*engine.hosts("router"), 8000), {})
    assert (status, output.count(" answers.")) == (0, 3), output


@pytest.mark.slow
def test_the_charts_pools_split_a_prompt_over_tls(cluster, tiny):
    objects = chart.render(
        internal={"tlsSecret": "private", "rankTlsSecret": "ranks"},
        router={"replicas": 1, "args": EAGER_TO_SPLIT},
        scheduler={"replicas": 1},
        worker=CPU_WORKER | SPLIT | {"kv": {"hostGiB": 0.01, "diskGiB": 0.02}},
    )
    own_secrets = dict.fromkeys(["private", "ranks"], tls_secret(cluster.folder))
    engine = Engine(cluster, chart.containers(objects, own_secrets), {MODEL: tiny.folder})
    engine.start(*engine.hosts())
    assert_kv_passes_between_the_roles(engine, tiny)
    for worker in engine.hosts("worker"):
        host, port = engine.address(worker, 29600).split(":")
        assert ssl.get_server_certificate((host, int(port))) == own_secrets["ranks"]["tls.crt"]
        assert list((cluster.folder / worker / "kv").glob("*/*.index"))
    assert engine.stop(*engine.hosts("worker")) == [0, 0]
