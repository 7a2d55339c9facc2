"""One rank's files of KV: slots of one block each, and an index of them.

A slot's record is cleared before its bytes change and written after, so a kill at any moment leaves
only whole entries. Nothing is synced: what a power cut tears fails its checksum, which covers the
layout, the key and the bytes. One thread writes. Any may read, and none waits for another's I/O.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from threading import Lock

import numpy as np
from xxhash import xxh3_128

from gpu_worker.kv_connector.disk.folder import BLOCKS, HEADER_BYTES, INDEX, File, Folder, Header
from gpu_worker.kv_connector.disk.index import RECORD, Index, Stored, ident_of, listed
from gpu_worker.kv_connector.disk.threads import Task
from gpu_worker.kv_connector.entries import Bytes, Key, Shape

VERSION = 1  # of the files' form
Changed = Callable[[list[tuple[Key, int]]], None]  # keys and depths that have entered or left


def slot_bytes(shape: Shape) -> int:
    return shape.block_bytes + RECORD.itemsize


class Store:
    """For reading. That needs no lock on the files, since nothing read is trusted."""

    def __init__(self, name: str, shape: Shape, index: File, blocks: File) -> None:
        self.name, self._shape = name, shape
        self._index_file, self._blocks = index, blocks
        saved = np.empty(max(index.stat().st_size - HEADER_BYTES, 0), np.uint8)
        saved = saved[: index.read_into(saved, HEADER_BYTES)]
        self._index = Index(shape, saved, blocks.stat().st_size // shape.block_bytes)
        self._lock = Lock()
        self._context = f"{VERSION} {shape.layout} ".encode()

    @property
    def used(self) -> int:
        return self._index.used

    def __contains__(self, ident: bytes) -> bool:
        return ident in self._index

    def entries(self, group: int | None = None) -> Iterator[list[tuple[Key, int]]]:
        with self._lock:
            return listed(self._index.copy_of_entries(group))

    def find(self, ident: bytes) -> Stored | None:
        with self._lock:
            return self._index.find(ident)

    def read_ahead(self, stored: Stored) -> None:
        """A prefix's slots run backwards as a rule, which the kernel would not foresee."""
        if hasattr(os, "posix_fadvise"):
            size = self._shape.block_bytes
            for slot in stored.slots:
                os.posix_fadvise(self._blocks.descriptor, slot * size, size, os.POSIX_FADV_WILLNEED)

    def read(self, ident: bytes, stored: Stored, into: Bytes) -> bool:
        for slot, block in zip(stored.slots, into.reshape(len(stored.slots), -1), strict=True):
            if self._blocks.read_into(block, slot * len(block)) < len(block):
                return False
        return self._checksum(ident, into) == stored.checksum

    def forget(self, idents: Sequence[bytes]) -> list[tuple[Key, int]]:
        with self._lock:
            return [self._index.remove(ident) for ident in idents if ident in self._index]

    def discard(self, ident: bytes, stored: Stored) -> bool:
        """False if it was evicted while it was being read, which is no damage."""
        with self._lock:
            if self._index.find(ident) != stored:
                return False
            self._index.remove(ident)
            return True

    def _checksum(self, ident: bytes, data: Bytes) -> bytes:
        digest = xxh3_128(self._context + ident)
        digest.update(data.data)
        return digest.digest()


