"""What is lost, broken or leaving. These findings come before any advice on tuning."""

from collections import defaultdict
from collections.abc import Iterator

from octavo_core.protocol.step_stats import Departure, ReplicaRecord
from router.diagnostics.finding import Finding, Severity, counted, duration, listed
from router.diagnostics.snapshot import FleetSnapshot

# A lost replica that nothing has replaced is reported for this long, whatever the window.
MISSING_SECONDS = 3600.0
# A model that has had no replica and no call for this long may have been retired.
RETIRED_SECONDS = 3600.0
# A step is overdue after this long, and this many times the replica's usual step.
OVERDUE_SECONDS = 10.0
OVERDUE_FACTOR = 10


def check_health(snapshot: FleetSnapshot) -> Iterator[Finding]:
    for check in (
        _router,
        _schedulers,
        _lost_models,
        _lost_replicas,
        _ejections,
        _overdue_steps,
        _drains,
        _redis,
        _spread,
        _step_downs,
    ):
        yield from check(snapshot)


def _router(snapshot: FleetSnapshot) -> Iterator[Finding]:
    if snapshot.draining:
        yield Finding(
            code="router_draining",
            severity=Severity.OUTAGE,
            title="This router is shutting down",
            evidence=f"It takes no new call, and has {counted(snapshot.open_requests, 'request')} "
            "left to finish.",
            advice="Send calls to another router. This one exits when those are done.",
            flag="--drain-timeout",
            weight=2.0,  # the failures beside it follow from it
        )
    if silent := snapshot.silent_processes:
        yield Finding(
            code="router_process",
            severity=Severity.WARNING,
            title="A process of this router does not answer",
            evidence=f"Nothing came from process {', '.join(map(str, silent))}, so its traffic is "
            "missing from these figures.",
            advice="The supervisor restarts one that has ended or is frozen. Its log says which.",
            weight=0.8,
        )
    if snapshot.keys_error:
        yield Finding(
            code="keys_file",
            severity=Severity.WARNING,
            title="The keys file failed to reload",
            evidence=f"{snapshot.keys_error} The last good keys stay in force.",
            advice="Mend the file. Until then no key can be added or revoked, and no router can "
            "start.",
            flag="--api-keys-file",
            weight=0.7,
        )


def _schedulers(snapshot: FleetSnapshot) -> Iterator[Finding]:
    severity = Severity.WARNING if snapshot.records else Severity.OUTAGE
    if mismatches := snapshot.version_mismatches:
        yield Finding(
            code="protocol",
            severity=severity,
            title="A scheduler is of another release",
            evidence=f"At {', '.join(sorted(mismatches))}, {min(mismatches.values())}.",
            advice="Finish the upgrade. Until then this router sends that scheduler nothing.",
            weight=1.5,
        )
    if silent := snapshot.silent_schedulers:
        reasons = listed([f"{address}: {reason}" for address, reason in sorted(silent.items())])
        yield Finding(
            code="unreachable",
            severity=severity,
            title="A scheduler does not answer",
            evidence=f"The figures leave out the replicas at {reasons}.",
            advice="Read its log, and check its address. Its workers move to another scheduler, "
            "if they know of one.",
            flag="--scheduler-address",
            replicas=tuple(each.id for each in snapshot.unreported),
            weight=1.5,
        )
    elif not snapshot.records and not mismatches:
        yield Finding(
            code="unreachable",
            severity=Severity.OUTAGE,
            title="No scheduler is connected",
            evidence="None has answered yet, or its name has no address.",
            advice="Start a scheduler, or correct its address.",
            flag="--scheduler-address",
            weight=1.5,
        )
    elif snapshot.records and not snapshot.models:
        yield Finding(
            code="starting",
            severity=Severity.NOTICE,
            title="No replica has attached yet",
            evidence=f"This router is connected to {counted(len(snapshot.records), 'scheduler')}.",
            advice="A worker attaches once it has loaded its model, which can take minutes.",
        )


