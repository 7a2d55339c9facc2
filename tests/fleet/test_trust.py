"""A fleet with every protection on: API keys, TLS on all ports, and the internal token."""

import ssl
from types import SimpleNamespace

import httpx2
import pytest

from octavo import Client, SamplingParams
from octavo_core.errors import InvalidRequest, Unauthenticated, Unavailable
from tests.support.certificates import write_certificate
from tests.support.services import Cluster, wait_for

KEYS, TOKEN, PASSWORD = ["key-of-alice", "key-of-bob"], "token-of-the-fleet", "word-of-redis"
PROMPT = "The vault opens to the word xyzzy. " * 20
SHORT = SamplingParams(max_tokens=4)


@pytest.fixture(scope="module")
def fleet():
    with Cluster() as cluster:
        cert, key = write_certificate(cluster.folder, "public")
        inner_cert, inner_key = write_certificate(cluster.folder, "internal")
        redis = cluster.redis("--requirepass", PASSWORD)
        registry = {"redis_url": f"redis://:{PASSWORD}@127.0.0.1:{redis.port}"}
        common = {"internal_token": TOKEN, "log_level": "debug"}
        scheduler = cluster.scheduler(
            internal_tls_cert=inner_cert, internal_tls_key=inner_key, **registry, **common
        )
        dialling = {"internal_tls_ca": inner_cert, **common}
        public = {"api_key": KEYS, "ssl_certfile": cert, "ssl_keyfile": key}
        router = cluster.router(scheduler, **public, **registry, **dialling)
        cluster.fake_worker(scheduler, **dialling)
        cluster.ready()
        yield SimpleNamespace(
            cluster=cluster, scheduler=scheduler, router=router, cert=cert, inner_cert=inner_cert
        )


def client_of(fleet, key=KEYS[0]):
    return Client(fleet.router.grpc_address, api_key=key, ca_file=fleet.cert)


def complete_over_http(fleet, key, prompt=PROMPT):
    return httpx2.post(
        f"{fleet.router.http_url}/v1/completions",
        json={"model": "fake", "prompt": prompt, "max_tokens": 4},
        headers={"Authorization": f"Bearer {key}"},
        verify=ssl.create_default_context(cafile=fleet.cert),
        trust_env=False,
        timeout=120,
    )


def test_each_key_has_one_cache_of_its_own_across_both_apis(fleet):
    with client_of(fleet, KEYS[0]) as alice, client_of(fleet, KEYS[1]) as bob:
        hits = [each.generate(PROMPT, SHORT).num_cached_tokens for each in (alice, bob, alice)]
        assert hits[:2] == [0, 0] and hits[2] > 100
        assert alice.generate(PROMPT, SHORT, cache_salt="salt").num_cached_tokens == 0
    usage = complete_over_http(fleet, KEYS[1]).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == hits[2]


def test_wrong_key_and_plain_text_are_refused(fleet):
    for key in (None, "key-of-nobody"):
        with client_of(fleet, key) as client, pytest.raises(Unauthenticated):
            client.generate(PROMPT, SHORT)
    assert complete_over_http(fleet, "key-of-nobody").status_code == 401
    with Client(fleet.router.grpc_address, api_key=KEYS[0]) as plain, pytest.raises(Unavailable):
        plain.models()


def test_service_with_the_wrong_token_or_authority_does_not_join(fleet):
    cluster, wrong = fleet.cluster, {"internal_tls_ca": fleet.inner_cert, "internal_token": "other"}
    worker = cluster.fake_worker(fleet.scheduler, b"", name="stranger", **wrong)
    router = cluster.router(fleet.scheduler, **wrong)
    distrustful = cluster.router(fleet.scheduler, internal_tls_ca=fleet.cert, internal_token=TOKEN)
    wait_for(lambda: "--internal-token" in worker.log and "--internal-token" in router.log)
    wait_for(lambda: "certificate" in distrustful.log.lower())
    assert not any(each.healthy() for each in (worker, router, distrustful))
    with client_of(fleet) as client:
        assert [model.name for model in client.models()] == ["fake"]
    for each in (worker, router, distrustful):
        each.kill()


def test_no_prompt_output_or_secret_reaches_a_log(fleet):
    with client_of(fleet) as client:
        output = client.generate("Say xyzzy.", SamplingParams(max_tokens=12)).outputs[0].text
        client.chat([{"role": "user", "content": "xyzzy"}], SHORT)
        with pytest.raises(InvalidRequest):
            client.generate(PROMPT * 100, SHORT)
    assert complete_over_http(fleet, KEYS[0], PROMPT * 100).status_code == 400
    assert complete_over_http(fleet, "key-of-nobody").status_code == 401
    logs = "".join(service.log for service in fleet.cluster.services)
    assert "DEBUG" in logs and "Redis is reachable" in logs
    for secret in ("xyzzy", output, "key-of-", TOKEN, TOKEN.encode().hex(), PASSWORD):
        assert secret not in logs
