"""A router's connection to one scheduler: one stream that carries all of its requests.

Submitting and aborting only append to an outbox, and whatever gathers there during one write
travels in the next. Updates are handed to their requests synchronously, so nothing that a client
does can hold up the stream. When the stream ends, every request on it is told that it was lost.
"""

import asyncio
import hashlib
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import grpc

from octavo_core.pb import internal_pb2 as pb
from octavo_core.pb.internal_pb2_grpc import SchedulerStub
from octavo_core.protocol import codec
from octavo_core.protocol.adapters import (
    AdapterChange,
    AdapterFault,
    AdapterRead,
    AdapterReply,
    AdapterSpec,
)
from octavo_core.protocol.balance import router_header
from octavo_core.protocol.images import PREPARE_SECONDS, ImageFile, ImageReply
from octavo_core.protocol.request import End, Request, Update
from octavo_core.protocol.step_stats import Record
from octavo_core.protocol.updates import UpdateBatch
from octavo_core.runtime import rpc
from octavo_core.settings.service import ServiceSettings
from router.routing.pool import Replica

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.25
MESSAGE_BYTES = 4 << 20  # a batch of submissions closes once it is this large
FETCH_SECONDS = 120.0
CLAIM_SECONDS = 0.5
IMAGE_SECONDS = 2 * PREPARE_SECONDS  # with the time that its file takes to the scheduler


class FetchFailed(Exception):
    """A scheduler did not deliver a tokenizer. The message says why."""


class _NoAnswer(Exception):
    """A call to a scheduler has failed. The message says why."""


class Receiver(Protocol):
    def receive_tokens(self, request_id: int, offset: int, tokens: list[int], now: float) -> bool:
        """Offers an update that is only tokens. If it is declined, `receive` gets it."""

    def receive(self, update: Update, now: float) -> None: ...


class _Sent(NamedTuple):
    number: int
    replica_id: str
    requests: int


@dataclass(slots=True)
class _Open:
    replica: Replica
    receiver: Receiver
    prefill_tokens: int  # counted against the replica until the first token


