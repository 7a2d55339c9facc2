"""What the planner asks of a scheduling policy: who waits, who goes next, and who gives way."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from octavo_core.protocol.plan import Plan
from scheduler_svc.core.queues.limits import Refusal
from scheduler_svc.core.request_state import RequestState, RunningRequest

Rank = tuple[int, ...]


class RequestQueue(Protocol):
    def __len__(self) -> int: ...

    @property
    def tokens(self) -> int:
        """Of all waiting requests."""

    def submit(self, choices: Sequence[RequestState]) -> Refusal | None:
        """Add the choices of one prompt. The caller must `remove` whichever are refused."""

    def put_back(self, state: RequestState) -> None:
        """Add a preempted request, whatever the limits."""

    def remove(self, state: RequestState) -> None: ...

    def candidates(self) -> Iterator[RequestState]:
        """The waiting requests, in the order of admission. The latest one may be removed."""

    def rank(self, state: RequestState) -> Rank:
        """Running requests get a step's budget in this order, lowest first. It may not change."""

    def charge(self, scheduled: Iterable[RunningRequest], plan: Plan) -> None:
        """A plan has been made, with an entry for each of these. Read them now or not at all."""

    def victim(self, running: Sequence[RunningRequest]) -> RunningRequest:
        """Which of these, given by rank, is to lose its blocks when they run out."""

    def outranked(
        self, waiting: RequestState, running: Sequence[RunningRequest]
    ) -> RunningRequest | None:
        """One of these, given by rank, that should be preempted if `waiting` does not fit."""
