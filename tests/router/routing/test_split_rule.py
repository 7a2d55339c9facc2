"""When a long prompt leaves its decoder. Rates are in tokens a second, as of an 8B model."""

from dataclasses import replace

import pytest

from octavo_core.protocol.kv_transfer import KVRates, KVSpec
from octavo_core.protocol.replica import Load
from router.routing import pool
from router.routing.kv_costs import STALE_SECONDS
from router.routing.policy import Route
from router.routing.split_rule import Outcome, weigh
from tests.router.scripted import spec

PROMPT, COMPUTE = 8000, 32_000.0  # a quarter of a second


def replica(compute=COMPUTE, peer=COMPUTE, streams=0, backlog=0):
    kv = KVSpec(layout="one", block_bytes=2 << 20)
    made = pool.Replica(replace(spec("r"), kv=kv), "scheduler")
    made.add(streams, backlog)
    report(made, kv_rates=KVRates(compute=compute, peer=peer))
    made.prompted_at = 0.0
    return made


def report(made, **figures):
    idle = {"running": 0, "waiting": 0, "prefill_tokens": 0, "free_blocks": 1000}
    made.report(Load(replica_id="r", **idle | figures), 0)


def outcome(decoder, prefiller=None, patience=8, transfers=True, now=1.0, pulled=0):
    decode = Route(decoder, "", PROMPT - pulled, pulled_tokens=pulled)
    prefill = Route(prefiller or replica(), "", PROMPT)
    return weigh(decode, prefill, patience, transfers, now)


@pytest.mark.parametrize(
    ("streams", "patience", "slowest"), [(0, 8, 2), (3, 8, 5), (100, 8, 9), (100, 20, 21)]
)
def test_link_may_be_slower_than_computing_by_the_streams_that_it_spares(
    streams, patience, slowest
):
    for share, expected in [(1.05, Outcome.SPLIT), (0.95, Outcome.SLOW_LINK)]:
        decoder = replica(peer=share * COMPUTE / slowest, streams=streams)
        assert outcome(decoder, patience=patience) is expected


def test_prompts_ahead_on_either_link_count():
    decoder = replica(peer=COMPUTE / 4, streams=100)
    prefiller = replica(backlog=3 * PROMPT)
    for sending, expected in [(0, Outcome.SPLIT), (2, Outcome.SPLIT), (3, Outcome.SLOW_LINK)]:
        prefiller.own_outgoing = sending * PROMPT  # the rest stays there, and needs no link
        assert outcome(decoder, prefiller) is expected
    decoder.add(3, 3 * PROMPT)
    assert outcome(decoder) is Outcome.SPLIT  # those are to be computed
    decoder.own_incoming = 3 * PROMPT
    assert outcome(decoder) is Outcome.SLOW_LINK
    of_other_routers = replica(peer=COMPUTE / 4)
    for loading, expected in [(2, Outcome.SPLIT), (3, Outcome.SLOW_LINK)]:
        rates = of_other_routers.load.kv_rates
        report(of_other_routers, running=50, waiting=loading, loading=loading, kv_rates=rates)
        assert outcome(of_other_routers) is expected


def test_what_the_decoder_would_pull_anyway_spares_no_stream():
    decoder, prefiller = replica(peer=COMPUTE / 4, streams=5), replica(backlog=PROMPT // 2)
    prefiller.own_outgoing = PROMPT // 2
    assert outcome(decoder, prefiller) is Outcome.SPLIT
    assert outcome(decoder, prefiller, pulled=7000) is Outcome.SLOW_LINK


def test_swamped_prefill_replica_loses_unless_the_decoder_is_swamped_too():
    swamped, quick = replica(backlog=10 * PROMPT), {"peer": 100 * COMPUTE, "streams": 100}
    assert outcome(replica(**quick), swamped) is Outcome.BUSY
    assert outcome(replica(**quick), swamped, transfers=False) is Outcome.BUSY
    assert outcome(replica(**quick, backlog=3 * PROMPT), swamped) is Outcome.SPLIT


def test_prompt_that_ends_on_the_prefill_replica_needs_no_link():
    assert outcome(replica(peer=1.0), transfers=False) is Outcome.WHOLE


def test_decoder_that_has_timed_only_short_prompts_is_not_taken_to_be_slow():
    assert outcome(replica(compute=1000.0, peer=COMPUTE / 12, streams=100)) is Outcome.SLOW_LINK


@pytest.mark.parametrize("unmeasured", [(0.0, 0.0), (0.0, 100.0), (1e6, 0.0)])
def test_rates_that_are_not_yet_measured_stop_no_split(unmeasured):
    ours, theirs = unmeasured
    assert outcome(replica(ours, peer=0.0), replica(theirs)) is Outcome.SPLIT


def test_slow_measurements_are_put_to_the_test_again(monkeypatch):
    slow = replica(compute=COMPUTE / 100)
    assert outcome(replica(), slow, now=STALE_SECONDS - 1) is Outcome.BUSY
    assert outcome(replica(), slow, now=STALE_SECONDS + 1) is Outcome.SPLIT
    slow.add(1, PROMPT)  # one prompt at a time
    assert outcome(replica(), slow, now=STALE_SECONDS + 1) is Outcome.BUSY

    decoder = replica(peer=10.0)
    assert outcome(decoder) is Outcome.SLOW_LINK
    later = pool.time.monotonic() + STALE_SECONDS + 1
    monkeypatch.setattr(pool.time, "monotonic", lambda: later)
    report(decoder, kv_rates=decoder.load.kv_rates)
    assert outcome(decoder) is Outcome.SPLIT
