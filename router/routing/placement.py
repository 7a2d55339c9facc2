"""One call from dispatch to its last token, across however many replicas that takes.

A choice's token log is all that a replica needs to continue it, and its seed fixes the draws. So
the first placement, a second try after a full queue or a failure, and a move after a crash or to a
shorter wait are one path: the choices that have no replica are submitted with the output so far.
"""

import asyncio
import logging
import time
from collections import Counter
from dataclasses import replace
from itertools import count

from kv_registry.lookup import PrefixLookup
from octavo_core.api.call import Delta
from octavo_core.errors import OctavoError, Overloaded, RequestFailed, Unavailable
from octavo_core.frontend.input_processor import Prepared
from octavo_core.frontend.output_processor import OutputProcessor
from octavo_core.protocol.kv_transfer import KVSource
from octavo_core.protocol.request import GRAMMAR_ERROR, IMAGE_ERROR, End, Request, Update
from octavo_core.settings.router import RouterSettings
from router.routing.attempts import Attempt, Fault, History
from router.routing.ejection import Ejector
from router.routing.fleet import Fleet, pool_key
from router.routing.policy import Route
from router.routing.pool import Pool, Replica
from router.routing.prefill_leg import PrefillLeg
from router.routing.requeue import Requeuer
from router.routing.route_finder import RouteFinder
from router.routing.split import Splitter, can_follow, following
from router.routing.waker import Stream, Waker
from router.routing.warm_moves import WarmMoves, moving

logger = logging.getLogger(__name__)

# A request that crashes its replica would otherwise go on to crash them all.
MAX_CRASHES = 2
# A request that so many sound replicas have failed would fail on the rest.
MAX_FAULTS = 3
# Replicas are tried best first, so when this many queues are full the rest will be too.
MAX_REFUSALS = 8


