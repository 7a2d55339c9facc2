"""Which entry each block of a rank's pool holds, as the plans have said.

Nothing is pinned for a reader. It copies an entry, and then checks that the directory still has it.
That is enough because an entry leaves before the plan that overwrites it is launched, and can be
found only once the plan that wrote it has run. Only the steps' thread changes the directory.
"""

import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpu_worker.kv_connector.entries import Bytes, Entry, Key, Shape
from gpu_worker.kv_connector.memory import BlockMemory, Mark
from octavo_core.protocol.plan import Plan


class _Listed(NamedTuple):
    entry: Entry
    batch: int  # the entries that one plan caches; they count from 1


class Directory:
    def __init__(self, shape: Shape, memory: BlockMemory) -> None:
        self._shape = shape
        self._memory = memory
        self._by_key: dict[Key, _Listed] = {}
        self._by_block: dict[int, Key] = {}  # a snapshot's first block stands for it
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

    def add(self, entries: Iterable[Entry]) -> None:
        """Once the plan that writes them has been launched."""
        mark = self._memory.mark()
        with self._added:
            self._batches += 1
            self._unwritten.append(mark)
            for entry in entries:
                self.remove(entry.block_ids[:1])
                if earlier := self._by_key.get(entry.key):
                    del self._by_block[earlier.entry.block_ids[0]]
                self._by_key[entry.key] = _Listed(entry, self._batches)
                self._by_block[entry.block_ids[0]] = entry.key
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
        entries = [each.entry for each in self._by_key.values()]
        return sorted(entries, key=lambda each: (users.get(each.block_ids[0], 0), -each.depth))

    # ---- From any thread ----

    def has(self, keys: Iterable[Key]) -> list[bool]:
        with self._added:
            written = self._settle()
        return [each is not None and each.batch <= written for each in map(self._by_key.get, keys)]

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
        found = [each if each and each.batch <= written else None for each in found]
        block_ids: list[int] = []
        buffers: list[Bytes] = []
        for listed, buffer in zip(found, into, strict=True):
            if listed:
                block_ids += listed.entry.block_ids
                buffers += self._shape.split(buffer)
        if block_ids:
            self._memory.read(block_ids, buffers)
        return [each is not None and self._by_key.get(each.entry.key) is each for each in found]

    def _settle(self) -> int:
        while self._unwritten and self._unwritten[0].reached():
            self._unwritten.popleft()
            self._written += 1
        return self._written
