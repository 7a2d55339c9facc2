"""One stream between this replica and one scheduler, from the tokenizer's upload to its end."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import grpc

from gpu_worker.engine import Engine
from gpu_worker.service.discovery import explain
from octavo_core.errors import StartupError
from octavo_core.pb import internal_pb2 as pb
from octavo_core.pb.internal_pb2_grpc import SchedulerStub
from octavo_core.protocol import codec
from octavo_core.protocol.adapters import ReplicaAdapters
from octavo_core.protocol.balance import ATTACHED_HEADER, ReplicaCount
from octavo_core.protocol.features import TOKENIZER_FEATURES
from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.runtime import rpc
from octavo_core.settings.service import ServiceSettings

_HEARTBEAT_SECONDS = 0.25
_UPLOAD_BYTES = 256 << 10  # on their way at once, which a ping may have to wait behind


class Refused(Exception):
    """A scheduler has declined, or could not be asked. The message says why."""


class Attachment:
    """Each has its own outbox, so that results for an earlier scheduler go nowhere."""

    def __init__(self, address: str, engine: Engine, service: ServiceSettings) -> None:
        self.address = address
        self.spec = _announced_spec(engine)
        self.closed = False
        self._bundle = engine.tokenizer_bundle
        self._metadata = rpc.token_metadata(service)
        self._timeout = service.heartbeat_timeout
        try:
            self._channel = rpc.dial_scheduler(address, service)
            self._image_channel = rpc.dial_for_images(address, service)  # connects if it is used
        except StartupError as error:
            raise Refused(explain(error)) from None
        self._stub = SchedulerStub(self._channel)
        self._events = asyncio.get_running_loop()
        self._outbox: asyncio.Queue[pb.FromWorker] = asyncio.Queue()
        self._senders: list[asyncio.Task[None]] = []

    async def open(
        self, moving_from: ReplicaCount | None = None, adapters: ReplicaAdapters | None = None
    ) -> None:
        """Return once the scheduler has accepted the replica. Otherwise all is closed again."""
        try:
            await self._announce(moving_from, adapters)
        except BaseException as error:
            await self.close()
            if isinstance(error, grpc.aio.AioRpcError):
                raise Refused(explain(error)) from None
            raise

    def send(self, message: pb.FromWorker) -> None:
        """From any thread."""
        self._events.call_soon_threadsafe(self._outbox.put_nowait, message)

    def plans(self) -> AsyncIterator[pb.Plan]:
        plans: AsyncIterator[pb.Plan] = aiter(self._call)
        return plans

    def adapter_tasks(self) -> AsyncIterator[pb.AdapterTask]:
        call = self._stub.TakeAdapterTasks(pb.ReplicaId(id=self.spec.id), metadata=self._metadata)
        tasks: AsyncIterator[pb.AdapterTask] = aiter(call)
        return tasks

    def kv_queries(self) -> AsyncIterator[pb.KVQuery]:
        call = self._stub.TakeKVQueries(pb.ReplicaId(id=self.spec.id), metadata=self._metadata)
        queries: AsyncIterator[pb.KVQuery] = aiter(call)
        return queries

    def image_tasks(self) -> AsyncIterator[pb.ImageTask]:
        stub = SchedulerStub(self._image_channel)
        call = stub.TakeImageTasks(pb.ReplicaId(id=self.spec.id), metadata=self._metadata)
        tasks: AsyncIterator[pb.ImageTask] = aiter(call)
        return tasks

    @asynccontextmanager
    async def grant_to_move(self) -> AsyncIterator[ReplicaCount]:
        """The scheduler's count. Within the block, it lets no other replica move."""
        call = self._stub.GrantMove(pb.Empty(), metadata=self._metadata)
        try:
            try:
                reply = await anext(aiter(call))
            except grpc.aio.AioRpcError as error:
                raise Refused(explain(error)) from None
            yield ReplicaCount.decode(reply)
        finally:
            call.cancel()

    async def close(self) -> None:
        self.closed = True
        for task in self._senders:
            task.cancel()
        await self._channel.close()
        await self._image_channel.close()

    async def _announce(
        self, moving_from: ReplicaCount | None, adapters: ReplicaAdapters | None
    ) -> None:
        await self._round_trip()  # gRPC by itself would give a dead address 20 seconds
        self._call = call = self._stub.Attach(metadata=self._metadata)
        with suppress(asyncio.InvalidStateError):  # the call has ended, which is found below
            for start in range(0, len(self._bundle), _UPLOAD_BYTES):
                chunk = pb.Chunk(data=self._bundle[start : start + _UPLOAD_BYTES])
                await call.write(pb.FromWorker(tokenizer=chunk))
                await self._round_trip()
        replica = codec.encode_replica(self.spec)
        source = moving_from.encode() if moving_from else None
        report = codec.encode_adapters(adapters) if adapters else None
        self._outbox.put_nowait(pb.FromWorker(replica=replica, moving_from=source, adapters=report))
        self._senders = list(map(asyncio.create_task, (self._write(), self._send_heartbeats())))
        if ATTACHED_HEADER not in dict(await call.initial_metadata() or ()):
            await call.read()  # raises the reason
            raise Refused("it ended the stream")

    async def _round_trip(self) -> None:
        """A call on the stream's connection is answered only when all before it has arrived.

        Unpaced, an upload fills the buffers of a slow link, and the pings behind it time out.
        """
        await self._stub.CountReplicas(pb.Empty(), metadata=self._metadata, timeout=self._timeout)

    async def _write(self) -> None:
        # When the call has ended, its reader has the reason.
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                await self._call.write(await self._outbox.get())

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            if self._outbox.empty():
                self._outbox.put_nowait(pb.FromWorker(heartbeat=pb.Empty()))


def _announced_spec(engine: Engine) -> ReplicaSpec:
    spec = engine.spec
    features = spec.features if engine.tokenizer_bundle else spec.features - TOKENIZER_FEATURES
    return replace(spec, id=f"{spec.id}-{secrets.token_hex(4)}", features=features)
