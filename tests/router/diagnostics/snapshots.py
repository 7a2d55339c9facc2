"""Made-up snapshots of a fleet, for the doctor to judge."""

from octavo_core.protocol.replica import Load
from octavo_core.protocol.step_stats import Departure, Record, ReplicaRecord, StepSummary
from router.diagnostics.snapshot import FleetSnapshot, ModelState
from tests.support.fake_engine import fake_spec

NOW, HOUR = 100_000, 3600
SERVED = ModelState("fake", expected=False, absent_since=None, unplaced=0)


def attached(age):
    spec = fake_spec()
    load = Load(replica_id=spec.id, running=0, waiting=0, prefill_tokens=0, free_blocks=1)
    return ReplicaRecord(
        spec=spec, load=load, cached_blocks=0, age_seconds=age, summary=StepSummary(), steps={}
    )


def lost(name, age, lifetime=9 * HOUR):
    return Departure(
        replica_id=name, model="fake", lost=True, reason="it died", lifetime=lifetime, age=age
    )


def snapshot_of(replica, departures=(), models=(SERVED,), history=()):
    record = Record(replicas=(replica,), cpu_share=0, departures=departures)
    return FleetSnapshot(
        now=NOW,
        seconds=60,
        schedulers={"here": record},
        silent_schedulers={},
        version_mismatches={},
        unreported=(),
        models=models,
        serving={},
        adapters=(),
        hidden_adapters=(),
        routing_policy="prefix",
        silent_processes=(),
        draining=False,
        open_requests=0,
        redis_fault="",
        keys_error="",
        ejections=(),
        failing_replicas=(),
        history=list(history),
    )
