"""The latest records, as bytes. When it is full, the key that holds the most loses its oldest."""

from collections import deque
from collections.abc import Collection, Iterator
from heapq import heapify, heapreplace
from sys import getsizeof
from typing import NamedTuple

ENTRY_BYTES = 256  # what Python spends on an entry, and again on each of its ids, beyond their text
# This share is freed at once, so that the keys are seldom ranked.
TRIM_SHARE = 1 / 256


class _Entry(NamedTuple):
    ids: tuple[str, ...]
    data: bytes
    size: int


class _Shelf:
    """One tenant's records."""

    def __init__(self) -> None:
        self.size = 0
        self.entries: deque[_Entry] = deque()
        self.by_id: dict[str, list[bytes]] = {}

    def add(self, entry: _Entry) -> None:
        self.size += entry.size
        self.entries.append(entry)
        for each in entry.ids:
            self.by_id.setdefault(each, []).append(entry.data)

    def drop_oldest(self) -> int:
        entry = self.entries.popleft()
        self.size -= entry.size
        for each in entry.ids:
            del self.by_id[each][0]
            if not self.by_id[each]:
                del self.by_id[each]
        return entry.size


class RecordStore:
    def __init__(self, most_records: int, most_bytes: int) -> None:
        self.size = 0
        self._most_bytes = most_bytes
        # No record counts as smaller than this, so the one limit keeps the other.
        self._least_size = -(-most_bytes // most_records)
        self._shelves: dict[str, _Shelf] = {}

    def add(self, tenant: str, ids: Collection[str], data: bytes) -> None:
        size = len(data) + ENTRY_BYTES * (1 + len(ids)) + sum(map(getsizeof, ids))
        entry = _Entry(tuple(ids), data, max(size, self._least_size))
        if (shelf := self._shelves.get(tenant)) is None:
            shelf = self._shelves[tenant] = _Shelf()
        shelf.add(entry)
        self.size += entry.size
        if self.size > self._most_bytes:
            self._trim()

    def find(self, request_id: str, tenant: str) -> Iterator[bytes]:
        """Newest first."""
        shelf = self._shelves.get(tenant)
        return reversed(shelf.by_id.get(request_id, []) if shelf else [])

    def tenants(self) -> list[str]:
        return list(self._shelves)

    def _trim(self) -> None:
        shelves = list(self._shelves.values())
        largest = [(-shelf.size, number) for number, shelf in enumerate(shelves)]
        heapify(largest)
        while self.size > self._most_bytes * (1 - TRIM_SHARE):
            number = largest[0][1]
            self.size -= shelves[number].drop_oldest()
            heapreplace(largest, (-shelves[number].size, number))
        self._shelves = {tenant: shelf for tenant, shelf in self._shelves.items() if shelf.entries}
