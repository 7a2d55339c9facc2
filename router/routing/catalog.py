"""Every model name that a router knows, served or not, and the calls that wait for each.

A name outlives its replicas. Its callers are then told to come back, not that there is no such
model, and its gauges stay for an alert or an autoscaler to read.
"""

import logging
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from octavo_core.api.pooling import ANY_TASK
from octavo_core.protocol.pooling import Task
from octavo_core.protocol.replica import ModelSpec

logger = logging.getLogger(__name__)

MAX_LOST_MODELS = 256
# Calls that found no replica still count as demand for this long, so that no scrape misses them.
DEMAND_SECONDS = 300.0


@dataclass(slots=True)
class KnownModel:
    name: str
    expected: bool = False
    identity: str = ""  # the latest, if it has ever been served
    task: Task | None = None  # likewise
    aliases: tuple[str, ...] = ()
    absent_since: float | None = None  # by the wall clock; None while a replica takes requests
    waiting: int = 0  # calls, now
    _peak: int = 0
    _peak_until: float = 0.0

    @property
    def unplaced(self) -> int:
        """The calls that wait for a replica, or the most that have lately waited in vain."""
        return max(self.waiting, self._peak if time.monotonic() < self._peak_until else 0)

    @contextmanager
    def awaited(self) -> Iterator[None]:
        self.waiting += 1
        try:
            yield
        finally:
            if self.absent_since is not None:
                self._peak, self._peak_until = self.unplaced, time.monotonic() + DEMAND_SECONDS
            self.waiting -= 1

    def serve(self, model: ModelSpec) -> None:
        self.identity, self.task, self.aliases = model.identity, model.task, model.aliases
        self.absent_since, self._peak = None, 0


class Catalog:
    def __init__(self, expected: Iterable[str] = ()) -> None:
        self.models = {
            name: KnownModel(name, expected=True, absent_since=time.time()) for name in expected
        }

    def for_tasks(self, tasks: Sequence[Task]) -> list[KnownModel]:
        """Those of the first of these tasks that any has. Failing that, those yet to come."""
        groups = ([m for m in self.models.values() if m.task is task] for task in (*tasks, None))
        return next(filter(None, groups), [])

    def find(self, name: str, tasks: Sequence[Task] = ANY_TASK) -> KnownModel | None:
        """By name or alias. With no name, the only model for the tasks."""
        if not name:
            return models[0] if len(models := self.for_tasks(tasks)) == 1 else None
        aliased = (model for model in self.models.values() if name in model.aliases)
        return self.models.get(name) or next(aliased, None)

    def update(self, served: Collection[ModelSpec]) -> None:
        """Take in the models that have a replica now."""
        for model in served:
            self.models.setdefault(model.name, KnownModel(model.name)).serve(model)
            for alias in model.aliases:
                if (known := self.models.get(alias)) and not known.identity:  # only ever expected
                    self.models[model.name].expected = self.models.pop(alias).expected
        for name in self.models.keys() - {model.name for model in served}:
            if self.models[name].absent_since is None:
                self.models[name].absent_since = time.time()
                logger.warning("%s has no replica left. Its calls wait, and then get 503.", name)
        lost = sorted(
            (model.absent_since, name)
            for name, model in self.models.items()
            if model.absent_since is not None and not model.expected
        )
        for _, name in lost[:-MAX_LOST_MODELS]:
            del self.models[name]
