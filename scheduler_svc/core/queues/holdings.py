"""How much of the KV pool each API key holds, in tokens of all the cache groups together.

It is an estimate, which costs nothing as blocks come and go. A prefix that several of a key's
requests share counts once, and a sliding window counts no more than its length.
"""

from bisect import bisect_left, insort
from collections import Counter, defaultdict

import numpy as np

from octavo_core.protocol.replica import ReplicaSpec
from scheduler_svc.core.kv_cache.prefix_cache import shared_depth
from scheduler_svc.core.queues.shares import ByKey, Shares
from scheduler_svc.core.row_table import RowTable

Hashes = list[bytes]  # of the blocks that a request may share with others


class Holdings:
    def __init__(self, spec: ReplicaSpec, shares: Shares) -> None:
        self._shares = shares
        self._block_size = spec.model.block_size
        groups = Counter(group.window for group in spec.kv_groups)
        self._parts = {window: count / groups.total() for window, count in groups.items()}
        # By row.
        self._admitted = np.zeros(spec.max_num_seqs, np.int32)
        self._hashes: dict[int, Hashes] = {}
        # By slot. The prefixes are sorted, so each has most in common with one of its neighbours.
        self._prefixes: defaultdict[int, list[Hashes]] = defaultdict(list)
        self._repeated: ByKey = np.zeros(0)  # the tokens that its rows count more than once

    def add(self, row: int, slot: int, tokens: int, hashes: Hashes) -> None:
        self._admitted[row], self._hashes[row] = tokens, hashes
        if hashes:
            self._repeats()[slot] += self._in_common(slot, hashes)
            insort(self._prefixes[slot], hashes)

    def remove(self, row: int, slot: int) -> None:
        if hashes := self._hashes.pop(row):
            prefixes = self._prefixes[slot]
            del prefixes[bisect_left(prefixes, hashes)]
            self._repeated[slot] -= self._in_common(slot, hashes)

    def by_key(self, table: RowTable) -> ByKey:
        shares, lengths = self._shares, np.maximum(table.slots, self._admitted)
        distinct = shares.over_rows(lengths) - self._repeats()
        held = np.zeros(len(distinct))
        for window, part in self._parts.items():
            windows = shares.over_rows(np.minimum(lengths, window)) if window else distinct
            held += part * np.minimum(distinct, windows)
        return held

    def added_by(self, slot: int, tokens: int, hashes: Hashes) -> float:
        """What a key would hold more with a request of this length."""
        new = tokens - self._in_common(slot, hashes)
        return sum(part * min(new, window or new) for window, part in self._parts.items())

    def _in_common(self, slot: int, hashes: Hashes) -> int:
        """The tokens of a prefix that the key's running requests have too."""
        prefixes = self._prefixes[slot]
        place = bisect_left(prefixes, hashes)
        neighbours = prefixes[max(place - 1, 0) : place + 1]
        return self._block_size * max(
            (shared_depth(hashes, each) for each in neighbours), default=0
        )

    def _repeats(self) -> ByKey:
        if missing := len(self._shares.weights) - len(self._repeated):
            self._repeated = np.pad(self._repeated, (0, missing))
        return self._repeated
