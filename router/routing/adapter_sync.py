"""Brings each replica up to the adapter records that this router knows.

That is how a load reaches a replica that was started or cut off meanwhile, and how a change is
finished if its own router stops half way. Every router does it: a record sent twice does no harm.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from octavo_core.protocol.adapters import AdapterSpec, ReplicaAdapters
from router.routing.adapter_catalog import AdapterCatalog
from router.routing.pool import Replica
from router.routing.scheduler_client import SchedulerClient

logger = logging.getLogger(__name__)

ROUND_SECONDS = 0.1
SEND_SECONDS = 300.0
# Before a replica is asked again for what it did not take or could not read. The pause doubles.
FIRST_PAUSE = 2.0
MAX_PAUSE = 300.0


@dataclass(slots=True)
class _Progress:
    # What was last compared.
    report: ReplicaAdapters | None = None
    revision: int = 0
    sending: bool = False
    sent: frozenset[AdapterSpec] = frozenset()
    retry_at: float | None = None
    pause: float = 0.0


class AdapterSync:
    def __init__(
        self, catalog: AdapterCatalog, clients: Callable[[], Iterable[SchedulerClient]]
    ) -> None:
        self._catalog = catalog
        self._clients = clients
        self._progress: WeakKeyDictionary[Replica, _Progress] = WeakKeyDictionary()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.sleep(ROUND_SECONDS)
                for client in self._clients() if self._catalog.revision else ():
                    for replica in client.replicas.values():
                        if records := self._due(replica):
                            group.create_task(self._send(client, replica, records))

    def _due(self, replica: Replica) -> list[AdapterSpec]:
        if replica.leaving or not replica.spec.max_loras:
            return []
        catalog, now = self._catalog, time.monotonic()
        progress = self._progress.setdefault(replica, _Progress())
        retries = progress.retry_at is not None and now >= progress.retry_at
        is_same = progress.report is replica.adapters and progress.revision == catalog.revision
        if progress.sending or (is_same and not retries):
            return []
        progress.report, progress.revision = replica.adapters, catalog.revision
        newer, failed = list(catalog.newer_than(replica)), list(catalog.failed_on(replica))
        if not newer and not failed:
            progress.sent, progress.retry_at, progress.pause = frozenset(), None, 0.0
            return []
        if retries or progress.retry_at is None:
            progress.pause = min(max(FIRST_PAUSE, 2 * progress.pause), MAX_PAUSE)
            progress.retry_at = now + progress.pause
        due = newer + failed if retries else [each for each in newer if each not in progress.sent]
        progress.sent, progress.sending = frozenset(newer), bool(due)
        return sorted(due, key=lambda record: bool(record.digest))  # unloads make room

    async def _send(
        self, client: SchedulerClient, replica: Replica, records: list[AdapterSpec]
    ) -> None:
        try:
            reply = await client.change_adapters(replica, records, SEND_SECONDS)
            if reply.fault:
                logger.warning(
                    "Replica %s has not taken its adapters: %s.", replica.id, reply.error
                )
        finally:
            self._progress[replica].sending = False
