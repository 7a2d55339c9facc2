"""Moves waiting requests to a replica that can start them sooner.

There are two signs of one. It has free room, which its scheduler grants to one router only. Or it
has just started a request of the same key that came much later, and each such start moves one.

A request is withdrawn only if it is still waiting, and submitted only once it has been withdrawn,
so it never runs in two places. It joins its new queue at the front.
"""

import asyncio
import time
from collections import deque
from collections.abc import Collection, Iterator
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from octavo_core.protocol.room import Room
from octavo_core.protocol.step_stats import BlockedReason
from router.routing.attempts import Attempt, Call
from router.routing.fleet import Fleet
from router.routing.pool import Replica

ROUND_SECONDS = 0.1  # as often as loads are reported
# A request stays for this long, and for twice as long after each move.
MIN_WAIT = 0.25
# It also stays for about the time that the cached tokens it would give up take to compute again.
SECONDS_A_TOKEN = 0.0005
MAX_WAIT_FOR_CACHE = 5.0
# A start overtakes a request that has waited this many times as long, and so many seconds more.
OVERTAKING_RATIO = 2
OVERTAKING_SECONDS = 1.0
# Bounds on the work of one round.
MAX_REQUESTS = 256
MAX_TARGETS = 8
MAX_STARTS = 32

Queue = dict[int, Attempt]  # by request id, oldest first


class _Start(NamedTuple):
    replica: Replica
    tenant: str
    priority: int
    tokens: int
    waited: float


class Requeuer:
    """Tell it when each attempt joins and leaves a queue. It runs only while some attempt waits."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._waiting: dict[str, dict[str, Queue]] = {}  # by model name, then by tenant
        self._starts: deque[_Start] = deque(maxlen=MAX_STARTS)  # since the last round
        self._running = False

    def queued(self, attempt: Attempt, now: float) -> None:
        attempt.queued_at = now
        queues = self._waiting.setdefault(attempt.replica.spec.model.name, {})
        queues.setdefault(attempt.call.request.tenant, {})[attempt.id] = attempt
        if not self._running:
            self._running = True
            self._fleet.spawn(self._run())

    def started(self, attempt: Attempt, now: float) -> None:
        queued_at, request = attempt.queued_at, attempt.call.request
        self.forget(attempt)
        # One that joined at the front says nothing of how fast the queue moves.
        at_front = attempt.call.history.requeued or attempt.choice.output
        if self._waiting and queued_at is not None and not at_front:
            start = request.tenant, request.priority, attempt.tokens, now - queued_at
            self._starts.append(_Start(attempt.replica, *start))

    def forget(self, attempt: Attempt) -> None:
        if attempt.queued_at is None:
            return
        attempt.queued_at = None
        model, tenant = attempt.replica.spec.model.name, attempt.call.request.tenant
        queues = self._waiting[model]
        del queues[tenant][attempt.id]
        if not queues[tenant]:
            del queues[tenant]
            if not queues:
                del self._waiting[model]

    async def _run(self) -> None:
        while self._waiting:
            await asyncio.sleep(ROUND_SECONDS)
            now = time.monotonic()
            while self._starts:
                self._follow(self._starts.popleft(), now)
            claims = [each for model in self._waiting for each in self._fit(model, now).items()]
            # A claim is cancelled if its scheduler is lost meanwhile. The others go on.
            if tasks := [self._fleet.spawn(self._claim(*each)) for each in claims]:
                await asyncio.wait(tasks)
        self._starts.clear()
        self._running = False

    def _follow(self, start: _Start, now: float) -> None:
        """Move the oldest request that this start has overtaken to where it happened."""
        target = start.replica
        queue = self._waiting.get(target.spec.model.name, {}).get(start.tenant, {})
        for attempt in islice(queue.values(), MAX_STARTS):
            if _waited(attempt, now) < OVERTAKING_RATIO * start.waited + OVERTAKING_SECONDS:
                return
            if (
                attempt.call.request.priority <= start.priority
                and (attempt.tokens <= start.tokens or _room(target).holds(attempt.tokens))
                and _worth_moving(attempt, target, now)
            ):
                self._withdraw(attempt, target)
                return

    def _fit(self, model: str, now: float) -> dict[Replica, list[Attempt]]:
        """The waiting requests that fit into each replica's free room, as last reported."""
        queues = self._waiting[model].values()
        if all(_waited(next(iter(queue.values())), now) < MIN_WAIT for queue in queues):
            return {}
        pools = [pool for pool in self._fleet.serving() if pool.model.name == model]
        rooms = [(each, _room(each)) for pool in pools for each in pool.replicas]
        rooms = sorted((each for each in rooms if each[1].is_open), key=lambda each: -each[1].rows)
        targets = deque[tuple[Replica, Room]]()
        for decodes in (True, False):  # or idle prefill replicas would crowd the others out
            targets += [each for each in rooms if each[0].decodes is decodes][:MAX_TARGETS]
        moves: dict[Replica, list[Attempt]] = {}
        chosen: dict[Call, Replica] = {}  # the choices of a call go together
        for attempt in _in_turn(queues) if targets else ():
            if _waited(attempt, now) < MIN_WAIT:
                continue
            # If its own replica has room too, it only waits for a step, as it would on a busy one.
            is_short = _room(attempt.replica).is_short or _lacks_slots(attempt.replica)
            for target, room in targets:
                if (
                    (is_short or not target.load.running)
                    and chosen.get(attempt.call, target) is target
                    and _worth_moving(attempt, target, now)
                    and room.take(attempt.tokens)
                ):
                    chosen[attempt.call] = target
                    moves.setdefault(target, []).append(attempt)
                    break
            targets.rotate()
        return moves

    async def _claim(self, target: Replica, attempts: list[Attempt]) -> None:
        if not self._fleet.takes_requests(target):
            return
        client = self._fleet.client_of(target)
        granted = await client.claim_room(target, [each.tokens for each in attempts])
        for attempt in attempts[:granted]:
            if attempt.queued_at is not None:
                self._withdraw(attempt, target)

    def _withdraw(self, attempt: Attempt, target: Replica) -> None:
        self.forget(attempt)
        attempt.destination = target
        attempt.client.withdraw(attempt.id)


