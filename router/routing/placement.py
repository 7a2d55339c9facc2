"""One call from dispatch to its last token, across however many replicas that takes.

A choice's token log is all that a replica needs to continue it, and its seed fixes the draws. So
the first placement, a second try after a full queue, and a move after a crash are one path: the
choices that have no replica are submitted with the output that they have so far.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from kv_registry.lookup import Holders, PrefixLookup
from kv_registry.prefix_keys import indexed_prefixes
from octavo_core.api.call import Delta
from octavo_core.errors import OctavoError, Overloaded, RequestFailed, Unavailable
from octavo_core.frontend.input_processor import Prepared
from octavo_core.frontend.output_processor import OutputProcessor
from octavo_core.protocol.features import needed_features
from octavo_core.protocol.request import End, Update
from octavo_core.settings.router import RouterSettings
from router.routing.fleet import Fleet, pool_key
from router.routing.policy import Route, RouteInput, choose
from router.routing.pool import Pool
from router.routing.scheduler_client import SchedulerClient
from router.routing.waker import Stream, Waker

log = logging.getLogger(__name__)

# A request that crashes its replica would otherwise go on to crash them all.
MAX_CRASHES = 2
# Replicas are tried best first, so when this many queues are full the rest will be too.
MAX_REFUSALS = 8
REQUEUE_SECONDS = 0.25


class ModelReplaced(Exception):
    """The call's identity has left and another serves its name. Nothing was generated yet."""


@dataclass(frozen=True, slots=True)
class Routing:
    """What all placements share."""

    fleet: Fleet
    lookup: PrefixLookup | None
    settings: RouterSettings
    request_ids: Iterator[int] = field(default_factory=lambda: count(1))
    routes: Counter[str] = field(default_factory=Counter)  # submissions, by route reason
    waker: Waker = field(default_factory=Waker)


