"""`BlockMemory` for a pool on a GPU.

A block that a step is about to overwrite cannot wait for PCIe. So it is first gathered into a
*staging* ring on the device, in the steps' own queue, which crosses no link. A thread then sends
it to the host on a side stream. All other copies also run on side streams, and only their own
threads wait for them. They go straight to and from the host tier, which is pinned, and for a disk
or a peer through a few pinned *bounce* buffers. All of this memory is taken at start-up.
"""

import logging
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import Queue
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_worker.kv_connector.entries import Bytes
from gpu_worker.kv_connector.memory import Mark, PendingCopy
from gpu_worker.platform.copies import Event, to_device
from gpu_worker.platform.device import make_current
from octavo_core.errors import StartupError

logger = logging.getLogger(__name__)

BOUNCE_BUFFERS = 4  # more threads than these take turns
BOUNCE_BYTES = 16 * 2**20  # of each, or one block


class _Staged(NamedTuple):
    gathered: Event
    rows: list[int]  # of the ring
    into: Sequence[Bytes]
    copy: PendingCopy


class _SharedEvent(Event):
    """One that any thread may look at, and then be the last to hold.

    Having destroyed an event, PyTorch sets the thread's device again. In a thread that has chosen
    none, that opens a context on the first GPU, whose memory is another rank's.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._device = device

    def reached(self) -> bool:
        make_current(self._device)
        return super().reached()

    def wait(self) -> None:
        make_current(self._device)
        super().wait()


def bounce_bytes(block_bytes: int) -> int:
    """The host memory of all bounce buffers, which PyTorch rounds up to a power of two."""
    return BOUNCE_BUFFERS * max(BOUNCE_BYTES, 1 << (block_bytes - 1).bit_length())


class GpuMemory:
    def __init__(self, pool: Tensor, staging_blocks: int) -> None:
        self._pool = pool  # [blocks, block_bytes] uint8
        self._device, self._block_bytes = pool.device, pool.shape[1]
        self._ring = pool.new_empty(staging_blocks, self._block_bytes)
        self._staged = self._sent = 0  # blocks so far; each has one thread that writes it
        self._queue: Queue[_Staged | None] = Queue()
        self._pinned: list[Bytes] = []
        self._bounces: Queue[Bytes] = Queue()  # each [blocks, block_bytes]
        size = max(1, BOUNCE_BYTES // self._block_bytes), self._block_bytes
        for _ in range(BOUNCE_BUFFERS):
            self._bounces.put(torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy())
        self._down, self._up = (torch.cuda.Stream(pool.device) for _ in range(2))  # type: ignore[no-untyped-call]
        self._sender = threading.Thread(target=self._send_staged, name="kv-evict", daemon=True)
        self._sender.start()

    def host_buffer(self, blocks: int) -> Bytes:
        """It is pinned where it lies, since PyTorch's allocator rounds up to a power of two."""
        size = blocks * self._block_bytes
        buffer, runtime = np.empty(size, np.uint8), torch.cuda.cudart()  # type: ignore[no-untyped-call]
        error = int(runtime.cudaHostRegister(buffer.ctypes.data, size, 0))
        if error:
            raise StartupError(
                f"{size / 2**30:.2f} GiB of host memory could not be pinned for KV (CUDA error "
                f"{error}), so lower --kv-offloading-size."
            )
        weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.ctypes.data).atexit = False
        self._pinned.append(buffer)
        return buffer

    def mark(self) -> Mark:
        return _SharedEvent(self._device)

    def room_to_evict(self) -> int:
        return len(self._ring) - (self._staged - self._sent)

    def evict(self, block_ids: Sequence[int], into: Sequence[Bytes]) -> Mark:
        [ids] = to_device([np.array(block_ids, np.int32)], self._device)
        # PyTorch copies by element, so those are wide.
        pool, ring = self._pool.view(torch.int64), self._ring.view(torch.int64)
        rows = [(self._staged + place) % len(ring) for place in range(len(ids))]
        wrap = min(len(ids), len(ring) - rows[0])
        for part, start in (ids[:wrap], rows[0]), (ids[wrap:], 0):
            if len(part):
                torch.index_select(pool, 0, part, out=ring[start : start + len(part)])
        staged = _Staged(Event(self._device), rows, into, PendingCopy())
        self._staged += len(rows)
        self._queue.put(staged)
        return staged.copy

    def _send_staged(self) -> None:
        make_current(self._device)
        while staged := self._queue.get():
            try:
                with staged.copy.running():
                    staged.gathered.wait()
                    self._download(self._ring, staged.rows, staged.into)
            except Exception:
                logger.exception("Evicted KV could not be copied to host memory, and is dropped.")
            self._sent += len(staged.rows)

    def read(self, block_ids: Sequence[int], into: Sequence[Bytes]) -> None:
        if self._are_pinned(into):
            self._download(self._pool, block_ids, into)
            return
        with self._bouncing(len(into)) as runs:
            for run, bounces in runs:
                self._download(self._pool, block_ids[run], bounces)
                for buffer, bounce in zip(into[run], bounces, strict=True):
                    buffer[:] = bounce

    def write(self, block_ids: Sequence[int], blocks: Sequence[Bytes]) -> None:
        if self._are_pinned(blocks):
            self._upload(block_ids, blocks)
            return
        with self._bouncing(len(blocks)) as runs:
            for run, bounces in runs:
                for buffer, bounce in zip(blocks[run], bounces, strict=True):
                    bounce[:] = buffer
                self._upload(block_ids[run], bounces)

    def _are_pinned(self, buffers: Sequence[Bytes]) -> bool:
        return {id(each.base) for each in buffers} <= set(map(id, self._pinned))

    @contextmanager
    def _bouncing(self, blocks: int) -> Iterator[list[tuple[slice, list[Bytes]]]]:
        """Runs of so many blocks, each with its rows of the one bounce buffer."""
        bounce = self._bounces.get()
        try:
            most = len(bounce)
            starts = range(0, blocks, most)
            yield [(slice(at, at + most), list(bounce[: blocks - at])) for at in starts]
        finally:
            self._bounces.put(bounce)

    def _download(self, memory: Tensor, rows: Sequence[int], pinned: Sequence[Bytes]) -> None:
        with self._copying_on(self._down):
            for row, buffer in zip(rows, pinned, strict=True):
                torch.from_numpy(buffer).copy_(memory[row], non_blocking=True)

    def _upload(self, block_ids: Sequence[int], pinned: Sequence[Bytes]) -> None:
        with self._copying_on(self._up):
            for block, buffer in zip(block_ids, pinned, strict=True):
                self._pool[block].copy_(torch.from_numpy(buffer), non_blocking=True)

    @contextmanager
    def _copying_on(self, stream: torch.cuda.Stream) -> Iterator[None]:
        """Even after a failure, no copy lands once this has ended."""
        make_current(self._device)  # or a new thread would open a context on the first GPU
        with torch.inference_mode(), torch.cuda.stream(stream):
            try:
                yield
            finally:
                Event(self._device).wait()

    def close(self) -> None:
        """It lets go of the device's memory, even if someone still holds the connector."""
        self._queue.put(None)
        self._sender.join()
        self._pool = self._ring = self._pool.new_empty(0, self._block_bytes)
