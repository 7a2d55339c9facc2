"""Which entry each block of a rank's pool holds, as the plans have said.

Nothing is pinned for a reader. It copies an entry, and then checks that the directory still has it.
That is enough because an entry leaves before the plan that overwrites it is launched, and can be
found only once the plan that wrote it has run. Only the steps' thread changes the directory.
"""

import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence

from gpu_worker.kv_connector.entries import Bytes, Entry, Key, Shape
from gpu_worker.kv_connector.memory import BlockMemory, Mark
from octavo_core.protocol.kv_transfer import KVEntries
from octavo_core.protocol.plan import Plan

# Only plain, flat tuples, which the garbage collector stops tracking. Walking other objects, a few
# for each block of a large pool, would hold up a step for a tenth of a second.
_Key = tuple[int, bytes]  # equal to its `Key`
_Listed = tuple[int, ...]
# A batch is the entries that one plan caches; they count from 1. The block ids come last.
_BATCH, _DEPTH, _BLOCKS = range(3)


class Directory:
    def __init__(self, shape: Shape, memory: BlockMemory) -> None:
        self._shape = shape
        self._memory = memory
        self._by_key: dict[_Key, _Listed] = {}
        self._by_block: dict[int, _Key] = {}  # a snapshot's first block stands for it
        self._added = threading.Condition()  # guards the next three
        self._batches = self._written = 0
        self._unwritten: deque[Mark] = deque()  # of the batches after `_written`
        # Requests are numbered as they are admitted. Each row's, and each block's latest.
        self._admissions = 0
        self._row_users: dict[int, int] = {}
        self._block_users: dict[int, int] = {}

    # ---- From the steps' thread ----

    def note_uses(self, plan: Plan) -> None:
        rows, blocks = self._row_users, self._block_users
        for request in plan.new_requests:
            rows[request.row] = self._admissions = self._admissions + 1
        if len(plan.block_ids):
            for row, block in zip(plan.block_rows.tolist(), plan.block_ids.tolist(), strict=True):
                blocks[block] = rows.get(row, 0)
        for copy in (*plan.restores, *plan.saves):
            blocks[int(copy.block_ids[0])] = rows.get(copy.row, 0)

    def note_loading(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._block_users[entry.block_ids[0]] = self._admissions

    def add(self, entries: KVEntries) -> None:
        """Once the plan that writes them has been launched."""
        mark, by_key, by_block = self._memory.mark(), self._by_key, self._by_block
        with self._added:
            self._batches += 1
            self._unwritten.append(mark)
            for key, depth, block_ids in self._shape.rows(entries):
                if replaced := by_block.pop(block_ids[0], None):
                    del by_key[replaced]
                if earlier := by_key.get(key):
                    del by_block[earlier[_BLOCKS]]
                by_key[key] = self._batches, depth, *block_ids
                by_block[block_ids[0]] = key
            self._settle()
            self._added.notify_all()

    def remove(self, first_blocks: Iterable[int]) -> None:
        for block in first_blocks:
            if key := self._by_block.pop(block, None):
                del self._by_key[key]

    def clear(self) -> None:
        self._by_key.clear()
        self._by_block.clear()

    def inventory(self) -> list[Entry]:
        """While no plan runs: the least recently used first, and a prefix's tail before its head.

        Whoever uses a block also uses those before it, so no head has an older user than its tail.
        """
        users = self._block_users
        listed = self._by_key.items()
        entries = [Entry(Key(*key), each[_DEPTH], list(each[_BLOCKS:])) for key, each in listed]
        return sorted(entries, key=lambda each: (users.get(each.block_ids[0], 0), -each.depth))

    # ---- From any thread ----

    def has(self, keys: Iterable[Key]) -> list[bool]:
        with self._added:
            written = self._settle()
        found = map(self._by_key.get, keys)
        return [each is not None and each[_BATCH] <= written for each in found]

    def await_any(self, keys: Sequence[Key], seconds: float) -> None:
        """Until one of these can be read, or the time is up."""
        deadline = time.monotonic() + seconds
        with self._added:
            self._added.wait_for(lambda: any(key in self._by_key for key in keys), seconds)
        # Its plan is on the device. A mark cannot be waited for with a time limit.
        while not any(self.has(keys)) and time.monotonic() < deadline:
            time.sleep(0.001)

    def read(self, keys: Sequence[Key], into: Sequence[Bytes]) -> list[bool]:
        found = list(map(self._by_key.get, keys))
        with self._added:
            written = self._settle()
        found = [each if each and each[_BATCH] <= written else None for each in found]
        block_ids: list[int] = []
        buffers: list[Bytes] = []
        for listed, buffer in zip(found, into, strict=True):
            if listed:
                block_ids += listed[_BLOCKS:]
                buffers += self._shape.split(buffer)
        if block_ids:
            self._memory.read(block_ids, buffers)
        still = map(self._by_key.get, keys)
        return [each is not None and each is now for each, now in zip(found, still, strict=True)]

    def _settle(self) -> int:
        while self._unwritten and self._unwritten[0].reached():
            self._unwritten.popleft()
            self._written += 1
        return self._written