class ModelReplaced(Exception):
    """The call is to start afresh on another identity of its name. Nothing was generated yet."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool


class Routing:
    """What all placements share."""

    def __init__(self, fleet: Fleet, lookup: PrefixLookup | None, settings: RouterSettings) -> None:
        self.fleet = fleet
        self.lookup = lookup
        self.settings = settings
        self.request_ids = count(1)
        self.routes: Counter[str] = Counter()  # submissions, by route reason
        self.waker = Waker()
        self.requeuer = Requeuer(fleet)
        self.ejector = Ejector(fleet, self.request_ids)
        self.splitter = Splitter(fleet, settings, self.request_ids, self.requeuer, self.ejector)


class Placement:
    """Call `next` until it returns None, and `close` in any case."""

    def __init__(self, routing: Routing, prepared: Prepared, history: History) -> None:
        now = time.monotonic()
        self._routing = routing
        self._finder = RouteFinder(
            routing.fleet, routing.lookup, routing.settings, prepared, history
        )
        self.history = history
        self.request = prepared.requests[0]
        routing.ejector.note_caller(self.request.tenant)
        self.choices = [
            OutputProcessor(prepared, index, now) for index in range(len(prepared.requests))
        ]
        self._unplaced = list(self.choices)
        self._placed: dict[int, Attempt] = {}  # by request id
        self._latest_start: Attempt | None = None
        self._leg: PrefillLeg | None = None  # the latest, if the prompt has been split
        self._moves = WarmMoves(history.distrusted)
        # Choices with something to take, oldest first.
        self._unread: dict[int, OutputProcessor] = {}
        self._failure: str | None = None  # a replica's error, until the call is placed again
        self._deadline: float | None = None  # for finding a replica that accepts it
        self._error: OctavoError | None = None
        self._placing: asyncio.Task[None] | None = None
        self._stream = Stream(len(prepared.requests))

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
            elif not self._placing and self._has_unplaced():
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
        self._abort()
        self._unplaced.clear()
        self._finder.close()
        self._routing.waker.remove(self._stream)
        if self._placing:
            self._placing.cancel()
            self._placing = None

    def tokens_lost(self, attempt: Attempt, target: Replica) -> int | None:
        """The cached tokens that a waiting choice would give up by moving. None if it cannot."""
        finder, latest = self._finder, self._latest_start
        if not finder.suits(target) or finder.would_wait_for_a_slot(target):
            return None
        if not self._fits_role(attempt.replica, target):
            return None
        if target.spec.model.identity != finder.model.identity and (latest or self._has_output()):
            return None
        is_split = self._leg is not None and attempt.source is not None
        cached = attempt.tokens if is_split else finder.cached_tokens
        if latest and latest.replica is attempt.replica:
            if latest.queued_at is None and not self._has_output():
                return None  # it waits for another choice, which is computing their prompt
            cached = attempt.tokens
        lost = max(0, cached - finder.tokens_cached_on(target))
        if is_split and not attempt.has_run:  # no one is told that its decoder has any of that
            return lost
        return int(lost * finder.cost_of_taking(attempt.replica, target))

    def _has_unplaced(self) -> bool:
        return bool(self._unplaced)

    def _fits_role(self, origin: Replica, target: Replica) -> bool:
        """Whether a move would keep streams and long prompts apart, as far as there is a choice."""
        if self.request.sampling.max_tokens == 1:
            return origin.decodes or not (target.decodes and target.load.running)
        return target.decodes or not any(
            each.decodes and self._finder.suits(each)
            for each in self._routing.fleet.replicas_of(target.spec.model.name)
        )

    def _abort(self) -> None:
        for attempt in self._placed.values():
            attempt.client.abort(attempt.id)
            self._forget(attempt)
        self._placed.clear()
        if self._leg:
            self._leg.end()
        self._latest_start = self._leg = None  # which refer back to this

    # ---- From the scheduler ----

    def receive_tokens(self, request_id: int, offset: int, tokens: list[int], now: float) -> bool:
        choice = self._placed[request_id].choice
        if not choice.append(offset, tokens):
            return False
        self._mark_unread(choice, now)
        return True

    def receive(self, update: Update, now: float) -> None:
        attempt = self._placed[update.request_id]
        choice, had_output = attempt.choice, bool(attempt.choice.output)
        if update.end is End.FAILED and not update.error.startswith((GRAMMAR_ERROR, IMAGE_ERROR)):
            update = replace(update, end=End.FAULTED)
        self._follow_queue(attempt, update, now)
        choice.feed(update, now)
        if choice.ready:
            self._mark_unread(choice, now)
            if not had_output:
                self._routing.waker.start(self._stream)
                self._finder.note_computed(attempt.replica)
            elif choice.finished:
                self._routing.waker.release(self._stream)
        if choice.finished:
            del self._placed[update.request_id]
            attempt.client.abort(attempt.id)  # still running there if a stop string ended it
            if choice.error:
                self.close()
            elif self.history.faults or self.history.leg_fault:
                self._prove_faults(attempt)
        elif update.end:
            del self._placed[update.request_id]
            self._take_back(attempt, update)
        elif self._deadline is not None and not self._unplaced:
            self._deadline = None
            self._finder.refusers.clear()

    def _follow_queue(self, attempt: Attempt, update: Update, now: float) -> None:
        attempt.has_run |= update.cached_tokens is not None or len(update.token_ids) > 0
        if update.end:
            self._forget(attempt)
        elif update.preempted:
            self._routing.requeuer.queued(attempt, now)
        elif attempt.queued_at is not None or update.cached_tokens is not None:
            self._routing.requeuer.started(attempt, now)
            self._latest_start = attempt
            if self._leg:
                self._leg.started(attempt)

    def _forget(self, attempt: Attempt) -> None:
        self._routing.requeuer.forget(attempt)
        if self._leg:
            self._leg.forget(attempt)

    def _mark_unread(self, choice: OutputProcessor, now: float) -> None:
        if not self._unread:  # or it joins a message that is held, or on its way
            self._routing.waker.merge(self._stream, now)
        self._unread[choice.index] = choice
        self._stream.last_token_at = now

    def _take_back(self, attempt: Attempt, update: Update) -> None:
        choice, replica, end, history = attempt.choice, attempt.replica, update.end, self.history
        self._unplaced.append(choice)
        self._stream.wake()
        # A call that is under way is never refused: its shed choice goes on like one that moved.
        if end is End.REFUSED and not self._is_under_way():
            self._finder.refusers.add(replica.id)
            history.requeued = False
            return
        extra = {"request_id": self.request.label}
        logger.debug("A request was %s at token %d.", end, len(choice.output), extra=extra)
        self._deadline = None
        self._finder.refusers.clear()
        self._moves.note_end(attempt, end, self._latest_start)
        history.requeued = True
        if end is End.WITHDRAWN:
            history.moves += history.destination is None  # its choices count as one
            history.destination = attempt.destination
            self._routing.fleet.requeued[self._finder.model.name] += 1
        elif end is End.NO_ADAPTER:
            self._finder.note_no_adapter(replica)
        elif end is End.FAULTED:
            self._note_fault(attempt, update.error or "the request failed on its replica")
        history.crashes[choice.index] += end is End.LOST
        if end is End.LOST and history.crashes[choice.index] + history.leg_crashes > MAX_CRASHES:
            reason = f"{MAX_CRASHES + 1} replicas were lost while they ran this request"
            logger.error("Giving up: %s, the last being %s.", reason, replica.id, extra=extra)
            self.fail(RequestFailed(f"{reason}, so it is not tried again."))

    def _note_fault(self, attempt: Attempt, error: str) -> None:
        history, replica, source = self.history, attempt.replica, None
        self._failure = error
        history.distrusted.add(replica.id)
        if attempt.source:
            history.distrusted.add(attempt.source.replica_id)
            source = self._routing.fleet.attached(attempt.source.replica_id)
        if replica.id not in history.faults:
            history.faults[replica.id] = fault = Fault(replica, attempt.choice.index, error, source)
            self._routing.ejector.suspect(fault, self.request.label)

    def _prove_faults(self, finished: Attempt) -> None:
        """A choice has finished, so the replicas that failed it were at fault."""
        history = self.history
        faults = [each for each in history.faults.values() if each.choice == finished.choice.index]
        if history.leg_fault:
            faults.append(history.leg_fault)
            history.leg_fault = None
        for fault in faults:
            if fault.is_proven_by(finished.replica):
                self._routing.ejector.prove(fault, self.request.tenant)

    # ---- To a replica ----

    async def _place(self) -> None:
        if route := self._route_to_destination():
            self._submit(route)
        elif self._failure and await self._fails_anywhere():
            self.fail(RequestFailed(self._failure))
        else:
            await self._place_by_policy()

    async def _place_by_policy(self) -> None:
        fleet, finder = self._routing.fleet, self._finder
        if self._deadline is None:
            self._deadline = time.monotonic() + self._routing.settings.replica_timeout
        deadline = self._deadline
        await finder.look_up_prefix()
        if not finder.refusers:
            route = await fleet.wait_for_replica(finder.model.name, self._await_route, deadline)
        else:
            route = self._route() if len(finder.refusers) < MAX_REFUSALS else self._last_resort()
        if not self._unplaced:
            return  # it failed during a wait
        if route:
            self._submit(route)
        elif not finder.refusers:
            self.fail(Unavailable(finder.why_no_route()))
        else:
            self._find_no_room()

    def _find_no_room(self) -> None:
        reason = "The queues are full (--max-queued-requests, --max-queued-tokens)"
        if self.request.images:
            reason += ", or too many images are held (--max-image-memory) or wait to be decoded"
        self.fail(Overloaded(f"{reason}; try again later."))

    async def _fails_anywhere(self) -> bool:
        """Whether the replicas that failed it seem sound, and are enough or all that there are."""
        faults = self.history.faults

        def is_exhausted() -> bool:
            return bool(faults) and (len(faults) >= MAX_FAULTS or self._route() is None)

        if not is_exhausted():
            return False
        await self._routing.ejector.wait_for_probes(faults.values())
        self.history.excuse(self._routing.fleet.ejected)
        return is_exhausted()

    def _route_to_destination(self) -> Route | None:
        """Where the call was withdrawn for, if it can still go there."""
        if (replica := self.history.destination) and self._finder.suits(replica):
            if replica.spec.model.identity == self._finder.model.identity:
                return self._finder.route_to(replica, "requeue", self._prefill_tokens())
            self._start_afresh(self._routing.fleet.pools[pool_key(replica.spec.model)])
        return None

    def _route(self) -> Route | None:
        if route := self._finder.route(self._prefill_tokens(), self._moves.origin(self._unplaced)):
            return route
        # It has lost the replica that it went on at. One that failed it is better than none.
        if not self._failure and (pool := self._finder.pool) and self.history.excuse(pool.slots):
            return self._route()
        if self._failure or not (self._finder.pool or self._placed):
            self._start_afresh(self._finder.other_pool())
        return None

    def _last_resort(self) -> Route | None:
        """Full decoders say nothing of the prefill replicas' queues, so one of those is tried."""
        finder = self._finder
        route = finder.route_prefill(self.request) if len(finder.refusers) == MAX_REFUSALS else None
        return route if route and finder.suits(route.replica) else None

    def _await_route(self) -> Route | None:
        if (route := self._route()) is None:
            self._finder.check_adapter_can_come()
        return route

    def _start_afresh(self, pool: Pool | None) -> None:
        """Raise `ModelReplaced`, unless it is too late."""
        if pool and self._unplaced and not self._has_output():
            self._abort()  # now, or another choice might have output before the reader learns of it
            raise ModelReplaced(pool)

    def _split(self, route: Route) -> tuple[Route, PrefillLeg | None]:
        """The route that is taken in the end, and the leg that it follows, if any."""
        if leg := self._leg:
            is_trusted = leg.replica.id not in self.history.distrusted
            if leg.is_running and is_trusted and can_follow(route.replica, leg.replica):
                return following(route, leg), leg
            leg.end()
            if self._placed:  # they may still wait for its KV, and a call has one leg at a time
                return route, None
        route, self._leg = self._routing.splitter.reroute(
            route, self._finder, self.request, self._unplaced, self.history
        )
        return route, self._leg

    def _with_sources(self, route: Route) -> tuple[Route, PrefillLeg | None, dict[int, KVSource]]:
        """As `_split`, and the sources of the choices that pull from where they last ran."""
        moves = self._moves.sources(self._unplaced, route.replica, self._routing.fleet)
        if moves:
            has_output = any(each.output for each in self._unplaced if each.index in moves)
            route = moving(route, next(iter(moves.values())), has_output=has_output)
        taken, leg = self._split(route)
        return taken, leg, moves if taken is route else {}

    def _submit(self, route: Route) -> None:
        route = self._send(route, time.monotonic())
        self._finder.sent(route, self._prefill_tokens())
        self._unplaced.clear()
        self._failure = self.history.destination = None
        self._routing.routes[route.reason] += 1
        extra = {"request_id": self.request.label}
        logger.debug("Sent to %s (%s).", route.replica.id, route.reason, extra=extra)

    def _send(self, route: Route, now: float) -> Route:
        """Submit the choices that have no replica. Returns the route that they took in the end."""
        route, leg, moves = self._with_sources(route)
        submissions: dict[KVSource | None, list[Request]] = {}  # a submission has one source
        for choice in self._unplaced:
            attempt, request = self._attempt(choice, route, now)
            attempt.source = source = moves.get(choice.index, route.source)
            if leg:
                leg.follow(attempt, 0 if submissions else route.prefill_tokens)
            else:
                self._routing.requeuer.queued(attempt, now)
            request = replace(request, kv_source=source) if source else request
            submissions.setdefault(source, []).append(request)
        client = self._routing.fleet.client_of(route.replica)
        backlog = route.prefill_tokens + route.pulled_tokens
        for requests in submissions.values():
            client.submit(route.replica, requests, backlog, self, requeued=self.history.requeued)
            backlog = 0
        return route

    def _attempt(
        self, choice: OutputProcessor, route: Route, now: float
    ) -> tuple[Attempt, Request]:
        routing, replica = self._routing, route.replica
        client = routing.fleet.client_of(replica)
        attempt = Attempt(next(routing.request_ids), self, choice, client, replica)
        self._placed[attempt.id] = attempt
        return attempt, choice.attempt(attempt.id, replica.id, route.reason, now, replica.waits)

    def _prefill_tokens(self) -> int:
        return len(self.request.prompt) + sum(len(each.output) for each in self._unplaced)

    def _is_under_way(self) -> bool:
        return self._latest_start is not None or self._has_output()

    def _has_output(self) -> bool:
        return any(choice.output for choice in self.choices)
