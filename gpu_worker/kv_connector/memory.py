"""What the connector needs of a rank's pool, so that it knows nothing of devices."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from gpu_worker.kv_connector.entries import Bytes


class Mark(Protocol):
    """The end of some work that goes on in the background. Any thread may call it."""

    def reached(self) -> bool: ...

    def wait(self) -> None:
        """Raises if the work has failed."""


class BlockMemory(Protocol):
    """Buffers hold their blocks one after another. No copy makes a step wait for a slow link."""

    def host_buffer(self, blocks: int) -> Bytes:
        """At start-up: host memory that copies are quickest to and from."""

    def mark(self) -> Mark:
        """From the steps' thread. The end of all that has been launched so far."""

    def room_to_evict(self) -> int:
        """From the steps' thread. The most blocks that `evict` can take at present."""

    def evict(self, block_ids: Sequence[int], into: Sequence[Bytes]) -> Mark:
        """From the steps' thread: copy blocks, a buffer each, before later steps overwrite them."""

    def read(self, block_ids: Sequence[int], into: Sequence[Bytes]) -> None:
        """From any other thread, a buffer each. It blocks, and is not ordered with the steps."""

    def write(self, block_ids: Sequence[int], blocks: Sequence[Bytes]) -> None:
        """Likewise. Steps that are launched after it returns see the blocks."""

    def close(self) -> None:
        """Once its evictions have ended, it has no thread."""


class CopyFailed(Exception):
    """A buffer that was waited for has not been filled."""


class PendingCopy:
    """The `Mark` of a copy that some thread will make."""

    def __init__(self) -> None:
        self._ended = threading.Event()
        self._failed = False

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._failed = True
            raise
        finally:
            self._ended.set()

    def abandon(self) -> None:
        """It will never be made."""
        self._failed = True
        self._ended.set()

    def reached(self) -> bool:
        return self._ended.is_set()

    def wait(self) -> None:
        self._ended.wait()
        if self._failed:
            raise CopyFailed
