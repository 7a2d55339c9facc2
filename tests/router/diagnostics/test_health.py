"""Findings that turn on hours, or on an order of events, from snapshots that are made up."""

from dataclasses import replace

import pytest

from octavo_core.protocol.step_stats import StepSummary
from router.diagnostics.doctor import diagnose
from router.diagnostics.snapshot import ModelState
from router.metrics import Second
from tests.router.diagnostics.snapshots import HOUR, NOW, SERVED, attached, lost, snapshot_of
from tests.support.fake_engine import fake_spec


def findings(replica_age=9 * HOUR, departures=(), models=(SERVED,), history=()):
    snapshot = snapshot_of(attached(replica_age), departures, models, history)
    return [(each.code, each.severity, *each.replicas) for each in diagnose(snapshot).findings]


@pytest.mark.parametrize(
    ("replica_age", "departures", "expected"),
    [
        (HOUR, [lost("a", 600)], [("replica_lost", "warning", "a")]),
        (9 * HOUR, [lost("a", HOUR + 1)], []),
        (500, [lost("a", 600)], []),
        (5, [lost("a", 30)], [("replica_lost", "notice", "a")]),
        (100, [lost("a", 600), lost("b", 300)], [("replica_lost", "warning", "a")]),
        (100, [lost("a", 600), lost("a-again", 300, lifetime=200)], []),
    ],
)
def test_a_loss_is_reported_until_a_replica_has_come_for_it(replica_age, departures, expected):
    assert findings(replica_age, tuple(departures)) == expected


@pytest.mark.parametrize(
    ("expected", "absent", "unplaced", "severity"),
    [
        (False, 600, 0, "outage"),
        (False, 2 * HOUR, 0, "notice"),
        (False, 2 * HOUR, 1, "outage"),
        (True, 600, 0, "notice"),
        (True, 600, 1, "outage"),
    ],
)
def test_a_model_that_may_be_off_on_purpose_is_an_outage_once_called(
    expected, absent, unplaced, severity
):
    other = ModelState("other", expected, NOW - absent, unplaced)
    assert findings(models=(SERVED, other)) == [("model_lost", severity)]


@pytest.mark.parametrize("expected", [False, True])
@pytest.mark.parametrize(("died", "severity"), [(True, "outage"), (False, "notice")])
def test_a_model_that_nobody_calls_is_judged_by_how_its_last_replica_went(expected, died, severity):
    departures = [replace(lost("a", 900), model="other")]
    departures += [replace(lost("b", 600), model="other", lost=died)]
    models = SERVED, ModelState("other", expected, NOW - 600, 0)
    assert ("model_lost", severity, "b") in findings(departures=tuple(departures), models=models)


@pytest.mark.parametrize(
    ("ago", "finished", "failures", "expected"),
    [
        (1, 10, {"Unavailable": 1}, [("failures", "outage")]),
        (1, 100, {"RequestFailed": 1}, [("failures", "warning")]),
        (70, 0, {"RequestFailed": 9}, []),
        (1, 0, {"Cancelled": 99, "Unauthenticated": 4}, []),
        (1, 9, {"InvalidRequest": 9}, []),
        (1, 9, {"InvalidRequest": 9, "TooLarge": 1}, [("rejected", "warning")]),
    ],
)
def test_calls_are_judged_by_whose_fault_they_are(ago, finished, failures, expected):
    assert findings(history=[Second(NOW - ago, finished=finished, failures=failures)]) == expected


def test_waits_for_an_adapter_slot_are_named_and_are_not_taken_for_overload():
    summary = StepSummary(device_seconds=10, adapter_seconds=7, cap_seconds=2, running_seconds=20)
    replica = replace(attached(HOUR), spec=fake_spec(max_loras=4), summary=summary)
    [finding] = diagnose(snapshot_of(replica)).findings
    assert (finding.code, finding.flag, finding.value) == ("adapter_slots", "--max-loras", 8)
