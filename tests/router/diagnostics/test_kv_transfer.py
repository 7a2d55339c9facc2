"""What the doctor says of tiers, peers and roles, from snapshots that are made up.

test_doctor.py and test_outages.py bring the same findings about in real processes.
"""

import errno
import json
import os
from dataclasses import asdict, replace

import pytest

from octavo.cli import diagnostics
from octavo_core.protocol.kv_transfer import FAILED_RATE, KVRates, KVSpec, Role, TierUsage
from octavo_core.protocol.step_stats import KVSummary, Record, StepSummary
from router.diagnostics.doctor import diagnose
from router.routing.fleet import LongPrompt
from tests.router.diagnostics.snapshots import HOUR, NOW, attached, lost, snapshot_of
from tests.support.programs import ROOT

MIB = 2**20
EVICTING = StepSummary(admitted_tokens=900, evicted_tokens=600, lacking_blocks=4096)


def replica(name, role=Role.BOTH, *, seen=None, summary=None, spec=None, **kv):
    plain = attached(HOUR)
    kv = KVSpec(**{"layout": "a", "block_bytes": MIB, "addresses": (f"{name}:1",)} | kv)
    return replace(
        plain,
        spec=replace(plain.spec, id=name, role=role, kv=kv, **spec or {}),
        kv=seen or KVSummary(),
        summary=summary or StepSummary(),
    )


def findings(*replicas, departures=(), outcomes=(), model="fake", **more):
    record = Record(replicas=replicas, cpu_share=0, departures=departures)
    long_prompts = tuple(LongPrompt(NOW, model, outcome) for outcome in outcomes)
    snapshot = replace(snapshot_of(replicas[0]), schedulers={"here": record}, **more)
    found = diagnose(replace(snapshot, long_prompts=long_prompts)).findings
    flags = (ROOT / "docs/configuration.md").read_text()
    assert [each.flag for each in found if each.flag and f"`{each.flag}" not in flags] == []
    return [(each.code, each.flag, each.value, *each.replicas) for each in found]


def test_a_decoder_may_hold_many_times_a_prefill_replicas_requests():
    busy = StepSummary(span_seconds=10, running_seconds=400)
    assert findings(replica("p", Role.PREFILL), replica("d", Role.DECODE, summary=busy)) == []
    assert findings(replica("a"), replica("b", summary=busy))[0][0] == "uneven"


@pytest.mark.parametrize(
    ("room", "usage", "remedy"),
    [
        ({}, {}, ("--kv-offloading-size", 5)),
        ({"host_blocks": 4096}, {"host_blocks": 4096}, ("--kv-offloading-size", 8)),
        ({"host_blocks": 64, "disk_blocks": 64}, {"disk_blocks": 64}, ("--kv-disk-size", 5)),
        ({"host_blocks": 8192}, {"host_blocks": 4096}, ("--num-gpu-blocks-override", 9012)),
    ],
)
def test_evicted_prefixes_name_the_tier_that_lacked_room(room, usage, remedy):
    seen = KVSummary(usage=TierUsage(**usage))
    found = findings(replica("a", seen=seen, summary=EVICTING, **room))
    assert found == [("prefixes_evicted", *remedy, "a")]


@pytest.mark.parametrize("rank", ["", "on rank 1, "])
@pytest.mark.parametrize(
    ("number", "flag"), [(errno.ENOSPC, "--kv-disk-size"), (errno.EIO, "--kv-disk-path")]
)
def test_a_full_disk_is_told_from_a_failing_one(number, flag, rank):
    seen = KVSummary(usage=TierUsage(disk_fault=rank + os.strerror(number)))
    assert findings(replica("a"), replica("b", seen=seen)) == [("kv_disk", flag, None, "b")]


def test_a_tiers_room_is_that_of_all_attention_ranks():
    seen, ranks = KVSummary(usage=TierUsage(host_blocks=8192)), {"attention_ranks": 2}
    found = findings(replica("a", seen=seen, summary=EVICTING, spec=ranks, host_blocks=4096))
    assert found == [("prefixes_evicted", "--kv-offloading-size", 16, "a")]


def test_a_failing_disk_is_not_hidden_by_a_full_one():
    faults = map(os.strerror, (errno.ENOSPC, errno.EIO))
    seen = [KVSummary(usage=TierUsage(disk_fault=each)) for each in faults]
    found = findings(replica("a", seen=seen[0]), replica("b", seen=seen[1]))
    assert found == [("kv_disk", "--kv-disk-path", None, "a", "b")]


def test_damage_is_reported_only_while_it_is_in_the_window():
    earlier = KVSummary(usage=TierUsage(damaged_blocks=9))
    assert findings(replica("a", seen=earlier)) == []
    found = findings(replica("a", seen=replace(earlier, damaged_blocks=1)))
    assert found == [("kv_damaged", "--kv-disk-path", None, "a")]


