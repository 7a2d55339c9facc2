"""Node 0's gRPC server at --master-port, and the call with which a rank or a node joins it.

Both ends prove that they know the token, without showing it and in a way that is good only once:

    caller   Join with no proof
    node 0   UNAUTHENTICATED, with its challenge, which is new each time it starts
    caller   Join with a new nonce and HMAC(token, "caller" + challenge + nonce)
    node 0   HMAC(token, "node 0" + challenge + nonce), and the stream

All of it is metadata, so no stranger holds a thread or has a message read. The caller proves
itself first, so a stranger who calls gets nothing to try guesses against.
"""

import hmac
import logging
import secrets
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from threading import Lock, Thread
from typing import Any
from urllib.parse import unquote

import grpc

from gpu_worker.multiproc.channel import Channel, Deliver
from octavo_core.errors import StartupError
from octavo_core.pb import ranks_pb2_grpc
from octavo_core.pb.ranks_pb2 import RankMessage
from octavo_core.protocol.version import PROTOCOL_VERSION
from octavo_core.runtime import rpc
from octavo_core.settings.service import ServiceSettings

logger = logging.getLogger(__name__)

Address = tuple[str, int]

_IDLE_MS = 10_000  # after which a connection that has made no call is dropped
_REPLY_SECONDS = 2.0
# One for each rank and node. Past it, silent callers could use up the file descriptors.
_MAX_CONNECTIONS = 768
_VERSION_1_GREETING = b"octavo ranks 1\n"
_CHALLENGE, _NONCE, _PROOF = "x-octavo-challenge", "x-octavo-nonce", "x-octavo-proof"
_ADVICE = "give every node the same --internal-token"


class JoinServer(ranks_pb2_grpc.ExecutorServicer):
    def __init__(
        self, address: Address, service: ServiceSettings, deliver: Deliver, timeout: float
    ) -> None:
        self.accepting = True
        self._service, self._deliver, self._timeout = service, deliver, timeout
        self._challenge = secrets.token_hex()
        self._used_nonces: set[str] = set()
        self._lock = Lock()
        self._refused_hosts: set[str] = set()
        idle = ["grpc.server_handshake_timeout_ms", "grpc.max_connection_idle_ms"]
        options = [*rpc.SERVER_OPTIONS, *((name, _IDLE_MS) for name in idle)]
        options.append(("grpc.max_allowed_incoming_connections", _MAX_CONNECTIONS))
        self._server = grpc.server(_DaemonThreads(), options=options)
        ranks_pb2_grpc.add_ExecutorServicer_to_server(self, self._server)
        tls = service.internal_tls_cert, service.internal_tls_key
        self.address = address[0], rpc.listen(self._server, *address, *tls)
        self._server.start()

    def Join(
        self, incoming: Iterator[RankMessage], context: grpc.ServicerContext
    ) -> Iterator[RankMessage]:
        metadata = context.invocation_metadata()
        nonce, proof = _header(metadata, _NONCE), _header(metadata, _PROOF)
        if not self._accepts(nonce, proof):
            host = unquote(context.peer()).partition(":")[2].rpartition(":")[0]
            if proof and host not in self._refused_hosts:
                self._refused_hosts.add(host)
                logger.warning("Refused a caller at %s, which lacks the token; %s.", host, _ADVICE)
            context.set_trailing_metadata(((_CHALLENGE, self._challenge),))
            context.abort(grpc.StatusCode.UNAUTHENTICATED, _ADVICE)
        if not self.accepting:
            context.abort(grpc.StatusCode.ALREADY_EXISTS, "its replica is complete")
        own_proof = _proof(self._service, "node 0", self._challenge, nonce)
        context.send_initial_metadata(((_PROOF, own_proof),))
        channel = Channel(self._timeout)
        channel.start(incoming, self._deliver)
        return channel.outgoing

    def close(self) -> None:
        """Closed channels get a moment to deliver their last messages."""
        self._server.stop(_REPLY_SECONDS).wait(2 * _REPLY_SECONDS)

    def _accepts(self, nonce: str, proof: str) -> bool:
        expected = _proof(self._service, "caller", self._challenge, nonce)
        with self._lock:
            if nonce in self._used_nonces or not _same(proof, expected):
                return False
            self._used_nonces.add(nonce)
            return True


