"""The scheduler's side of the index: tells Redis what each replica caches, tier by tier.

The step loop only notes changes in memory; a task of its own writes them. The scheduler knows the
truth, so every fault (a full queue, a failed write, a Redis that has lost its data) has one remedy:
forget the queue and *resync*. A device's pool is small enough to compare with Redis at once. A
lower tier is gone through a batch at a time, in the pauses between the writes of new changes.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass, field

from kv_registry.faults import Fault, Reason
from kv_registry.prefix_keys import is_indexed_depth
from kv_registry.store import BATCH, Holder, Store
from kv_registry.tier_contents import TABLES, TierContents
from octavo_core.protocol.hashing import HASH_BYTES
from octavo_core.protocol.kv_transfer import Tier, TierChanges

logger = logging.getLogger(__name__)

Snapshot = Callable[[], Iterable[tuple[bytes, int]]]

GATHER_SECONDS = 0.1  # between writes, so that many steps' changes travel together
RENEW_SECONDS = 1.0  # so also the longest that a loss of data goes unnoticed
RETRY_SECONDS = 1.0
MAX_QUEUED = 20_000  # changes, for each holder
# A long resync or sweep rests for this many times as long as each batch took, which leaves most of
# the scheduler's time to its steps and most of Redis's to look-ups.
REST_RATIO = 3
# A full Redis halves what the lower tiers show. After this long without that, it is doubled again.
REGROW_SECONDS = 3600.0


@dataclass(slots=True, eq=False)
class _Source:
    holder: Holder
    queued: dict[bytes, bool] = field(default_factory=dict)  # hash -> whether it is now stored
    needs_resync: bool = True
    renew_at: float = 0.0

    def request_resync(self) -> None:
        self.needs_resync = True
        self.queued.clear()


@dataclass(slots=True, eq=False, kw_only=True)
class _Device(_Source):
    snapshot: Snapshot


@dataclass(slots=True, eq=False, kw_only=True)
class _LowerTier(_Source):
    contents: TierContents
    resync: AsyncIterator[bool] | None = None  # the one under way


class Publisher:
    """Publishes the caches of one scheduler's replicas. Only `run` ever waits."""

    def __init__(self, url: str, *, lease_seconds: int = 30) -> None:
        self._store = Store(url)
        self._lease_seconds = lease_seconds
        self._devices: dict[str, _Device] = {}
        self._lower: dict[Holder, _LowerTier] = {}  # each from its first prefix on
        self._resyncing: deque[_LowerTier] = deque()  # they take turns
        self._shown, self._shown_since = TABLES, -math.inf
        self._departed: list[Holder] = []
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
        """`snapshot()` gives the (hash, depth) of every block in the replica's pool."""
        self._devices[replica_id] = _Device(Holder(replica_id), snapshot=snapshot)
        self._work.set()

    def detach(self, replica_id: str) -> None:
        gone = [Holder(replica_id)] if self._devices.pop(replica_id, None) else []
        for tier in (Tier.HOST, Tier.DISK):
            if source := self._lower.pop(Holder(replica_id, tier), None):
                gone.append(source.holder)
                source.contents.clear_gradually()
        if gone and self.reachable:
            self._departed += gone
            self._work.set()

    def record(self, replica_id: str, changes: Iterable[tuple[bytes, int, bool]]) -> None:
        """Note (hash, depth, stored) of the pool's confirmed blocks. Depth 1 is the first."""
        source = self._devices.get(replica_id)
        if source is None or source.needs_resync:
            return
        for block_hash, depth, stored in changes:
            if is_indexed_depth(depth):
                source.queued[block_hash] = stored
        self._note_queued(source)

    def record_tiers(self, replica_id: str, changes: TierChanges) -> None:
        """Note what has entered or left the replica's host memory and disk."""
        if replica_id not in self._devices:
            return
        rank, tiers = changes.attention_rank, changes.tiers.tolist()
        for tier in (Tier.HOST, Tier.DISK):
            holder, number = Holder(replica_id, tier), tier.value
            if holder not in self._lower:
                if number not in tiers:
                    continue
                self._lower[holder] = _LowerTier(holder, contents=TierContents(self._shown))
            source = self._lower[holder]
            for block_hash, now_in in zip(changes.hashes, tiers, strict=False):
                # Hashes travel joined, so one of another length would garble those after it.
                if len(block_hash) == HASH_BYTES:
                    note = source.contents.add if now_in == number else source.contents.discard
                    if note(block_hash, rank):
                        source.queued[block_hash] = now_in == number
            self._note_queued(source)

    def _note_queued(self, source: _Source) -> None:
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
                    await self._catch_up(until=time.monotonic() + GATHER_SECONDS)
                except Exception as error:
                    await self._store.note_failure(error)
                    self._start_over()
                    await asyncio.sleep(RETRY_SECONDS)
                    continue
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(RENEW_SECONDS):
                        await self._work.wait()
        finally:
            await self._store.close()

    def _start_over(self) -> None:
        for source in (*self._devices.values(), *self._lower.values()):
            source.request_resync()
        for source in self._lower.values():
            source.resync = None
        self._resyncing.clear()
        is_full = self.fault is not None and self.fault.reason is Reason.FULL
        # Room comes only once the leases have run out, and their entries have been swept.
        has_settled = time.monotonic() - self._shown_since > 2 * self._lease_seconds
        if is_full and has_settled and self._lower and self._shown > 1:
            self._show(self._shown // 2)
            logger.warning(
                "Redis is full, so it gets only 1 in %d of the prefixes in host memory and on "
                "disk. Raise its maxmemory.",
                TABLES // self._shown,
            )

    def _show(self, tables: int) -> None:
        self._shown, self._shown_since = tables, time.monotonic()
        for source in self._lower.values():
            source.contents.shown = tables
            source.request_resync()

    async def _publish(self) -> None:
        # Sweeping comes first: a Redis that is full refuses every write until it has been done.
        if time.monotonic() >= self._sweep_at or not self.reachable:
            await self._sweep()
        for device in list(self._devices.values()):
            await (self._resync_device if device.needs_resync else self._write_queued)(device)
        if self._shown < TABLES and time.monotonic() - self._shown_since > REGROW_SECONDS:
            self._show(2 * self._shown)
        for tier in list(self._lower.values()):
            await self._write_queued(tier)
            # One that is under way goes to its end, or the last prefixes might never get a turn.
            if tier.needs_resync and tier.resync is None:
                tier.resync = self._resync_lower_tier(tier)
                self._resyncing.append(tier)
        while self._departed:
            await self._store.end_lease(self._departed.pop())
        self._store.note_success()
        await self._store.check()

    async def _catch_up(self, until: float) -> None:
        """Pass the time until the next changes are written, on long sweeps and resyncs if any."""
        while (began := time.monotonic()) < until and (self._resyncing or not self._sweep_at):
            if not self._sweep_at:
                await self._sweep()
            if self._resyncing:
                await self._advance(self._resyncing.popleft())
            await asyncio.sleep(min(REST_RATIO * (time.monotonic() - began), GATHER_SECONDS))
            self._work.set()
        await asyncio.sleep(until - time.monotonic())

    async def _sweep(self) -> None:
        """One batch. The time for the next is 0 while more may be left."""
        self._sweep_at = 0.0 if await self._store.sweep() else time.monotonic() + RENEW_SECONDS

    async def _advance(self, tier: _LowerTier) -> None:
        is_attached = self._lower.get(tier.holder) is tier
        if is_attached and tier.resync and await anext(tier.resync, False):
            self._resyncing.append(tier)
        else:
            tier.resync = None

    async def _resync_device(self, device: _Device) -> None:
        # The lease comes first, so that no sweep removes entries after they have been read.
        await self._store.write(device.holder, self._lease_seconds, (), ())
        indexed = {each async for batch in self._store.entries(device.holder) for each in batch}
        if device.holder.replica_id not in self._devices:
            return
        cached = {block_hash for block_hash, depth in device.snapshot() if is_indexed_depth(depth)}
        device.needs_resync = False
        self.republications += 1
        changes = dict.fromkeys(cached - indexed, True) | dict.fromkeys(indexed - cached, False)
        await self._write_changes(device, changes)

    async def _resync_lower_tier(self, tier: _LowerTier) -> AsyncIterator[bool]:
        """Remove what the tier has lost, then write all that it has. It pauses after each batch.

        A batch is checked just before it is written, and what changes after that is in the queue.
        """
        await self._store.write(tier.holder, self._lease_seconds, (), ())
        tier.needs_resync = False
        self.republications += 1
        async for indexed in self._store.entries(tier.holder):
            if lost := [each for each in indexed if each not in tier.contents]:
                await self._write(tier, (), lost)
            yield True
        for held in tier.contents.batches(BATCH):
            await self._write(tier, held, ())
            yield True

    async def _write_queued(self, source: _Source) -> None:
        if source.queued or time.monotonic() >= source.renew_at:
            changes, source.queued = source.queued, {}
            await self._write_changes(source, changes)

    async def _write_changes(self, source: _Source, changes: dict[bytes, bool]) -> None:
        """Write the changes, or with none just renew the lease."""
        source.renew_at = time.monotonic() + RENEW_SECONDS
        hashes = list(changes)
        for start in range(0, max(1, len(hashes)), BATCH):
            batch = hashes[start : start + BATCH]
            stored = [block_hash for block_hash in batch if changes[block_hash]]
            evicted = [block_hash for block_hash in batch if not changes[block_hash]]
            if not await self._write(source, stored, evicted):
                return

    async def _write(
        self, source: _Source, stored: Sequence[bytes], evicted: Sequence[bytes]
    ) -> bool:
        """False if Redis has lost earlier entries, which sets off a resync."""
        if await self._store.write(source.holder, self._lease_seconds, stored, evicted):
            self.changes_written += len(stored) + len(evicted)
            return True
        source.request_resync()
        self._work.set()
        return False