def _in_turn(queues: Collection[Queue]) -> Iterator[Attempt]:
    """Each key's oldest, then each key's next, so that one key's flood does not take all room."""
    turns = zip_longest(*(queue.values() for queue in queues))
    return islice(filter(None, chain.from_iterable(turns)), MAX_REQUESTS)


def _room(replica: Replica) -> Room:
    return Room(replica.spec, replica.load)


def _lacks_slots(replica: Replica) -> bool:
    return replica.load.blocked_by == BlockedReason.ADAPTER_SLOT.name.lower()


def _only_loads(replica: Replica) -> bool:
    """Whether its requests wait for KV that is on its way, and for nothing else."""
    load = replica.load
    return load.loading > 0 and load.blocked_by in ("", BlockedReason.KV_LOAD.name.lower())


def _waited(attempt: Attempt, now: float) -> float:
    return 0.0 if attempt.queued_at is None else now - attempt.queued_at


def _worth_moving(attempt: Attempt, target: Replica, now: float) -> bool:
    if target is attempt.replica or not attempt.replica.load.waiting:
        return False
    if _only_loads(attempt.replica):
        return False
    if attempt.call.request.sampling.grammar and not _room(attempt.replica).is_short:
        return False  # it waits for its grammar to compile, which a move would begin again
    if (lost := attempt.call.tokens_lost(attempt, target)) is None:
        return False
    for_cache = min(lost * SECONDS_A_TOKEN, MAX_WAIT_FOR_CACHE)
    return _waited(attempt, now) >= (MIN_WAIT + for_cache) * (1 << attempt.call.history.moves)
