"""The host tier: evicted entries in host memory, in slots of one block. A snapshot takes several.

The least recently used entry gives way. The pool evicts a prefix from its tail, so the head arrives
last and stays longest; whoever uses a prefix here touches it in that order too.

Entries lie in two queues, the old and the young. With a disk, the first of the young are spilled
to it and so grow old, well before their slots are needed. A reader copies an entry and then checks
that it is still there, as in the `Directory`.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from gpu_worker.kv_connector.entries import Bytes, Entry, Key, Shape
from gpu_worker.kv_connector.memory import BlockMemory, CopyFailed, Mark

Changed = Callable[[list[tuple[Key, int]]], None]  # entries, with depths, that entered or left


@dataclass(slots=True, eq=False)
class HostEntry:
    key: Key
    depth: int
    slots: list[int]
    filled: Mark | None = None  # None until its copy has been started
    uses: int = 0


Reserved = list[tuple[Entry, HostEntry]]  # each in the pool, and its slots


class HostTier:
    def __init__(
        self, shape: Shape, memory: BlockMemory, capacity: int, changed: Changed, young: int
    ) -> None:
        """`young` blocks may wait unspilled."""
        self.capacity = capacity
        self.used = 0
        self._shape = shape
        self._slots = memory.host_buffer(capacity).reshape(capacity, shape.block_bytes)
        self._changed = changed
        self._lock = threading.Condition()
        self._entries: dict[Key, HostEntry] = {}
        self._old: OrderedDict[Key, HostEntry] = OrderedDict()
        self._young: OrderedDict[Key, HostEntry] = OrderedDict()
        self._young_blocks, self._most_young = 0, young
        self._unused = iter(range(capacity))  # these cost a CPU no memory, so they are taken last
        self._free: list[int] = []
        self._draining: list[tuple[Mark, list[int]]] = []  # removed while they were being filled
        self._closed = False

    def __contains__(self, key: Key) -> bool:
        return key in self._entries

    def entries(self) -> list[HostEntry]:
        """The first to give way comes first."""
        with self._lock:
            return [*self._old.values(), *self._young.values()]

    def buffers(self, entry: HostEntry) -> list[Bytes]:
        return [self._slots[slot] for slot in entry.slots]

    # ---- Storing ----

    def reserve(self, entries: Sequence[Entry], spared: Iterable[Key]) -> Reserved:
        """Slots for those that it lacks, the last first, as far as there is room.

        None of the `spared` gives way to them. Pass each to `filling` or to `remove`.
        """
        reserved: Reserved = []
        changes: list[tuple[Key, int]] = []
        keys = dict.fromkeys([*spared, *(entry.key for entry in entries)])
        with self._lock:
            draining, self._draining = self._draining, []
            for each in draining:
                self._release(*each)
            self._touch(keys)
            for entry in reversed(entries):
                if entry.key in self._entries or len(entry.block_ids) > self.capacity:
                    continue
                if not self._make_room(len(entry.block_ids), keys, changes):
                    break
                slots = [self._take_slot() for _ in entry.block_ids]
                self._entries[entry.key] = kept = HostEntry(entry.key, entry.depth, slots)
                reserved.append((entry, kept))
                changes.append((entry.key, entry.depth))
            self._touch(keys)
            self._wake_spiller()
        self._changed(changes)
        return reserved

    def filling(self, entries: Iterable[HostEntry], filled: Mark) -> None:
        with self._lock:
            for entry in entries:
                entry.filled = filled
            self._wake_spiller()

    def remove(self, entries: Iterable[HostEntry]) -> None:
        with self._lock:
            gone = [self._remove(each) for each in entries if self.has(each)]
            self._wake_spiller()  # it may have been waiting for one of them to be filled
        self._changed(gone)

    def forget(self, keys: Iterable[Key]) -> None:
        self.remove(list(filter(None, map(self._entries.get, keys))))

    def _make_room(self, blocks: int, kept: dict[Key, None], gone: list[tuple[Key, int]]) -> bool:
        while self.used + blocks > self.capacity:
            first = next(iter((self._old or self._young).values()), None)
            if not (first and first.filled and first.filled.reached()) or first.key in kept:
                return False
            gone.append(self._remove(first))
        return True

    def _take_slot(self) -> int:
        self.used += 1
        return self._free.pop() if self._free else next(self._unused)

    def _remove(self, entry: HostEntry) -> tuple[Key, int]:
        self._unqueue(entry)
        del self._entries[entry.key]
        self._release(entry.filled, entry.slots)
        return entry.key, entry.depth

    def _release(self, filled: Mark | None, slots: list[int]) -> None:
        if filled and not filled.reached():
            self._draining.append((filled, slots))
        else:
            self._free += slots
            self.used -= len(slots)

    # ---- Order ----

    def touch(self, keys: Iterable[Key]) -> None:
        """Count them as just used. The last will stay longest."""
        with self._lock:
            self._touch(keys)
            self._wake_spiller()

    def demote(self, keys: Iterable[Key]) -> None:
        """The pool has these again, and will hand them back. The last will give way first."""
        with self._lock:
            for entry in filter(None, map(self._entries.get, keys)):
                if entry.filled and entry.filled.reached():
                    self._unqueue(entry)
                    self._old[entry.key] = entry
                    self._old.move_to_end(entry.key, last=False)

    def _touch(self, keys: Iterable[Key]) -> None:
        for entry in filter(None, map(self._entries.get, keys)):
            self._unqueue(entry)
            self._young[entry.key] = entry
            self._young_blocks += len(entry.slots)
            entry.uses += 1

    def _unqueue(self, entry: HostEntry) -> None:
        if self._young.pop(entry.key, None):
            self._young_blocks -= len(entry.slots)
        else:
            self._old.pop(entry.key, None)

    # ---- Spilling ----

    def due_to_spill(self, most_blocks: int) -> list[tuple[HostEntry, int]]:
        """Waits for some, and gives each with its `uses`. It is empty once the tier is closed."""
        with self._lock:
            self._lock.wait_for(lambda: self._closed or self._is_due())
            due, blocks = [], min(most_blocks, self._young_blocks - self._most_young)
            for entry in self._young.values():
                if self._closed or blocks <= 0 or not entry.filled:
                    break
                due.append((entry, entry.uses))
                blocks -= len(entry.slots)
            return due

    def spilled(self, due: Iterable[tuple[HostEntry, int]]) -> None:
        """One that was touched meanwhile stays young."""
        with self._lock:
            for entry, uses in due:
                if self._young.get(entry.key) is entry and entry.uses == uses:
                    self._unqueue(entry)
                    self._old[entry.key] = entry

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._lock.notify_all()

    def _is_due(self) -> bool:
        if self._young_blocks <= self._most_young:
            return False
        return next(iter(self._young.values())).filled is not None

    def _wake_spiller(self) -> None:
        if self._is_due():
            self._lock.notify_all()

    # ---- Reading ----

    def find(self, key: Key) -> HostEntry | None:
        """Waits for its copy. Once it has been read, ask whether the tier still `has` it."""
        entry = self._entries.get(key)
        if not (entry and entry.filled):
            return None
        try:
            entry.filled.wait()
        except CopyFailed:
            self.remove([entry])
            return None
        return entry

    def has(self, entry: HostEntry) -> bool:
        return self._entries.get(entry.key) is entry

    def read(self, keys: Sequence[Key], into: Sequence[Bytes]) -> list[bool]:
        found = []
        for entry, buffer in zip(map(self.find, keys), into, strict=True):
            if entry:
                for block, slot in zip(self._shape.split(buffer), entry.slots, strict=True):
                    block[:] = self._slots[slot]
            found.append(entry is not None and self.has(entry))
        return found