class _DaemonThreads(ThreadPoolExecutor):
    """Python joins a pool's threads before it closes an `LLM` at exit, and would wait for ever."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        Thread(target=function, args=args, kwargs=kwargs, name="stream", daemon=True).start()
        return Future()  # gRPC reads it only to enforce a limit on calls, and we set none


@contextmanager
def join(
    address: Address, service: ServiceSettings, deliver: Deliver, timeout: float | None
) -> Iterator[Channel]:
    """A channel to node 0. An OSError is worth another try; a StartupError is not."""
    target = rpc.join_address(*address)
    with rpc.dial_blocking(target, service) as connection, closing(Channel(timeout)) as channel:
        stub = ranks_pb2_grpc.ExecutorStub(connection)
        challenge, nonce = _ask_challenge(stub, address), secrets.token_hex()
        metadata = [(_NONCE, nonce), (_PROOF, _proof(service, "caller", challenge, nonce))]
        call = stub.Join(channel.outgoing, metadata=metadata)
        try:
            next(call)  # the first heartbeat, or a refusal
        except grpc.RpcError as error:
            if _header(error.trailing_metadata(), _CHALLENGE) not in ("", challenge):
                raise ConnectionError("it has restarted") from None
            raise _explain(error, address) from None
        shown = _header(call.initial_metadata(), _PROOF)
        if not _same(shown, _proof(service, "node 0", challenge, nonce)):
            raise _impostor(address)
        channel.start(call, deliver)
        yield channel


def _ask_challenge(stub: ranks_pb2_grpc.ExecutorStub, address: Address) -> str:
    try:
        next(stub.Join(iter(())), None)
    except grpc.RpcError as error:
        if challenge := _header(error.trailing_metadata(), _CHALLENGE):
            return challenge
        raise _explain(error, address) from None
    raise _impostor(address)  # it lets anyone in


def _proof(service: ServiceSettings, role: str, challenge: str, nonce: str) -> str:
    message = "\n".join([role, challenge, nonce])  # metadata cannot hold a line break
    return hmac.digest((service.internal_token or "").encode(), message.encode(), "sha256").hex()


def _same(shown: str, expected: str) -> bool:
    return hmac.compare_digest(shown.encode(), expected.encode())


def _header(metadata: Any, name: str) -> str:
    return str(dict(metadata or ()).get(name, ""))


def _impostor(address: Address) -> StartupError:
    host, port = address
    return StartupError(f"What listens at {host} port {port} lacks the token; check --master-addr.")


def _explain(error: grpc.RpcError, address: Address) -> Exception:
    there = "{} port {}".format(*address)
    if error.code() is grpc.StatusCode.UNAUTHENTICATED:
        return StartupError(f"Node 0 at {there} has refused this node's token; {_ADVICE}.")
    if error.code() is grpc.StatusCode.ALREADY_EXISTS:
        return ConnectionError(error.details())
    # gRPC reports a node 0 that has just gone, and a listener of another kind, in the same way.
    with socket.create_connection(address, _REPLY_SECONDS) as peer, suppress(TimeoutError):
        if not (greeting := peer.recv(len(_VERSION_1_GREETING))):
            return ConnectionError("it hung up")
        if greeting == _VERSION_1_GREETING:
            return StartupError(
                f"Node 0 at {there} speaks version 1 of the internal protocol and this node "
                f"version {PROTOCOL_VERSION}; run the same release on every node."
            )
    return StartupError(
        f"What listens at {there} is no node 0, or differs in TLS; check --master-port, and give "
        f"every node the same --internal-tls-* flags ({error.details()})."
    )
