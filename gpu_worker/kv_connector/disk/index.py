"""Which entry is in each slot of a disk store, and which leaves next. It does no I/O.

Each slot holds one block and has a record of 64 bytes, the same in memory and in the file. A
snapshot fills several slots. The index is only a guide: what is read is held to its checksum.
Entries are looked up by plain bytes, so that a million give the garbage collector nothing to walk.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_worker.kv_connector.entries import Bytes, Key, Shape
from octavo_core.protocol.kv_transfer import STATE

_NAME_BYTES = 25
_IDENT = struct.Struct(f"<hB{_NAME_BYTES}s")  # group, length of the name, name
RECORD = np.dtype(
    [
        ("ident", f"V{_IDENT.size}"),
        ("part", "<u4"),  # of a snapshot
        ("depth", "<u4"),
        ("seal", "<u4"),  # makes the record's words add up to `_SEALED`
        ("stamp", "<u8"),  # the lowest leaves first; 0 in a free slot
        ("checksum", "V16"),
    ]
)
_SEALED = 0x6F637461
_PAGE = 64  # records that are saved together
_CHUNK = 16384  # entries that one call handles while it holds the GIL

Slots = NDArray[np.intp]


class Stored(NamedTuple):
    slots: Sequence[int]
    depth: int
    checksum: bytes


def ident_of(key: Key) -> bytes:
    assert len(key.name) <= _NAME_BYTES
    return _IDENT.pack(key.group, len(key.name), key.name)


def key_of(ident: bytes) -> Key:
    group, length, name = _IDENT.unpack(ident)
    return Key(group, name[:length])


class Index:
    """Its user locks it, except to ask whether it has an entry."""

    def __init__(self, shape: Shape, saved: Bytes, whole_slots: int) -> None:
        """From the records in a file, of whose slots only the first may still be whole."""
        self._shape = shape
        self._records = saved[: len(saved) - len(saved) % RECORD.itemsize].view(RECORD)
        self._first: dict[bytes, int] = {}
        self._snapshots: dict[bytes, list[int]] = {}
        self._unsaved: set[int] = set()  # pages
        self._oldest: list[tuple[int, int]] = []  # slots and their stamps then, the oldest last
        self.size = len(self._records)
        self.damaged = self._take_in(whole_slots)
        self.size = min(self.size, whole_slots)
        stamps = self._records["stamp"][: self.size]
        self._free: list[int] = np.flatnonzero(stamps == 0)[::-1].tolist()
        self._clock = int(stamps.max(initial=0))
        self.used = self.size - len(self._free)

    def __contains__(self, ident: bytes) -> bool:
        return ident in self._first

    @property
    def free(self) -> Sequence[int]:
        return self._free

    def find(self, ident: bytes) -> Stored | None:
        if ident not in self._first:
            return None
        slots = self._slots_of(ident)
        *_, depth, _, _, checksum = self._records[slots[0]].item()
        return Stored(slots, depth, checksum)

    def copy_of_entries(self, group: int | None = None) -> NDArray[np.void]:
        """The first record of each, for `listed`."""
        records = self._records[: self.size]
        chosen = (records["stamp"] > 0) & (records["part"] == 0)
        return records.compress(chosen if group is None else chosen & (_groups(records) == group))

    def touch(self, idents: Sequence[bytes]) -> None:
        """The last becomes the youngest."""
        held = [self._slots_of(ident) for ident in idents if ident in self._first]
        if held:
            slots = np.array([slot for each in held for slot in each])
            stamps = np.arange(len(held), dtype=np.uint64) + (self._clock + 1)
            self._records["stamp"][slots] = stamps.repeat([len(each) for each in held])
            self._clock += len(held)
            self._unsaved.update((slots // _PAGE).tolist())

    def grow(self, count: int) -> None:
        start, self.size = self.size, self.size + count
        if self.size > len(self._records):
            records = np.zeros(self.size * 5 // 4, RECORD)
            records[:start] = self._records[:start]
            self._records = records
        self._free[:0] = range(self.size - 1, start - 1, -1)

    def trim(self) -> None:
        """Give up the free slots at the end."""
        free = set(self._free)
        while self.size - 1 in free:
            self.size -= 1
        self._free = [slot for slot in self._free if slot < self.size]

    def evict(self) -> tuple[Key, int]:
        """Remove the oldest entry. There must be one."""
        stamps = self._records["stamp"]
        while True:
            if not self._oldest:
                held = np.flatnonzero(stamps[: self.size])
                count = min(len(held), _CHUNK)
                slots = held[np.argpartition(stamps[held], count - 1)[:count]]
                slots = slots[np.argsort(stamps[slots])[::-1]]
                self._oldest = list(zip(slots.tolist(), stamps[slots].tolist(), strict=True))
            slot, stamp = self._oldest.pop()
            if stamps[slot] == stamp:
                return self.remove(self._records["ident"][slot].item())

    def remove(self, ident: bytes) -> tuple[Key, int]:
        slots = self._slots_of(ident)
        depth = int(self._records["depth"][slots[0]])
        del self._first[ident]
        self._snapshots.pop(ident, None)
        self._clear(np.array(slots))
        self.used -= len(slots)
        self.give_back(slots)
        return key_of(ident), depth

    def take(self, count: int) -> list[int]:
        """Free slots, to `add` or `give_back`."""
        return [self._free.pop() for _ in range(count)]

    def give_back(self, slots: Sequence[int]) -> None:
        self._free.extend(slots)

    def add(self, ident: bytes, stored: Stored) -> None:
        self._clock += 1
        for part, slot in enumerate(stored.slots):
            self._records[slot] = ident, part, stored.depth, 0, self._clock, stored.checksum
            self._unsaved.add(slot // _PAGE)
        if len(stored.slots) > 1:
            self._snapshots[ident] = list(stored.slots)
        self._first[ident] = stored.slots[0]
        self.used += len(stored.slots)

    def take_unsaved(self, everything: bool = False) -> list[tuple[int, bytes]]:
        """Runs of records that have changed, by their offsets."""
        pages = range(-(-self.size // _PAGE)) if everything else sorted(self._unsaved)
        self._unsaved = set()
        runs = []
        for page in pages:
            records = self._records[: self.size][page * _PAGE : (page + 1) * _PAGE]
            if len(records):
                records["seal"] += (_SEALED - _sums(records)) * (records["stamp"] > 0)
                runs.append((page * _PAGE * RECORD.itemsize, records.tobytes()))
        return runs

    def _slots_of(self, ident: bytes) -> Sequence[int]:
        return self._snapshots.get(ident) or (self._first[ident],)

    def _clear(self, slots: Slots) -> None:
        self._records[slots] = np.zeros((), RECORD)
        self._unsaved.update((slots // _PAGE).tolist())

    def _take_in(self, whole_slots: int) -> int:
        """Clears every record that is not of a whole entry. Returns how many were damaged."""
        records, shape = self._records, self._shape
        groups, written = _groups(records), _words(records).any(axis=1)
        sound = (_sums(records) == _SEALED) & (records["stamp"] > 0)
        sound &= (groups >= STATE) & (groups < shape.groups)
        sound[whole_slots:] = False
        blocks = np.flatnonzero(sound & (groups != STATE))
        for start in range(0, len(blocks), _CHUNK):
            slots = blocks[start : start + _CHUNK]
            self._first.update(zip(records["ident"][slots].tolist(), slots.tolist(), strict=True))
        # A kill can leave some of a snapshot's records, and a power cut an entry's twice.
        parts: dict[bytes, dict[int, int]] = {}
        states = np.flatnonzero(sound & (groups == STATE))
        for slot, (ident, part, *_) in zip(states.tolist(), records[states].tolist(), strict=True):
            parts.setdefault(ident, {})[part] = slot
        kept = np.zeros(len(records), bool)
        for ident, found in parts.items():
            if sorted(found) == list(range(shape.snapshot_blocks)):
                self._snapshots[ident] = [found[part] for part in sorted(found)]
                self._first[ident] = found[0]
                kept[self._snapshots[ident]] = True
        kept[np.fromiter(self._first.values(), np.intp, len(self._first))] = True
        self._clear(np.flatnonzero(written & ~kept))
        return int((written & ~sound).sum())


def listed(records: NDArray[np.void]) -> Iterator[list[tuple[Key, int]]]:
    """Keys and depths, some at a time."""
    for start in range(0, len(records), _CHUNK):
        chunk = records[start : start + _CHUNK]
        yield list(zip(map(key_of, chunk["ident"].tolist()), chunk["depth"].tolist(), strict=True))


def _words(records: NDArray[np.void]) -> NDArray[np.uint32]:
    return records.view("<u4").reshape(len(records), RECORD.itemsize // 4)


def _sums(records: NDArray[np.void]) -> NDArray[np.uint32]:
    return np.asarray(_words(records).sum(axis=1, dtype=np.uint32))


def _groups(records: NDArray[np.void]) -> NDArray[np.int16]:
    return records.view("<i2")[:: RECORD.itemsize // 2]
