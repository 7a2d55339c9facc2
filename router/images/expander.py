"""Learns what an image expands to: from the cache, from a call under way, or from a replica.

A call runs to its end even if nobody waits for it any longer. So a caller who leaves and comes back
neither repeats the work nor hides that the image has killed a replica. No limit on open requests
counts such calls, so they have one of their own.
"""

import asyncio
import logging
import time
from collections import Counter
from dataclasses import dataclass, field

from octavo_core.errors import InvalidRequest, Overloaded, RequestFailed, Unavailable
from octavo_core.protocol.images import REPLICA_GONE, Expansion, ImageFile, ImageReply
from octavo_core.protocol.replica import ModelSpec
from router.images.cache import ExpansionCache, ImageKey, Suspects
from router.metrics import RouterMetrics
from router.routing.fleet import Fleet, pool_key
from router.routing.placement import MAX_REFUSALS
from router.routing.policy import RouteInput, choose
from router.routing.pool import Replica

logger = logging.getLogger(__name__)

# An image is not sent again once so many replicas have died or hung over it, or may be about to.
MAX_HARMS = 2
SLOW_SECONDS = 10.0  # with no answer, after which a second replica is asked too
NEWS_SECONDS = 1.0  # a replica's reply that it has left may be so far ahead of the replica list
# Of a key's images that are being decoded for callers who have left. Past it, a new one is refused.
MAX_ABANDONED_BYTES = 128 << 20
MIN_BYTES = 1 << 20  # what a smaller file counts as, since it may take as long to decode


class IdentityGone(Unavailable):
    """The model's name has replicas, but none of the identity that the image was meant for."""


@dataclass(slots=True, kw_only=True)
class Question:
    """One caller's, about one image."""

    model: ModelSpec
    route_input: RouteInput  # as much as is known of its request
    tenant: str
    name: str  # its field
    file: ImageFile
    tried: dict[str, Replica] = field(default_factory=dict)
    error: str = ""  # the latest replica's
    calls: list[asyncio.Task[ImageReply]] = field(default_factory=list)  # that it has started

    @property
    def key(self) -> ImageKey:
        return self.model.identity, self.file.digest


class Expander:
    def __init__(self, fleet: Fleet, metrics: RouterMetrics, replica_timeout: float) -> None:
        self._fleet = fleet
        self._metrics = metrics
        self._timeout = replica_timeout
        self._cache = ExpansionCache()
        self._suspects = Suspects()
        self._calls: dict[ImageKey, dict[asyncio.Task[ImageReply], Replica]] = {}
        self._abandoned: Counter[str] = Counter()  # bytes, by tenant

    async def expand(self, question: Question) -> Expansion:
        self._metrics.images.labels(question.model.name).inc()
        try:
            return await self._expand(question)
        finally:
            for call in question.calls:
                if not call.done():
                    self._abandon(call, question.tenant, max(len(question.file.data), MIN_BYTES))

    def _abandon(self, call: asyncio.Task[ImageReply], tenant: str, size: int) -> None:
        self._abandoned[tenant] += size
        call.add_done_callback(lambda _: self._abandoned.subtract({tenant: size}))

    async def _expand(self, question: Question) -> Expansion:
        key, is_slow = question.key, False
        while (expansion := self._cache.get(key)) is None:
            if key not in self._calls or is_slow:
                self._ask_another(question)
            if (calls := self._calls.get(key)) is None:
                await self._wait_for_another(question)
                continue
            question.tried.update({replica.id: replica for replica in calls.values()})
            done, _ = await asyncio.wait(
                calls, timeout=SLOW_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            is_slow = not done
            for reply in (call.result() for call in done):
                if reply.expansion:
                    return reply.expansion
                if not reply.unavailable:
                    raise InvalidRequest(question.name, reply.error)
                question.error = reply.error
        return expansion

    def _ask_another(self, question: Question) -> None:
        key = question.key
        if key not in self._calls and self._abandoned[question.tenant] >= MAX_ABANDONED_BYTES:
            raise Overloaded(
                f"{question.name} must wait: the images of this key's cancelled requests are still "
                f"being decoded, past the limit of {MAX_ABANDONED_BYTES} bytes; try again later."
            )
        at_risk = self._suspects.harms(key) + len(self._calls.get(key, ()))
        if at_risk < MAX_HARMS and (replica := self._choose(question)):
            call = asyncio.create_task(self._ask(question, replica))
            self._calls.setdefault(key, {})[call] = replica
            question.calls.append(call)

    def _choose(self, question: Question) -> Replica | None:
        pool, tried = self._fleet.pools.get(pool_key(question.model)), question.tried
        if pool is None or len(tried) >= MAX_REFUSALS:
            return None
        # One that is back under its id was not at fault: the router had lost its scheduler.
        excluded = [each.id for each in tried.values() if self._fleet.is_attached(each)]
        route = choose("hash-only", pool, question.route_input, None, excluded)
        return route.replica if route else None

    async def _ask(self, question: Question, replica: Replica) -> ImageReply:
        key = question.key
        try:
            reply = await self._call(question, replica)
        finally:
            calls, own = self._calls.pop(key).items(), asyncio.current_task()
            if others := {call: asked for call, asked in calls if call is not own}:
                self._calls[key] = others
        failure = "unavailable" if reply.unavailable else "broken"
        outcome = "expanded" if reply.expansion else failure
        self._metrics.image_calls.labels(question.model.name, outcome).inc()
        if reply.expansion:
            self._cache.add(key, reply.expansion)
        elif reply.suspect:
            self._suspects.add(key)
            logger.warning("Replica %s died or hung while it decoded an image.", replica.id)
        return reply

    async def _call(self, question: Question, replica: Replica) -> ImageReply:
        if not self._fleet.is_attached(replica):
            return REPLICA_GONE
        client = self._fleet.client_of(replica)
        return await client.expand_image(replica, question.file, question.tenant)

    async def _wait_for_another(self, question: Question) -> None:
        """Return once there is a replica that has not been asked, or raise why there is none."""
        fleet, name, model, now = self._fleet, question.name, question.model, time.monotonic()
        if self._suspects.harms(question.key) >= MAX_HARMS:
            reason = f"{MAX_HARMS} replicas died or hung while they decoded {name}"
            raise RequestFailed(f"{reason}, so it is not tried again.")

        def find() -> Replica | None:
            serving = [pool.model for pool in fleet.serving() if pool.model.name == model.name]
            if serving and all(other.identity != model.identity for other in serving):
                raise IdentityGone(f"{model.name} was replaced while {name} was being decoded.")
            return self._choose(question)

        if await fleet.wait_for(find, now + min(NEWS_SECONDS, self._timeout)):
            return
        if any(map(fleet.takes_requests, question.tried.values())):
            raise Overloaded(f"{name} {question.error}; try again later.")
        if not await fleet.wait_for_replica(model.name, find, now + self._timeout):
            within = f"within {self._timeout:g} s (--replica-timeout)"
            raise Unavailable(f"No replica of {model.name} could decode {name} {within}.")