def _lost_models(snapshot: FleetSnapshot) -> Iterator[Finding]:
    in_use = any(model.absent_since is None or model.expected for model in snapshot.models)
    for model in snapshot.models:
        if model.absent_since is None:
            continue
        absent = snapshot.now - model.absent_since
        gone = [each for each in snapshot.departures if each.model == model.name]
        ejected = [each.replica_id for each in snapshot.ejections if each.model == model.name]
        evidence = f"It has had none for {duration(absent)}. Its calls wait, and then get 503."
        if gone and not ejected:
            evidence += f" The last to go was {gone[-1].replica_id}: {gone[-1].reason}."
        if model.unplaced:
            evidence += f" {counted(model.unplaced, 'call')} lately waited for one."
        # It may have been retired, or scaled to zero until it is called.
        on_purpose = not gone[-1].lost if gone else model.expected
        unused = on_purpose or absent > RETIRED_SECONDS
        meant = in_use and unused and not model.unplaced and not ejected
        yield Finding(
            code="model_lost",
            severity=Severity.NOTICE if meant else Severity.OUTAGE,
            title=f"No replica is serving {model.name}",
            evidence=evidence,
            advice="Start a worker for it, or read the log of the last one."
            + " If it is retired, a restart of the router forgets it." * (not model.expected),
            model=model.name,
            replicas=tuple(ejected or [each.replica_id for each in gone[-1:]]),
            weight=1.2,
        )


def _lost_replicas(snapshot: FleetSnapshot) -> Iterator[Finding]:
    losses: defaultdict[str, list[Departure]] = defaultdict(list)
    for departure in snapshot.departures:
        if departure.lost:
            losses[departure.model].append(departure)
    for model, lost in losses.items():
        attached = [each for each in snapshot.replicas if each.spec.model.name == model]
        missing = [each for each in _unreplaced(lost, attached) if each.age < MISSING_SECONDS]
        shown = [each for each in lost[::-1] if each in missing or each.age < snapshot.seconds]
        if not shown:
            continue
        stories = [f"{e.replica_id}, {duration(e.age)} ago: {e.reason}" for e in shown]
        state = f"Not replaced: {len(missing)}" if missing else "Each has been replaced"
        yield Finding(
            code="replica_lost",
            severity=Severity.WARNING if missing else Severity.NOTICE,
            title=f"{model} has lost {counted(len(shown), 'replica')}",
            evidence=f"{listed(stories)}. {state}. Attached now: {len(attached)}.",
            advice="Read the worker's log and its exit status. Its requests went on elsewhere, if "
            "there was another replica.",
            model=model,
            replicas=tuple(each.replica_id for each in shown),
        )


def _unreplaced(lost: list[Departure], attached: list[ReplicaRecord]) -> list[Departure]:
    """One that comes back has a new id, so a loss is paired with any replica that came after it.

    A replacement that was itself lost has replaced the loss before it.
    """
    arrivals = sorted([e.age_seconds for e in attached] + [e.age + e.lifetime for e in lost])
    missing = []
    for departure in sorted(lost, key=lambda each: each.age):
        if arrivals and arrivals[0] <= departure.age:
            del arrivals[0]
        else:
            missing.append(departure)
    return missing


def _ejections(snapshot: FleetSnapshot) -> Iterator[Finding]:
    for model in sorted({each.model for each in snapshot.ejections}):
        ejected = [each for each in snapshot.ejections if each.model == model]
        stories = [
            f"{each.replica_id}, {duration(snapshot.now - each.since)} ago: {each.error}"
            for each in ejected
        ]
        yield Finding(
            code="replica_ejected",
            severity=Severity.WARNING,
            title=f"{model} has {counted(len(ejected), 'replica')} taken out for failing requests",
            evidence=f"{listed(stories)}.",
            advice="Read the worker's log, and check its weights and its device. It takes "
            "requests again once it passes a probe.",
            model=model,
            replicas=tuple(each.replica_id for each in ejected),
            weight=1.1,
        )


