"""The doctor: from a snapshot of the fleet to what is wrong with it, worst first."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from octavo_core.protocol.kv_transfer import Role
from octavo_core.protocol.step_stats import ReplicaRecord
from router.diagnostics.adapters import check_adapters
from router.diagnostics.calls import check_calls
from router.diagnostics.finding import Finding, Severity
from router.diagnostics.health import check_health
from router.diagnostics.kv_transfer import check_kv_transfer
from router.diagnostics.rules import MIN_SECONDS, busy_seconds, examine, held_seconds, is_queueing
from router.diagnostics.snapshot import FleetSnapshot

# Replicas are uneven if the busiest has this many times the idlest's requests, and this many more.
UNEVEN_FACTOR = 2
UNEVEN_REQUESTS = 4
# Findings that are reason enough for a replica's queue.
_EXPLAIN_A_QUEUE = {
    "kv_pool",
    "sequence_cap",
    "token_budget",
    "adapter_slots",
    "prefixes_evicted",
    "uneven",
}
_STATUS_BY_CODE = {"router_draining": "Draining", "draining": "Draining", "starting": "Starting"}
_STATUS = {
    Severity.OUTAGE: "Outage",
    Severity.WARNING: "Degraded",
    Severity.NOTICE: "Notice",
    Severity.TUNING: "Could be faster",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Diagnosis:
    healthy: bool  # there is no finding
    status: str  # a word or two, after the first finding
    summary: str  # what the replicas did, if there is no finding
    seconds: float
    replicas: int
    busy_seconds: float  # of all replicas together; near 0, there was nothing to judge
    findings: list[Finding]


def diagnose(snapshot: FleetSnapshot) -> Diagnosis:
    tuning = list(_tuning(snapshot))
    queueing = any(each.code in {"overload", *_EXPLAIN_A_QUEUE} for each in tuning)
    findings = [
        *check_health(snapshot),
        *check_adapters(snapshot),
        *check_kv_transfer(snapshot),
        *check_calls(snapshot, queueing=queueing),
        *tuning,
    ]
    findings.sort(key=lambda finding: (list(Severity).index(finding.severity), -finding.weight))
    return Diagnosis(
        healthy=not findings,
        status=_status(findings[0]) if findings else "Healthy",
        summary="" if findings else _all_clear(snapshot),
        seconds=snapshot.seconds,
        replicas=len(snapshot.replicas),
        busy_seconds=sum(busy_seconds(replica.summary) for replica in snapshot.replicas),
        findings=findings,
    )


def _status(worst: Finding) -> str:
    return _STATUS_BY_CODE.get(worst.code) or _STATUS[worst.severity]


def _all_clear(snapshot: FleetSnapshot) -> str:
    window, replicas = f"the last {snapshot.seconds:g} s", snapshot.replicas
    busy = sum(busy_seconds(each.summary) for each in replicas)
    held = sum(held_seconds(each.summary) for each in replicas)
    running = sum(each.load.running for each in replicas)
    waiting = sum(each.load.waiting for each in replicas)
    now = f"{running} running and {waiting} waiting now"
    if not busy:
        if running or waiting:
            return f"It is too soon to judge: no step has ended in {window}, with {now}."
        return f"It has been idle for {window}. Ask under load."
    if held or waiting:
        return (
            f"Requests waited during {held:.2f} s of the {busy:.2f} s of steps in {window}, which "
            f"is too little to name a cause. There are {now}."
        )
    return f"Nothing held requests back in {window}."


def _tuning(snapshot: FleetSnapshot) -> Iterator[Finding]:
    schedulers = {each.spec.id: record for record in snapshot.records for each in record.replicas}
    ejected = {each.replica_id for each in snapshot.ejections}
    pools: defaultdict[str, list[ReplicaRecord]] = defaultdict(list)
    for replica in snapshot.replicas:
        # One that is sent no requests would make the others look unevenly loaded.
        if not replica.load.draining and replica.spec.id not in ejected:
            pools[replica.spec.model.name].append(replica)
    for model, pool in pools.items():
        found = _merge(
            [
                replace(finding, replicas=(replica.spec.id,))
                for replica in pool
                for finding in examine(replica, schedulers[replica.spec.id])
            ]
        )
        # A prefill replica is meant to hold far fewer requests than one that runs streams.
        decoders = [each for each in pool if each.spec.role is not Role.PREFILL]
        found += _uneven(decoders or pool, snapshot.routing_policy)
        yield from (replace(each, model=model) for each in (*found, *_overload(pool, found)))


def _merge(findings: list[Finding]) -> list[Finding]:
    """One finding of each kind: the worst replica's, with the names of all that have it."""
    merged: dict[str, Finding] = {}
    for finding in sorted(findings, key=lambda finding: -finding.weight):
        worst = merged.setdefault(finding.code, finding)
        if worst is not finding:
            merged[finding.code] = replace(worst, replicas=worst.replicas + finding.replicas)
    return list(merged.values())


def _uneven(pool: list[ReplicaRecord], policy: str) -> Iterator[Finding]:
    def requests(replica: ReplicaRecord) -> float:
        return replica.summary.running_seconds + replica.summary.waiting_seconds

    busiest = max(pool, key=requests)
    span = busiest.summary.span_seconds
    if span < MIN_SECONDS:
        return
    # One that has only just joined has had no chance to take its share.
    idlest = min((r for r in pool if r.age_seconds >= span), key=requests, default=busiest)
    most, least = requests(busiest) / span, requests(idlest) / span
    if most >= max(UNEVEN_FACTOR * least, least + UNEVEN_REQUESTS):
        by_load = policy == "least-loaded"
        yield Finding(
            code="uneven",
            title="Replicas are unevenly loaded",
            evidence=f"{busiest.spec.id} had {most:.1f} requests on average and {idlest.spec.id} "
            f"had {least:.1f}, under the {policy} policy.",
            advice="Check that the replicas have like devices and limits."
            if by_load
            else "Route by load alone. Fewer prompts will find their prefix cached.",
            flag=None if by_load else "--routing-policy",
            value=None if by_load else "least-loaded",
            replicas=(busiest.spec.id,),
            weight=1 - least / most,
        )


def _overload(pool: list[ReplicaRecord], found: list[Finding]) -> Iterator[Finding]:
    full = [each for each in pool if is_queueing(each.summary)]
    # Replicas share their load, so a limit that holds one back may be why the others are full.
    if not full or any(each.code in _EXPLAIN_A_QUEUE for each in found):
        return
    busy = sum(busy_seconds(each.summary) for each in full)
    running = sum(each.summary.running_seconds for each in full) / busy
    waiting = sum(each.summary.waiting_seconds for each in full) / busy
    yield Finding(
        code="overload",
        title="There is more work than the devices can do",
        evidence=f"A replica had {running:.1f} requests running and {waiting:.1f} waiting on "
        "average. Its steps are already so large that larger ones would gain little.",
        advice="Add replicas, or send less.",
        flag="--data-parallel-size",
        value=max(len(pool) + 1, math.ceil(len(pool) * min(4, 1 + waiting / running))),
        replicas=tuple(each.spec.id for each in full),
        weight=waiting / (running + waiting),
    )
