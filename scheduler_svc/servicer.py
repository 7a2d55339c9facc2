"""The internal gRPC service: checks the caller, then joins its stream to the scheduler."""

import asyncio
import hashlib
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import grpc
from google.protobuf.message import Message

from octavo_core.pb import internal_pb2 as pb
from octavo_core.pb import internal_pb2_grpc
from octavo_core.protocol import codec
from octavo_core.protocol.adapters import AdapterFault, AdapterReply
from octavo_core.protocol.balance import ATTACHED_HEADER, ROUTER_HEADER, ReplicaCount
from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.protocol.request import End
from octavo_core.runtime import rpc
from octavo_core.settings.service import ServiceSettings
from scheduler_svc.balance import Balance
from scheduler_svc.links.adapter_link import GONE
from scheduler_svc.scheduler import Scheduler
from scheduler_svc.streams import ReplicaStream, RouterStream
from scheduler_svc.version_check import Context, OtherVersions

logger = logging.getLogger(__name__)


class Servicer(internal_pb2_grpc.SchedulerServicer):
    def __init__(self, scheduler: Scheduler, settings: ServiceSettings) -> None:
        self._scheduler = scheduler
        self._balance = Balance(scheduler)
        self._settings = settings

    def add_to(self, server: grpc.aio.Server) -> None:
        internal_pb2_grpc.add_SchedulerServicer_to_server(self, server)
        server.add_generic_rpc_handlers([OtherVersions(self._authenticate)])

    async def Attach(self, messages: AsyncIterator[pb.FromWorker], context: Context) -> None:
        await self._authenticate(context)
        spec, tokenizer, source, adapters = await _read_announcement(messages, context)
        await self._refuse_if_draining(context)
        # Nothing waits between this count and the attachment, so no two movers take one place.
        if source and not source.should_give_to(self._balance.count()):
            await context.abort(grpc.StatusCode.ABORTED, "the move would no longer even them out")
        if spec.id in self._scheduler.replicas:
            await context.abort(grpc.StatusCode.ALREADY_EXISTS, f"{spec.id} is already attached")
        replica = self._scheduler.attach(spec, tokenizer, adapters)
        reader = asyncio.create_task(self._read_worker(replica, messages))
        try:
            await context.send_initial_metadata([(ATTACHED_HEADER, "1")])
            async for plan in replica.messages():
                await context.write(plan)
        except grpc.aio.BaseError:
            pass  # a write raced with the end of the stream
        finally:
            reader.cancel()
            self._scheduler.detach(replica, End.LOST, "its stream ended")

    async def _read_worker(
        self, replica: ReplicaStream, messages: AsyncIterator[pb.FromWorker]
    ) -> None:
        try:
            async for message in messages:
                replica.silent_seconds = 0.0
                if message.HasField("result"):
                    result = codec.decode_result(message.result)
                    self._scheduler.complete(replica, result, message.held_seconds)
                elif message.HasField("kv_report"):
                    self._scheduler.report_kv(replica, codec.decode_kv_report(message.kv_report))
                elif message.HasField("drain_seconds"):
                    self._scheduler.drain(replica, message.drain_seconds)
                elif message.HasField("moved"):
                    self._scheduler.detach(replica, End.MOVED, "it has moved to another scheduler")
                elif message.HasField("adapters"):
                    self._scheduler.report_adapters(replica, message.adapters)
                elif message.HasField("adapter_answer"):
                    self._scheduler.answer_adapter_task(replica, message.adapter_answer)
                elif message.HasField("image_answer"):
                    self._scheduler.answer_image_task(replica, message.image_answer)
        except Exception:
            logger.exception("Cannot follow replica %s", replica.id)
        self._scheduler.detach(replica, End.LOST, "its stream ended")

    async def Connect(self, messages: AsyncIterator[pb.FromRouter], context: Context) -> None:
        await self._authenticate(context)
        router = self._scheduler.connect()
        reader = asyncio.create_task(self._read_router(router, messages))
        try:
            with self._balance.connected(_header(context, ROUTER_HEADER)):
                async for message in router.messages():
                    await context.write(message)
        except grpc.aio.BaseError:
            pass  # as in Attach
        finally:
            reader.cancel()
            self._scheduler.disconnect(router)

    async def _read_router(
        self, router: RouterStream, messages: AsyncIterator[pb.FromRouter]
    ) -> None:
        try:
            async for message in messages:
                submissions = router.decode_submissions(message)
                ids = message.aborts, message.withdrawals, message.prefills_ended
                self._scheduler.receive(router, submissions, *ids)
        except Exception:
            logger.exception("Cannot follow a router")
        router.close()

    async def FetchTokenizer(
        self, request: pb.TokenizerDigest, context: Context
    ) -> AsyncIterator[pb.Chunk]:
        await self._authenticate(context)
        if request.digest not in self._scheduler.tokenizers:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no replica here has that tokenizer")
        for chunk in codec.chunks(self._scheduler.tokenizers[request.digest]):
            yield chunk

    async def CountReplicas(self, request: pb.Empty, context: Context) -> pb.ReplicaCount:
        await self._authenticate(context)
        await self._refuse_if_draining(context)
        return self._balance.count().encode()

    async def GrantMove(self, request: pb.Empty, context: Context) -> None:
        await self._authenticate(context)
        await self._refuse_if_draining(context)
        if self._balance.moving:
            await context.abort(grpc.StatusCode.ABORTED, "another replica is moving first")
        with self._balance.grant() as count, suppress(grpc.aio.BaseError):  # as in Attach
            await context.write(count.encode())
            await asyncio.Event().wait()  # until the worker cancels the call, or is lost

    async def ClaimRoom(self, request: pb.Claim, context: Context) -> pb.Granted:
        await self._authenticate(context)
        return pb.Granted(requests=self._scheduler.claim_room(request.replica_id, request.tokens))

    async def ReadRecord(self, request: pb.RecordQuery, context: Context) -> pb.Record:
        await self._authenticate(context)
        return codec.encode_record(await self._scheduler.record(request.seconds, request.steps))

    async def TakeAdapterTasks(self, request: pb.ReplicaId, context: Context) -> None:
        await self._relay(request, context, lambda replica: replica.adapters.tasks.messages())

    async def TakeKVQueries(self, request: pb.ReplicaId, context: Context) -> None:
        await self._relay(request, context, lambda replica: replica.kv.queries.messages())

    async def TakeImageTasks(self, request: pb.ReplicaId, context: Context) -> None:
        await self._relay(request, context, lambda replica: replica.images.tasks.messages())

    async def _relay(
        self,
        request: pb.ReplicaId,
        context: Context,
        messages: Callable[[ReplicaStream], AsyncIterator[Message]],
    ) -> None:
        """Serve a stream beside a replica's plans. The replica cannot do without it."""
        await self._authenticate(context)
        if (replica := self._scheduler.replicas.get(request.id)) is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such replica is attached")
        try:
            async for message in messages(replica):
                await context.write(message)
        except grpc.aio.BaseError:
            pass  # as in Attach
        finally:
            self._scheduler.detach(replica, End.LOST, "its stream ended")

    async def ExpandImage(self, request: pb.ImageQuery, context: Context) -> pb.ImageReply:
        await self._authenticate(context)
        return codec.encode_image_reply(await self._scheduler.expand_image(request))

    async def ReadAdapter(self, request: pb.AdapterRead, context: Context) -> pb.AdapterReply:
        await self._authenticate(context)
        return await self._ask(request.replica_id, pb.AdapterTask(read=request))

    async def ChangeAdapters(self, request: pb.AdapterChange, context: Context) -> pb.AdapterReply:
        await self._authenticate(context)
        return await self._ask(request.replica_id, pb.AdapterTask(change=request))

    async def _ask(self, replica_id: str, task: pb.AdapterTask) -> pb.AdapterReply:
        if (replica := self._scheduler.replicas.get(replica_id)) is None:
            reply = GONE
        elif not replica.planner.spec.max_loras:
            reason = f"Replica {replica_id} was started without --enable-lora."
            reply = AdapterReply(fault=AdapterFault.NOT_ALLOWED, error=reason)
        else:
            reply = await replica.adapters.tasks.ask(task)
        return codec.encode_adapter_reply(reply)

    async def _authenticate(self, context: Context) -> None:
        if not rpc.shows_token(context.invocation_metadata(), self._settings):
            reason = "the scheduler needs the same --internal-token"
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, reason)

    async def _refuse_if_draining(self, context: Context) -> None:
        if self._scheduler.draining:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "this scheduler is draining")


def _header(context: Context, name: str) -> str:
    return str(dict(context.invocation_metadata() or ()).get(name, ""))


async def _read_announcement(
    messages: AsyncIterator[pb.FromWorker], context: Context
) -> tuple[ReplicaSpec, bytes, ReplicaCount | None, pb.ReplicaAdapters | None]:
    """The replica, its tokenizer, the count of any scheduler that it moves from, its adapters."""
    tokenizer, spec, source, adapters = bytearray(), None, None, None
    async for message in messages:
        if message.HasField("replica"):
            spec = codec.decode_replica(message.replica)
            if message.HasField("moving_from"):
                source = ReplicaCount.decode(message.moving_from)
            if message.HasField("adapters"):
                adapters = message.adapters
            break
        tokenizer += message.tokenizer.data
    digest = hashlib.sha256(tokenizer).hexdigest() if tokenizer else ""
    if spec is None or spec.model.tokenizer_digest != digest:
        reason = "a stream must open with a replica and its own tokenizer"
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, reason)
    return spec, bytes(tokenizer), source, adapters
