"""One pull. Its keys are dealt out over the link's connections, and a thread reads each."""

import time
from collections.abc import Generator, Sequence
from queue import Empty, Queue
from threading import Semaphore, Thread
from typing import Any

import grpc

from gpu_worker.kv_connector.entries import Key, Shape
from gpu_worker.kv_connector.grpc import frames
from gpu_worker.kv_connector.grpc.links import CONNECTIONS, Link
from octavo_core.pb import kv_peer_pb2 as pb

_FRAMES_AHEAD = 4  # received, and not yet taken by the caller
_POLL_SECONDS = 0.005
_SUSPECT_SECONDS = 0.5  # a pull that ends in such a silence has its peer probed
_SLOWEST_READ = 100e6  # bytes a second; a peer is silent while it reads an entry from its disk


class _Stream:
    """One call, and the places in the pull of its keys."""

    def __init__(self, call: Any, places: list[int], sizes: list[int]) -> None:
        self.call, self.places = call, places
        self.reader = frames.FrameReader(sizes)


class Pull:
    def __init__(self, link: Link, shape: Shape, silence_seconds: float) -> None:
        self._link, self._shape = link, shape
        self._silence_seconds = silence_seconds
        self._streams: dict[_Stream, Thread] = {}
        # None is the end of a stream.
        self._inbox: Queue[tuple[_Stream, bytes | grpc.RpcError | None]] = Queue()
        self._room = Semaphore(_FRAMES_AHEAD)
        self._silent_for = 0.0

    def run(
        self, keys: Sequence[Key], places: range, seconds: float
    ) -> Generator[frames.Batch, None, None]:
        """The entries of `keys` at these places."""
        sizes = {place: self._shape.bytes_of(keys[place].group) for place in places}
        try:
            runs = list(frames.runs(list(sizes.values())))
            for connection in range(min(CONNECTIONS, len(runs))):
                own = [places[i] for run in runs[connection::CONNECTIONS] for i in run]
                groups, names = zip(*(keys[place] for place in own), strict=True)
                call = self._link.pull(connection, pb.Wanted(groups=groups, names=names), seconds)
                self._start(_Stream(call, own, [sizes[place] for place in own]))
            yield from self._batches(self._silence_seconds + max(sizes.values()) / _SLOWEST_READ)
        finally:
            self._stop()

    def _batches(self, most_silence: float) -> Generator[frames.Batch, None, None]:
        running = len(self._streams)
        while running:
            if (received := self._receive(most_silence)) is None:
                yield []
                continue
            stream, frame = received
            if isinstance(frame, grpc.RpcError):
                raise frame
            self._silent_for = 0.0
            if frame is None:
                stream.reader.finish()
                running -= 1
            else:
                self._room.release()
                yield [(stream.places[i], entry) for i, entry in stream.reader.read(frame)]

    def _receive(self, most_silence: float) -> tuple[_Stream, bytes | grpc.RpcError | None] | None:
        start = time.monotonic()
        try:
            return self._inbox.get(timeout=_POLL_SECONDS)
        except Empty:
            # If this process was the one that stood still, the peer is not to blame.
            self._silent_for += min(time.monotonic() - start, 0.1)
        if self._silent_for > most_silence:
            self._link.silent = True
            raise TimeoutError(f"it has sent nothing for {most_silence:.1f} s")
        return None

    def _start(self, stream: _Stream) -> None:
        self._streams[stream] = Thread(
            target=self._read, args=[stream], name="kv-pull", daemon=True
        )
        self._streams[stream].start()

    def _read(self, stream: _Stream) -> None:
        try:
            for frame in stream.call:
                self._room.acquire()
                self._inbox.put((stream, frame))
            self._inbox.put((stream, None))
        except grpc.RpcError as error:
            self._inbox.put((stream, error))
        except ValueError:  # the channel has closed, which has also ended the call
            self._inbox.put((stream, stream.call))

    def _stop(self) -> None:
        self._link.silent |= self._silent_for > _SUSPECT_SECONDS
        for stream in self._streams:
            stream.call.cancel()
        self._room.release(CONNECTIONS)
        for thread in self._streams.values():
            thread.join()
