"""How ranks share one folder with no word between them: whose store is whose, and which must go.

Each running rank keeps its store within its own budget. A store that no rank holds is a *leftover*:
of another model or layout, or of a worker that is gone. Leftovers stay for as long as they fit in
what the running ranks have yet to use. But a store whose rank ran beside these is likely to be
restarting, so for a while it counts against nobody.
"""

import time
from collections.abc import Iterator, Sequence

from gpu_worker.kv_connector.disk.folder import Header, Sighting

GRACE_SECONDS = 600


def leftovers_like(prefix: str, stores: Sequence[Sighting]) -> list[Sighting]:
    """The best to take comes first: the fullest of the recent ones."""
    alike = [each for each in stores if each.name.startswith(prefix) and not each.in_use]
    recent = max((each.changed for each in alike), default=0.0) - GRACE_SECONDS
    return sorted(alike, key=lambda each: (each.changed < recent, -each.size, each.name))


class Neighbours:
    """The other stores, as one rank follows them."""

    def __init__(self, own: str, budget: int, earlier: Header) -> None:
        self._own, self._budget = own, budget
        # Only time spent running counts, or after a night's stop the first to start would win.
        self._absent = {name: float(seconds) for name, seconds in earlier.beside.items()}
        self._seen = time.monotonic()

    @property
    def header(self) -> Header:
        return Header(self._budget, {name: int(each) for name, each in self._absent.items()})

    def follow(self, stores: Sequence[Sighting]) -> None:
        now, running = time.monotonic(), [each for each in stores if each.in_use]
        passed, self._seen = now - self._seen, now
        earlier, self._absent = self._absent, {}
        for store in stores:
            if store.in_use:
                self._absent[store.name] = 0.0
            elif store.name in earlier:
                self._absent[store.name] = min(earlier[store.name] + passed, GRACE_SECONDS)
            elif (absent := min(_absences(store, running), default=None)) is not None:
                self._absent[store.name] = absent
        self._absent.pop(self._own, None)

    def in_the_way(self, stores: Sequence[Sighting], growth: float) -> list[str]:
        """The leftovers, oldest first, that must go before this rank's store grows so much."""
        spare = -growth
        for store in stores:
            if store.in_use:
                budget = self._budget if store.name == self._own else store.header.budget
                spare += max(budget - store.size, 0)
        going = []
        for store in sorted(stores, key=lambda each: -each.changed):
            if not store.in_use and self._absent.get(store.name, GRACE_SECONDS) >= GRACE_SECONDS:
                spare -= store.size
                if spare < 0:
                    going.append(store.name)
                    spare += store.size
        return going[::-1]


def _absences(store: Sighting, running: Sequence[Sighting]) -> Iterator[int]:
    for other in running:
        if store.name in other.header.beside:
            yield other.header.beside[store.name]
        elif other.name in store.header.beside:
            yield 0
