"""What the dashboard is sent at each poll."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from octavo_core.api.limits import MAX_IMAGE_BYTES
from octavo_core.api.pooling import SCORING
from octavo_core.protocol.replica import Load, ReplicaSpec
from octavo_core.protocol.step_stats import ReplicaRecord
from router.diagnostics.calls import CANCELLED
from router.diagnostics.doctor import diagnose
from router.diagnostics.snapshot import FleetSnapshot
from router.diagnostics.timeline import steps_of

_STEP_FIELDS = "decodes", "prefill_tokens", "device_seconds"


def page_state(snapshot: FleetSnapshot) -> dict[str, Any]:
    ejected = {each.replica_id for each in snapshot.ejections}
    names = {each.spec.digest: each.name for each in snapshot.adapters}
    replicas = [
        _row(each.spec, each.load, names)
        | {
            "state": "ejected" if each.spec.id in ejected else "draining" * each.load.draining,
            "cached_blocks": each.cached_blocks,
            "tiers": _tiers(each),
            "steps": [[step[field] for field in _STEP_FIELDS] for step in steps_of(each)],
        }
        for each in snapshot.replicas
    ]
    blank = {"state": "no figures", "cached_blocks": 0, "tiers": [], "steps": []}
    replicas += [_row(each.spec, each.load, names) | blank for each in snapshot.unreported]
    sources = sum((Counter(each.kv.tokens) for each in snapshot.replicas), Counter[str]())
    history = [
        asdict(each) | {"failed": sum(each.failures.values()) - each.failures.get(CANCELLED, 0)}
        for each in snapshot.history
    ]
    return {
        "now": snapshot.now,
        "history": history,
        "diagnosis": diagnose(snapshot),
        "models": [model.name for model in snapshot.models],
        "adapters": [each.name for each in snapshot.adapters],
        "image_models": _image_models(snapshot),
        "most_image_bytes": MAX_IMAGE_BYTES,
        "generating": _generating(snapshot),
        "replicas": replicas,
        "sources": dict(sources),
    }


def _image_models(snapshot: FleetSnapshot) -> list[str]:
    serving = snapshot.serving.items()
    bases = [name for name, replicas in serving if any(each.spec.encoder for each in replicas)]
    return bases + [each.name for each in snapshot.adapters if each.base in bases]


def _generating(snapshot: FleetSnapshot) -> list[str]:
    """The models and adapters that a prompt can go to."""
    bases = [model.name for model in snapshot.models if model.task not in SCORING]
    return bases + [each.name for each in snapshot.adapters if each.base in bases]


def _tiers(replica: ReplicaRecord) -> list[dict[str, Any]]:
    if not (kv := replica.spec.kv):
        return []
    usage, ranks = replica.kv.usage, replica.spec.attention_ranks
    return [
        {"name": name, "used": used / (room * ranks), "bytes": room * ranks * kv.block_bytes}
        for name, used, room in (
            ("host", usage.host_blocks, kv.host_blocks),
            ("disk", usage.disk_blocks, kv.disk_blocks),
        )
        if room
    ]


def _row(spec: ReplicaSpec, load: Load, adapter_names: Mapping[str, str]) -> dict[str, Any]:
    in_slots = [adapter_names.get(digest, f"{digest:.8}") for digest in load.adapters_in_slots]
    return asdict(load) | {
        "model": spec.model.name,
        "role": spec.role,
        "adapters_in_slots": in_slots,
        "slots": spec.max_loras,
        "blocks": spec.num_blocks,
    }
