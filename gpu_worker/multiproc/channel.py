"""One end of a gRPC stream between two processes of a replica, which doubles as their watchdog.

A collective cannot tell a slow peer from a frozen one, so each end sends heartbeats from a thread
of its own, however long a step takes. gRPC's keepalive would not do: its timeout cannot change
once the model has loaded, and it does not tell a server whether a peer froze or died.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Queue
from threading import Event, Thread

import grpc

from octavo_core.pb.ranks_pb2 import RankMessage

HEARTBEAT_SECONDS = 0.5
_LOADING_TIMEOUT = 120.0

Deliver = Callable[["Channel", RankMessage], None]


def loading_timeout(rank_timeout: float) -> float:
    """Loading native libraries holds the GIL, and so the heartbeats, far longer than a step."""
    return max(rank_timeout, _LOADING_TIMEOUT)


class Channel:
    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout  # seconds of silence that end the stream; None waits for ever
        self._outbox: Queue[RankMessage | None] = Queue()
        self.outgoing: Iterator[RankMessage] = iter(self._outbox.get, None)  # for gRPC to send
        self._silence, self._closed = 0.0, Event()

    def start(self, incoming: Iterator[RankMessage], deliver: Deliver) -> None:
        """`deliver` is called from the channel's threads, in the end with `lost`."""
        Thread(target=self._read, args=(incoming, deliver), name="reader", daemon=True).start()
        Thread(target=self._watch, args=(deliver,), name="heartbeat", daemon=True).start()

    def send(self, message: RankMessage) -> None:
        """Never waits and never raises."""
        self._outbox.put(message)

    def close(self) -> None:
        self._closed.set()
        self._outbox.put(None)

    def _read(self, incoming: Iterator[RankMessage], deliver: Deliver) -> None:
        with suppress(grpc.RpcError):
            for message in incoming:
                self._silence = 0.0
                if not message.heartbeat:
                    deliver(self, message)
        deliver(self, RankMessage(lost="has died or lost its connection"))
        self.close()

    def _watch(self, deliver: Deliver) -> None:
        while self.timeout is None or self._silence < self.timeout:
            self.send(RankMessage(heartbeat=True))
            if self._closed.wait(HEARTBEAT_SECONDS):
                return
            # Counted in waits, not read off a clock, so time that this end spent suspended is
            # not held against the other.
            self._silence += HEARTBEAT_SECONDS
        deliver(self, RankMessage(lost=f"has been silent for {self.timeout:g} s (--rank-timeout)"))
        self.close()