class Placement:
    """Call `next` until it returns None, and `close` in any case."""

    def __init__(
        self, routing: Routing, pool: Pool, prepared: Prepared, crashes: Counter[int]
    ) -> None:
        """`crashes` are by choice, and belong to the call: it may start afresh on another pool."""
        now = time.monotonic()
        self._routing = routing
        self._key = pool_key(pool.model)
        self._request = first = prepared.requests[0]
        self._prefix_keys = (
            indexed_prefixes(first.prompt_hashes) if first.sampling.prompt_logprobs is None else []
        )
        self._features = needed_features(prepared.requests)
        self.choices = [
            OutputProcessor(prepared, index, now) for index in range(len(prepared.requests))
        ]
        self._unplaced = list(self.choices)
        # By request id: the choice, the client of its scheduler, and its replica's id.
        self._placed: dict[int, tuple[OutputProcessor, SchedulerClient, str]] = {}
        # Choices with something to take, oldest first.
        self._unread: dict[int, OutputProcessor] = {}
        self._counted_in: tuple[Pool, str] | None = None
        self._refusers: set[str] = set()
        self._crashes = crashes
        self._deadline: float | None = None  # for finding a replica that accepts it
        self._error: OctavoError | None = None
        self._placing: asyncio.Task[None] | None = None
        self._stream = Stream()

    async def next(self) -> Delta | None:
        while True:
            if self._unread:
                if self._stream.held:
                    await self._stream.wait()
                    continue
                choice = next(iter(self._unread.values()))
                delta = choice.take()
                if not choice.ready:
                    del self._unread[choice.index]
                return delta
            if self._error:
                raise self._error
            if self._placing and self._placing.done():
                placing, self._placing = self._placing, None
                placing.result()
            elif self._unplaced and not self._placing:
                if not self._placed:
                    await self._place()
                else:  # on the side, so that the running choices' tokens flow during its waits
                    self._placing = asyncio.create_task(self._place())
                    self._placing.add_done_callback(lambda _: self._stream.wake())
            elif self._placed or self._placing:
                await self._stream.wait()
            else:
                return None

    def fail(self, error: OctavoError) -> None:
        """Stop all work. The reader gets what was generated, and then the error."""
        if self._placed or self._unplaced:
            self._error = error
            self.close()
            self._stream.wake()

    def close(self) -> None:
        for request_id, (_, client, _) in self._placed.items():
            client.abort(request_id)
        self._placed.clear()
        self._unplaced.clear()
        self._count_in(None)
        self._routing.waker.remove(self._stream)
        if self._placing:
            self._placing.cancel()
            self._placing = None

    # ---- From the scheduler ----

    def receive_tokens(self, request_id: int, offset: int, tokens: list[int], now: float) -> bool:
        choice = self._placed[request_id][0]
        if not choice.append(offset, tokens):
            return False
        self._mark_unread(choice, now)
        return True

    def receive(self, update: Update, now: float) -> None:
        choice, client, replica_id = self._placed[update.request_id]
        had_output = bool(choice.output)
        choice.feed(update, now)
        if choice.ready:
            self._mark_unread(choice, now)
            if not had_output:
                self._routing.waker.start(self._stream)
            elif choice.finished:
                self._routing.waker.release(self._stream)
        if choice.finished:
            del self._placed[update.request_id]
            client.abort(update.request_id)  # still running there if a stop string ended it
            if choice.error:
                self.close()
        elif update.end:
            del self._placed[update.request_id]
            self._take_back(choice, update.end, replica_id)
        elif self._deadline is not None and not self._unplaced:
            self._deadline = None
            self._refusers.clear()

    def _mark_unread(self, choice: OutputProcessor, now: float) -> None:
        if not self._unread:  # or it joins a message that is held, or on its way
            self._routing.waker.merge(self._stream, now)
        self._unread[choice.index] = choice
        self._stream.last_token_at = now

    def _take_back(self, choice: OutputProcessor, end: End, replica_id: str) -> None:
        self._unplaced.append(choice)
        self._stream.wake()
        if end is End.REFUSED:
            self._refusers.add(replica_id)
            return
        extra = {"request_id": self._request.label}
        log.debug("A request was %s at token %d.", end, len(choice.output), extra=extra)
        self._deadline = None
        self._refusers.clear()
        self._crashes[choice.index] += end is End.LOST
        if self._crashes[choice.index] > MAX_CRASHES:
            reason = f"{MAX_CRASHES + 1} replicas were lost while they ran this request"
            log.error("Giving up: %s, the last being %s.", reason, replica_id, extra=extra)
            self.fail(RequestFailed(f"{reason}, so it is not tried again."))

    # ---- To a replica ----

    async def _place(self) -> None:
        fleet, timeout = self._routing.fleet, self._routing.settings.replica_timeout
        if self._deadline is None:
            self._deadline = time.monotonic() + timeout
        deadline, holders = self._deadline, await self._find_holders()
        if not self._refusers:
            found = await fleet.wait_for_replica(
                self._key[0], lambda: self._route(holders), deadline
            )
        else:
            found = self._route(holders) if len(self._refusers) < MAX_REFUSALS else None
        if not self._unplaced:
            return  # it failed during a wait
        if found:
            self._submit(*found)
        elif not self._refusers:
            self.fail(Unavailable(self._why_no_replica()))
        elif self._has_output() and time.monotonic() < deadline:
            # A new call is refused at once, but one that is under way waits for room.
            await asyncio.sleep(REQUEUE_SECONDS)
            self._refusers.clear()
        else:
            reason = "The queues are full (--max-queued-requests, --max-queued-tokens)"
            self.fail(Overloaded(f"{reason}; try again later."))

    def _why_no_replica(self) -> str:
        model = "{} (identity {:.12})".format(*self._key)
        pool = self._routing.fleet.pools.get(self._key)
        if pool and (missing := pool.unsupported(self._features)):
            return f"The request uses {', '.join(missing)}, which no replica of {model} supports."
        within = f"within {self._routing.settings.replica_timeout:g} s (--replica-timeout)"
        return f"No replica of {model} could take the request {within}."

    async def _find_holders(self) -> Holders | None:
        lookup, pool = self._routing.lookup, self._routing.fleet.pools.get(self._key)
        if lookup is None or pool is None or len(pool.replicas) < 2:
            return None
        return await lookup.find(self._prefix_keys) if self._prefix_keys else {}

    def _route(self, holders: Holders | None) -> tuple[Pool, Route] | None:
        fleet, request = self._routing.fleet, self._request
        pool = fleet.pools.get(self._key)
        if pool is None or not pool.replicas:
            renewed = any(other.model.name == self._key[0] for other in fleet.serving())
            if renewed and self._unplaced and not self._placed and not self._has_output():
                raise ModelReplaced
            return None
        route_input = RouteInput(
            prefill_tokens=len(request.prompt) + sum(len(each.output) for each in self._unplaced),
            context_tokens=len(request.prompt) + request.sampling.max_tokens,
            prefix_keys=self._prefix_keys,
            features=self._features,
        )
        route = choose(
            self._routing.settings.routing_policy, pool, route_input, holders, self._refusers
        )
        return (pool, route) if route else None

    def _submit(self, pool: Pool, route: Route) -> None:
        routing, replica, now = self._routing, route.replica, time.monotonic()
        client = routing.fleet.client_of(replica)
        requests = []
        for choice in self._unplaced:
            request_id = next(routing.request_ids)
            request = choice.attempt(request_id, replica.id, route.reason, now, replica.waits)
            self._placed[request.id] = choice, client, replica.id
            requests.append(request)
        self._unplaced.clear()
        client.submit(replica, requests, route.prefill_tokens, self)
        routing.routes[route.reason] += 1
        extra = {"request_id": self._request.label}
        log.debug("Sent to %s (%s).", replica.id, route.reason, extra=extra)
        if routing.lookup:
            self._count_in((pool, replica.id))

    def _count_in(self, place: tuple[Pool, str] | None) -> None:
        """Keep the call among the open prefixes of the replica that it last went to."""
        if self._counted_in:
            self._counted_in[0].prefixes.remove(self._prefix_keys, self._counted_in[1])
        if place:
            place[0].prefixes.add(self._prefix_keys, place[1])
        self._counted_in = place

    def _has_output(self) -> bool:
        return any(choice.output for choice in self.choices)
