"""What a scheduling policy decides: the order of one API key's requests, and who gives way."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from scheduler_svc.core.request_state import RequestState, RunningRequest

Rank = tuple[int, ...]


class RequestQueue(Protocol):
    """The waiting requests of one key. `running` is always that key's, by rank."""

    def __len__(self) -> int: ...

    def __reversed__(self) -> Iterator[RequestState]:
        """In the order in which a full queue sheds them."""

    def add(self, state: RequestState) -> None: ...

    def remove(self, state: RequestState) -> None: ...

    def candidates(self, now: float, running: Sequence[RunningRequest]) -> Iterator[RequestState]:
        """The waiting requests, in the order of admission. The latest one may be removed."""

    def rank(self, state: RequestState) -> Rank:
        """The lowest is served first and preempted last. It may not change while a request runs."""

    def outranked(self, running: Sequence[RunningRequest]) -> RunningRequest | None:
        """One that should be preempted if the first waiting request does not fit."""
