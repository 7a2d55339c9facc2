"""The scheduler's side of the index: tells Redis what each replica caches.

The step loop only notes changes in memory; a task of its own writes them. The replica's block pool
is the truth, so every fault (a full queue, a failed write, a Redis that has lost its data) has one
remedy: forget the queue, compare Redis with a snapshot of the pool, and write the difference.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kv_registry.faults import Fault
from kv_registry.prefix_keys import is_indexed_depth
from kv_registry.store import BATCH, Store

Snapshot = Callable[[], Iterable[tuple[bytes, int]]]

GATHER_SECONDS = 0.1  # between writes, so that many steps' changes travel together
RENEW_SECONDS = 1.0  # so also the longest that a loss of data goes unnoticed
RETRY_SECONDS = 1.0
MAX_QUEUED = 20_000  # changes, for each replica


@dataclass(slots=True)
class _Source:
    snapshot: Snapshot
    queued: dict[bytes, bool] = field(default_factory=dict)  # hash -> whether it is now stored
    needs_resync: bool = True
    renew_at: float = 0.0

    def request_resync(self) -> None:
        self.needs_resync = True
        self.queued.clear()


class Publisher:
    """Publishes the caches of one scheduler's replicas. Only `run` ever waits."""

    def __init__(self, url: str, *, lease_seconds: int = 30) -> None:
        self._store = Store(url)
        self._lease_seconds = lease_seconds
        self._sources: dict[str, _Source] = {}
        self._departed: list[str] = []
        self._sweep_at = 0.0
        self._work = asyncio.Event()
        self.changes_written = 0
        self.republications = 0

    @property
    def reachable(self) -> bool:
        return bool(self._store.reachable)

    @property
    def fault(self) -> Fault | None:
        return self._store.fault

    def attach(self, replica_id: str, snapshot: Snapshot) -> None:
        """`snapshot()` gives the (hash, depth) of every block that the replica caches."""
        self._sources[replica_id] = _Source(snapshot)
        self._work.set()

    def detach(self, replica_id: str) -> None:
        if self._sources.pop(replica_id, None) and self.reachable:
            self._departed.append(replica_id)
            self._work.set()

    def record(self, replica_id: str, changes: Iterable[tuple[bytes, int, bool]]) -> None:
        """Note (hash, depth, stored) of confirmed blocks. Depth 1 is a prompt's first block."""
        source = self._sources.get(replica_id)
        if source is None or source.needs_resync:
            return
        for block_hash, depth, stored in changes:
            if is_indexed_depth(depth):
                source.queued[block_hash] = stored
        if source.queued:
            self._work.set()
        if len(source.queued) > MAX_QUEUED:
            source.request_resync()

    async def run(self) -> None:
        """Publish until cancelled. No failure of Redis ends it."""
        try:
            while True:
                self._work.clear()
                try:
                    await self._publish()
                except Exception as error:
                    await self._store.note_failure(error)
                    for source in self._sources.values():
                        source.request_resync()
                    await asyncio.sleep(RETRY_SECONDS)
                    continue
                await asyncio.sleep(GATHER_SECONDS)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(RENEW_SECONDS):
                        await self._work.wait()
        finally:
            await self._store.close()

    async def _publish(self) -> None:
        # Sweeping comes first: a Redis that is full refuses every write until it has been done.
        if time.monotonic() >= self._sweep_at or not self.reachable:
            if await self._store.sweep():
                self._work.set()
            else:
                self._sweep_at = time.monotonic() + RENEW_SECONDS
        for replica_id, source in list(self._sources.items()):
            if source.needs_resync:
                await self._republish(replica_id, source)
            elif source.queued or time.monotonic() >= source.renew_at:
                changes, source.queued = source.queued, {}
                await self._write(replica_id, source, changes)
        while self._departed:
            await self._store.end_lease(self._departed.pop())
        self._store.note_success()
        await self._store.check()

    async def _republish(self, replica_id: str, source: _Source) -> None:
        # The lease comes first, so that no sweep removes entries after they have been read.
        await self._store.write(replica_id, self._lease_seconds, (), ())
        indexed = await self._store.entries(replica_id)
        if replica_id not in self._sources:
            return
        cached = {block_hash for block_hash, depth in source.snapshot() if is_indexed_depth(depth)}
        source.needs_resync = False
        self.republications += 1
        changes = dict.fromkeys(cached - indexed, True) | dict.fromkeys(indexed - cached, False)
        await self._write(replica_id, source, changes)

    async def _write(self, replica_id: str, source: _Source, changes: dict[bytes, bool]) -> None:
        """Write the changes, or with none just renew the lease."""
        source.renew_at = time.monotonic() + RENEW_SECONDS
        hashes = list(changes)
        for start in range(0, max(1, len(hashes)), BATCH):
            batch = hashes[start : start + BATCH]
            stored = [block_hash for block_hash in batch if changes[block_hash]]
            evicted = [block_hash for block_hash in batch if not changes[block_hash]]
            if not await self._store.write(replica_id, self._lease_seconds, stored, evicted):
                source.request_resync()
                self._work.set()
                return
            self.changes_written += len(batch)
