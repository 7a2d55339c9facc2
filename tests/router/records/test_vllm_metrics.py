"""The names and the buckets here are those of vLLM's `v1/metrics/loggers.py`."""

import re
from collections import Counter
from math import inf

import pytest

from tests.router.records.fleet import phases_of
from tests.support.programs import ROOT
from tests.support.prometheus import Prometheus
from tests.support.services import wait_for

TOKENS = "1 2 5 10 20 50 100 200 500 1000 2000 5000"  # as far as a context of 8,192
REQUEST = "0.3 0.5 0.8 1 1.5 2 2.5 5 10 15 20 30 40 50 60 120 240 480 960 1920 7680"
GAP = "0.01 0.025 0.05 0.075 0.1 0.15 0.2 0.3 0.4 0.5 0.75 1 2.5 5 7.5 10 20 40 80"
FIRST = (
    "0.001 0.005 0.01 0.02 0.04 0.06 0.08 0.1 0.25 0.5 0.75 1 2.5 5 7.5 10 20 40 80 160 640 2560"
)
BUCKETS = {
    "time_to_first_token_seconds": FIRST,
    "inter_token_latency_seconds": GAP,
    "time_per_output_token_seconds": GAP,
    "request_time_per_output_token_seconds": GAP,
    "e2e_request_latency_seconds": REQUEST,
    "request_queue_time_seconds": REQUEST,
    "request_prefill_time_seconds": REQUEST,
    "request_decode_time_seconds": REQUEST,
    "request_inference_time_seconds": REQUEST,
    "request_prompt_tokens": TOKENS,
    "request_prefill_kv_computed_tokens": TOKENS,
    "request_generation_tokens": TOKENS,
    "request_max_num_generation_tokens": TOKENS,
    "request_params_max_tokens": TOKENS,
    "request_params_n": "1 2 5 10 20",
}


def totals(fleet, model):
    """By name, and for a bucket by name and bound."""
    summed = Counter()
    for name, labels, value, *_ in fleet.samples():
        if name.startswith("vllm:") and labels["model_name"] == model:
            name = name.removeprefix("vllm:")
            summed[(name, labels["le"]) if "le" in labels else name] += value
    return summed


def test_histograms_have_vllms_buckets_as_vllm_spells_them(fleet):
    shown = [key for key in totals(fleet, "fake") if isinstance(key, tuple)]
    for name, bounds in BUCKETS.items():
        expected = [*(str(float(bound)) for bound in bounds.split()), "+Inf"]
        assert [bound for each, bound in shown if each == f"{name}_bucket"] == expected, name


def test_figures_agree_with_what_a_client_counted(fleet):
    before = totals(fleet, "fake")
    prompt = list(range(100, 140))
    replies = [fleet.complete(f"counted-{n}", prompt=prompt, max_tokens=7).json() for n in range(2)]
    replies.append(fleet.complete("counted-2", prompt=[5], max_tokens=7, n=3).json())
    fleet.ended("counted-2")
    counted = totals(fleet, "fake") - before
    receipts = [choice["receipt"] for reply in replies for choice in reply["choices"]]
    cached = sum(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)
    assert counted["prefix_cache_hits_total"] == cached == 32
    assert counted["prompt_tokens_total"] == 81 and counted["prefix_cache_queries_total"] == 83
    assert counted["generation_tokens_total"] == counted["request_generation_tokens_sum"] == 35
    assert counted["request_success_total"] == counted["time_to_first_token_seconds_count"] == 5
    assert counted["request_prefill_kv_computed_tokens_sum"] == 83 - cached
    assert counted["request_prompt_tokens_bucket", "20.0"] == 3
    assert counted["request_prompt_tokens_bucket", "50.0"] == 5
    assert (counted["request_params_n_count"], counted["request_params_n_sum"]) == (3, 5)
    assert 0 < counted["inter_token_latency_seconds_count"] <= 30
    _, queue, prefill, decode = phases = list(map(sum, zip(*map(phases_of, receipts), strict=True)))
    assert counted["e2e_request_latency_seconds_sum"] == pytest.approx(sum(phases))
    for name, seconds in {"queue": queue, "prefill": prefill, "decode": decode}.items():
        assert counted[f"request_{name}_time_seconds_sum"] == pytest.approx(seconds)


def test_an_open_request_counts_as_it_goes_and_only_once(fleet):
    def now():
        return totals(fleet, "one-row")

    before = now()
    with fleet.holding_a_row("one-row", "long"):
        queued = fleet.start("queued", "one-row", 2)
        wait_for(lambda: now()["num_requests_waiting"] == 1 and now()["kv_cache_usage_perc"] > 0)
        during = now() - before
        assert during["num_requests_running"] == during["time_to_first_token_seconds_count"] == 1
        assert during["generation_tokens_total"] > 0 and not during["request_success_total"]
    queued.result()
    generated = sum(fleet.ended(label)[0]["completion_tokens"] for label in ("long", "queued"))
    after = now()
    assert (after - before)["generation_tokens_total"] == generated
    assert (after - before)["time_to_first_token_seconds_count"] == 2
    assert after["num_requests_running"] == after["num_requests_waiting"] == 0


def test_the_docs_name_every_metric_and_no_other(fleet):
    fleet.complete("")
    names = (sample.name for sample in fleet.samples() if sample.name.startswith("vllm:"))
    exported = {re.sub("_(bucket|count|sum)$", "", name) for name in names}
    page = (ROOT / "docs/from-vllm.md").read_text()
    rows = "".join(line for line in page.splitlines() if line.startswith("|"))
    assert set(re.findall(r"vllm:\w+", rows)) == exported


@pytest.mark.slow
def test_a_request_for_a_model_with_no_replica_is_waiting_and_the_names_need_the_flag(fleet):
    with fleet.another_router(vllm_metric_names=True, expected_models="asleep") as other:
        assert "num_requests_waiting" in totals(other, "asleep")
        call = other.start("wakes", "asleep", 2)
        wait_for(lambda: totals(other, "asleep")["num_requests_waiting"] == 1)
        fleet.cluster.fake_worker(fleet.scheduler, b"", name="asleep")
        assert call.result()
    with fleet.another_router() as plain:
        plain.complete("")
        assert not any(sample.name.startswith("vllm:") for sample in plain.samples())


@pytest.mark.slow
def test_prometheus_answers_the_queries_of_boards_and_autoscalers(fleet):
    prometheus = Prometheus(fleet.cluster, [fleet.router]).scraped()

    def answer(query):
        fleet.complete("", max_tokens=15)
        return any(0 < float(each["value"][1]) < inf for each in prometheus.query(query))

    of_model = '{model_name="fake"}'
    for name in BUCKETS:
        rates = f"sum by (le) (rate(vllm:{name}_bucket{of_model}[1m]))"
        wait_for(lambda rates=rates: answer(f"histogram_quantile(0.9, {rates})"), name)
    assert answer(f"rate(vllm:generation_tokens_total{of_model}[1m])")
    assert answer("sum by (finished_reason) (increase(vllm:request_success_total[1m]))")
    with fleet.holding_a_row("one-row"):
        call = fleet.start("scaled-on", "one-row", 2)
        wait_for(lambda: answer("sum(vllm:num_requests_waiting)"))
    assert call.result()
    prometheus.kill()
