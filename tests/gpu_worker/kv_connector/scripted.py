"""Reads a rank's entries, each checked by its marker, and holds up its copies."""

import numpy as np

from gpu_worker.kv_connector.array_memory import ArrayMemory
from gpu_worker.kv_connector.memory import PendingCopy
from tests.support.kv_ranks import marker


def read(rank, entries):
    """As a peer does. Returns whether each was found, having checked those that were."""
    buffers = [np.empty(rank.shape.bytes_of(each.key.group), np.uint8) for each in entries]
    found = rank.connector.store.read([each.key for each in entries], buffers)
    for entry, buffer, whole in zip(entries, buffers, found, strict=True):
        assert not whole or np.array_equal(buffer, marker(entry.key, rank.shape))
    return found


def on_disk(rank, entries):
    return [entry.key in rank.connector.store.disk for entry in entries]


class SlowLink(ArrayMemory):
    """A fake of a GPU's: it stages up to three blocks, and sends them when it is told to."""

    def __init__(self, pool):
        super().__init__(pool)
        self.staged = []

    def room_to_evict(self):
        return 3 - sum(len(blocks) for blocks, _, _ in self.staged)

    def evict(self, block_ids, into):
        self.staged.append((self._pool[block_ids], into, copy := PendingCopy()))
        return copy

    def send(self):
        for blocks, into, copy in self.staged:
            with copy.running():
                for block, buffer in zip(blocks, into, strict=True):
                    buffer[:] = block
        self.staged = []


def overtake_next_read(rank, step):
    """`step` runs once the host tier has found its next entry, and before that is copied."""
    host = rank.connector.store.host

    steps, usual = [step], host.find

    def find(key):
        entry = usual(key)
        if steps:
            steps.pop()()
        return entry

    host.find = find
