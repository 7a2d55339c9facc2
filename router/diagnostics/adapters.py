"""Findings about LoRA adapters that some replicas do not serve, or that no request can name."""

from collections import defaultdict
from collections.abc import Iterator

from octavo_core.protocol.adapters import AdapterSpec
from router.diagnostics.finding import Finding, Severity, counted, listed
from router.diagnostics.snapshot import FleetSnapshot
from router.routing.pool import Replica

_ON_ITS_WAY = "it has yet to read it"


def check_adapters(snapshot: FleetSnapshot) -> Iterator[Finding]:
    by_base: defaultdict[str, list[AdapterSpec]] = defaultdict(list)
    for base, spec in snapshot.adapters:
        by_base[base].append(spec)
    for base, specs in by_base.items():
        replicas = snapshot.serving.get(base, [])
        yield from _missing(base, specs, replicas)
        yield from _differing(base, specs, replicas)
    if hidden := [each for each in snapshot.hidden_adapters if snapshot.serving.get(each.base)]:
        yield Finding(
            code="adapter_hidden",
            severity=Severity.WARNING,
            title=f"No request can name {counted(len(hidden), 'adapter')}",
            evidence="A model, an alias or another model's adapter has the name of "
            f"{listed([f'{each.name} of {each.base}' for each in hidden])}.",
            advice="Serve it under another name.",
            flag="--lora-modules",
            weight=0.6,
        )


def _missing(base: str, specs: list[AdapterSpec], replicas: list[Replica]) -> Iterator[Finding]:
    stories, lacking_any, severities = [], set[str](), set()
    for spec in specs:
        lacking = [each for each in replicas if not each.holds(spec.digest)]
        reasons = {each.id: why for each in lacking if (why := _why_missing(spec, each))}
        if not reasons:
            continue
        lacking_any |= reasons.keys()
        replica_id, why = min(reasons.items(), key=lambda item: item[1] == _ON_ITS_WAY)
        share = f"{len(replicas) - len(lacking)} of {counted(len(replicas), 'replica')}"
        stories.append(f"{spec.name} is on {share} (not {replica_id}: {why})")
        if why == _ON_ITS_WAY:
            severities.add(Severity.NOTICE)
        else:
            severities.add(Severity.OUTAGE if lacking == replicas else Severity.WARNING)
    if stories:
        yield Finding(
            code="adapter_missing",
            severity=min(severities, key=list(Severity).index),
            title=f"Replicas of {base} lack {counted(len(stories), 'adapter')}",
            evidence=f"Requests go only to replicas that have theirs. {listed(stories)}.",
            advice="Give every worker the same flags and the same files. One that could not read "
            "an adapter tries again; if its files have changed, load it again in place.",
            model=base,
            replicas=tuple(sorted(lacking_any)),
            weight=0.9,
        )


def _why_missing(spec: AdapterSpec, replica: Replica) -> str | None:
    """None if it has other files of --lora-modules, which is a finding of its own."""
    own = replica.adapter_specs.get(spec.name)
    if not replica.spec.max_loras:
        return "it has no --enable-lora"
    if not spec.version:
        return None if own and own.is_served else "it is not in its --lora-modules"
    if own and own.error and not spec.supersedes(own):
        return own.error.rstrip(".")
    return _ON_ITS_WAY


def _differing(base: str, specs: list[AdapterSpec], replicas: list[Replica]) -> Iterator[Finding]:
    stories, outvoted = [], set[str]()
    for spec in specs:
        owns = ((each.id, each.adapter_specs.get(spec.name)) for each in replicas)
        others = {
            replica_id: own.digest
            for replica_id, own in (owns if not spec.version else ())
            if own and own.is_served and own.digest != spec.digest
        }
        if others:
            outvoted |= others.keys()
            replica_id, digest = min(others.items())
            stories.append(
                f"{spec.name} is served as {spec.digest:.12}, but {replica_id} has {digest:.12}"
            )
    if stories:
        yield Finding(
            code="adapter_differs",
            severity=Severity.WARNING,
            title=f"Replicas of {base} have different files under one adapter's name",
            evidence=f"{listed(stories)}. Requests go only to those with the commonest files.",
            advice="Finish the update, or give every worker the same files and restart it.",
            flag="--lora-modules",
            model=base,
            replicas=tuple(sorted(outvoted)),
        )
