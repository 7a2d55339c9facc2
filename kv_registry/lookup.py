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
from collections.abc import Sequence

from kv_registry.faults import Fault
from kv_registry.prefix_keys import PrefixKey
from kv_registry.store import Store

Holders = dict[str, int]  # replica id -> blocks of the prompt that it holds, at least

PROBE_SECONDS = 0.5
MAX_BATCH = 64


class PrefixLookup:
    def __init__(self, url: str, timeout: float) -> None:
        self._store = Store(url)
        self._timeout = timeout
        # Look-ups not yet sent. One leaves when its caller gives up, which bounds them.
        self._waiting: dict[asyncio.Future[Holders | None], Sequence[PrefixKey]] = {}
        self._overdue_at = math.inf
        self._work = asyncio.Event()
        self.outcomes: Counter[str] = Counter()  # answered, gave_up or skipped

    @property
    def reachable(self) -> bool:
        return bool(self._store.reachable)

    @property
    def fault(self) -> Fault | None:
        return self._store.fault

    async def find(self, prefix_keys: Sequence[PrefixKey]) -> Holders | None:
        """Some of the replicas that hold the longest of the prefixes; None if Redis did not say."""
        if not self.reachable or time.monotonic() > self._overdue_at:
            self.outcomes["skipped"] += 1
            return None
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[Holders | None] = loop.create_future()
        timer = loop.call_later(self._timeout, _resolve, answer, None)
        self._waiting[answer] = prefix_keys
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
            found = await self._store.find([[key.hash for key in keys] for keys in batch.values()])
            for (answer, prefix_keys), positions in zip(batch.items(), found, strict=True):
                _resolve(
                    answer, {replica: prefix_keys[at].depth for replica, at in positions.items()}
                )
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