class SchedulerClient:
    """Lasts as long as its stream. `on_change` is called when the usable replicas change, or
    their adapters."""

    def __init__(
        self, address: str, settings: ServiceSettings, on_change: Callable[[], None]
    ) -> None:
        self.address = address
        self.replicas: dict[str, Replica] = {}
        self.connected = False
        self.is_lost = False  # the stream has ended, and with it all that was on it
        self.version_mismatch: str | None = None  # why the stream was refused, if for that
        self._settings = settings
        self._on_change = on_change
        self._channel = rpc.dial_scheduler(address, settings)
        self._stub: Any = SchedulerStub(self._channel)
        self._image_channel = rpc.dial_for_images(address, settings)  # connects if it is used
        self._image_stub: Any = SchedulerStub(self._image_channel)
        self._open: dict[int, _Open] = {}
        self._messages: deque[pb.FromRouter] = deque()  # of submissions
        self._last_message_bytes = 0
        self._aborts: list[int] = []
        self._withdrawals: list[int] = []
        self._prefills_ended: list[int] = []
        self._outgoing = asyncio.Event()
        self._submitted = 0
        self._unseen: deque[_Sent] = deque()  # submissions that no load report includes yet
        self._silent_ticks = 0

    def submit(
        self,
        replica: Replica,
        requests: Sequence[Request],
        prefill_tokens: int,
        receiver: Receiver,
        *,
        requeued: bool = False,
    ) -> None:
        """Send the choices of one prompt. Each gets updates until one ends it or it is aborted."""
        if not self._messages or self._last_message_bytes >= MESSAGE_BYTES:
            self._messages.append(pb.FromRouter())
            self._last_message_bytes = 0
        submission = codec.encode_submission(replica.id, requests, requeued, self._messages[-1])
        # To measure a submission is to serialise it, which large files need not be twice.
        files = sum(len(file.data) for file in requests[0].image_files)
        self._last_message_bytes += files if files >= MESSAGE_BYTES else submission.ByteSize()
        self._outgoing.set()
        self._submitted += 1
        self._unseen.append(_Sent(self._submitted, replica.id, len(requests)))
        replica.add(len(requests), prefill_tokens)
        for request in requests:
            self._open[request.id] = _Open(replica, receiver, prefill_tokens)
            prefill_tokens = 0  # the other choices share the first one's

    def abort(self, request_id: int) -> None:
        if entry := self._open.pop(request_id, None):
            entry.replica.add(-1, -entry.prefill_tokens)
            self._aborts.append(request_id)
            self._outgoing.set()

    def withdraw(self, request_id: int) -> None:
        """Ask for a request back. It ends as `WITHDRAWN`, unless it has started by then."""
        self._withdrawals.append(request_id)
        self._outgoing.set()

    def prefill_ended(self, request_id: int) -> None:
        """Tell a request's scheduler to wait no longer for the other leg of its split."""
        self._prefills_ended.append(request_id)
        self._outgoing.set()

    async def claim_room(self, replica: Replica, tokens: Sequence[int]) -> int:
        """How many requests of these lengths the replica keeps room for. 0 without an answer."""
        try:
            granted = await self._stub.ClaimRoom(
                pb.Claim(replica_id=replica.id, tokens=tokens),
                metadata=rpc.token_metadata(self._settings),
                timeout=CLAIM_SECONDS,
            )
        except grpc.aio.AioRpcError as error:
            logger.debug("No room claimed on %s: %s.", replica.id, _explain(error))
            return 0
        return int(granted.requests)

    async def read_adapter(
        self, replica: Replica, name: str, path: str, patience: float
    ) -> AdapterReply:
        read = AdapterRead(replica_id=replica.id, name=name, path=path)
        return await self._ask(self._stub.ReadAdapter, codec.encode_adapter_read(read), patience)

    async def change_adapters(
        self, replica: Replica, records: Sequence[AdapterSpec], patience: float
    ) -> AdapterReply:
        change = AdapterChange(replica_id=replica.id, specs=tuple(records))
        message = codec.encode_adapter_change(change)
        return await self._ask(self._stub.ChangeAdapters, message, patience)

    async def _ask(self, method: Any, message: object, patience: float) -> AdapterReply:
        """A call that fails is a reply too, with the fault `UNAVAILABLE`."""
        try:
            return codec.decode_adapter_reply(await self._call(method, message, patience))
        except _NoAnswer as reason:
            return AdapterReply(fault=AdapterFault.UNAVAILABLE, error=str(reason))

    async def expand_image(self, replica: Replica, file: ImageFile, tenant: str) -> ImageReply:
        """A call that fails is a reply too, as `unavailable`."""
        query = pb.ImageQuery(replica_id=replica.id, tenant=tenant)
        query.file.digest, query.file.data = file.digest, file.data
        try:
            reply = await self._call(self._image_stub.ExpandImage, query, IMAGE_SECONDS)
        except _NoAnswer as reason:
            logger.warning("No image reached replica %s: %s.", replica.id, reason)
            return ImageReply(error="did not reach a replica", unavailable=True)
        return codec.decode_image_reply(reply)

    async def _call(self, method: Any, message: object, patience: float) -> Any:
        reason = "the connection to its scheduler was lost"
        try:
            metadata = rpc.token_metadata(self._settings)
            return await method(message, metadata=metadata, timeout=patience)
        except grpc.aio.AioRpcError as error:
            is_late = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
            reason = f"no answer came within {patience:g} s" if is_late else _explain(error)
        except (grpc.aio.UsageError, asyncio.CancelledError):  # both also mean a closed channel
            if (task := asyncio.current_task()) and task.cancelling():
                raise
        raise _NoAnswer(reason)

    async def fetch_tokenizer(self, digest: str) -> bytes:
        call = self._stub.FetchTokenizer(
            pb.TokenizerDigest(digest=digest),
            metadata=rpc.token_metadata(self._settings),
            timeout=FETCH_SECONDS,
        )
        try:
            bundle = b"".join([chunk.data async for chunk in call])
        except grpc.aio.AioRpcError as error:
            raise FetchFailed(_explain(error)) from None
        finally:
            call.cancel()
        if hashlib.sha256(bundle).hexdigest() != digest:
            raise FetchFailed("its files do not match their digest")
        return bundle

    async def read_record(self, seconds: float, steps: int, patience: float) -> Record | None:
        """The scheduler's step statistics, or None if it does not answer."""
        # On a connection of its own, so that a large record never sits in front of tokens.
        async with rpc.dial_scheduler(self.address, self._settings) as channel:
            try:
                reply = await SchedulerStub(channel).ReadRecord(
                    pb.RecordQuery(seconds=seconds, steps=steps),
                    metadata=rpc.token_metadata(self._settings),
                    timeout=patience,
                )
            except grpc.aio.AioRpcError:
                return None
        return codec.decode_record(reply)

    async def run(self) -> str:
        """Serve the stream until it ends, and say why it did."""
        call = self._stub.Connect(metadata=(*rpc.token_metadata(self._settings), router_header()))
        sender = asyncio.create_task(self._send(call))
        receiver, watch = (
            asyncio.create_task(self._receive(call)),
            asyncio.create_task(self._watch()),
        )
        try:
            done, _ = await asyncio.wait((receiver, watch), return_when=asyncio.FIRST_COMPLETED)
            self._lose_everything()
            return done.pop().result()
        finally:
            for task in (sender, receiver, watch):
                task.cancel()
            call.cancel()
            await self._channel.close()
            await self._image_channel.close()

    async def _send(self, call: Any) -> None:
        while await self._outgoing.wait():
            message = self._messages.popleft() if self._messages else pb.FromRouter()
            if not self._messages:  # or an abort could overtake its own submission
                message.aborts.extend(self._aborts)
                message.withdrawals.extend(self._withdrawals)
                message.prefills_ended.extend(self._prefills_ended)
                self._aborts.clear()
                self._withdrawals.clear()
                self._prefills_ended.clear()
                self._outgoing.clear()
            try:
                await call.write(message)
            except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
                return  # the receiver learns why

    async def _receive(self, call: Any) -> str:
        try:
            async for message in call:
                self._silent_ticks = 0
                if message.HasField("replica_list") or message.adapters:
                    self._take_replicas(message)
                if message.HasField("loads"):
                    self._take_loads(message.loads)
                if message.HasField("updates"):
                    self._take_updates(codec.decode_updates(message.updates))
        except grpc.aio.AioRpcError as error:
            self.version_mismatch = rpc.version_mismatch(error)
            return _explain(error)
        except Exception:  # it costs this scheduler's stream, not the router
            logger.exception("Cannot follow the scheduler at %s.", self.address)
            return "it sent what this router cannot read"
        return "it ended the stream"

    async def _watch(self) -> str:
        """Return when the scheduler has gone silent.

        Silence is counted in ticks of this loop, not by the clock. After a stall of the router
        itself the scheduler's messages are waiting to be read, and the stall counts as one tick.
        """
        while self._silent_ticks * TICK_SECONDS <= self._settings.heartbeat_timeout:
            await asyncio.sleep(TICK_SECONDS)
            self._silent_ticks += 1
        return f"it was silent for --heartbeat-timeout ({self._settings.heartbeat_timeout:g} s)"

    def _take_replicas(self, message: pb.ToRouter) -> None:
        if message.HasField("replica_list"):
            if not self.connected:
                logger.info("Connected to the scheduler at %s.", self.address)
            self.connected = True
            self.replicas = {
                each.id: self.replicas.get(each.id)
                or Replica(codec.decode_replica(each), self.address)
                for each in message.replica_list.replicas
            }
        for adapters in map(codec.decode_adapters, message.adapters):
            if replica := self.replicas.get(adapters.replica_id):
                replica.report_adapters(adapters)
        self._on_change()

    def _take_updates(self, batch: UpdateBatch) -> None:
        now, details, token_ids, stop = time.monotonic(), batch.details, batch.token_ids.tolist(), 0
        columns = batch.request_ids, batch.offsets, batch.counts, batch.drafted
        rows = zip(*[column.tolist() for column in columns], strict=True)
        for row, (request_id, offset, count, drafted) in enumerate(rows):
            stop += count
            if (entry := self._open.get(request_id)) is None:
                continue  # aborted while this was on its way
            tokens = token_ids[stop - count : stop]
            if row in details:
                self._take_update(entry, details[row], now)
            elif drafted or not entry.receiver.receive_tokens(request_id, offset, tokens, now):
                self._take_update(entry, Update(request_id, offset, tokens, drafted=drafted), now)

    def _take_update(self, entry: _Open, update: Update, now: float) -> None:
        replica = entry.replica
        if isinstance(update, codec.UnreadableUpdate):
            self.abort(update.request_id)
        elif update.end:
            del self._open[update.request_id]
            replica.add(-1, -entry.prefill_tokens)
            # This can come before the replica list that says so, and the request must not go back.
            if update.end in (End.MOVED, End.LOST) and not replica.leaving:
                replica.leaving = True
                self._on_change()
        elif entry.prefill_tokens and update.token_ids:
            replica.add(0, -entry.prefill_tokens)
            entry.prefill_tokens = 0
        entry.receiver.receive(update, now)

    def _take_loads(self, loads: pb.Loads) -> None:
        while self._unseen and self._unseen[0].number <= loads.submissions_seen:
            self._unseen.popleft()
        requests: Counter[str] = Counter()
        for sent in self._unseen:
            requests[sent.replica_id] += sent.requests
        changed = False
        for load in map(codec.decode_load, loads.loads):
            if replica := self.replicas.get(load.replica_id):
                replica.report(load, requests[replica.id])
                if load.draining and not replica.leaving:
                    replica.leaving = changed = True
        if changed:
            self._on_change()

    def _lose_everything(self) -> None:
        self.is_lost = True
        if self.replicas:
            self.replicas = {}
            self._on_change()
        for request_id in list(self._open):
            if entry := self._open.pop(request_id, None):  # a delivery may abort others
                end = End.MOVED if entry.replica.leaving else End.LOST
                entry.receiver.receive(Update(request_id, 0, end=end), time.monotonic())


def _explain(error: grpc.aio.AioRpcError) -> str:
    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
        return "it refused this router's --internal-token, which must equal the scheduler's"
    return rpc.version_mismatch(error) or f"{error.code().name}: {error.details()}"
