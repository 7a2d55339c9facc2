"""A bound on the memory of the gRPC requests that are still arriving.

gRPC gathers a message out of Python's sight, and tells its size only when it is whole. So the heap
is watched instead, for as long as many calls are slow to deliver their requests.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil

from octavo_core.errors import Overloaded

T = TypeVar("T")

SWEEP_SECONDS = 0.05  # an upload is slow once it has been open from one sweep to the next
KEPT_UPLOADS = 3  # never refused, so that large requests get through a flood of them
MAX_GROWTH_BYTES = 256 << 20


def heap_bytes() -> int:
    """Unlike resident memory, this falls as soon as a buffer is freed."""
    heap = psutil.heap_info()
    return heap.heap_used + heap.mmap_used


@dataclass(slots=True, eq=False)
class _Upload:
    tenant: str
    abort: Callable[[Overloaded], Coroutine[Any, Any, None]]
    is_slow: bool = False
    aborting: asyncio.Task[None] | None = None


class Uploads:
    def __init__(self) -> None:
        self._open: dict[_Upload, None] = {}  # oldest first
        self._floor: int | None = None  # the smallest heap since too many became slow
        self._timer: asyncio.TimerHandle | None = None

    async def receive(
        self,
        tenant: str,
        read: Callable[[], Awaitable[T]],
        abort: Callable[[Overloaded], Coroutine[Any, Any, None]],
    ) -> T:
        """What `read` gives, unless `abort` is called to end the read: then what that raises.

        The read is not cancelled, as gRPC would never free a message that had just become whole.
        """
        self._open[upload := _Upload(tenant, abort)] = None
        self._sweep_soon()
        try:
            return await read()
        finally:
            self._open.pop(upload, None)
            if upload.aborting:
                await upload.aborting

    def _sweep_soon(self) -> None:
        if self._open and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        slow = [upload for upload in self._open if upload.is_slow]
        if len(slow) <= KEPT_UPLOADS:
            self._floor = None
        else:
            heap = heap_bytes()
            self._floor = heap if self._floor is None else min(self._floor, heap)
            if heap - self._floor > MAX_GROWTH_BYTES:
                self._refuse(_by_turn(slow)[KEPT_UPLOADS:])
        for upload in self._open:
            upload.is_slow = True
        self._timer = None
        self._sweep_soon()

    def _refuse(self, uploads: list[_Upload]) -> None:
        reason = f"The router is receiving over {MAX_GROWTH_BYTES} bytes of requests at once"
        for upload in uploads:
            del self._open[upload]
            error = Overloaded(f"{reason}; try again later.")
            upload.aborting = asyncio.create_task(upload.abort(error))


def _by_turn(uploads: list[_Upload]) -> list[_Upload]:
    """Each key's oldest, then each key's second oldest, and so on."""
    seen: Counter[str] = Counter()
    turns = {}
    for upload in uploads:
        seen[upload.tenant] += 1
        turns[upload] = seen[upload.tenant]
    return sorted(uploads, key=turns.__getitem__)