class OwnStore(Store):
    """For the rank that holds the lock on `index`."""

    def __init__(self, folder: Folder, name: str, shape: Shape, index: File, capacity: int) -> None:
        self.folder, self._capacity = folder, capacity
        blocks = folder.open(name + BLOCKS, writes=True)
        index.cut_to(HEADER_BYTES + capacity * RECORD.itemsize)
        super().__init__(name, shape, index, blocks)
        self.damaged_at_start = self._index.damaged
        self._saved_all = True
        self._cut_to_size()

    @property
    def slots(self) -> int:
        return self._index.size

    def is_in_place(self) -> bool:
        files = (INDEX, self._index_file), (BLOCKS, self._blocks)
        return all(self.folder.has(self.name + suffix, file) for suffix, file in files)

    def touch(self, idents: Sequence[bytes]) -> None:
        with self._lock:
            self._index.touch(idents)

    def growth_for(self, entries: Sequence[tuple[Key, int, Bytes]]) -> int:
        """The new slots that it would take, before it evicts."""
        lacking = (key for key, _, _ in entries if ident_of(key) not in self)
        wanted = sum(self._shape.blocks_of(key.group) for key in lacking) - len(self._index.free)
        return max(0, min(wanted, self._capacity - self._index.size))

    def write(
        self, entries: Sequence[tuple[Key, int, Bytes]], growth: int, task: Task, changed: Changed
    ) -> None:
        """The last will stay longest. If they do not all fit, the first are left out."""
        with self._lock:
            self._index.grow(growth)
            wanted = self._last_that_fit(entries)
            self._index.touch(list(wanted))
            places, changes = self._allocate(wanted)
        try:
            self.save()
            for ident, slots in list(places.items()):
                key, depth, data = wanted[ident]
                for slot, block in zip(slots, data.reshape(len(slots), -1), strict=True):
                    self._blocks.write(block, slot * len(block))
                stored = Stored(slots, depth, self._checksum(ident, data))
                if task.abandoned:  # so `data` may have changed meanwhile
                    break
                with self._lock:
                    self._index.add(ident, stored)
                del places[ident]
                changes.append((key, depth))
        finally:
            with self._lock:
                self._index.touch(list(wanted))
                if places:
                    self._index.give_back([slot for each in places.values() for slot in each])
                    self._index.trim()
            changed(changes)
            if places:
                self._cut_to_size()
        self.save()

    def save(self, everything: bool = False) -> None:
        with self._lock:
            runs = self._index.take_unsaved(everything or not self._saved_all)
        self._saved_all = False
        for offset, records in runs:
            self._index_file.write(records, HEADER_BYTES + offset)
        self._saved_all = True

    def keep_up(self, header: Header) -> None:
        """Save what has changed, and mend an index that someone has cut."""
        size = self._index_file.stat().st_size
        if os.pread(self._index_file.descriptor, HEADER_BYTES, 0) != (text := header.encode()):
            self._index_file.write(text, 0)
        self.save(everything=size < HEADER_BYTES + self._index.size * RECORD.itemsize)

    def try_writing(self) -> None:
        """Raises unless the disk would now take a block, where the next may go."""
        index, size = self._index, self._shape.block_bytes
        with self._lock:
            slots = [index.size] if index.size < self._capacity else index.free[-1:]
        try:
            for slot in slots:
                self._blocks.write(bytes(size), slot * size)
        finally:
            self._cut_to_size()

    def close(self) -> None:
        try:
            self.save()
            os.utime(self._index_file.descriptor)
        finally:
            self._index_file.unlock()

    def _last_that_fit(
        self, entries: Sequence[tuple[Key, int, Bytes]]
    ) -> dict[bytes, tuple[Key, int, Bytes]]:
        room, fitting = self._index.size, {}
        for entry in reversed(entries):
            ident, blocks = ident_of(entry[0]), self._shape.blocks_of(entry[0].group)
            if ident not in fitting and blocks <= room:
                fitting[ident], room = entry, room - blocks
        return dict(reversed(fitting.items()))

    def _allocate(
        self, wanted: dict[bytes, tuple[Key, int, Bytes]]
    ) -> tuple[dict[bytes, list[int]], list[tuple[Key, int]]]:
        """Slots for those that it lacks, and what was evicted for them."""
        places, evicted = {}, []
        for ident, (key, _, _) in wanted.items():
            if ident not in self._index:
                count = self._shape.blocks_of(key.group)
                while len(self._index.free) < count:
                    evicted.append(self._index.evict())
                places[ident] = self._index.take(count)
        return places, evicted

    def _cut_to_size(self) -> None:
        self._blocks.cut_to(self._index.size * self._shape.block_bytes)
        self._index_file.cut_to(HEADER_BYTES + self._index.size * RECORD.itemsize)
