"""The scheduler's end of what one replica says about its KV: queries go down, reports come up.

A replica may come with a full pool, from another scheduler or from this one's last life. Its first
report says what is there, and no plan may be made before that, since it would overwrite blocks.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence

from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.kv_transfer import KVEntries, KVReport, TierUsage
from scheduler_svc.core.planner import Planner

logger = logging.getLogger(__name__)

INVENTORY_SECONDS = 10.0  # after which a replica starts with an empty cache


class KVLink:
    def __init__(self, planner: Planner) -> None:
        self.awaits_inventory = planner.spec.kv is not None
        self.usage = TierUsage()
        self._planner = planner
        self._waited = 0.0
        self._queries: asyncio.Queue[pb.KVQuery | None] = asyncio.Queue()

    def take_report(self, report: KVReport) -> None:
        if report.inventory and self.awaits_inventory:
            self._adopt(report.inventory)
        self.usage = report.usage or self.usage
        self._planner.take_kv_report(report)

    def wait_for_inventory(self, seconds: float) -> None:
        self._waited += seconds
        if self._waited > INVENTORY_SECONDS:
            self._adopt(())

    def send_queries(self) -> None:
        for query in self._planner.take_kv_queries():
            self._queries.put_nowait(codec.encode_kv_query(query))

    def close(self) -> None:
        self._queries.put_nowait(None)

    async def messages(self) -> AsyncIterator[pb.KVQuery]:
        while (query := await self._queries.get()) is not None:
            yield query

    def _adopt(self, inventory: Sequence[KVEntries]) -> None:
        self.awaits_inventory = False
        replica_id, fault = self._planner.spec.id, self._planner.adopt(inventory)
        if fault:
            why = fault if inventory else f"it has not come in {INVENTORY_SECONDS:g} seconds"
            logger.warning("Doing without the KV inventory of replica %s: %s", replica_id, why)
        if blocks := self._planner.kv_cache.cached_blocks:
            logger.info("Replica %s has kept %d cached blocks", replica_id, blocks)
