"""The messages of a pull. Small entries share a frame, and a large one spans several.

    | bytes of entries | uint32 place of each entry that begins here | uint32 count of those |

A place is an index into the keys of the call. The data comes first so that it stays aligned. A
frame with neither data nor places shows that the peer is alive.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate, compress, pairwise

import numpy as np

from gpu_worker.kv_connector.entries import Bytes, Key
from gpu_worker.kv_connector.transport import Holder

FRAME_BYTES = 2 << 20  # the most data in a frame
MAX_FRAME_ENTRIES = 1024
MAX_MESSAGE_BYTES = FRAME_BYTES + 4 * (MAX_FRAME_ENTRIES + 1)

Batch = list[tuple[int, Bytes]]


class BadFrame(Exception):
    """A peer has sent what was not asked for."""


def _trailer(places: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(places) + 1}I", *places, len(places))


HEARTBEAT = _trailer(())


def runs(sizes: Sequence[int]) -> Iterator[range]:
    """The places of entries that fit a frame together, or of one that does not."""
    start = total = 0
    for place, size in enumerate(sizes):
        if place > start and (total + size > FRAME_BYTES or place - start == MAX_FRAME_ENTRIES):
            yield range(start, place)
            start, total = place, 0
        total += size
    if sizes:
        yield range(start, len(sizes))


def _cut(data: Bytes, sizes: Sequence[int]) -> list[Bytes]:
    return [data[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]


def write_frames(holder: Holder, keys: Sequence[Key], sizes: Sequence[int]) -> Iterator[bytes]:
    """At least one frame for each read. It holds a frame's data or one entry, whichever is more."""
    buffer = np.empty(max(FRAME_BYTES, max(sizes, default=0)), np.uint8)
    for run in runs(sizes):
        entries = _cut(buffer, sizes[run.start : run.stop])
        found = holder.read(keys[run.start : run.stop], entries)
        places, entries = list(compress(run, found)), list(compress(entries, found))
        if len(entries) != 1:
            yield b"".join([*(entry.data for entry in entries), _trailer(places)])
            continue
        for start in range(0, len(entries[0]), FRAME_BYTES):
            piece = entries[0][start : start + FRAME_BYTES]
            yield b"".join([piece.data, _trailer(() if start else places)])


class FrameReader:
    """Turns one call's frames into whole entries, and trusts none of their numbers."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._last_place = -1
        self._large: Bytes = np.empty(0, np.uint8)  # the entry that spans frames
        self._missing = 0  # bytes of it

    def read(self, frame: bytes) -> Batch:
        """The entries that this frame completes. They are valid until the next is read."""
        data, places = self._split(frame)
        if self._missing and not places:
            return self._continue(data)
        self.finish()
        sizes = [self._sizes[place] for place in places]
        if len(sizes) == 1 and sizes[0] > FRAME_BYTES:
            if len(self._large) != sizes[0]:
                self._large = np.empty(sizes[0], np.uint8)
            self._missing = sizes[0]
            return self._continue(data)
        if len(data) != sum(sizes):
            raise BadFrame(f"{len(data)} bytes for entries of {sum(sizes)}")
        return list(zip(places, _cut(data, sizes), strict=True))

    def finish(self) -> None:
        if self._missing:
            raise BadFrame(f"an entry that is {self._missing} bytes short")

    def _continue(self, data: Bytes) -> Batch:
        if len(data) > self._missing:
            raise BadFrame(f"an entry that is {len(data) - self._missing} bytes too long")
        self._large[len(self._large) - self._missing :][: len(data)] = data
        self._missing -= len(data)
        return [] if self._missing else [(self._last_place, self._large)]

    def _split(self, frame: bytes) -> tuple[Bytes, tuple[int, ...]]:
        count = int.from_bytes(frame[-4:], "little")
        if (end := len(frame) - 4 * (count + 1)) < 0:
            raise BadFrame(f"a frame of {len(frame)} bytes, which is too short")
        places = struct.unpack_from(f"<{count}I", frame, end)
        if any(a >= b for a, b in pairwise([self._last_place, *places, len(self._sizes)])):
            raise BadFrame("an entry twice, or one that was not asked for")
        self._last_place = places[-1] if places else self._last_place
        return np.frombuffer(frame, np.uint8, end), places
