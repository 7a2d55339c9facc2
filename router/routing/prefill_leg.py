"""The prefill replica's side of a split: a request for one token, which is dropped.

The call's own choices are submitted to a decoder at the same time, and *follow* the leg: their
scheduler pulls the KV as it appears. However the leg ends, they are told, and their decoder
computes what has not arrived. So a leg can cost a call time, and nothing else.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from octavo_core.protocol.request import IMAGE_ERROR, End, Request, Sampling, Update
from router.routing.attempts import Attempt, Fault, History
from router.routing.ejection import Ejector
from router.routing.fleet import Fleet
from router.routing.policy import Route
from router.routing.requeue import Requeuer
from router.routing.split_rule import measured_compute

logger = logging.getLogger(__name__)

# A leg is given up once it has taken so many times as long as it should, and so many seconds more.
OVERDUE_RATIO = 4
OVERDUE_SECONDS = 5.0


def leg_request(request: Request, request_id: int, output: Sequence[int]) -> Request:
    """Computes the same KV under the same key and adapter, with no grammar and no logprobs."""
    sampling = Sampling(max_tokens=len(output) + 1)
    return replace(request, id=request_id, sampling=sampling, output=tuple(output))


class PrefillLeg:
    """It is submitted as it is made."""

    def __init__(
        self,
        fleet: Fleet,
        requeuer: Requeuer,
        ejector: Ejector,
        route: Route,
        request: Request,
        history: History,
    ) -> None:
        self.replica = replica = route.replica
        self.is_running = True
        self._requeuer = requeuer
        self._ejector = ejector
        self._request = request
        self._history = history
        self._client = fleet.client_of(replica)
        self._followers: set[Attempt] = set()
        # The followers that have not started, with the tokens to be sent for each.
        self._waiting: dict[Attempt, int] = {}
        self._has_started = False
        self._began = time.monotonic()
        self._tokens = replica.backlog + route.prefill_tokens + route.pulled_tokens
        self._timer = asyncio.get_running_loop().call_later(OVERDUE_SECONDS, self._check_time)
        requests = [replace(request, kv_source=route.source)]
        self._client.submit(
            replica, requests, route.prefill_tokens, self, requeued=history.requeued
        )

    def follow(self, attempt: Attempt, tokens: int) -> None:
        """The requeuer hears of the attempt only when the leg ends: until then it is not stuck."""
        self._followers.add(attempt)
        self._waiting[attempt] = tokens
        attempt.replica.own_incoming += tokens
        self.replica.own_outgoing += tokens
        attempt.choice.log.has_started |= self._has_started

    def started(self, attempt: Attempt) -> None:
        if self._stop_waiting(attempt) and not self._waiting:
            self.end()  # the decoder had the prompt after all, or has stopped waiting for it

    def forget(self, attempt: Attempt) -> None:
        """It has left its decoder. The leg runs on, for the next one."""
        self._stop_waiting(attempt)
        self._followers.discard(attempt)

    def end(self) -> None:
        """Abort it, unless it has ended, and let its followers go on."""
        if not self.is_running:
            return
        self.is_running = False
        self._timer.cancel()
        self._client.abort(self._request.id)
        # What is computed and not yet sent stays in its backlog, so the next leg finds a free link.
        self.replica.add(0, sum(self._waiting.values()))
        now = time.monotonic()
        for attempt in self._followers:  # one that has started might be preempted, and wait again
            attempt.client.prefill_ended(attempt.id)
        for attempt in self._waiting:
            self._requeuer.queued(attempt, now)

    def receive_tokens(self, request_id: int, offset: int, tokens: list[int], now: float) -> bool:
        return True

    def receive(self, update: Update, now: float) -> None:
        if update.cached_tokens is not None:
            self._has_started = True
            for attempt in self._followers:
                attempt.choice.log.has_started = True
        if update.end is None:
            return
        if update.end is End.FAILED and not update.error.startswith(IMAGE_ERROR):
            fault = Fault(self.replica, -1, update.error or "a prefill failed on its replica")
            self._history.leg_fault = fault
            self._ejector.suspect(fault, self._request.label)
        elif update.end is End.LOST and self._has_started and not self._client.is_lost:
            self._history.leg_crashes += 1  # it may be this prompt that kills replicas
        if update.end not in (End.LENGTH, End.STOP):
            self._give_up(f"was {update.end}")
        self.end()

    def _stop_waiting(self, attempt: Attempt) -> bool:
        if (tokens := self._waiting.pop(attempt, None)) is None:
            return False
        attempt.replica.own_incoming -= tokens
        self.replica.own_outgoing -= tokens
        if not self.is_running:
            self.replica.add(0, -tokens)
        return True

    def _check_time(self) -> None:
        """The rate is read anew each time. Until it has been measured, no leg is overdue."""
        rate, taken = measured_compute(self.replica), time.monotonic() - self._began
        if rate and taken >= OVERDUE_RATIO * self._tokens / rate + OVERDUE_SECONDS:
            self._give_up("is overdue")
            self.end()
        else:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(OVERDUE_SECONDS / 5, self._check_time)

    def _give_up(self, why: str) -> None:
        self._history.may_split = False
        extra = {"request_id": self._request.label}
        logger.debug(
            "The prefill on %s %s; its decoder goes on.", self.replica.id, why, extra=extra
        )
