"""A snapshot's steps in the Trace Event format, which Perfetto and chrome://tracing open."""

from collections.abc import Iterator
from typing import Any

from octavo_core.protocol.step_stats import BlockedReason, ReplicaRecord
from router.diagnostics.snapshot import FleetSnapshot

Event = dict[str, Any]

_COUNTERS = {"requests": ("running", "waiting"), "KV blocks": ("held_blocks", "waiting_blocks")}
_DEVICE, _QUEUE = 1, 2  # the two tracks of a replica


def timeline(snapshot: FleetSnapshot) -> dict[str, Any]:
    events = [
        {"pid": number, **event}
        for number, replica in enumerate(snapshot.replicas, 1)
        for event in _replica_events(replica)
    ]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def steps_of(replica: ReplicaRecord) -> Iterator[dict[str, float]]:
    for values in zip(*(column.tolist() for column in replica.steps.values()), strict=True):
        yield dict(zip(replica.steps, values, strict=True))


def _replica_events(replica: ReplicaRecord) -> Iterator[Event]:
    title = f"{replica.spec.id} ({replica.spec.model.name})"
    yield {"ph": "M", "name": "process_name", "args": {"name": title}}
    for track, name in ((_DEVICE, "device"), (_QUEUE, "next request held by")):
        yield {"ph": "M", "tid": track, "name": "thread_name", "args": {"name": name}}
    previous_end = 0
    for step in steps_of(replica):
        # A step is known by when its result arrived. Results that arrive in a bunch would overlap,
        # which one track cannot show, so each starts no earlier than the last one ended.
        length = max(1, round(step["device_seconds"] * 1e6))
        start = max(previous_end, round(step["ended"] * 1e6) - length)
        waited = min(round(step["starved_seconds"] * 1e6), start - previous_end)
        previous_end = start + length
        if waited > 0:
            yield _span(_DEVICE, "waiting for a plan", start - waited, waited)
        hold = BlockedReason(int(step["held_by"]))
        details = step | {"held_by": hold.name.lower()}
        yield _span(_DEVICE, _kind(step), start, length) | {"args": details}
        if hold is not BlockedReason.NOTHING:
            yield _span(_QUEUE, hold.name.lower().replace("_", " "), start, length)
        for name, fields in _COUNTERS.items():
            yield {"ph": "C", "name": name, "ts": start, "args": {f: step[f] for f in fields}}


def _kind(step: dict[str, float]) -> str:
    if not step["prefill_tokens"]:
        return "decode"
    return "prefill and decode" if step["decodes"] else "prefill"


def _span(track: int, name: str, start: int, length: int) -> Event:
    return {"ph": "X", "tid": track, "name": name, "ts": start, "dur": length}
