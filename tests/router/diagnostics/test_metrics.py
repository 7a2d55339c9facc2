import json
import re
from collections import Counter
from contextlib import suppress

import httpx2
import pytest
import yaml

from octavo import Client, OctavoError, SamplingParams
from tests.support.checkpoints import write_checkpoint
from tests.support.programs import ROOT
from tests.support.scraping import samples
from tests.support.services import Cluster, wait_for


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """`octavo serve` with two real replicas, a tight pool and Redis."""
    folder = write_checkpoint(tmp_path_factory.mktemp("model"))
    with Cluster() as cluster:
        server = cluster.serve(
            folder,
            served_model_name="tiny",
            data_parallel_size=2,
            num_gpu_blocks_override=12,
            redis_url=cluster.redis().ready().url,
            log_format="json",
            log_level="debug",
        )
        wait_for(lambda: "Octavo is serving" in server.ready().log)
        yield server


def totals(server):
    summed = Counter()
    for sample in samples(server):
        summed[sample.name.removeprefix("octavo:")] += sample.value
    return summed


def test_metrics_agree_with_what_clients_counted(served, send):
    before = totals(served)
    prompts = [[7] * 32 + [i] * (1 + i % 5) for i in range(12)]
    results = send(served, prompts, 90)
    body = {"prompt": [1, 2, 3], "max_tokens": 5, "n": 2}
    usage = httpx2.post(f"{served.http_url}/v1/completions", json=body).json()["usage"]
    wait_for(lambda: totals(served)["num_requests_running"] == 0)
    counted = totals(served) - before

    outputs = [result.outputs[0] for result in results]
    preemptions = sum(output.receipt.preemptions for output in outputs)
    cached = sum(output.usage.cached_tokens for output in outputs)
    assert preemptions > 0 and cached > 0
    assert counted["generation_tokens_total"] == 12 * 90 + usage["completion_tokens"]
    assert counted["prompt_tokens_total"] == sum(map(len, prompts)) + usage["prompt_tokens"]
    assert counted["prefix_cache_queries_total"] == sum(map(len, prompts)) + 2 * 3
    assert counted["prefix_cache_hits_total"] == cached
    assert counted["num_preemptions_total"] == preemptions
    assert counted["routes_total"] == 13
    for name in ("time_to_first_token", "request_queue_time", "e2e_request_latency"):
        assert counted[f"{name}_seconds_count"] == counted["request_success_total"] == 14
    assert counted["steps_total"] == counted["worker_step_seconds_count"] > 90
    assert counted["step_device_seconds_total"] == pytest.approx(counted["worker_step_seconds_sum"])
    assert totals(served)["kv_cache_usage_perc"] == 0


def test_what_a_caller_writes_never_becomes_a_label(served):
    with Client(served.grpc_address) as client:
        for model, ids in (("made-up", [1]), ("tiny", [10**6])):
            with suppress(OctavoError):
                client.generate(ids, model=model)
    failures = [s for s in samples(served) if s.name == "octavo:request_failure_total"]
    assert {(s.labels["reason"], s.value) for s in failures} == {
        ("ModelNotFound", 1),
        ("InvalidRequest", 1),
    }
    assert "made-up" not in str(samples(served))


def test_one_endpoint_has_every_service(served):
    up = {s.labels["source"]: s.value for s in samples(served) if s.name == "octavo:source_up"}
    assert up == {"router": 1, "scheduler": 1, "worker-0": 1, "worker-1": 1}
    series = [(sample.name, tuple(sorted(sample.labels.items()))) for sample in samples(served)]
    assert len(series) == len(set(series))
    by_source = [s for s in samples(served) if s.name == "octavo:prompt_tokens_by_source_total"]
    assert {s.labels["source"] for s in by_source} == {"computed", "device", "host", "disk", "peer"}


@pytest.mark.parametrize(
    "path",
    [
        "deploy/monitoring/alerts.yml",
        "deploy/monitoring/grafana-dashboard.json",
        "docs/monitoring.md",
    ],
)
def test_every_metric_that_is_named_exists(served, send, path):
    send(served, [[1, 2]], 3)
    with Client(served.grpc_address) as client, suppress(OctavoError):
        client.generate([1], model="made-up")
    text = (ROOT / path).read_text()
    if not path.endswith(".md"):
        assert yaml.safe_load(text)
    named = set(re.findall(r"octavo:\w+", text))
    existing = {sample.name for sample in samples(served)}
    assert len(named) > 5
    assert named - existing - {name.removesuffix("_bucket") for name in existing} == set()


def test_json_logs_carry_a_request_id_through_all_three_services(served):
    with Client(served.grpc_address) as client:
        client.generate([1, 2], SamplingParams(max_tokens=2), request_id="follow-me")
    lines = [json.loads(line) for line in served.log.splitlines() if "follow-me" in line]
    assert {line["request_id"] for line in lines} == {"follow-me"}
    assert {line["service"] for line in lines} == {"router", "scheduler", "worker"}
