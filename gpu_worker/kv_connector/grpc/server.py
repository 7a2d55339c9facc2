"""The end that peers call. It pins nothing: each entry is copied just before it is sent."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from threading import Condition
from typing import Any

import grpc

from gpu_worker.kv_connector.entries import Key, Shape
from gpu_worker.kv_connector.grpc import frames, wire
from gpu_worker.kv_connector.transport import Holder
from octavo_core.pb import kv_peer_pb2 as pb
from octavo_core.protocol.kv_transfer import STATE
from octavo_core.runtime import rpc
from octavo_core.settings.service import ServiceSettings

MAX_CALLS = 256  # each has a thread; more are refused
MAX_SENDERS = 4  # calls that send at once; the others wait their turn
_TURN_SECONDS = 0.5  # after which a sender keeps no other waiting, since its reader may be slow
MAX_BUFFER_BYTES = 512 << 20  # of all senders, unless one entry is larger
_MAX_CONNECTIONS = 512
_HEARTBEAT_SECONDS = 0.2
_GOODBYE_SECONDS = 0.1  # or gRPC logs an error in every peer that has a connection
_STOP_SECONDS = 2.0
_OPTIONS = {
    "grpc.max_receive_message_length": wire.MAX_REQUEST_BYTES,
    "grpc.max_allowed_incoming_connections": _MAX_CONNECTIONS,
    "grpc.server_handshake_timeout_ms": 10_000,
    "grpc.max_connection_idle_ms": 300_000,
    "grpc.keepalive_permit_without_calls": 0,  # pings are for a puller that has frozen
}


class _Senders:
    """Bounds the buffers of the calls that send, and how many vie with the steps for the GIL."""

    def __init__(self) -> None:
        self._starts: dict[frames.FrameWriter, float] = {}
        self._bytes = 0
        self._changed = Condition()

    def enter(self, writer: frames.FrameWriter, seconds: float) -> bool:
        size = writer.most_bytes

        def has_room() -> bool:
            recent = time.monotonic() - _TURN_SECONDS
            turns = sum(start > recent for start in self._starts.values())
            return not self._starts or (
                turns < MAX_SENDERS and self._bytes + size <= MAX_BUFFER_BYTES
            )

        with self._changed:
            if entered := self._changed.wait_for(has_room, seconds):
                self._starts[writer] = time.monotonic()
                self._bytes += size
            return entered

    def leave(self, writer: frames.FrameWriter) -> None:
        with self._changed:
            del self._starts[writer]
            self._bytes -= writer.most_bytes
            self._changed.notify_all()


class _ThreadPerCall(ThreadPoolExecutor):
    """A pool would keep for good all the threads of its busiest moment."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        own = ThreadPoolExecutor(1, "kv-serve")
        future = own.submit(fn, *args, **kwargs)
        own.shutdown(wait=False)
        return future


class PeerServer(grpc.GenericRpcHandler):
    def __init__(self, holder: Holder, shape: Shape, service: ServiceSettings, port: int) -> None:
        self._holder, self._shape = holder, shape
        self._pullers_proof = wire.Proof(service.internal_token, "puller")
        self._own_proof = wire.Proof(service.internal_token, "holder")
        self._layout = wire.describe(shape)
        self._senders = _Senders()
        self._activity = Condition()
        self._calls, self._last_call = 0, 0.0
        self._methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            wire.ASK: grpc.unary_unary_rpc_method_handler(
                self._ask, pb.Question.FromString, pb.Answer.SerializeToString
            ),
            wire.PULL: grpc.unary_stream_rpc_method_handler(self._pull, pb.Wanted.FromString),
        }
        options = dict(rpc.SERVER_OPTIONS) | dict(rpc.keepalive_options(service)) | _OPTIONS
        self._server = grpc.server(
            _ThreadPerCall(), [self], options=[*options.items()], maximum_concurrent_rpcs=MAX_CALLS
        )
        tls = service.internal_tls_cert, service.internal_tls_key
        # A worker is too slow to restart for a certificate, and no request would show its expiry.
        self.port = rpc.listen(
            self._server, service.host, port, *tls, flag="--kv-port", renews=True
        )
        self._server.start()

    def service(self, call: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        """gRPC calls this with the headers alone, so a stranger has no message read."""
        if not self._pullers_proof.is_in(call.invocation_metadata):
            return _refusal(grpc.StatusCode.UNAUTHENTICATED, "it needs the same --internal-token")
        if dict(call.invocation_metadata).get(wire.LAYOUT_HEADER) != self._layout:
            return _refusal(grpc.StatusCode.FAILED_PRECONDITION, self._layout.decode())
        return self._methods.get(call.method)

    def wait_until_quiet(self, quiet_seconds: float, most_seconds: float) -> None:
        start = time.monotonic()
        with self._activity:
            while True:
                until = start + most_seconds
                if not self._calls:
                    until = min(until, max(start, self._last_call) + quiet_seconds)
                if (left := until - time.monotonic()) <= 0:
                    return
                self._activity.wait(left)

    def close(self) -> None:
        self._server.stop(_GOODBYE_SECONDS).wait(_STOP_SECONDS)
        self.wait_until_quiet(0, _STOP_SECONDS)  # so that the holder can be closed next

    def _ask(self, question: pb.Question, context: grpc.ServicerContext) -> pb.Answer:
        with self._call(len(question.names), context):
            if not question.names:  # a probe
                return pb.Answer()
            wait_seconds = wire.WAIT_SECONDS if question.waits else 0.0
            tiers = self._holder.holdings(list(question.names), wait_seconds)
            return pb.Answer(tiers=tiers.tobytes())

    def _pull(self, wanted: pb.Wanted, context: grpc.ServicerContext) -> Iterator[bytes]:
        with self._call(len(wanted.names), context):
            keys = self._keys(wanted, context)
            sizes = [self._shape.bytes_of(key.group) for key in keys]
            writer = frames.FrameWriter(self._holder, keys, sizes)
            while not self._senders.enter(writer, _HEARTBEAT_SECONDS):
                yield frames.HEARTBEAT
            try:
                yield from writer
            finally:
                self._senders.leave(writer)

    def _keys(self, wanted: pb.Wanted, context: grpc.ServicerContext) -> list[Key]:
        known = range(STATE if self._shape.snapshot_blocks else 0, self._shape.groups)
        if len(wanted.groups) != len(wanted.names) or not set(wanted.groups).issubset(known):
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "each name needs a group that exists")
        return list(map(Key, wanted.groups, wanted.names))

    @contextmanager
    def _call(self, names: int, context: grpc.ServicerContext) -> Iterator[None]:
        if names > wire.MAX_NAMES:
            reason = f"a call may have {wire.MAX_NAMES} names, not {names}"
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, reason)
        if context.time_remaining() > 2 * wire.MAX_CALL_SECONDS:  # gRPC rounds deadlines up
            reason = f"a call needs a deadline of at most {wire.MAX_CALL_SECONDS:g} s"
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, reason)
        context.send_initial_metadata((self._own_proof.header,))
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._activity:
            self._calls += change
            self._last_call = time.monotonic()
            self._activity.notify_all()


def _refusal(code: grpc.StatusCode, reason: str) -> "grpc.RpcMethodHandler[Any, Any]":
    return grpc.stream_unary_rpc_method_handler(lambda _, context: context.abort(code, reason))
