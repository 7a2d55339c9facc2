"""A TCP connection between two processes of a replica, which doubles as their watchdog.

A collective cannot tell a slow peer from a frozen one, and waits half an hour for either. So each
end of a line sends a beat twice a second from a thread of its own, however long a step takes. A
dead peer shows at once as the end of the stream, and a frozen one as silence.
"""

import json
import select
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum, auto
from threading import Event, Lock, Thread
from typing import Any, NamedTuple

BEAT_SECONDS = 0.5
_LOADING_PATIENCE = 120.0
_HEADER = struct.Struct("!BI")  # kind, length


def loading_patience(rank_timeout: float) -> float:
    """Loading native libraries holds the GIL, and with it the beats, far longer than a step."""
    return max(rank_timeout, _LOADING_PATIENCE)


class Kind(IntEnum):
    BEAT = auto()
    HELLO = auto()  # JSON: who is calling
    START = auto()  # JSON: all have called, and torch.distributed meets at this port
    READY = auto()  # from a rank, its ReplicaSpec; to a node, nothing
    TOKENIZER = auto()
    PLAN = auto()
    RESULT = auto()
    DRAFTED = auto()  # JSON: seconds that the first stage spent drafting
    LOG = auto()  # JSON: logger, level, text
    DRAIN = auto()  # JSON: a node has to leave, and can give the streams this many seconds
    STOP = auto()  # the replica is closing in good order
    FAILED = auto()  # a sentence for a person
    LOST = auto()  # how the line ended; made up by this end, and always the last message


class Message(NamedTuple):
    line: "Line"
    kind: Kind
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)

    def text(self) -> str:
        return self.body.decode(errors="replace")


class Line:
    def __init__(
        self, peer: socket.socket, deliver: Callable[[Message], None], patience: float | None
    ) -> None:
        """`deliver` is called from the line's own thread."""
        self.patience = patience  # seconds of silence that end the line; None waits for ever
        self.own_address: str = peer.getsockname()[0]
        peer.setblocking(True)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._deliver = peer, deliver
        self._readable = select.poll()
        self._readable.register(peer, select.POLLIN)
        self._sending, self._closed = Lock(), Event()
        Thread(target=self._listen, name="line", daemon=True).start()
        Thread(target=self._beat, name="beats", daemon=True).start()

    def send(self, kind: Kind, body: bytes = b"") -> None:
        """Never raises: a broken line is reported once, as LOST."""
        with self._sending, suppress(OSError):
            self._socket.sendall(_HEADER.pack(kind, len(body)) + body)

    def send_json(self, kind: Kind, value: object) -> None:
        self.send(kind, json.dumps(value).encode())

    def close(self) -> None:
        self._closed.set()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # also frees a sender stuck on a frozen peer

    def _beat(self) -> None:
        while not self._closed.wait(BEAT_SECONDS):
            self.send(Kind.BEAT)

    def _listen(self) -> None:
        try:
            while True:
                code, length = _HEADER.unpack(self._read(_HEADER.size))
                kind, body = Kind(code), self._read(length)
                if kind is not Kind.BEAT:
                    self._deliver(Message(self, kind, body))
        except TimeoutError:
            ending = f"has been silent for {self.patience:g} s (--rank-timeout)"
        except (OSError, ValueError):
            ending = "has died or lost its connection"
        self._deliver(Message(self, Kind.LOST, ending.encode()))
        self.close()
        with self._sending:
            self._socket.close()

    def _read(self, length: int) -> bytes:
        data, silence = bytearray(), 0.0
        while len(data) < length:
            if self._readable.poll(BEAT_SECONDS * 1000):
                if not (part := self._socket.recv(min(length - len(data), 1 << 20))):
                    raise ConnectionError
                data += part
                silence = 0.0
                continue
            # Counted in waits, not read off a clock, so time that this end spent suspended is
            # not held against the other.
            silence += BEAT_SECONDS
            if self.patience is not None and silence >= self.patience:
                raise TimeoutError
        return bytes(data)
