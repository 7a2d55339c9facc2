"""Gathers the flight records of all schedulers, with what only this router knows."""

import asyncio
import time
from dataclasses import dataclass

import grpc

from octavo_core.pb import internal_pb2 as pb
from octavo_core.pb.internal_pb2_grpc import SchedulerStub
from octavo_core.protocol import codec
from octavo_core.protocol.step_stats import Record, ReplicaRecord
from octavo_core.runtime import rpc
from octavo_core.settings.service import ServiceSettings
from router.dispatch import Dispatcher

READ_SECONDS = 10.0


@dataclass(frozen=True, slots=True, kw_only=True)
class FleetSnapshot:
    seconds: float  # how far back it looks
    records: tuple[Record, ...]
    silent_schedulers: tuple[str, ...]  # addresses that gave no record
    routing_policy: str
    redis_unreachable: bool  # from this router
    refused: int  # calls that this router turned away as overload

    @property
    def replicas(self) -> list[ReplicaRecord]:
        # By id, since one scheduler may have been reached at two addresses.
        found = {each.spec.id: each for record in self.records for each in record.replicas}
        return [found[replica_id] for replica_id in sorted(found)]


async def take_survey(
    dispatcher: Dispatcher, service: ServiceSettings, seconds: float, steps: int = 0
) -> FleetSnapshot:
    routing, query = dispatcher.routing, pb.RecordQuery(seconds=seconds, steps=steps)
    addresses = [address for address, link in routing.fleet.links.items() if link.greeted]
    records = await asyncio.gather(*(_read(address, service, query) for address in addresses))
    since = time.time() - seconds
    return FleetSnapshot(
        seconds=seconds,
        records=tuple(filter(None, records)),
        silent_schedulers=tuple(at for at, got in zip(addresses, records, strict=True) if not got),
        routing_policy=routing.settings.routing_policy,
        redis_unreachable=routing.lookup is not None and not routing.lookup.reachable,
        refused=sum(each.refused for each in dispatcher.metrics.history if each.time + 1 > since),
    )


async def _read(address: str, service: ServiceSettings, query: pb.RecordQuery) -> Record | None:
    # On a connection of its own, so that a large record never sits in front of tokens.
    async with rpc.dial_scheduler(address, service) as channel:
        try:
            reply = await SchedulerStub(channel).ReadRecord(
                query, metadata=rpc.token_metadata(service), timeout=READ_SECONDS
            )
        except grpc.aio.AioRpcError:
            return None
    return codec.decode_record(reply)
