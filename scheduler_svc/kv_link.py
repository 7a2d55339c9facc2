"""The scheduler's end of what one replica says about its KV: queries go down, reports come up.

A replica may come with a full pool, from another scheduler or from this one's last life. Its first
reports say what is there, and no plan may be made before them, since it would overwrite blocks.
"""

import asyncio
import logging
from collections.abc import AsyncIterator

from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.kv_transfer import KVReport
from scheduler_svc.core.planner import Planner

logger = logging.getLogger(__name__)


class KVLink:
    def __init__(self, planner: Planner) -> None:
        self.awaits_inventory = planner.spec.kv is not None
        self._planner = planner
        self._queries: asyncio.Queue[pb.KVQuery | None] = asyncio.Queue()

    def take_report(self, report: KVReport) -> None:
        if report.inventory and self.awaits_inventory:
            self._adopt(report)
        self._planner.take_kv_report(report)

    def send_queries(self) -> None:
        for query in self._planner.take_kv_queries():
            self._queries.put_nowait(codec.encode_kv_query(query))

    def close(self) -> None:
        self._queries.put_nowait(None)

    async def messages(self) -> AsyncIterator[pb.KVQuery]:
        while (query := await self._queries.get()) is not None:
            yield query

    def _adopt(self, report: KVReport) -> None:
        replica_id = self._planner.spec.id
        fault = self._planner.adopt(report.inventory, report.more_inventory)
        self.awaits_inventory = report.more_inventory and not fault
        if fault:
            logger.warning("Doing without the KV inventory of replica %s: %s", replica_id, fault)
        elif not self.awaits_inventory and (blocks := self._planner.kv_cache.cached_blocks):
            logger.info("Replica %s has kept %d cached blocks", replica_id, blocks)
