"""The replicas that have lately left this scheduler, and how. The doctor and an alert read it."""

import time
from collections import deque
from dataclasses import replace

from octavo_core.protocol.step_stats import Departure

MAX_DEPARTURES = 256
MAX_MODELS = 256


class DepartureLog:
    def __init__(self) -> None:
        # By model name, from its first replica on, so that a scrape sees the count before it rises.
        self.lost: dict[str, int] = {}
        self._log: deque[tuple[float, Departure]] = deque(maxlen=MAX_DEPARTURES)

    def note_arrival(self, model: str) -> None:
        self.lost[model] = self.lost.pop(model, 0)
        if len(self.lost) > MAX_MODELS:
            del self.lost[next(iter(self.lost))]

    def add(self, departure: Departure) -> None:
        self._log.append((time.monotonic(), departure))
        self.lost[departure.model] = self.lost.get(departure.model, 0) + departure.lost

    def read(self) -> tuple[Departure, ...]:
        return tuple(replace(each, age=time.monotonic() - at) for at, each in self._log)
