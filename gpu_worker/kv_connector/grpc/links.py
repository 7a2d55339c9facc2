"""Connections to peers, kept between calls, and the memory of which peers have gone silent.

Only an address is known of a peer, and another worker may have it a moment later. So nothing is
held against one for long: connections that fail are forgotten, and a silent peer is probed beside
the calls, which fail at once until it answers. The silence may be that of one connection, which a
firewall has dropped, so a probe that goes unanswered is followed by one on a new connection.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Lock
from typing import Any

import grpc

from gpu_worker.kv_connector.entries import Shape
from gpu_worker.kv_connector.grpc import frames, wire
from gpu_worker.kv_connector.transport import PeerFailed
from octavo_core.errors import StartupError
from octavo_core.pb import kv_peer_pb2 as pb
from octavo_core.runtime import rpc
from octavo_core.settings.peers import PeerSettings

MAX_LINKS = 64  # kept while no call uses them
_PROBE_SECONDS = 0.05  # that the call which starts a probe waits for it
_OPTIONS = {
    "grpc.enable_retries": 0,
    "grpc.client_idle_timeout_ms": 240_000,  # for a peer whose machine has gone without a word
}


class Link:
    """The connection to one peer, which its first call opens."""

    def __init__(self, address: str, settings: PeerSettings, shape: Shape) -> None:
        self.users = 0
        self.silent = False
        self.silence_seconds = settings.silence_seconds
        layout = wire.LAYOUT_HEADER, wire.describe(shape)
        self._metadata = wire.Proof(settings.service.internal_token, "puller").header, layout
        self._holders_proof = wire.Proof(settings.service.internal_token, "holder")
        target = "dns:///" + rpc.join_address(*rpc.split_address(address))
        largest = max(frames.MAX_MESSAGE_BYTES, (shape.groups + 2) * wire.MAX_NAMES)
        options = [*_OPTIONS.items(), ("grpc.max_receive_message_length", largest)]
        self._channel = channel = rpc.dial_blocking(target, settings.service, options)
        self._ask = channel.unary_unary(
            wire.ASK, pb.Question.SerializeToString, pb.Answer.FromString
        )
        self._pull: Any = channel.unary_stream(wire.PULL, pb.Wanted.SerializeToString)
        self._probe: grpc.Future[pb.Answer] | None = None
        self._probing = Lock()

    def ask(self, question: pb.Question) -> pb.Answer:
        seconds = self.silence_seconds + wire.WAIT_SECONDS
        try:
            answer, call = self._ask.with_call(question, seconds, self._metadata)
        except grpc.RpcError as error:
            self.silent |= error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
            raise
        self.check_proof(call)
        return answer

    def check_proof(self, call: grpc.Call) -> None:
        """Of a call that has brought a message, and so its headers."""
        if not self._holders_proof.is_in(call.initial_metadata()):
            raise frames.BadFrame("no proof that it knows --internal-token")

    def pull(self, wanted: pb.Wanted, seconds: float) -> Any:
        """An iterator of frames that is also a `grpc.Call`."""
        return self._pull(wanted, seconds, self._metadata)

    @property
    def is_dead(self) -> bool:
        return (probe := self._probe) is not None and _timed_out(probe)

    def is_back(self) -> bool:
        """Whether a silent peer answers again. A refusal will do, since that costs no wait."""
        with self._probing:
            if self._probe is None:
                self._probe = self._ask.future(pb.Question(), self.silence_seconds, self._metadata)
                with suppress(grpc.FutureTimeoutError):
                    self._probe.exception(_PROBE_SECONDS)
            if self._probe.done() and not _timed_out(self._probe):
                self.silent, self._probe = False, None
            return not self.silent

    def close(self) -> None:
        self._channel.close()


def _timed_out(call: Any) -> bool:
    return bool(call.done()) and call.code() is grpc.StatusCode.DEADLINE_EXCEEDED


class Links:
    def __init__(self, settings: PeerSettings, shape: Shape) -> None:
        self._settings, self._shape = settings, shape
        self._links: dict[str, Link] = {}  # the least recently used first
        self._in_use: set[Link] = set()
        self._lock = Lock()
        self._closed = False

    @contextmanager
    def use(self, peer: str) -> Iterator[Link]:
        """Whatever goes wrong with the peer leaves as `PeerFailed`."""
        link = self._take(peer)
        try:
            if link.silent and not link.is_back():
                raise PeerFailed(f"The peer at {peer} has stopped answering.")
            yield link
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                self._forget(peer, link)  # or gRPC would go on dialling, and fail calls meanwhile
            raise PeerFailed(f"The peer at {peer} {self._explain(error)}.") from None
        except frames.BadFrame as error:
            raise PeerFailed(f"The peer at {peer} has sent {error}.") from None
        except TimeoutError as error:
            raise PeerFailed(f"The peer at {peer} is too slow: {error}.") from None
        except ValueError:  # which is what a closed channel raises
            if self._closed:
                raise PeerFailed("The transport has closed.") from None
            raise
        finally:
            self._give_back(peer, link)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            links, self._links = {*self._links.values(), *self._in_use}, {}
        for link in links:
            link.close()

    def _take(self, peer: str) -> Link:
        with self._lock:
            if self._closed:
                raise PeerFailed("The transport has closed.")
            try:
                link = self._reuse_or_dial(peer)
            except StartupError as error:  # a bad address, or the authority's file in mid-swap
                raise PeerFailed(str(error)) from None
            self._links[peer] = link
            self._in_use.add(link)
            link.users += 1
            if len(self._links) > MAX_LINKS:
                oldest = self._links.pop(next(iter(self._links)))
                if not oldest.users:
                    oldest.close()
            return link

    def _reuse_or_dial(self, peer: str) -> Link:
        old = self._links.pop(peer, None)
        if old and not old.is_dead:
            return old
        if old and not old.users:
            old.close()
        link = Link(peer, self._settings, self._shape)
        link.silent = old is not None
        return link

    def _give_back(self, peer: str, link: Link) -> None:
        with self._lock:
            link.users -= 1
            if not link.users:
                self._in_use.remove(link)
                if self._links.get(peer) is not link:
                    link.close()

    def _forget(self, peer: str, link: Link) -> None:
        with self._lock:
            if self._links.get(peer) is link:
                del self._links[peer]

    def _explain(self, error: grpc.RpcError) -> str:
        details = (error.details() or error.code().name)[:300]
        match error.code():
            case grpc.StatusCode.FAILED_PRECONDITION:
                own = wire.describe(self._shape).decode()
                return f"has another layout: {details}, and this rank has {own}"
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                return "is too slow: the deadline has passed"
            case grpc.StatusCode.UNAVAILABLE:
                return f"is gone, or differs in TLS: {details}"
            case _:
                return f"has refused: {details}"
