"""The router's side of the index: asks Redis who holds a prompt's prefix.

One task owns the connection and sends all waiting look-ups as one command, so a burst costs one
round trip and no new connections. A caller waits for its answer only briefly. The breaker is the
round trip itself: while one is overdue, or the last one failed, callers do not wait at all.
"""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from kv_registry.faults import Fault
from kv_registry.prefix_keys import PrefixKey
from kv_registry.store import Search, Store

PROBE_SECONDS = 0.5
MAX_BATCH = 64

_NOBODY: Mapping[str, int] = MappingProxyType({})


class Holders(NamedTuple):
    """For each tier: replica id -> how many of a prompt's blocks it holds, at least.

    A depth includes what lies before it in the replica's other tiers.
    """

    device: Mapping[str, int] = _NOBODY
    host: Mapping[str, int] = _NOBODY
    disk: Mapping[str, int] = _NOBODY


class _Question(NamedTuple):
    prefix_keys: Sequence[PrefixKey]
    lower_tiers: bool

    def searches(self) -> list[Search]:
        hashes = [key.hash for key in self.prefix_keys]
        devices = Search(hashes, lower_tiers=False)
        return [devices, Search(hashes, lower_tiers=True)] if self.lower_tiers else [devices]

    def read(self, answers: Iterator[dict[str, int]]) -> Holders:
        keys = self.prefix_keys
        device = {replica_id: keys[at].depth for replica_id, at in next(answers).items()}
        if not self.lower_tiers:
            return Holders(device)
        lower: dict[str, dict[str, int]] = {"host": {}, "disk": {}}
        for name, at in next(answers).items():
            replica_id, _, tier = name.rpartition("/")
            if tier in lower:  # a later release may have more
                lower[tier][replica_id] = keys[at].depth
        return Holders(device, **lower)


class PrefixLookup:
    def __init__(self, url: str, timeout: float) -> None:
        self._store = Store(url)
        self._timeout = timeout
        # Look-ups not yet sent. One leaves when its caller gives up, which bounds them.
        self._waiting: dict[asyncio.Future[Holders | None], _Question] = {}
        self._overdue_at = math.inf
        self._work = asyncio.Event()
        self.outcomes: Counter[str] = Counter()  # answered, gave_up or skipped

    @property
    def reachable(self) -> bool:
        return bool(self._store.reachable)

    @property
    def fault(self) -> Fault | None:
        return self._store.fault

    async def find(
        self, prefix_keys: Sequence[PrefixKey], *, lower_tiers: bool = False
    ) -> Holders | None:
        """Some of the replicas that hold the longest of the prefixes; None if Redis did not say."""
        if not self.reachable or time.monotonic() > self._overdue_at:
            self.outcomes["skipped"] += 1
            return None
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[Holders | None] = loop.create_future()
        timer = loop.call_later(self._timeout, _resolve, answer, None)
        self._waiting[answer] = _Question(prefix_keys, lower_tiers)
        self._work.set()
        try:
            holders = await answer
        finally:
            timer.cancel()
            self._waiting.pop(answer, None)
        self.outcomes["gave_up" if holders is None else "answered"] += 1
        return holders

    async def run(self) -> None:
        """Serve look-ups until cancelled. An empty batch probes a Redis that is idle or down."""
        try:
            while True:
                self._work.clear()
                await self._ask()
                if not self._waiting or not self.reachable:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(PROBE_SECONDS):
                            await self._work.wait()
        finally:
            await self._store.close()

    async def _ask(self) -> None:
        batch = {answer: self._waiting.pop(answer) for answer in list(self._waiting)[:MAX_BATCH]}
        self._overdue_at = time.monotonic() + self._timeout
        try:
            searches = [search for question in batch.values() for search in question.searches()]
            found = iter(await self._store.find(searches))
            for answer, question in batch.items():
                _resolve(answer, question.read(found))
        except Exception as error:  # a hint must never take the router down
            for answer in (*batch, *self._waiting):
                _resolve(answer, None)
            await self._store.note_failure(error)
        else:
            self._store.note_success()
            await self._store.check()
        finally:
            self._overdue_at = math.inf


def _resolve(answer: asyncio.Future[Holders | None], holders: Holders | None) -> None:
    if not answer.done():
        answer.set_result(holders)
