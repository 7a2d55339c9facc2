"""Gathers the step statistics of all schedulers, with what only this router knows."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from octavo_core.protocol.pooling import Task
from octavo_core.protocol.step_stats import Departure, Record, ReplicaRecord
from router.diagnostics.processes import joint_history, read_states
from router.dispatch import Dispatcher
from router.metrics import Second
from router.routing.adapter_catalog import KnownAdapter
from router.routing.fleet import LongPrompt
from router.routing.pool import Ejection, Replica

RECORD_SECONDS = 10.0


class ModelState(NamedTuple):
    name: str
    expected: bool
    absent_since: float | None  # None while a replica takes requests
    unplaced: int  # calls that wait for a replica, or lately waited in vain
    task: Task | None = None  # unknown until it has been served


@dataclass(frozen=True, kw_only=True)
class FleetSnapshot:
    now: float
    seconds: float  # how far back it looks
    schedulers: Mapping[str, Record]  # by address
    silent_schedulers: Mapping[str, str]  # by address: why it gave no record
    version_mismatches: Mapping[str, str]  # by address: why a scheduler cannot be used
    unreported: tuple[Replica, ...]  # still routed to, but in no record
    models: tuple[ModelState, ...]
    serving: Mapping[str, list[Replica]]  # those that take requests, by model name
    adapters: tuple[KnownAdapter, ...]
    hidden_adapters: tuple[KnownAdapter, ...]
    routing_policy: str
    # Of all the processes of this router.
    silent_processes: tuple[int, ...]
    draining: bool
    open_requests: int
    redis_fault: str
    keys_error: str
    ejections: tuple[Ejection, ...]
    failing_replicas: tuple[str, ...]  # those that have failed a call in `seconds`
    history: list[Second]  # of its traffic, however far back it goes
    long_prompts: tuple[LongPrompt, ...] = ()  # the latest of those in `seconds`

    @property
    def records(self) -> list[Record]:
        return list(self.schedulers.values())

    @cached_property
    def replicas(self) -> list[ReplicaRecord]:
        # By id, since one scheduler may have been reached at two addresses.
        found = {each.spec.id: each for record in self.records for each in record.replicas}
        return [found[replica_id] for replica_id in sorted(found)]

    @cached_property
    def departures(self) -> list[Departure]:
        """Oldest first."""
        found = {each.replica_id: each for record in self.records for each in record.departures}
        return sorted(found.values(), key=lambda each: -each.age)


async def take_snapshot(
    dispatcher: Dispatcher, seconds: float, steps: int = 0, patience: float = RECORD_SECONDS
) -> FleetSnapshot:
    """`patience` is how long to wait for a scheduler's record."""
    fleet = dispatcher.routing.fleet
    records, states = await asyncio.gather(
        fleet.read_records(seconds, steps, patience), read_states(dispatcher)
    )
    now, answers = time.time(), list(filter(None, states.values()))
    late = {at: "it sent no figures in time" for at, record in records.items() if not record}
    unplaced = sum((Counter(state.unplaced) for state in answers), Counter[str]())
    ejections = {each.replica_id: each for state in answers for each in state.ejections}
    failed_at = [pair for state in answers for pair in state.failed_at.items()]
    long_prompts = (each for state in answers for each in state.long_prompts)
    return FleetSnapshot(
        now=now,
        seconds=seconds,
        schedulers={address: record for address, record in records.items() if record},
        silent_schedulers=late | fleet.unreachable,
        version_mismatches=dict(fleet.version_mismatches),
        unreported=tuple(each for each in fleet.replicas() if each.scheduler in late),
        models=tuple(
            ModelState(name, model.expected, model.absent_since, unplaced[name], model.task)
            for name, model in sorted(fleet.catalog.models.items())
        ),
        serving={name: fleet.replicas_of(name) for name in fleet.catalog.models},
        adapters=tuple(fleet.adapters.served.values()),
        hidden_adapters=tuple(fleet.adapters.hidden),
        routing_policy=dispatcher.routing.settings.routing_policy,
        silent_processes=tuple(number for number, state in states.items() if not state),
        draining=any(state.draining for state in answers),
        open_requests=sum(state.open_requests for state in answers),
        redis_fault=max(state.redis_fault for state in answers),
        keys_error=max(state.keys_error for state in answers),
        ejections=tuple(ejections.values()),
        failing_replicas=tuple(sorted({name for name, at in failed_at if now - at < seconds})),
        history=joint_history(answers),
        long_prompts=tuple(each for each in long_prompts if now - each.time < seconds),
    )
