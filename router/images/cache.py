"""What a router remembers of images, by a model's identity and an image's digest."""

import time
from collections import OrderedDict

from octavo_core.protocol.images import Expansion

ImageKey = tuple[str, bytes]

CACHE_BYTES = 64 << 20
ENTRY_BYTES = 1024  # beside its text
MAX_SUSPECTS = 4096
SUSPECT_SECONDS = 600.0


class ExpansionCache:
    """The least recently used go first."""

    def __init__(self, most_bytes: int = CACHE_BYTES) -> None:
        self._room = most_bytes
        self._expansions: OrderedDict[ImageKey, Expansion] = OrderedDict()

    def get(self, key: ImageKey) -> Expansion | None:
        if expansion := self._expansions.get(key):
            self._expansions.move_to_end(key)
        return expansion

    def add(self, key: ImageKey, expansion: Expansion) -> None:
        if key not in self._expansions:
            self._expansions[key] = expansion
            self._room -= _size(expansion)
        while self._room < 0:
            self._room += _size(self._expansions.popitem(last=False)[1])


class Suspects:
    """How many replicas have lately died or hung with each image in hand."""

    def __init__(self) -> None:
        self._harms: dict[ImageKey, tuple[int, float]] = {}  # with the time of the latest

    def harms(self, key: ImageKey) -> int:
        count, latest = self._harms.get(key, (0, 0.0))
        return count if time.monotonic() - latest < SUSPECT_SECONDS else 0

    def add(self, key: ImageKey) -> None:
        count = self.harms(key) + 1
        self._harms.pop(key, None)
        self._harms[key] = count, time.monotonic()
        if len(self._harms) > MAX_SUSPECTS:
            del self._harms[next(iter(self._harms))]


def _size(expansion: Expansion) -> int:
    return ENTRY_BYTES + len(expansion.text)
