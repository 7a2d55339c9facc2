"""`BlockMemory` for a pool on a GPU.

A block that a step is about to overwrite cannot wait for PCIe. So it is first gathered into a
*staging* ring on the device, in the steps' own queue, which takes microseconds. A thread then sends
it to the host on a side stream. All other copies also run on side streams, to and from pinned
memory, and only their own threads wait for them.
"""

import logging
import threading
import weakref
from collections.abc import Sequence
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

log = logging.getLogger(__name__)

BOUNCE_BYTES = 16 * 2**20  # of pinned memory, for copies to and from buffers that are not


class _Staged(NamedTuple):
    gathered: Event
    rows: list[int]  # of the ring
    into: Sequence[Bytes]
    copy: PendingCopy


class GpuMemory:
    def __init__(self, pool: Tensor, staging_blocks: int) -> None:
        self._pool = pool  # [blocks, block_bytes] uint8
        self._ring = pool.new_empty(staging_blocks, pool.shape[1])
        self._staged = self._sent = 0  # blocks so far; each has one thread that writes it
        self._queue: Queue[_Staged | None] = Queue()
        self._down, self._up = (torch.cuda.Stream(pool.device) for _ in range(2))  # type: ignore[no-untyped-call]
        self._sender = threading.Thread(target=self._send_staged, name="kv-evict", daemon=True)
        self._sender.start()

    def host_buffer(self, blocks: int) -> Bytes:
        """It is pinned where it lies, since PyTorch's allocator rounds up to a power of two."""
        size = blocks * self._pool.shape[1]
        buffer, runtime = np.empty(size, np.uint8), torch.cuda.cudart()  # type: ignore[no-untyped-call]
        error = int(runtime.cudaHostRegister(buffer.ctypes.data, size, 0))
        if error:
            raise StartupError(
                f"{size / 2**30:.2f} GiB of host memory could not be pinned for KV (CUDA error "
                f"{error}), so lower --kv-offloading-size."
            )
        weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.ctypes.data).atexit = False
        return buffer

    def mark(self) -> Mark:
        return Event(self._pool.device)

    def room_to_evict(self) -> int:
        return len(self._ring) - (self._staged - self._sent)

    def evict(self, block_ids: Sequence[int], into: Sequence[Bytes]) -> Mark:
        if not 0 <= min(block_ids) <= max(block_ids) < len(self._pool):
            raise IndexError("an evicted block is not in the pool")  # a GPU would end the process
        [ids] = to_device([np.array(block_ids, np.int32)], self._pool.device)
        # PyTorch copies by element, so those are wide.
        pool, ring = self._pool.view(torch.int64), self._ring.view(torch.int64)
        rows = [(self._staged + place) % len(ring) for place in range(len(ids))]
        wrap = min(len(ids), len(ring) - rows[0])
        for part, start in (ids[:wrap], rows[0]), (ids[wrap:], 0):
            if len(part):
                torch.index_select(pool, 0, part, out=ring[start : start + len(part)])
        staged = _Staged(Event(self._pool.device), rows, into, PendingCopy())
        self._staged += len(rows)
        self._queue.put(staged)
        return staged.copy

    def _send_staged(self) -> None:
        make_current(self._pool.device)
        while staged := self._queue.get():
            try:
                with staged.copy.running():
                    staged.gathered.wait()
                    self._download(self._ring, staged.rows, staged.into)
            except Exception:
                log.exception("Evicted KV could not be copied to host memory, and is dropped.")
            self._sent += len(staged.rows)

    def read(self, block_ids: Sequence[int], into: Sequence[Bytes]) -> None:
        self._download(self._pool, block_ids, into)

    @torch.inference_mode()
    def _download(self, memory: Tensor, rows: Sequence[int], into: Sequence[Bytes]) -> None:
        for part, pinned in self._through_pinned(into):
            with torch.cuda.stream(self._down):
                for row, buffer in zip(rows[part], pinned, strict=True):
                    torch.from_numpy(buffer).copy_(memory[row], non_blocking=True)
                Event(memory.device).wait()
            for buffer, bounced in zip(into[part], pinned, strict=True):
                if bounced is not buffer:
                    buffer[:] = bounced

    @torch.inference_mode()
    def write(self, block_ids: Sequence[int], blocks: Sequence[Bytes]) -> None:
        for part, pinned in self._through_pinned(blocks):
            for buffer, bounced in zip(blocks[part], pinned, strict=True):
                if bounced is not buffer:
                    bounced[:] = buffer
            with torch.cuda.stream(self._up):
                try:
                    for block, buffer in zip(block_ids[part], pinned, strict=True):
                        self._pool[block].copy_(torch.from_numpy(buffer), non_blocking=True)
                finally:  # nothing may land once a load has ended
                    Event(self._pool.device).wait()

    def _through_pinned(self, buffers: Sequence[Bytes]) -> list[tuple[slice, Sequence[Bytes]]]:
        """Runs of the buffers, each with the pinned ones to copy by: itself, if it can be."""
        make_current(self._pool.device)  # or a new thread would open a context on the first GPU
        if all(each.flags.writeable and torch.from_numpy(each).is_pinned() for each in buffers):
            return [(slice(None), buffers)] if buffers else []
        block_bytes = self._pool.shape[1]
        most = min(len(buffers), max(1, BOUNCE_BYTES // block_bytes))
        bounce = list(torch.empty(most, block_bytes, dtype=torch.uint8, pin_memory=True).numpy())
        starts = range(0, len(buffers), most)
        return [(slice(start, start + most), bounce[: len(buffers) - start]) for start in starts]

    def close(self) -> None:
        self._queue.put(None)
        self._sender.join()
