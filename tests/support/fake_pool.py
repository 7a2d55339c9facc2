"""A fake model's KV pool: what each slot was computed from, and each snapshot's states.

It is a `BlockMemory`. A block's bytes are that record, so one that comes back from a tier or a peer
changed, or in the wrong place, fails the step that reads it. As on a GPU, a step is not over when
it has been launched: until it is, a copy out of a block that it writes gives rubbish, and a copy
into a block that it uses is lost.
"""

import time
from typing import NamedTuple

import numpy as np

REJECTED = -1  # the state in the slot of a draft that was not accepted
_HEADER = 2  # words: a snapshot's piece counted from 1, and how many states it can go on from


class Deadline(NamedTuple):
    """The `Mark` of timed steps."""

    ends: float

    def reached(self):
        return time.monotonic() >= self.ends

    def wait(self):
        while not self.reached():
            time.sleep(max(0.0, self.ends - time.monotonic()))


class FakePool:
    def __init__(self, spec):
        self.slots = {}  # by block and offset: the cache group and the state
        self.snapshots = {}  # by block: which piece it is, and the states
        self.busy_until = time.monotonic()
        self._spec = spec
        self._offsets = range(spec.model.block_size)
        self._first_slot = _HEADER + spec.spec_tokens + 1
        self.block_bytes = 8 * (self._first_slot + 2 * spec.model.block_size)
        self._written_until, self._used_until = {}, {}

    def launched(self, written, read):
        """The blocks of the steps that end at `busy_until`."""
        self._written_until |= dict.fromkeys(written, self.busy_until)
        self._used_until |= dict.fromkeys(written | read, self.busy_until)

    def host_buffer(self, blocks):
        return np.zeros(blocks * self.block_bytes, np.uint8)

    def mark(self):
        return Deadline(self.busy_until)

    def room_to_evict(self):
        return self._spec.num_blocks

    def evict(self, block_ids, into):
        for block, buffer in zip(block_ids, into, strict=True):
            buffer[:] = self._encode(block)
        return self.mark()

    def read(self, block_ids, into):
        for block, buffer in zip(block_ids, into, strict=True):
            early = time.monotonic() < self._written_until.get(block, 0.0)
            buffer[:] = 0 if early else self._encode(block)

    def write(self, block_ids, blocks):
        for block, buffer in zip(block_ids, blocks, strict=True):
            assert 0 <= block < self._spec.num_blocks and len(buffer) == self.block_bytes
            early = time.monotonic() < self._used_until.get(block, 0.0)
            self._decode(block, bytes(self.block_bytes) if early else buffer.tobytes())

    def close(self):
        pass

    def _encode(self, block):
        piece, states = self.snapshots.get(block, (-1, ()))
        words = [piece + 1, len(states), *states]
        words += [0] * (self._first_slot - len(words))
        for offset in self._offsets:
            group, state = self.slots.get((block, offset), (-1, 0))
            words += group + 1, state
        return np.array(words, np.int64).view(np.uint8)

    def _decode(self, block, data):
        words = np.frombuffer(data, np.int64).tolist()
        piece, count = words[:_HEADER]
        self.snapshots[block] = piece - 1, words[_HEADER : self._first_slot][:count]
        slots = words[self._first_slot :]
        for offset, group, state in zip(self._offsets, slots[::2], slots[1::2], strict=True):
            self.slots[block, offset] = group - 1, state