def _overdue_steps(snapshot: FleetSnapshot) -> Iterator[Finding]:
    def is_overdue(replica: ReplicaRecord) -> bool:
        usual = max(replica.summary.decode_step_seconds, replica.summary.held_step_seconds)
        return replica.unanswered_seconds >= max(OVERDUE_SECONDS, OVERDUE_FACTOR * usual)

    if stuck := list(filter(is_overdue, snapshot.replicas)):
        stories = [
            f"{each.spec.id} has finished none for {duration(each.unanswered_seconds)}, with "
            f"{each.load.running} running and {each.load.waiting} waiting"
            for each in stuck
        ]
        yield Finding(
            code="step_overdue",
            severity=Severity.WARNING,
            title="A step is overdue",
            evidence=f"{listed(stories)}.",
            advice="The worker may be hung, or its steps too large for its device. The scheduler "
            "drops it in the end, and its requests go on elsewhere.",
            flag="--step-timeout",
            replicas=tuple(each.spec.id for each in stuck),
        )


def _drains(snapshot: FleetSnapshot) -> Iterator[Finding]:
    if leaving := [each for each in snapshot.replicas if each.load.draining]:
        running = sum(each.load.running for each in leaving)
        yield Finding(
            code="draining",
            severity=Severity.NOTICE,
            title=f"Draining {counted(len(leaving), 'replica')}",
            evidence=f"No new request goes there. Left to finish: {counted(running, 'request')}.",
            advice="This is normal in an upgrade, a scale-down or a move between schedulers.",
            replicas=tuple(each.spec.id for each in leaving),
            weight=2.0,
        )


def _redis(snapshot: FleetSnapshot) -> Iterator[Finding]:
    faults = [record.redis_fault for record in snapshot.records if record.redis_fault]
    cut_off = ["this router"] * bool(snapshot.redis_fault)
    if faults:
        cut_off.append(counted(len(faults), "scheduler"))
    if cut_off:
        fault = (snapshot.redis_fault or faults[0]).rstrip(".")
        yield Finding(
            code="redis",
            severity=Severity.WARNING,
            title="Redis cannot be used",
            evidence=f"It fails {' and '.join(cut_off)} ({fault}). No request fails for that, but "
            "prompts are routed without knowing where their prefixes are cached.",
            advice="Start or mend Redis, or correct its URL. The index then rebuilds itself.",
            flag="--redis-url",
            weight=0.3,
        )


def _spread(snapshot: FleetSnapshot) -> Iterator[Finding]:
    staying = {
        address: tuple(each.spec.id for each in record.replicas if not each.load.draining)
        for address, record in snapshot.schedulers.items()
        if not record.draining
    }
    ordered = sorted(staying, key=lambda address: len(staying[address]))
    if ordered and len(staying[most := ordered[-1]]) - len(staying[least := ordered[0]]) >= 2:
        yield Finding(
            code="spread",
            severity=Severity.NOTICE,
            title="Replicas are unevenly spread over schedulers",
            evidence=f"{most} has {len(staying[most])} and {least} has {len(staying[least])}.",
            advice="Workers even this out by themselves, one at a time. If it lasts, check that "
            "every worker and router has every scheduler's address.",
            flag="--rebalance-interval",
            replicas=staying[most],
            weight=0.5,
        )


def _step_downs(snapshot: FleetSnapshot) -> Iterator[Finding]:
    if specs := [each.spec for each in snapshot.replicas if each.spec.step_downs]:
        changes = {f"{part}: {used}" for spec in specs for part, used in spec.step_downs.items()}
        yield Finding(
            code="step_down",
            severity=Severity.WARNING,
            title="A worker has stepped down to slower kernels",
            evidence=f"In use are {'; '.join(sorted(changes))}.",
            advice="The start of the worker's log says why, and `octavo check` tries each kernel.",
            flag="--kernel-check",
            replicas=tuple(spec.id for spec in specs),
            weight=0.2,
        )
