"""Takes out a replica that fails requests, and lets it back once it passes a probe.

A failed request proves nothing, since it might fail anywhere. Either of two things does: the
router's own probes fail there too, or several requests that failed there finish elsewhere. Clients
have a hand in the second. So it takes the requests of two API keys, unless this router has only
ever had one, and it never takes out more than half of a model's replicas.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from octavo_core.errors import Unavailable
from octavo_core.protocol.request import End
from router.routing.attempts import Fault
from router.routing.fleet import Fleet
from router.routing.pool import Ejection, Replica
from router.routing.probe import probe

logger = logging.getLogger(__name__)

REST_SECONDS = 0.5  # after a probe has passed, the next waits this long
VERDICT_SECONDS = 2.0  # the longest that a failed request waits for a probe
PROVEN_FAULTS = 3  # within PROVEN_SECONDS
PROVEN_SECONDS = 60.0
# The pause before each probe of an ejected replica doubles, and so does that of one ejected again.
# While its model has no other replica, it stays at the first.
FIRST_PAUSE = 1.0
MAX_PAUSE = 60.0
FORGET_SECONDS = 300.0  # back in service for this long, it starts from the first pause


@dataclass(slots=True)
class _Standing:
    check: asyncio.Task[None] | None = None  # the probes that a failed request has set off
    passed_at: float = -math.inf
    proven_at: deque[float] = field(default_factory=lambda: deque(maxlen=PROVEN_FAULTS))
    proven_by: dict[str, float] = field(default_factory=dict)  # when, by the two latest tenants
    pause: float = 0.0
    returned_at: float = -math.inf

    def add_proof(self, tenant: str, now: float) -> None:
        self.proven_at.append(now)
        self.proven_by[tenant] = now
        if len(self.proven_by) > 2:
            del self.proven_by[min(self.proven_by, key=self.proven_by.__getitem__)]

    def is_proven(self, tenants_needed: int, now: float) -> bool:
        oldest = min(*self.proven_at, *self.proven_by.values())
        enough = len(self.proven_at) == PROVEN_FAULTS and len(self.proven_by) >= tenants_needed
        return enough and now - oldest <= PROVEN_SECONDS


class Ejector:
    def __init__(self, fleet: Fleet, request_ids: Iterator[int]) -> None:
        self._fleet = fleet
        self._request_ids = request_ids
        self._standings: WeakKeyDictionary[Replica, _Standing] = WeakKeyDictionary()
        self._tenants: set[str] = set()  # the first two to call

    def note_caller(self, tenant: str) -> None:
        if len(self._tenants) < 2:
            self._tenants.add(tenant)

    def suspect(self, fault: Fault, label: str) -> None:
        """A replica has failed a call."""
        replica = fault.replica
        extra = {"request_id": label}
        logger.warning("Replica %s failed a request: %s.", replica.id, fault.error, extra=extra)
        replica.failed_at = time.time()
        self._fleet.failures[replica.spec.model.name] += 1
        standing = self._standings.setdefault(replica, _Standing())
        if not standing.check and self._fleet.takes_requests(replica):
            standing.check = self._fleet.spawn(self._check(replica, standing))

    async def wait_for_probes(self, faults: Iterable[Fault]) -> None:
        if checks := [check for each in faults if (check := self._standings[each.replica].check)]:
            await asyncio.wait(checks, timeout=VERDICT_SECONDS)

    def prove(self, fault: Fault, tenant: str) -> None:
        """The choice that failed there has finished on another replica."""
        replica, now = fault.replica, time.monotonic()
        if not self._fleet.takes_requests(replica):
            return
        standing = self._standings[replica]
        if fault.at < standing.returned_at:  # it has been taken out for that, and mended since
            return
        standing.add_proof(tenant, now)
        if standing.is_proven(len(self._tenants), now):
            serving, ejected = self._count_peers(replica)
            if serving - 1 >= ejected + 1:
                why = f"{PROVEN_FAULTS} requests that it failed have finished elsewhere"
                self._eject(replica, why, fault.error, passes_probes=True)

    async def _check(self, replica: Replica, standing: _Standing) -> None:
        try:
            await asyncio.sleep(standing.passed_at + REST_SECONDS - time.monotonic())
            # Twice, so that no one unlucky prompt decides.
            error = await self._probe(replica) and await self._probe(replica)
            if not error:
                standing.passed_at = time.monotonic()
            elif self._fleet.takes_requests(replica):
                self._eject(replica, "it fails the router's probes", error, passes_probes=False)
        finally:
            standing.check = None

    def _eject(self, replica: Replica, why: str, error: str, *, passes_probes: bool) -> None:
        model = replica.spec.model.name
        logger.error("Replica %s of %s is taken out, since %s: %s.", replica.id, model, why, error)
        standing = self._standings[replica]
        standing.proven_at.clear()
        standing.proven_by.clear()
        if time.monotonic() - standing.returned_at > FORGET_SECONDS:
            standing.pause = 0.0
        replica.was_ejected = True
        self._fleet.eject(Ejection(replica.id, model, time.time(), error))
        self._fleet.spawn(self._watch(replica, standing, passes_probes))

    async def _watch(self, replica: Replica, standing: _Standing, passes_probes: bool) -> None:
        """Probe an ejected replica until it passes or goes."""
        fleet = self._fleet
        while True:
            standing.pause = min(max(FIRST_PAUSE, 2 * standing.pause), MAX_PAUSE)
            await self._pause(replica, standing.pause, least=0.0 if passes_probes else FIRST_PAUSE)
            if (error := await self._probe(replica)) is None:
                break
            passes_probes = False
            fleet.ejected[replica.id] = replace(fleet.ejected[replica.id], error=error)
        if fleet.is_attached(replica):
            replica.was_ejected = False
            logger.info("Replica %s has passed a probe, and takes requests again.", replica.id)
        standing.returned_at = time.monotonic()
        fleet.restore(replica.id)

    async def _pause(self, replica: Replica, seconds: float, least: float) -> None:
        """Only for `least` once its model has no other replica, and no longer once it has gone."""
        fleet, began = self._fleet, time.monotonic()

        def has_gone() -> bool | None:
            return not fleet.is_attached(replica) or None

        def is_alone_or_gone() -> bool | None:
            return not self._count_peers(replica)[0] or has_gone()

        try:
            if await fleet.wait_for(is_alone_or_gone, began + seconds):
                await fleet.wait_for(has_gone, began + least)
        except Unavailable:  # as while the router shuts down
            await asyncio.sleep(FIRST_PAUSE)

    async def _probe(self, replica: Replica) -> str | None:
        """The probe's error. None if it passed, or if the replica has left."""
        if not self._fleet.is_attached(replica):
            return None
        update = await probe(self._fleet.client_of(replica), replica, next(self._request_ids))
        return (update.error or "it failed a probe") if update.end is End.FAILED else None

    def _count_peers(self, replica: Replica) -> tuple[int, int]:
        """How many replicas serve its model's name, and how many are ejected."""
        name, fleet = replica.spec.model.name, self._fleet
        serving = sum(len(pool.replicas) for pool in fleet.serving() if pool.model.name == name)
        return serving, sum(each.model == name for each in fleet.ejected.values())
