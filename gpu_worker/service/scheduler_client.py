"""The worker's stream to a scheduler: find one, announce the replica, relay plans and results."""

import asyncio
import logging
import math
import random
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import grpc

from gpu_worker.engine import Engine
from gpu_worker.service.metrics import WorkerMetrics
from gpu_worker.service.step_loop import StepLoop
from octavo_core.pb import internal_pb2 as pb
from octavo_core.pb.internal_pb2_grpc import SchedulerStub
from octavo_core.protocol import codec
from octavo_core.protocol.features import TOKENIZER_FEATURES
from octavo_core.protocol.plan import StepResult
from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.runtime import rpc
from octavo_core.settings.service import DialSettings, ServiceSettings

logger = logging.getLogger(__name__)

AttachCall = grpc.aio.StreamStreamCall[pb.FromWorker, pb.Plan]
Send = Callable[[pb.FromWorker], None]  # from any thread

_HEARTBEAT_SECONDS = 0.25
_RETRY_SECONDS = 0.5
_COUNT_SECONDS = 2.0


class SchedulerClient:
    def __init__(self, loop: StepLoop, service: ServiceSettings, dial: DialSettings) -> None:
        self.attached = False
        self.metrics = WorkerMetrics()
        self.metrics.attached.set_function(lambda: self.attached)
        self._loop = loop
        self._service = service
        self._addresses = dial.scheduler_address
        self._metadata = rpc.token_metadata(service)
        self._outbox: asyncio.Queue[pb.FromWorker] = asyncio.Queue()
        self._draining = False
        self._warnings: dict[str, str] = {}  # the last about each address, which is not repeated

    def drain(self, within: float = math.inf) -> None:
        """Ask the scheduler to let the replica go. `run` returns when it has."""
        self._draining = True
        seconds = min(within, self._service.drain_timeout)
        self._outbox.put_nowait(pb.FromWorker(drain_seconds=seconds))

    async def run(self, engine: Engine) -> None:
        """Stay attached to some scheduler, whichever of them come and go."""
        self.metrics.describe(engine.spec)
        while not self._draining:
            if address := await self._choose_scheduler():
                try:
                    await self._attach(engine, address)
                except grpc.aio.AioRpcError as error:
                    reason = rpc.version_mismatch(error) or error.details()
                    self._warn(address, f"Lost the scheduler at {address}: {reason}")
            if not self._draining:
                await asyncio.sleep(_RETRY_SECONDS * random.uniform(0.5, 1.5))

    async def _choose_scheduler(self) -> str | None:
        """The one with the fewest replicas, of those that answer in this worker's protocol."""
        addresses = list(await rpc.resolve(self._addresses))
        names = ", ".join(self._addresses)
        self._warnings = {k: v for k, v in self._warnings.items() if k in (addresses or [names])}
        if not addresses:
            self._warn(names, f"Waiting for a scheduler at {names}: the name has no address")
        random.shuffle(addresses)  # so that workers which start together break ties differently
        answers = await asyncio.gather(*map(self._count_replicas, addresses))
        counts = {a: n for a, n in zip(addresses, answers, strict=True) if n is not None}
        return min(counts, key=counts.__getitem__, default=None)

    async def _count_replicas(self, address: str) -> int | None:
        async with rpc.dial_scheduler(address, self._service) as channel:
            try:
                reply = await SchedulerStub(channel).CountReplicas(
                    pb.Empty(), metadata=self._metadata, timeout=_COUNT_SECONDS
                )
            except grpc.aio.AioRpcError as error:
                reason = rpc.version_mismatch(error) or error.details() or error.code().name
                self._warn(address, f"Cannot use the scheduler at {address}: {reason}")
                return None
            return int(reply.replicas)

    async def _attach(self, engine: Engine, address: str) -> None:
        if self._draining:
            return
        # An outbox for each attachment, so that results for an earlier scheduler go nowhere.
        self._outbox = outbox = asyncio.Queue[pb.FromWorker]()
        events = asyncio.get_running_loop()

        def send(message: pb.FromWorker) -> None:
            events.call_soon_threadsafe(outbox.put_nowait, message)

        spec = _announced_spec(engine)
        for chunk in codec.chunks(engine.tokenizer_bundle):
            outbox.put_nowait(pb.FromWorker(tokenizer=chunk))
        outbox.put_nowait(pb.FromWorker(replica=codec.encode_replica(spec)))
        async with rpc.dial_scheduler(address, self._service) as channel:
            call = SchedulerStub(channel).Attach(metadata=self._metadata)
            senders = _write(call, outbox), _send_heartbeats(outbox)
            tasks = list(map(asyncio.create_task, senders))
            try:
                await call.initial_metadata()
                if not call.done():
                    self.attached = True
                    self._warnings.pop(address, None)
                    logger.info("Attached to the scheduler at %s as %s", address, spec.id)
                await self._run_plans(call, send, address)
            finally:
                self.attached = False
                for task in tasks:
                    task.cancel()

    async def _run_plans(self, call: AttachCall, send: Send, address: str) -> None:
        async for plan in call:
            if codec.has_unknown_fields(plan):
                reason = "its plan has fields that this worker does not know, so upgrade the worker"
                self._warn(address, f"Leaving the scheduler at {address}: {reason}")
                return
            decoded = codec.decode_plan(plan)
            self._loop.submit(decoded, partial(self._report, send, time.monotonic(), decoded.steps))
            for each in decoded.new_requests:
                logger.debug("Given row %d", each.row, extra={"request_id": each.label})

    def _report(self, send: Send, arrived: float, steps: int, result: StepResult) -> None:
        held = time.monotonic() - arrived
        send(pb.FromWorker(result=codec.encode_result(result), held_seconds=held))
        self.metrics.observe(result, steps)

    def _warn(self, address: str, warning: str) -> None:
        if warning != self._warnings.get(address):
            logger.warning("%s", warning)
        self._warnings[address] = warning


def _announced_spec(engine: Engine) -> ReplicaSpec:
    spec = engine.spec
    features = spec.features if engine.tokenizer_bundle else spec.features - TOKENIZER_FEATURES
    return replace(spec, id=f"{spec.id}-{secrets.token_hex(4)}", features=features)


async def _write(call: AttachCall, outbox: asyncio.Queue[pb.FromWorker]) -> None:
    try:
        while True:
            await call.write(await outbox.get())
    except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
        pass  # the call has ended, and its reader has the reason


async def _send_heartbeats(outbox: asyncio.Queue[pb.FromWorker]) -> None:
    while True:
        await asyncio.sleep(_HEARTBEAT_SECONDS)
        if outbox.empty():
            outbox.put_nowait(pb.FromWorker(heartbeat=pb.Empty()))
