"""The doctor: from a snapshot of the fleet to what is wrong with it, worst first."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from octavo_core.protocol.step_stats import ReplicaRecord
from router.diagnostics.rules import LEAST_SECONDS, Finding, busy_seconds, examine, is_queueing
from router.diagnostics.snapshot import FleetSnapshot

# Replicas are uneven if the busiest has this many times the idlest's requests, and this many more.
UNEVEN_FACTOR = 2
UNEVEN_REQUESTS = 4
# Findings that are reason enough for a replica's queue.
_EXPLAIN_A_QUEUE = {"kv_pool", "sequence_cap", "token_budget", "prefixes_evicted", "uneven"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Diagnosis:
    healthy: bool
    seconds: float
    replicas: int
    busy_seconds: float  # of all replicas together; near 0, there was nothing to judge
    findings: list[Finding]


def diagnose(snapshot: FleetSnapshot) -> Diagnosis:
    pools: defaultdict[str, list[ReplicaRecord]] = defaultdict(list)
    for replica in snapshot.replicas:
        pools[replica.spec.model.name].append(replica)
    schedulers = {each.spec.id: record for record in snapshot.records for each in record.replicas}
    findings = [
        *_versions(snapshot),
        *_reach(snapshot),
        *_processes(snapshot),
        *_step_downs(snapshot),
    ]
    for pool in pools.values():
        found = _merge(
            [
                replace(finding, replicas=(replica.spec.id,))
                for replica in pool
                for finding in examine(replica, schedulers[replica.spec.id])
            ]
        )
        found += _uneven(pool, snapshot.routing_policy)
        findings += [*found, *_overload(pool, found)]
    if snapshot.refused and not any(f.code in {"overload", *_EXPLAIN_A_QUEUE} for f in findings):
        findings.append(_refusals(snapshot))
    return Diagnosis(
        healthy=not findings,
        seconds=snapshot.seconds,
        replicas=len(snapshot.replicas),
        busy_seconds=sum(busy_seconds(replica.summary) for replica in snapshot.replicas),
        findings=sorted(findings, key=lambda finding: -finding.weight),
    )


def _merge(findings: list[Finding]) -> list[Finding]:
    """One finding of each kind: the worst replica's, with the names of all that have it."""
    merged: dict[str, Finding] = {}
    for finding in sorted(findings, key=lambda finding: -finding.weight):
        worst = merged.setdefault(finding.code, finding)
        if worst is not finding:
            merged[finding.code] = replace(worst, replicas=worst.replicas + finding.replicas)
    return list(merged.values())


def _versions(snapshot: FleetSnapshot) -> Iterator[Finding]:
    if mismatches := snapshot.version_mismatches:
        yield Finding(
            code="protocol",
            title="A scheduler is of another release",
            evidence=f"At {', '.join(sorted(mismatches))}, {min(mismatches.values())}.",
            advice="Finish the upgrade. Until then this router sends that scheduler nothing.",
        )


def _reach(snapshot: FleetSnapshot) -> Iterator[Finding]:
    if snapshot.silent_schedulers or not snapshot.replicas:
        silent = ", ".join(snapshot.silent_schedulers)
        yield Finding(
            code="unreachable",
            title="A scheduler does not answer" if silent else "No replica is serving",
            evidence=f"No record came from {silent}."
            if silent
            else f"{len(snapshot.records)} schedulers are connected, and none has a worker.",
            advice="Read the logs of schedulers and workers, and check --scheduler-address.",
        )
    cut_off = ["this router"] * snapshot.redis_unreachable
    if count := sum(record.redis_unreachable for record in snapshot.records):
        cut_off.append(f"{count} of {len(snapshot.records)} schedulers")
    if cut_off:
        yield Finding(
            code="redis",
            title="Redis is unreachable",
            evidence=f"It does not answer {' and '.join(cut_off)}. No request fails for that, but "
            "prompts are routed without knowing where their prefixes are cached.",
            advice="Start Redis or correct its URL. The index then rebuilds itself.",
            flag="--redis-url",
            weight=0.3,
        )


def _processes(snapshot: FleetSnapshot) -> Iterator[Finding]:
    if silent := snapshot.silent_processes:
        yield Finding(
            code="router_process",
            title="A process of this router does not answer",
            evidence=f"Nothing came from process {', '.join(map(str, silent))}, so its traffic is "
            "missing from these figures.",
            advice="The supervisor restarts one that has ended or is frozen. Its log says which.",
            weight=0.8,
        )


def _step_downs(snapshot: FleetSnapshot) -> Iterator[Finding]:
    if specs := [each.spec for each in snapshot.replicas if each.spec.step_downs]:
        changes = {f"{part}: {used}" for spec in specs for part, used in spec.step_downs.items()}
        yield Finding(
            code="step_down",
            title="A worker has stepped down to slower kernels",
            evidence=f"In use are {'; '.join(sorted(changes))}.",
            advice="The start of the worker's log says why, and `octavo check` tries each kernel.",
            flag="--kernel-check",
            replicas=tuple(spec.id for spec in specs),
            weight=0.9,
        )


def _uneven(pool: list[ReplicaRecord], policy: str) -> Iterator[Finding]:
    def requests(replica: ReplicaRecord) -> float:
        return replica.summary.running_seconds + replica.summary.waiting_seconds

    busiest = max(pool, key=requests)
    span = busiest.summary.span_seconds
    if span < LEAST_SECONDS:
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


def _refusals(snapshot: FleetSnapshot) -> Finding:
    return Finding(
        code="refusals",
        title="Calls are refused although the replicas keep up",
        evidence=f"This router refused {snapshot.refused} calls, yet no queue lasted long.",
        advice="Let bursts wait: raise --max-open-requests, or the scheduler's "
        "--max-queued-requests and --max-queued-tokens.",
    )
