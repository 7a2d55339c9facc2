"""What the prefix cache holds: blocks of KV, and snapshots of recurrent state."""

from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class CacheEntry:
    """A block in the prefix cache."""

    group: int
    hash: bytes
    block: int
    depth: int  # 1 for a prompt's first block


@dataclass(slots=True, eq=False)
class Snapshot(CacheEntry):
    """Recurrent state in the prefix cache. Its hash is empty until its tokens are known."""

    rest: list[int]  # its blocks after the first
    users: int = 0  # requests that have had it, less those whose output has since replaced it

    @property
    def blocks(self) -> list[int]:
        return [self.block, *self.rest]
