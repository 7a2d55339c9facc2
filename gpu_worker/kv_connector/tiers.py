"""A rank's tiers as one store: its pool, then host memory, then the disk.

Entries only ever move down, and reach a tier before they leave the one above. So a reader who looks
from the top down finds an entry even while it moves.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from gpu_worker.kv_connector.directory import Directory
from gpu_worker.kv_connector.entries import Bytes, Key, Shape
from gpu_worker.kv_connector.host_tier import HostTier
from octavo_core.protocol.kv_transfer import Tier, Tiers

# By cache group: the bytes of an entry that hold none of its KV.
Padding = Mapping[int, Sequence[slice]]
Read = Callable[[Sequence[Key], Sequence[Bytes]], list[bool]]

BATCH_BYTES = 16 * 2**20  # that are copied between two looks at the clock


class Disk(Protocol):
    """Any thread may call it, and it raises nothing. Only `read` and `write` wait for the disk."""

    @property
    def capacity(self) -> int: ...

    @property
    def used(self) -> int: ...

    @property
    def damaged(self) -> int: ...

    @property
    def fault(self) -> str: ...

    def __contains__(self, key: Key, /) -> bool: ...

    def entries(self, group: int, /) -> list[tuple[Key, int]]: ...

    def read(self, keys: Sequence[Key], into: Sequence[Bytes], /) -> list[bool]: ...

    def write(self, entries: Sequence[tuple[Key, int, Bytes]], /) -> None: ...

    def touch(self, keys: Sequence[Key], /) -> None:
        """The last will stay longest."""

    def forget(self, keys: Sequence[Key], /) -> None: ...

    def close(self) -> None: ...


class TieredStore:
    """The `Holder` that peers read from."""

    def __init__(
        self,
        shape: Shape,
        directory: Directory,
        host: HostTier | None,
        disk: Disk | None,
        *,
        host_is_buffer: bool,
        padding: Padding | None,
    ) -> None:
        """If `host_is_buffer`, host memory holds only what is on its way to the disk."""
        self.shape = shape
        self.directory = directory
        self.host = host
        self.disk = disk
        self.host_tier = Tier.DISK if host_is_buffer else Tier.HOST  # what others are told of it
        self._padding = padding or {}

    def holdings(self, names: Sequence[bytes], wait_seconds: float = 0.0) -> Tiers:
        groups = self.shape.all_groups
        keys = [Key(group, name) for name in names for group in groups]
        first = keys[: len(groups)]
        if wait_seconds > 0 and first and not any(map(self.tier_below, first)):
            self.directory.await_any(first, wait_seconds)
        found = [Tier.DEVICE if has else Tier.NONE for has in self.directory.has(keys)]
        if self.host or self.disk is not None:
            found = [tier or self.tier_below(key) for tier, key in zip(found, keys, strict=True)]
            pairs = zip(found, keys, strict=True)
            self.touch([key for tier, key in pairs if tier > Tier.DEVICE][::-1])
        tiers = np.zeros((self.shape.groups + 1, len(names)), np.uint8)
        tiers[groups] = np.array(found, np.uint8).reshape(len(names), len(groups)).T
        return tiers.ravel()

    def tier_below(self, key: Key) -> Tier:
        """The quickest that has it, the pool aside."""
        if self.host and key in self.host:
            return self.host_tier
        return Tier.DISK if self.disk is not None and key in self.disk else Tier.NONE

    def touch(self, keys: Sequence[Key]) -> None:
        if self.host:
            self.host.touch(keys)
        if self.disk is not None:
            self.disk.touch(keys)

    def read(self, keys: Sequence[Key], into: Sequence[Bytes]) -> list[bool]:
        stores = self.directory, self.host, self.disk
        return self._read([each.read for each in stores if each is not None], keys, into)

    def read_above_disk(self, keys: Sequence[Key], into: Sequence[Bytes]) -> list[bool]:
        return self._read([each.read for each in (self.directory, self.host) if each], keys, into)

    def _read(self, reads: list[Read], keys: Sequence[Key], into: Sequence[Bytes]) -> list[bool]:
        found = [False] * len(keys)
        for read in reads:
            if missing := [place for place, has in enumerate(found) if not has]:
                more = read([keys[i] for i in missing], [into[i] for i in missing])
                for place, has in zip(missing, more, strict=True):
                    found[place] = has
        # A block's padding holds what was there before, which may be another API key's KV.
        for key, buffer in zip(keys, into, strict=True):
            for span in self._padding.get(key.group, ()):
                buffer[span] = 0
        return found


def batch_blocks(shape: Shape) -> int:
    return max(1, BATCH_BYTES // shape.block_bytes, shape.snapshot_blocks)


def batches(shape: Shape, keys: Sequence[Key]) -> Iterator[slice]:
    """Runs of `keys` that fill at most `batch_blocks`."""
    most, start, blocks = batch_blocks(shape), 0, 0
    for place, key in enumerate(keys):
        if blocks + shape.blocks_of(key.group) > most:
            yield slice(start, place)
            start, blocks = place, 0
        blocks += shape.blocks_of(key.group)
    if blocks:
        yield slice(start, len(keys))


def new_scratch(shape: Shape) -> Bytes:
    """Room for any batch."""
    return np.empty(batch_blocks(shape) * shape.block_bytes, np.uint8)


def lay_out(shape: Shape, keys: Sequence[Key], scratch: Bytes) -> list[Bytes]:
    """A buffer for each, cut from the start of `scratch`."""
    buffers, end = [], 0
    for key in keys:
        start, end = end, end + shape.bytes_of(key.group)
        buffers.append(scratch[start:end])
    return buffers
