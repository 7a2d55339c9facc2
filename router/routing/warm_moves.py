"""Where a call's choices last ran, so that their next replica pulls their KV from there.

That replica may have left the fleet. A worker that has drained goes on serving its KV for a moment,
and one that has moved to another scheduler, or lost its own, still has it under a new id.
"""

import time
from collections.abc import Container, Sequence
from typing import NamedTuple

from octavo_core.frontend.output_processor import OutputProcessor
from octavo_core.protocol.kv_transfer import Handover, KVSource
from octavo_core.protocol.request import End
from router.routing.attempts import Attempt
from router.routing.fleet import Fleet, pool_key
from router.routing.kv_costs import can_pull, source_of
from router.routing.policy import Route
from router.routing.pool import Replica

GONE_SECONDS = 10.0  # a worker that has been out of the fleet for this long is no longer asked


class _Left(NamedTuple):
    replica: Replica
    at: float


class WarmMoves:
    def __init__(self, distrusted: Container[str]) -> None:
        self._distrusted = distrusted
        self._left: dict[int, _Left] = {}  # by choice

    def note_end(self, attempt: Attempt, end: End | None, latest_start: Attempt | None) -> None:
        """An attempt has ended before its choice. It may never have run, and left nothing."""
        prompt_is_there = latest_start is not None and latest_start.replica is attempt.replica
        if not (attempt.has_run or (prompt_is_there and not attempt.choice.output)):
            return
        # If its scheduler is what was lost, the worker is likely to be well.
        if end is End.FAULTED or (end is End.LOST and not attempt.client.is_lost):
            self._left.pop(attempt.choice.index, None)
        else:
            self._left[attempt.choice.index] = _Left(attempt.replica, time.monotonic())

    def origin(self, choices: Sequence[OutputProcessor]) -> Replica | None:
        """The replica that has the KV of the first of these choices that has any."""
        if not self._left:
            return None
        return next((left.replica for each in choices if (left := self._usable(each))), None)

    def sources(
        self, choices: Sequence[OutputProcessor], destination: Replica, fleet: Fleet
    ) -> dict[int, KVSource]:
        """By choice, for those whose KV the destination can pull."""
        sources = {}
        for choice in choices if self._left else ():
            if (left := self._usable(choice)) and can_pull(destination.spec, left.replica.spec):
                present = fleet.pools[pool_key(destination.spec.model)].worker_of(left.replica)
                is_recent = time.monotonic() - left.at < GONE_SECONDS
                if present.is_sound if present else is_recent:
                    sources[choice.index] = source_of(left.replica, Handover.MOVE)
        return sources

    def _usable(self, choice: OutputProcessor) -> _Left | None:
        left = self._left.get(choice.index)
        is_trusted = left and left.replica.is_sound and left.replica.id not in self._distrusted
        return left if is_trusted else None


def moving(route: Route, source: KVSource, *, has_output: bool) -> Route:
    """The route with the source of a move. How much of an unfinished prompt that has is unknown."""
    rates, block_size = route.replica.rates, route.replica.spec.model.block_size
    lacking = route.prefill_tokens + route.pulled_tokens
    if has_output and rates.peer > rates.compute:
        pulled = max(0, lacking - block_size)
        return route._replace(prefill_tokens=lacking - pulled, source=source, pulled_tokens=pulled)
    return route._replace(source=source)
