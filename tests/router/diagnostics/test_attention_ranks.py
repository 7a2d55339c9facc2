"""The doctor's flags count for one attention rank, though a replica's steps count for all."""

from dataclasses import MISSING, fields

import pytest

from octavo_core.protocol.step_stats import Record, ReplicaRecord, StepSummary
from router.diagnostics.rules import examine
from tests.support.fake_engine import fake_spec

EACH = fake_spec(num_blocks=100, max_num_seqs=8, max_num_batched_tokens=2048)
STALLS = {"decoding_seconds": 10, "stalled_seconds": 8, "decode_step_seconds": 0.02}
STALLS |= {"stalled_step_seconds": 0.5}


def finding(ranks, summary):
    required = (each for each in fields(ReplicaRecord) if each.default is MISSING)
    values = dict.fromkeys(each.name for each in required)
    values |= {"spec": EACH.with_attention_ranks(ranks)}
    replica = ReplicaRecord(**values | {"summary": StepSummary(device_seconds=10, **summary)})
    [found] = examine(replica, Record(replicas=(replica,), cpu_share=0.1))
    return found


@pytest.mark.parametrize(
    ("code", "shared", "of_each"),
    [
        ("kv_pool", {"blocks_seconds": 8}, {"peak_blocks": 240}),
        ("sequence_cap", {"cap_seconds": 8}, {"peak_requests": 20}),
        ("token_budget", {"budget_seconds": 8}, {}),
        ("prefill_stalls", STALLS, {"stalled_step_tokens": 2048}),
        ("prefill_stalls", STALLS | {"stalled_step_tokens": 2048}, {}),  # on one rank alone
        (
            "prefixes_evicted",
            {"admitted_tokens": 900, "evicted_tokens": 600},
            {"lacking_blocks": 50},
        ),
    ],
)
def test_eight_ranks_get_the_value_that_one_would(code, shared, of_each):
    alone, spread = (
        finding(ranks, shared | {name: ranks * value for name, value in of_each.items()})
        for ranks in (1, 8)
    )
    assert (spread.code, spread.flag, spread.value) == (code, alone.flag, alone.value)
    assert spread.advice == f"{alone.advice} The flag counts for each of the 8 attention ranks."


def test_the_budget_that_ran_out_is_one_ranks():
    assert "2,048 tokens" in finding(8, {"budget_seconds": 8}).evidence
