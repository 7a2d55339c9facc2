"""One call of a pull. A thread reads it, so that the caller is never stuck behind the peer."""

import time
from collections.abc import Generator, Sequence
from queue import Empty, Queue
from threading import Semaphore, Thread

import grpc

from gpu_worker.kv_connector.entries import Key, Shape
from gpu_worker.kv_connector.grpc import frames
from gpu_worker.kv_connector.grpc.links import Link
from octavo_core.pb import kv_peer_pb2 as pb

_FRAMES_AHEAD = 4  # received, and not yet taken by the caller
_POLL_SECONDS = 0.005
_SUSPECT_SECONDS = 0.5  # a pull that ends in such a silence has its peer probed
_SLOWEST_READ = 100e6  # bytes a second; a peer is silent while it reads an entry from its disk


class Pull:
    def __init__(self, link: Link, shape: Shape, keys: Sequence[Key], seconds: float) -> None:
        """Starts the call. `batches` must follow, since that ends it."""
        sizes = [shape.bytes_of(key.group) for key in keys]
        self._link, self._reader = link, frames.FrameReader(sizes)
        self._most_silence = link.silence_seconds + max(sizes) / _SLOWEST_READ
        self._silent_for = 0.0
        self._inbox: Queue[bytes | grpc.RpcError | None] = Queue()  # None is the end
        self._room = Semaphore(_FRAMES_AHEAD)
        groups, names = zip(*keys, strict=True)
        self._call = link.pull(pb.Wanted(groups=groups, names=names), seconds)

    def batches(self) -> Generator[frames.Batch, None, None]:
        thread = Thread(target=self._receive, name="kv-pull", daemon=True)
        thread.start()
        try:
            while (batch := self._next_batch()) is not None:
                yield batch
            self._reader.finish()
        finally:
            self._link.silent |= self._silent_for > _SUSPECT_SECONDS
            self._call.cancel()
            self._room.release()
            thread.join()

    def _next_batch(self) -> frames.Batch | None:
        start = time.monotonic()
        try:
            frame = self._inbox.get(timeout=_POLL_SECONDS)
        except Empty:
            # If this process was the one that stood still, the peer is not to blame.
            self._silent_for += min(time.monotonic() - start, 0.1)
            if self._silent_for <= self._most_silence:
                return []
            self._link.silent = True
            raise TimeoutError(f"it has sent nothing for {self._most_silence:.1f} s") from None
        if isinstance(frame, grpc.RpcError):
            raise frame
        self._silent_for = 0.0
        if frame is None:
            return None
        self._room.release()
        self._link.check_proof(self._call)
        return self._reader.read(frame)

    def _receive(self) -> None:
        try:
            for frame in self._call:
                self._room.acquire()
                self._inbox.put(frame)
            self._inbox.put(None)
        except grpc.RpcError as error:
            self._inbox.put(error)
        except ValueError:  # the channel has closed, which has also ended the call
            self._inbox.put(self._call)
