"""What the connector needs of a rank's pool, so that it knows nothing of devices."""

from collections.abc import Callable, Sequence
from typing import Protocol

from gpu_worker.kv_connector.entries import Bytes

Wait = Callable[[], None]  # any thread may call it


class BlockMemory(Protocol):
    """Buffers hold their blocks one after another. No copy makes a step wait for a slow link."""

    def host_buffer(self, blocks: int) -> Bytes:
        """Host memory that copies are quickest to and from."""

    def mark(self) -> Wait:
        """From the steps' thread. Waits for all that has been launched so far."""

    def evict(self, block_ids: Sequence[int], into: Sequence[Bytes]) -> tuple[int, Wait]:
        """From the steps' thread: copy blocks, a buffer each, before later steps overwrite them.

        Returns how many of the first it had room for, and a wait for their buffers.
        """

    def read(self, block_ids: Sequence[int], into: Sequence[Bytes]) -> None:
        """From any other thread, a buffer each. It blocks, and is not ordered with the steps."""

    def write(self, block_ids: Sequence[int], blocks: Sequence[Bytes]) -> None:
        """Likewise. Steps that are launched after it returns see the blocks."""
