"""The arithmetic, against values worked out by hand."""

from dataclasses import astuple, replace

import pytest

from octavo.bench.summary import Objectives, summarize
from tests.octavo.bench.samples import RUN, done, failed


def test_throughput_counts_what_succeeded_over_the_whole_time():
    summary = summarize([RUN])
    assert (summary.requests, summary.failed, summary.ended_early) == (5, 1, 1)
    assert (summary.input_tokens, summary.cached_tokens, summary.output_tokens) == (60, 8, 20)
    assert summary.seconds == 2.0  # the failure ended last
    assert summary.requests_per_second == 2.0
    assert (summary.input_tokens_per_second, summary.output_tokens_per_second) == (30.0, 10.0)


def test_latencies_count_from_when_a_request_was_due():
    summary = summarize([RUN])
    # Of four values, the 90th percentile lies 0.7 of the way from the third to the fourth.
    assert astuple(summary.ttft_ms) == pytest.approx((250, 250, 370, 397, 400))
    assert astuple(summary.tpot_ms) == pytest.approx((350 / 3, 100, 180, 198, 200))
    assert astuple(summary.e2e_ms) == pytest.approx((575, 600, 770, 797, 800))
    assert astuple(summary.itl_ms) == pytest.approx((325, 350, 470, 497, 500))
    assert summary.send_delay_ms.max == 250


@pytest.mark.parametrize(
    ("objectives", "good"),
    [
        (Objectives(), 4),
        (Objectives(ttft_ms=250), 2),
        (Objectives(tpot_ms=60), 2),  # one token has no later token to be slow
        (Objectives(e2e_ms=750), 3),
        (Objectives(ttft_ms=250, tpot_ms=60), 1),
        (Objectives(e2e_ms=200), 0),  # the quick failure does not count
    ],
)
def test_goodput_needs_every_objective_and_a_failure_meets_none(objectives, good):
    summary = summarize([RUN], objectives)
    assert (summary.goodput, summary.attainment) == (good / 2.0, good / 5)


def test_tokens_of_the_first_message_do_not_shorten_the_time_of_later_ones():
    merged = replace(done(0, 1, 2, 14, gaps=[0.5, 0.5]), first_tokens=4)
    whole = replace(done(0, 1, 1.001, 6), first_tokens=6)
    summary = summarize([[merged, whole]])
    assert (summary.tpot_ms.mean, summary.itl_ms.mean) == (100, 500)
    assert (summary.output_tokens, summary.messages) == (20, 4)


def test_repeats_are_pooled_without_the_time_between_them():
    summary = summarize([[done(0, 0.5, 1, 10)], [done(50, 51, 53, 10)]])
    assert (summary.run_seconds, summary.output_tokens_per_second) == ([1, 3], 5.0)


def test_a_run_in_which_all_fail_has_its_causes_and_no_latencies():
    errors = ["status 400: 90 tokens", "status 400: 123 tokens", "status 500: 90 tokens"]
    summary = summarize([[failed(0, 1, error) for error in errors]])
    assert summary.failures == {"status 400: 90 tokens": 2, "status 500: 90 tokens": 1}
    assert (summary.ttft_ms, summary.output_tokens_per_second, summary.goodput) == (None, 0, 0)
