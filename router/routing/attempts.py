"""A choice's stay on one replica, and what a call remembers of its earlier ones."""

import time
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Protocol

from octavo_core.frontend.output_processor import OutputProcessor
from octavo_core.protocol.kv_transfer import KVSource
from octavo_core.protocol.request import IMAGE_FAULT, Request
from router.routing.pool import Replica
from router.routing.scheduler_client import SchedulerClient


@dataclass(frozen=True, slots=True)
class Fault:
    """A replica failed a call. Whether through its own fault is not yet known."""

    replica: Replica
    choice: int
    error: str
    source: Replica | None = None  # from which it was told to pull the call's KV
    at: float = field(default_factory=time.monotonic)

    def is_proven_by(self, finisher: Replica) -> bool:
        """Whether the call's end there shows it. A source that has failed too may be the cause.

        A client can choose an image that only some sound replicas have the memory or the time for.
        """
        if self.error.startswith(IMAGE_FAULT):
            return False
        return finisher is not self.replica and (self.source is None or self.source.is_sound)


@dataclass(slots=True)
class History:
    """It belongs to the call, which may start afresh on another pool."""

    crashes: Counter[int] = field(default_factory=Counter)  # by choice
    faults: dict[str, Fault] = field(default_factory=dict)  # by replica id
    excused: set[str] = field(default_factory=set)  # replicas that failed it, and may try again
    # It pulls no KV from a replica that failed it, nor from that one's source, which may be why.
    distrusted: set[str] = field(default_factory=set)
    requeued: bool = False  # it has lost or left a place, so it does not join the back of a queue
    moves: int = 0  # to a replica that could start it sooner
    destination: Replica | None = None  # of the move that is under way
    # What it has met on prefill replicas. Once a leg has gone wrong, it starts no other.
    may_split: bool = True
    leg_crashes: int = 0
    leg_fault: Fault | None = None

    def excuse(self, replica_ids: Container[str]) -> bool:
        """Let these replicas have the call again, if they failed it. Whether any did.

        Once for each, or a request that breaks its replica for a moment would never end.
        """
        excused = {each for each in self.faults if each in replica_ids} - self.excused
        for replica_id in excused:
            del self.faults[replica_id]
        self.excused |= excused
        return bool(excused)


class Call(Protocol):
    request: Request  # its first choice
    history: History

    def tokens_lost(self, attempt: "Attempt", target: Replica) -> int | None:
        """The cached tokens that a waiting choice would give up by moving. None if it cannot."""


@dataclass(slots=True, eq=False)
class Attempt:
    id: int  # the request's
    call: Call
    choice: OutputProcessor
    client: SchedulerClient
    replica: Replica
    queued_at: float | None = None  # None while it runs, or waits for a prefill replica
    source: KVSource | None = None  # from which it may pull KV
    has_run: bool = False
    destination: Replica | None = None  # once it has been asked out of its queue

    @property
    def tokens(self) -> int:
        return len(self.choice.request.prompt) + len(self.choice.output)
