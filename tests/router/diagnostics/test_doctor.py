"""Each condition is brought about on real services, with timed fake workers."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise

import httpx2
import pytest

from octavo import Client, Overloaded, SamplingParams
from tests.support.services import Cluster, free_port, run_octavo, wait_for

_serial = count(10)


def prompts(number, length):
    """Prompts that share no prefix."""
    return [[next(_serial)] + [5] * (length - 1) for _ in range(number)]


def findings(router):
    diagnosis = httpx2.get(f"{router.http_url}/doctor").raise_for_status().json()
    assert diagnosis["healthy"] == (not diagnosis["findings"])
    return {finding["code"]: finding for finding in diagnosis["findings"]}


def remedy(finding):
    return finding["flag"], finding["value"]


@pytest.fixture(scope="module")
def services():
    with Cluster() as cluster:
        # A deep window, so that a busy test machine does not starve the fakes.
        scheduler = cluster.scheduler(plan_window=8)
        yield cluster, scheduler, cluster.router(scheduler, routing_policy="round-robin")


@pytest.fixture
def serve(services):
    """Starts replicas. They leave, with their record, at its end."""
    cluster, scheduler, router = services
    started = []

    def replicas():
        return sum(m["replicas"] for m in httpx2.get(f"{router.http_url}/v1/models").json()["data"])

    def serve(*workers):
        # A twentieth of a step, however slow this machine is to deliver a plan.
        timing = {"step_seconds": 0.02, "max_plan_wait": 0.001}
        for options in workers:
            started.append(
                cluster.fake_worker(scheduler, b"", no_check_kv=True, **timing | options)
            )
        wanted = sum(options.get("replicas", 1) for options in workers)
        wait_for(lambda: router.healthy() and replicas() == wanted)
        return router

    yield serve
    for worker in started:
        worker.signal(signal.SIGTERM)  # a kill would be a finding in the next test
    for worker in started:
        worker.wait()
    wait_for(lambda: not router.healthy())


def test_a_healthy_run_gets_no_finding(serve, send):
    # In one process and in waves, so that a busy machine cannot load one replica more.
    router = serve({"token_seconds": 1e-4, "spec_tokens": 4, "replicas": 2})
    assert "idle" in run_octavo("doctor", router.http_url).stdout
    for _ in range(4):
        send(router, prompts(12, 100), 60)
    assert findings(router) == {}
    assert run_octavo("doctor", router.http_url).stdout.startswith("Healthy. Nothing held")


def test_a_small_kv_pool_is_named_with_a_size_that_would_do(serve, send):
    router = serve({"num_blocks": 24})
    send(router, prompts(12, 40), 56)
    found = findings(router)
    assert list(found) == ["kv_pool"]
    assert found["kv_pool"]["flag"] == "--num-gpu-blocks-override"
    assert found["kv_pool"]["value"] >= 48


def test_a_small_kv_pool_is_named_before_more_replicas_on_a_full_device(serve, send):
    router = serve({"num_blocks": 24, "step_seconds": 0.002, "token_seconds": 1e-3})
    send(router, prompts(12, 80), 8)
    assert list(findings(router)) == ["kv_pool"]


def test_the_command_names_a_low_sequence_cap_in_text_and_json(serve, send):
    router = serve({"max_num_seqs": 2})
    send(router, prompts(12, 40), 20)
    assert list(findings(router)) == ["sequence_cap"]
    told = run_octavo("doctor", router.http_url).stdout
    assert "All 2 rows were taken" in told
    assert "Try: --max-num-seqs 16" in told
    (finding,) = json.loads(run_octavo("doctor", router.http_url, "--json").stdout)["findings"]
    assert remedy(finding) == ("--max-num-seqs", 16)


def test_a_small_token_budget_is_named(serve, send):
    router = serve({"max_num_batched_tokens": 32, "token_seconds": 1e-5})
    send(router, prompts(16, 200), 2)
    found = findings(router)
    assert list(found) == ["token_budget"]
    assert found["token_budget"]["value"] == 128


def test_prefills_that_stall_decodes_get_a_smaller_budget(serve, send):
    router = serve({"token_seconds": 4e-4, "max_num_batched_tokens": 4096})
    with ThreadPoolExecutor() as pool:
        streams = pool.submit(send, router, prompts(4, 8), 80)
        wait_for(lambda: "decode" in httpx2.get(f"{router.http_url}/trace").text)
        send(router, prompts(2, 2000), 1, at_once=1)
        streams.result()
    found = findings(router)
    assert list(found) == ["prefill_stalls"]
    assert found["prefill_stalls"]["value"] == 256  # three decode steps' worth is 162 tokens


def test_prefixes_evicted_before_reuse_get_a_pool_that_holds_them(serve, send):
    router = serve({"num_blocks": 40})
    documents = prompts(6, 161)  # 60 blocks to cache
    send(router, documents * 3, 1, at_once=1)
    found = findings(router)
    assert list(found) == ["prefixes_evicted"]
    assert 61 <= found["prefixes_evicted"]["value"] <= 90


@pytest.mark.parametrize("host_blocks", [0, 64])
def test_a_tier_is_advised_for_evicted_prefixes_and_is_then_enough(serve, send, host_blocks):
    router = serve({"num_blocks": 40, "host_blocks": host_blocks, "token_seconds": 1e-4})
    send(router, prompts(6, 161) * 3, 1, at_once=1)
    found = [(code, each["flag"], each["value"]) for code, each in findings(router).items()]
    assert found == ([] if host_blocks else [("prefixes_evicted", "--kv-offloading-size", 1)])


@pytest.mark.slow
def test_roles_need_the_prefix_cache(cluster):
    scheduler = cluster.scheduler(enable_prefix_caching=False)
    router = cluster.router(scheduler)
    for role in ("prefill", "decode"):
        cluster.fake_worker(scheduler, role=role)
    cluster.ready()
    wait_for(lambda: findings(router).get("role_unpaired", {}).get("value", "") is None)
    assert findings(router)["role_unpaired"]["flag"] == "--enable-prefix-caching"


def test_uneven_replicas_get_another_routing_policy(serve, send):
    router = serve({"step_seconds": 0.02}, {"step_seconds": 0.1})
    send(router, prompts(24, 8), 20)
    found = findings(router)
    assert list(found) == ["uneven"]
    assert remedy(found["uneven"]) == ("--routing-policy", "least-loaded")


def test_speculation_that_does_not_pay_is_named(serve, send):
    router = serve({"spec_tokens": 4, "token_seconds": 1e-3, "reject_drafts": True})
    send(router, prompts(8, 8), 60)
    found = findings(router)
    assert list(found) == ["speculation"]
    assert found["speculation"]["evidence"].startswith("0 of")


def test_plain_overload_is_not_blamed_on_a_limit(serve, send):
    router = serve({"step_seconds": 0.005, "token_seconds": 2e-4, "max_num_batched_tokens": 200})
    send(router, prompts(60, 200), 8)
    found = findings(router)
    assert list(found) == ["overload"]
    assert found["overload"]["value"] > 1


def test_no_replica_is_asked_for_while_a_limit_holds_one_back(serve, send):
    full = {"step_seconds": 0.005, "token_seconds": 2e-4, "max_num_batched_tokens": 200}
    router = serve(full, {"step_seconds": 0.01, "max_num_seqs": 2})
    send(router, prompts(120, 200), 8)
    found = findings(router)
    assert "sequence_cap" in found and "overload" not in found


def test_a_starved_device_and_an_unreachable_redis_are_named(cluster, send):
    nowhere = f"redis://127.0.0.1:{free_port()}"
    scheduler = cluster.scheduler(plan_window=1, redis_url=nowhere)
    router = cluster.router(scheduler, redis_url=nowhere)
    cluster.fake_worker(scheduler, b"", no_check_kv=True)  # its steps take no time at all
    cluster.ready()
    assert list(findings(router)) == ["redis"]
    assert "this router and 1 scheduler (" in findings(router)["redis"]["evidence"]
    wait_for(lambda: send(router, prompts(1, 8), 1000) and "starved" in findings(router))
    assert remedy(findings(router)["starved"]) == ("--plan-window", 2)


def test_a_start_with_no_replica_and_then_refusals_are_named(cluster):
    scheduler = cluster.scheduler()
    router = cluster.router(scheduler, max_open_requests=1)
    wait_for(lambda: "Connected" in router.log)
    assert list(findings(router)) == ["starting"]
    cluster.fake_worker(scheduler, b"", step_seconds=0.1, max_plan_wait=0.0)
    with Client(router.ready().grpc_address) as client:
        stream = client.generate_stream([1, 2], SamplingParams(max_tokens=8000, ignore_eos=True))
        next(stream)
        with pytest.raises(Overloaded):
            client.generate([1, 2])
    assert list(findings(router)) == ["refusals"]


def test_the_trace_has_every_step_in_order_and_what_held_the_queue(serve, send, tmp_path):
    router = serve({"max_num_seqs": 2})
    send(router, prompts(4, 40), 10)
    assert run_octavo("trace", router.http_url, "-o", tmp_path / "trace.json").returncode == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    steps = [event for event in events if event["ph"] == "X" and "args" in event]
    assert sum(step["args"]["prefill_tokens"] for step in steps) == 4 * 40
    assert sum(step["args"]["sampled_tokens"] for step in steps) == 4 * 10
    assert {step["dur"] for step in steps} == {20_000}
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(steps))
    assert "sequence cap" in {event["name"] for event in events}


def test_no_server_is_one_sentence():
    failed = run_octavo("doctor", f"127.0.0.1:{free_port()}")
    assert failed.returncode == 1
    assert failed.stderr.startswith("Error: No router's HTTP port answers at")
