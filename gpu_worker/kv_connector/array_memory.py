"""`BlockMemory` for a pool in host memory, whose steps have ended by the time they are launched.

Every copy is a memcpy, during which NumPy lets other threads run.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gpu_worker.kv_connector.entries import Bytes
from gpu_worker.kv_connector.memory import Mark


class _Now:
    def reached(self) -> bool:
        return True

    def wait(self) -> None:
        pass


NOW = _Now()


class ArrayMemory:
    def __init__(self, pool: NDArray[np.uint8]) -> None:
        self._pool = pool  # [blocks, block_bytes]

    def host_buffer(self, blocks: int) -> Bytes:
        """It takes real memory only as it is written."""
        return np.empty(blocks * self._pool.shape[1], np.uint8)

    def mark(self) -> Mark:
        return NOW

    def room_to_evict(self) -> int:
        return len(self._pool)

    def evict(self, block_ids: Sequence[int], into: Sequence[Bytes]) -> Mark:
        self.read(block_ids, into)
        return NOW

    def read(self, block_ids: Sequence[int], into: Sequence[Bytes]) -> None:
        for block, buffer in zip(block_ids, into, strict=True):
            buffer[:] = self._pool[block]

    def write(self, block_ids: Sequence[int], blocks: Sequence[Bytes]) -> None:
        for block, buffer in zip(block_ids, blocks, strict=True):
            self._pool[block] = buffer

    def close(self) -> None:
        pass
