"""Gathers the step statistics of all schedulers, with what only this router knows."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass

from octavo_core.protocol.step_stats import Record, ReplicaRecord
from router.diagnostics.processes import joint_history, read_states
from router.dispatch import Dispatcher
from router.metrics import Second


@dataclass(frozen=True, slots=True, kw_only=True)
class FleetSnapshot:
    seconds: float  # how far back it looks
    records: tuple[Record, ...]
    silent_schedulers: tuple[str, ...]  # addresses that gave no record
    silent_processes: tuple[int, ...]  # of this router, by number
    version_mismatches: Mapping[str, str]  # by address: why a scheduler cannot be used
    routing_policy: str
    redis_unreachable: bool  # from this router
    refused: int  # calls that this router turned away as overload
    history: list[Second]  # of this router's traffic, however far back it goes

    @property
    def replicas(self) -> list[ReplicaRecord]:
        # By id, since one scheduler may have been reached at two addresses.
        found = {each.spec.id: each for record in self.records for each in record.replicas}
        return [found[replica_id] for replica_id in sorted(found)]


async def take_snapshot(dispatcher: Dispatcher, seconds: float, steps: int = 0) -> FleetSnapshot:
    routing = dispatcher.routing
    records, states = await asyncio.gather(
        routing.fleet.read_records(seconds, steps), read_states(dispatcher)
    )
    answers = list(filter(None, states.values()))
    history = joint_history(answers)
    since = time.time() - seconds
    return FleetSnapshot(
        seconds=seconds,
        records=tuple(filter(None, records.values())),
        silent_schedulers=tuple(address for address, record in records.items() if not record),
        silent_processes=tuple(number for number, state in states.items() if not state),
        version_mismatches=dict(routing.fleet.version_mismatches),
        routing_policy=routing.settings.routing_policy,
        redis_unreachable=any(state.redis_unreachable for state in answers),
        refused=sum(each.refused for each in history if each.time + 1 > since),
        history=history,
    )
