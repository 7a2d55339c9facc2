"""Every view of a request says where its prompt's KV came from, and they all agree."""

import json
from collections import Counter

import pytest

from octavo.batch import run_batch
from tests.router.records.fleet import auth, tokens
from tests.support.scraping import samples
from tests.support.services import wait_for

LENGTH, LOADED = 129, 128  # eight blocks, and a last token that is always computed
LINK_SECONDS = 0.3


@pytest.fixture(scope="module")
def fleet(fleet):
    """With a model whose pool holds one prompt, its host tier two, and its disk the rest."""
    sizes = {"num_blocks": 9, "host_blocks": 16, "disk_path": fleet.cluster.folder / "kv"}
    fleet.cluster.fake_worker(fleet.scheduler, b"", name="tiered", token_seconds=2e-4, **sizes)
    link = {"token_bytes": 1000, "link_rate": 1000 * 640 / LINK_SECONDS, "token_seconds": 2e-4}
    for role in ("prefill", "decode"):
        fleet.cluster.fake_worker(fleet.scheduler, b"", name="split", role=role, **link)
    fleet.wait_for_models("tiered", "split")
    wait_for(lambda: sum(m.replicas for m in fleet.grpc["red"].models() if m.name == "split") == 2)
    return fleet


def scheduler_figures(fleet, name, model, label="source"):
    summed = Counter()
    for sample in samples(fleet.scheduler):
        if sample.name == f"octavo:{name}" and sample.labels["model_name"] == model:
            summed[sample.labels[label]] += sample.value
    return +summed


def vllm_figures(fleet, model):
    return {
        sample.labels.get("source", sample.name.removeprefix("vllm:")): sample.value
        for sample in fleet.samples()
        if sample.name.startswith("vllm:") and sample.labels["model_name"] == model
    }


def test_receipts_and_metrics_agree_on_the_pool_host_memory_and_the_disk(fleet, collector):
    def over_http(first, label="tiered"):
        reply = fleet.complete(label, model="tiered", prompt=[first] * LENGTH).json()
        receipt = reply["choices"][0]["receipt"]
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return cached, receipt["restored_tokens"], receipt["transferred_tokens"]

    def used():
        return scheduler_figures(fleet, "kv_tier_used_blocks", "tiered", "tier")

    assert [over_http(first) for first in range(10, 15)] == [(0, 0, 0)] * 5
    assert over_http(14) == (LOADED, 0, 0)
    assert over_http(13, "from-host") == (LOADED, LOADED, 0)
    wait_for(lambda: used()["disk"] >= 16)
    [output] = fleet.grpc["red"].generate([10] * LENGTH, tokens(3), model="tiered").outputs
    assert (output.receipt.restored_tokens, output.receipt.transferred_tokens) == (LOADED, 0)

    by_source = scheduler_figures(fleet, "prompt_tokens_by_source_total", "tiered")
    computed = 8 * LENGTH - 3 * LOADED
    assert by_source == {"computed": computed, "device": LOADED, "host": LOADED, "disk": LOADED}
    loaded = scheduler_figures(fleet, "kv_loaded_tokens_total", "tiered")
    assert loaded == {"host": LOADED, "disk": LOADED}
    assert scheduler_figures(fleet, "kv_loads_total", "tiered", "outcome") == {"complete": 2}
    assert scheduler_figures(fleet, "kv_tier_capacity_blocks", "tiered", "tier")["host"] == 16
    rates = scheduler_figures(fleet, "kv_tokens_per_second", "tiered")
    assert rates["computed"] == pytest.approx(5000)  # as the fake charges
    assert vllm_figures(fleet, "tiered").items() >= {
        ("local_compute", computed),
        ("local_cache_hit", LOADED),
        ("external_kv_transfer", 2 * LOADED),
        ("prefix_cache_hits_total", LOADED),
        ("external_prefix_cache_queries_total", 8 * LENGTH - LOADED),
        ("external_prefix_cache_hits_total", 2 * LOADED),
    }

    record, text = fleet.ended("from-host")
    assert f"The KV of {LOADED} tokens was restored from host memory or disk." in text
    root, (*_, queue, prefill, _) = collector.trace_of(record["request_id"])
    assert root.attributes["octavo.restored_tokens"] == LOADED
    assert prefill.attributes["octavo.restored_tokens"] == LOADED
    assert 0 < queue.attributes["octavo.wait.kv_load_seconds"] <= queue.seconds + 1e-6


def test_a_split_prompts_wait_for_its_kv_is_explained(fleet):
    output, _ = fleet.start("split", "split", 3, prompt=[7] * 641).result()
    assert (output.receipt.restored_tokens, output.receipt.transferred_tokens) == (0, 640)
    record, text = fleet.ended("split")
    [queue] = [phase for phase in record["choices"][0]["phases"] if phase["name"] == "queue"]
    assert list(queue["waits"]) == ["kv_load"] and queue["waits"]["kv_load"] >= LINK_SECONDS
    assert "for KV to be loaded" in text and "640 tokens was transferred" in text
    by_source = scheduler_figures(fleet, "prompt_tokens_by_source_total", "split")
    assert by_source == {"computed": 641 + 1, "peer": 640}

    findings = fleet.http.get("/doctor", headers=auth("ops")).json()["findings"]
    assert [each for each in findings if each["model"] in ("split", "tiered")] == []


def test_a_batchs_results_have_the_receipt_too(fleet, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    for first in (20, 21):
        fleet.complete("before-batch", model="tiered", prompt=[first] * LENGTH).raise_for_status()
    body = {"model": "tiered", "prompt": [20] * LENGTH, "max_tokens": 2}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}
    source.write_text(json.dumps(line))
    run_batch(source, output, server=fleet.router.http_url, api_key="red-secret")
    [choice] = json.loads(output.read_text())["response"]["body"]["choices"]
    assert choice["receipt"].items() >= {("restored_tokens", LOADED), ("transferred_tokens", 0)}
