"""The master port: caller and leader prove that they know the token before a line is opened.

    leader   greeting, nonce
    caller   nonce, HMAC(token, "caller" + both nonces)
    leader   HMAC(token, "leader" + both nonces), or zeros for a refusal

Every part has a fixed size, so nothing from a stranger is parsed. The caller goes first, so a
stranger who calls gets nothing to try guesses against.
"""

import hmac
import logging
import secrets
import selectors
import socket
from contextlib import suppress
from dataclasses import dataclass

from octavo_core.errors import StartupError

log = logging.getLogger(__name__)

_GREETING = b"octavo ranks 1\n"
_SIZE = 32  # of a nonce, and of a proof
_REFUSAL = bytes(_SIZE)
# Past this the oldest is dropped, so that silent callers cannot use up the file descriptors.
MOST_UNPROVEN = 128
_ADVICE = "give every node the same --internal-token"


@dataclass
class _Caller:
    host: str
    nonce: bytes
    answer: bytes = b""


class Door:
    """The leader's side. It never waits for any one caller."""

    def __init__(self, listener: socket.socket, token: str) -> None:
        self.address: tuple[str, int] = listener.getsockname()[:2]
        self._listener, self._token = listener, token
        self._unproven: dict[socket.socket, _Caller] = {}  # oldest first
        self._refused_hosts: set[str] = set()
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def admit(self, timeout: float) -> list[socket.socket]:
        """The callers that have proved themselves since the last call."""
        readable = {key.fileobj for key, _ in self._selector.select(timeout)}
        proven = [peer for peer in list(self._unproven) if peer in readable and self._hear(peer)]
        if self._listener in readable:
            with suppress(BlockingIOError, ConnectionError):
                self._challenge(*self._listener.accept())
        return proven

    def close(self) -> None:
        self._selector.close()
        for each in (self._listener, *self._unproven):
            each.close()

    def _challenge(self, peer: socket.socket, address: tuple[str, int]) -> None:
        if len(self._unproven) >= MOST_UNPROVEN:
            self._forget(next(iter(self._unproven))).close()
        self._unproven[peer] = caller = _Caller(address[0], secrets.token_bytes(_SIZE))
        peer.setblocking(False)
        self._selector.register(peer, selectors.EVENT_READ)
        with suppress(OSError):  # `_hear` will find the connection ended
            peer.sendall(_GREETING + caller.nonce)

    def _hear(self, peer: socket.socket) -> bool:
        caller = self._unproven[peer]
        with suppress(OSError):
            if part := peer.recv(2 * _SIZE - len(caller.answer)):
                caller.answer += part
                if len(caller.answer) < 2 * _SIZE:
                    return False
                if self._judge(peer, caller):
                    self._forget(peer)
                    return True
        self._forget(peer).close()
        return False

    def _judge(self, peer: socket.socket, caller: _Caller) -> bool:
        nonces, proof = caller.nonce + caller.answer[:_SIZE], caller.answer[_SIZE:]
        if hmac.compare_digest(proof, _proof(self._token, b"caller", nonces)):
            peer.sendall(_proof(self._token, b"leader", nonces))
            return True
        if caller.host not in self._refused_hosts:
            self._refused_hosts.add(caller.host)
            log.warning("Refused a caller at %s, which lacks the token; %s.", caller.host, _ADVICE)
        peer.sendall(_REFUSAL)
        return False

    def _forget(self, peer: socket.socket) -> socket.socket:
        self._selector.unregister(peer)
        del self._unproven[peer]
        return peer


def knock(address: tuple[str, int], token: str, timeout: float | None = None) -> socket.socket:
    """The caller's side. An OSError is worth another try; a StartupError is not."""
    peer = socket.create_connection(address, timeout)
    there = "{} port {}".format(*address)
    try:
        if _read(peer, len(_GREETING)) != _GREETING:
            raise StartupError(f"What listens at {there} is no node 0; check --master-port.")
        own_nonce = secrets.token_bytes(_SIZE)
        nonces = _read(peer, _SIZE) + own_nonce
        peer.sendall(own_nonce + _proof(token, b"caller", nonces))
        if (verdict := _read(peer, _SIZE)) == _REFUSAL:
            raise StartupError(f"Node 0 at {there} has refused this node's token; {_ADVICE}.")
        if not hmac.compare_digest(verdict, _proof(token, b"leader", nonces)):
            raise StartupError(f"What listens at {there} lacks the token; check --master-addr.")
    except BaseException:
        peer.close()
        raise
    return peer


def _proof(token: str, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(token.encode(), role + nonces, "sha256")


def _read(peer: socket.socket, length: int) -> bytes:
    data = b""
    while len(data) < length:
        if not (part := peer.recv(length - len(data))):
            raise ConnectionError("it hung up")
        data += part
    return data
