"""What each adapter's name means on this replica, and which adapters it holds.

It belongs to the worker, so it outlives any scheduler. An adapter that has lost its name, or has
not got one yet, is held while requests use it and for a while after. So a stream keeps its weights
when its name is given others, here or after a failover.

It runs on the event loop, and leaves all work on files to threads.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

from gpu_worker.engine import AdapterStore
from octavo_core.errors import StartupError
from octavo_core.protocol.adapters import (
    AdapterFault,
    AdapterReply,
    AdapterSpec,
    ReplicaAdapters,
    forget_oldest_unloads,
)
from octavo_core.protocol.plan import AdapterLoad
from octavo_core.settings.adapter_limits import MAX_ADAPTERS, MAX_HELD

logger = logging.getLogger(__name__)
T = TypeVar("T")

# An adapter with no name and no request goes after this long. If more than `MAX_SPARE` are held,
# the oldest go sooner, but not before the scheduler has had time to say that it uses them.
KEEP_SECONDS = 300.0
MAX_SPARE = 16
MIN_KEEP_SECONDS = 10.0

_TOO_MANY_NAMES = f"A replica serves at most {MAX_ADAPTERS} adapters; unload one first."
_TOO_MANY_HELD = f"A replica holds at most {MAX_HELD} adapters, counting replaced ones; try later."


class AdapterLibrary:
    def __init__(self, store: AdapterStore, clock: Callable[[], float] = time.monotonic) -> None:
        self.changed = asyncio.Event()  # set whenever `report` would differ
        self.in_use: frozenset[str] = frozenset()  # by the scheduler's requests
        self._store, self._clock = store, clock
        self._specs: dict[str, AdapterSpec] = {}
        self._held: dict[str, float] = {}  # by digest: when it was last known to be wanted
        self._applying = asyncio.Lock()  # several routers may send the same records
        self._readers = ThreadPoolExecutor(4, "adapter-read")
        self._pager = ThreadPoolExecutor(1, "adapter-fetch")  # one, so that fetches keep order

    def report(self, replica_id: str) -> ReplicaAdapters:
        specs = tuple(self._specs.values())
        return ReplicaAdapters(replica_id=replica_id, specs=specs, held=frozenset(self._held))

    async def start(self, modules: Mapping[str, str]) -> None:
        for name, path in modules.items():
            reply = await self._hold(path, trusted=True)
            if reply.spec is None:
                raise StartupError(f"--lora-modules {name}: {reply.error}")
            self._record(replace(reply.spec, name=name))

    async def read(self, name: str, path: str) -> AdapterReply:
        if self._is_full(name):
            return AdapterReply(fault=AdapterFault.LIMIT, error=_TOO_MANY_NAMES)
        reply = await self._hold(path, trusted=False)
        if reply.spec is None:
            logger.warning("Cannot load the adapter %s: %s", name, reply.error)
            return reply
        return AdapterReply(spec=replace(reply.spec, name=name))

    async def change(self, specs: Iterable[AdapterSpec]) -> AdapterReply:
        """Records that need no files come first, so that no download holds up an unload."""
        for spec in [each for each in specs if not self._apply(each)]:
            async with self._applying:
                if not self._apply(spec):
                    reply = await self._hold(spec.path, trusted=False)
                    if not self._apply(spec):
                        self._record(replace(spec, error=reply.error or _differs(spec)))
        return AdapterReply()

    async def fetch(self, load: AdapterLoad) -> AdapterReply:
        return await _run(self._pager, partial(self._store.fetch, load))

    def expire(self) -> None:
        """Drop the adapters that have long had no name and no request. Call it now and then."""
        now = self._clock()
        wanted = self.in_use.union(spec.digest for spec in self._specs.values() if spec.is_served)
        self._held |= dict.fromkeys(wanted & self._held.keys(), now)
        spare = sorted(self._held.keys() - wanted, key=self._held.__getitem__, reverse=True)
        for newer, digest in enumerate(spare):
            keep = KEEP_SECONDS if newer < MAX_SPARE else MIN_KEEP_SECONDS
            if now - self._held[digest] > keep:
                del self._held[digest]
                self._pager.submit(self._store.drop, digest)
                self.changed.set()

    def close(self) -> None:
        for pool in (self._readers, self._pager):
            pool.shutdown(wait=False, cancel_futures=True)

    async def _hold(self, path: str, *, trusted: bool) -> AdapterReply:
        if len(self._held) >= MAX_HELD:
            return AdapterReply(fault=AdapterFault.LIMIT, error=_TOO_MANY_HELD)
        reply = await _run(self._readers, partial(self._store.read, path, trusted=trusted))
        if reply.spec:
            if (digest := reply.spec.digest) in self._held:
                self._pager.submit(self._store.drop, digest)  # the store counts its reads
            self._held[digest] = self._clock()
            self.changed.set()
        return reply

    def _apply(self, spec: AdapterSpec) -> bool:
        """Take a record, or pass it over as stale. Returns False if its adapter must be read."""
        own = self._specs.get(spec.name)
        if own and not spec.supersedes(own) and (own.supersedes(spec) or not own.error):
            return True
        if spec.digest and self._is_full(spec.name):
            self._record(replace(spec, error=_TOO_MANY_NAMES))
        elif not spec.digest or spec.digest in self._held:
            self._record(replace(spec, error=""))
        else:
            return False
        return True

    def _is_full(self, name: str) -> bool:
        if len(self._specs) < MAX_ADAPTERS:
            return False
        others = (spec for spec in self._specs.values() if spec.name != name)
        return sum(spec.is_served for spec in others) >= MAX_ADAPTERS

    def _record(self, spec: AdapterSpec) -> None:
        own, self._specs[spec.name] = self._specs.get(spec.name), spec
        if own == spec:
            return
        if own and own.is_served:
            self._held[own.digest] = self._clock()
        _log(spec, own)
        forget_oldest_unloads(self._specs)
        self.changed.set()


async def _run(pool: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(pool, work)


def _differs(spec: AdapterSpec) -> str:
    return (
        f"The files at {spec.path} are not those that were loaded as {spec.name}; "
        "load it again with load_inplace."
    )


def _log(spec: AdapterSpec, before: AdapterSpec | None) -> None:
    if spec.error:
        logger.warning("Cannot serve the adapter %s: %s", spec.name, spec.error)
    elif spec.digest:
        logger.info("Adapter %s is %.12s, of rank %d.", spec.name, spec.digest, spec.rank)
    elif before and before.digest:
        logger.info("Adapter %s has been unloaded.", spec.name)
    if before and not before.version and before.digest != spec.digest:
        logger.warning("A change at run time has overruled --lora-modules for %s.", spec.name)