def test_failed_pulls_are_reported_unless_they_are_few_or_a_peer_has_left():
    def pulling(failed, pulls, error="It is gone.", **more):
        seen = KVSummary(pulls=pulls, failed_pulls=failed, peer_error=error)
        return findings(replica("a", seen=seen), **more)

    assert pulling(3, 12) == [("kv_peers", "--kv-advertise-host", None, "a")]
    assert pulling(3, 12, error="") == [("kv_peers", "--kv-offloading-size", None, "a")]
    assert pulling(2, 2) == pulling(3, 13) == []
    drained = replace(lost("b", age=5), lost=False)
    assert pulling(3, 3, departures=(drained,)) == []
    assert pulling(3, 3, departures=(replace(drained, age=HOUR),)) != []
    assert pulling(3, 3, departures=(replace(drained, model="another"),)) != []


@pytest.mark.parametrize(
    ("odd", "flag"),
    [
        ({"shards": 2}, "--tensor-parallel-size"),
        ({"shards": 2, "spec": {"pp_size": 2}}, "--pipeline-parallel-size"),
        ({"spec": {"draft_head": True}}, "--spec-method"),
        ({"block_bytes": 1}, "--device"),
        ({}, "--device"),
    ],
)
def test_the_replica_of_an_unlike_layout_is_named_with_what_differs(odd, flag):
    found = findings(replica("a", layout="other", **odd), replica("b"), replica("c"))
    assert found == [("kv_layouts", flag, None, "a")]


def test_replicas_that_both_draft_may_differ_in_their_heads():
    head = {"draft_head": True}
    found = findings(replica("a", spec=head), replica("b", layout="other", spec=head))
    assert found == [("kv_layouts", "--spec-model", None, "b")]


def test_an_update_of_the_weights_is_no_unlike_layout():
    model = replace(attached(0).spec.model, identity="new")
    assert findings(replica("a"), replica("b", layout="other", spec={"model": model})) == []


def test_a_role_needs_a_partner_that_its_kv_can_reach():
    prefill, decode = replica("p", Role.PREFILL), replica("d", Role.DECODE)
    assert findings(prefill, replica("plain")) == []
    assert findings(prefill) == [("role_unpaired", "--role", "decode", "p")]
    assert findings(decode, replica("plain")) == [("role_unpaired", "--role", "prefill", "d")]
    leaving = replace(prefill, load=replace(prefill.load, draining=True))
    assert ("role_unpaired", "--role", "prefill", "d") in findings(leaving, decode)
    closed = replica("p", Role.PREFILL, addresses=())
    assert findings(closed, decode) == [("role_unpaired", "--kv-serve", "on", "p")]
    unlike = findings(replica("p", Role.PREFILL, layout="other"), decode)
    assert [each[0] for each in unlike] == ["role_unpaired", "kv_layouts"]
    out_of_sight = findings(decode, silent_schedulers={"there": "it is gone"})
    assert [each[0] for each in out_of_sight] == ["unreachable"]


def test_a_partner_of_another_identity_is_not_said_to_be_missing():
    other = {"model": replace(attached(0).spec.model, identity="other")}
    found = findings(replica("p", Role.PREFILL, spec=other), replica("d", Role.DECODE))
    assert sorted(found) == [("role_unpaired", "--kv-cache-dtype", None, name) for name in "dp"]
    found = findings(replica("p", Role.PREFILL, spec=other), replica("q", Role.PREFILL))
    assert sorted(found) == [("role_unpaired", "--role", "decode", name) for name in "pq"]


def test_a_peer_that_cannot_be_reached_is_no_slow_link():
    """Routers soon stop splitting, and try one pull in half a minute."""
    seen = KVSummary(pulls=1, failed_pulls=1, peer_error="It is gone.")
    decoder = replica("d", Role.DECODE, seen=seen)
    decoder = replace(decoder, load=replace(decoder.load, kv_rates=KVRates(peer=FAILED_RATE)))
    found = findings(replica("p", Role.PREFILL), decoder, outcomes=["slow_link"] * 20)
    assert found == [("kv_peers", "--kv-advertise-host", None, "d")]


def test_a_peers_words_cannot_command_the_terminal(monkeypatch, capsys):
    seen = KVSummary(pulls=3, failed_pulls=3, peer_error="\x1b[2J\n[red]")
    found = diagnose(snapshot_of(replica("a", seen=seen))).findings
    reply = json.dumps({"healthy": False, "findings": list(map(asdict, found))})
    monkeypatch.setattr(diagnostics, "fetch", lambda *_: reply)
    diagnostics.doctor()
    assert r"\x1b[2J\n[red]" in capsys.readouterr().out


def test_a_link_is_slow_once_it_keeps_half_of_the_long_prompts_from_being_split():
    pair = replica("p", Role.PREFILL), replica("d", Role.DECODE)
    half = ["slow_link", "split"] * 3
    assert findings(*pair, outcomes=half) == [("slow_link", "--role", "both", "p")]
    assert findings(*pair, outcomes=half, model="another") == []
    assert findings(*pair, outcomes=[*half, "split"]) == []
    assert findings(*pair, outcomes=["slow_link"] * 2) == []
