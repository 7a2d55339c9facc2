"""The messages of a pull. Small entries share a frame, and a large one spans several.

    | bytes of entries | uint32 place of each entry that begins here | uint32 count | checksum |

A place is an index into the keys of the call. The data comes first so that it stays aligned. A
frame with neither data nor places shows that the peer is alive. The checksum, XXH3-64 of all before
it, is there because TCP's own has 16 bits, and damaged KV would be cached and passed on.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO
from itertools import accumulate, compress, cycle, pairwise

import numpy as np
from xxhash import xxh3_64_digest

from gpu_worker.kv_connector.entries import Bytes, Key
from gpu_worker.kv_connector.transport import Holder

FRAME_BYTES = 1 << 20  # gRPC copies a frame three times, and this much stays in a CPU's cache
MAX_FRAME_BYTES = 4 << 20  # an entry up to this size is not cut, since joining it is another copy
MAX_FRAME_ENTRIES = 1024
_SUM_BYTES = 8
MAX_MESSAGE_BYTES = MAX_FRAME_BYTES + 4 * (MAX_FRAME_ENTRIES + 1) + _SUM_BYTES

Batch = list[tuple[int, Bytes]]


class BadFrame(Exception):
    """A peer has sent what was not asked for."""


def _trailer(places: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(places) + 1}I", *places, len(places))


def _join(entries: Iterable[Bytes], places: Sequence[int]) -> bytes:
    body = b"".join([*(entry.data for entry in entries), _trailer(places)])
    return body + xxh3_64_digest(body)


HEARTBEAT = _join((), ())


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


class _FrameBuffer:
    """gRPC sends only `bytes`, and to copy an array into those would hold the GIL. But a `BytesIO`
    can be filled in place, and gives its own bytes away if no view of them is left.
    """

    def __init__(self) -> None:
        self._file, self._size = BytesIO(), 0

    def open(self, data_bytes: int, places: Sequence[int]) -> Bytes:
        """The data of the next frame, to be filled."""
        trailer = np.frombuffer(_trailer(places), np.uint8)
        if self._size != (size := data_bytes + len(trailer) + _SUM_BYTES):
            self._file, self._size = BytesIO(bytes(size)), size
        frame = np.frombuffer(self._file.getbuffer(), np.uint8)
        frame[data_bytes:-_SUM_BYTES] = trailer
        return frame[:data_bytes]

    def seal(self) -> bytes:
        with self._file.getbuffer() as frame:
            frame[-_SUM_BYTES:] = xxh3_64_digest(frame[:-_SUM_BYTES])
        return self._file.getvalue()


class FrameWriter:
    """One call's frames, with at least one for each read."""

    def __init__(self, holder: Holder, keys: Sequence[Key], sizes: Sequence[int]) -> None:
        self._holder, self._keys, self._sizes = holder, keys, sizes
        # gRPC still refers to one frame while the next is made.
        self._buffers = cycle([_FrameBuffer(), _FrameBuffer()])
        self._large: Bytes = np.empty(0, np.uint8)

    @property
    def most_bytes(self) -> int:
        """That it holds at once: two frames and gRPC's copy of one, and a large entry."""
        largest = max(self._sizes, default=0)
        if largest > MAX_FRAME_BYTES:
            return 3 * MAX_FRAME_BYTES + largest
        return 3 * max(largest, FRAME_BYTES)

    def __iter__(self) -> Iterator[bytes]:
        for run in runs(self._sizes):
            if self._sizes[run.start] > MAX_FRAME_BYTES:
                yield from self._pieces(run.start)
            else:
                yield self._whole(run)

    def _whole(self, run: range) -> bytes:
        buffer, sizes = next(self._buffers), self._sizes[run.start : run.stop]
        entries = _cut(buffer.open(sum(sizes), run), sizes)
        found = self._holder.read(self._keys[run.start : run.stop], entries)
        if not all(found):
            return _join(compress(entries, found), list(compress(run, found)))
        del entries  # the last views of the buffer
        return buffer.seal()

    def _pieces(self, place: int) -> Iterator[bytes]:
        if len(self._large) != self._sizes[place]:
            self._large = np.empty(self._sizes[place], np.uint8)
        if not all(self._holder.read([self._keys[place]], [self._large])):
            yield HEARTBEAT
            return
        for start in range(0, len(self._large), FRAME_BYTES):
            buffer, piece = next(self._buffers), self._large[start : start + FRAME_BYTES]
            buffer.open(len(piece), () if start else [place])[:] = piece
            yield buffer.seal()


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
        if len(sizes) == 1 and sizes[0] > MAX_FRAME_BYTES:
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
        body = memoryview(frame)[:-_SUM_BYTES]
        if xxh3_64_digest(body) != frame[-_SUM_BYTES:]:
            raise BadFrame("a frame that fails its checksum")
        count = int.from_bytes(body[-4:], "little")
        if (end := len(body) - 4 * (count + 1)) < 0:
            raise BadFrame(f"a frame of {len(frame)} bytes, which is too short")
        places = struct.unpack_from(f"<{count}I", frame, end)
        if any(a >= b for a, b in pairwise([self._last_place, *places, len(self._sizes)])):
            raise BadFrame("an entry twice, or one that was not asked for")
        self._last_place = places[-1] if places else self._last_place
        return np.frombuffer(frame, np.uint8, end), places
