"""The prefixes in one lower tier of one replica, as its worker has reported them.

A disk may hold a million. Growing, listing or freeing one table of that size would stop the
scheduler for many steps, so they lie in small tables, by the first byte of their hash. If
Redis has no room for them all, only some tables are *shown*. A prompt has several prefixes in each
doubling of its length, so routers then know it less exactly.
"""

import asyncio
from collections.abc import Iterator

TABLES = 256
MAX_PREFIXES = 1 << 20  # further ones are in the tier, but routers do not learn of them


class TierContents:
    def __init__(self, shown: int) -> None:
        self.shown = shown
        # A hash -> a bit for each attention rank that has the prefix here.
        self._tables: list[dict[bytes, int]] = [{} for _ in range(TABLES)]

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash[0] < self.shown and block_hash in self._tables[block_hash[0]]

    def add(self, block_hash: bytes, attention_rank: int) -> bool:
        """Whether the prefix is new to the tier, and shown."""
        table = self._tables[block_hash[0]]
        ranks = table.get(block_hash, 0)
        if not ranks and len(table) >= MAX_PREFIXES // TABLES:
            return False
        table[block_hash] = ranks | 1 << attention_rank
        return not ranks and block_hash[0] < self.shown

    def discard(self, block_hash: bytes, attention_rank: int) -> bool:
        """Whether the prefix has now left the tier."""
        table = self._tables[block_hash[0]]
        if not (ranks := table.get(block_hash)):
            return False
        if others := ranks & ~(1 << attention_rank):
            table[block_hash] = others
        else:
            del table[block_hash]
        return not others

    def batches(self, size: int) -> Iterator[list[bytes]]:
        """Every shown prefix that stays meanwhile. A batch is true at the moment it is given."""
        waiting: list[bytes] = []
        for number, table in enumerate(self._tables, 1):
            waiting += table
            while len(waiting) >= (size if number < TABLES else 1):
                batch, waiting = waiting[:size], waiting[size:]
                yield [block_hash for block_hash in batch if block_hash in self]

    def clear_gradually(self, first: int = 0) -> None:
        """Empty one table in each turn of the event loop."""
        self._tables[first].clear()
        if first + 1 < TABLES:
            asyncio.get_running_loop().call_soon(self.clear_gradually, first + 1)
