"""The scheduler's part in evening out replicas: it counts them, and lets one move at a time."""

from collections.abc import Iterator
from contextlib import contextmanager

from octavo_core.protocol.balance import ReplicaCount
from scheduler_svc.scheduler import Scheduler


def staying_replicas(scheduler: Scheduler) -> int:
    return sum(each.drain_seconds is None for each in scheduler.replicas.values())


class Balance:
    def __init__(self, scheduler: Scheduler) -> None:
        self.moving = False  # a worker holds the grant
        self._scheduler = scheduler
        self._routers: list[str] = []  # one that dials two of our addresses is here twice

    def count(self) -> ReplicaCount:
        return ReplicaCount(staying_replicas(self._scheduler), frozenset(self._routers))

    @contextmanager
    def connected(self, router: str) -> Iterator[None]:
        self._routers.append(router)
        try:
            yield
        finally:
            self._routers.remove(router)

    @contextmanager
    def grant(self) -> Iterator[ReplicaCount]:
        self.moving = True
        try:
            yield self.count()
        finally:
            self.moving = False
