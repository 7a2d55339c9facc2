"""The worker's stream to a scheduler: find one, announce the replica, relay plans and results."""

import asyncio
import logging
import math
import random
import secrets
from dataclasses import replace

import grpc

from gpu_worker.engine import Engine
from gpu_worker.service.metrics import WorkerMetrics
from gpu_worker.service.step_loop import StepLoop
from octavo_core.pb import internal_pb2 as pb
from octavo_core.pb.internal_pb2_grpc import SchedulerStub
from octavo_core.protocol import codec
from octavo_core.protocol.plan import StepResult
from octavo_core.runtime import rpc
from octavo_core.settings.service import DialSettings, ServiceSettings

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.25
_RETRY_SECONDS = 0.5
_CENSUS_SECONDS = 2.0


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
        self._last_complaint = ""

    def drain(self, within: float = math.inf) -> None:
        """Ask the scheduler to let the replica go. `run` returns when it has."""
        self._draining = True
        seconds = min(within, self._service.drain_timeout)
        self._outbox.put_nowait(pb.FromWorker(drain_seconds=seconds))

    async def run(self, engine: Engine) -> None:
        """Stay attached to some scheduler, whichever of them come and go."""
        while not self._draining:
            if address := await self._choose_scheduler():
                try:
                    await self._attach(engine, address)
                except grpc.aio.AioRpcError as error:
                    self._complain(f"Lost the scheduler at {address}: {error.details()}")
            if not self._draining:
                await asyncio.sleep(_RETRY_SECONDS * random.uniform(0.5, 1.5))

    async def _choose_scheduler(self) -> str | None:
        """The one with the fewest replicas, of those that answer."""
        addresses = list(await rpc.resolve(self._addresses))
        random.shuffle(addresses)  # so that workers which start together break ties differently
        answers = await asyncio.gather(*map(self._count_replicas, addresses))
        counts = {a: n for a, n in zip(addresses, answers, strict=True) if isinstance(n, int)}
        if counts:
            return min(counts, key=counts.__getitem__)
        reason = min(map(str, answers), default="the name has no address")
        self._complain(f"Waiting for a scheduler at {', '.join(self._addresses)}: {reason}")
        return None

    async def _count_replicas(self, address: str) -> int | str:
        """The count, or the reason that there is none."""
        async with rpc.dial_scheduler(address, self._service) as channel:
            try:
                reply = await SchedulerStub(channel).CountReplicas(
                    pb.Empty(), metadata=self._metadata, timeout=_CENSUS_SECONDS
                )
            except grpc.aio.AioRpcError as error:
                return error.details() or error.code().name
            return int(reply.replicas)

    async def _attach(self, engine: Engine, address: str) -> None:
        if self._draining:
            return
        # An outbox for each attachment, so that results for an earlier scheduler go nowhere.
        self._outbox = outbox = asyncio.Queue[pb.FromWorker]()
        events = asyncio.get_running_loop()

        def report(result: StepResult) -> None:
            message = pb.FromWorker(result=codec.encode_result(result))
            events.call_soon_threadsafe(outbox.put_nowait, message)
            self.metrics.observe(result)

        spec = replace(engine.spec, id=f"{engine.spec.id}-{secrets.token_hex(4)}")
        for chunk in codec.chunks(engine.tokenizer_bundle):
            outbox.put_nowait(pb.FromWorker(tokenizer=chunk))
        outbox.put_nowait(pb.FromWorker(replica=codec.encode_replica(spec)))
        async with rpc.dial_scheduler(address, self._service) as channel:
            call = SchedulerStub(channel).Attach(metadata=self._metadata)
            tasks = [asyncio.create_task(work) for work in (_write(call, outbox), _beat(outbox))]
            try:
                await call.initial_metadata()
                if not call.done():
                    self.attached, self._last_complaint = True, ""
                    logger.info("Attached to the scheduler at %s as %s", address, spec.id)
                async for plan in call:
                    self._loop.submit(codec.decode_plan(plan), report)
                    for each in plan.new_requests:
                        logger.debug("Given row %d", each.row, extra={"request_id": each.label})
            finally:
                self.attached = False
                for task in tasks:
                    task.cancel()

    def _complain(self, complaint: str) -> None:
        if complaint != self._last_complaint:
            logger.warning("%s", complaint)
        self._last_complaint = complaint


async def _write(
    call: grpc.aio.StreamStreamCall[pb.FromWorker, pb.Plan], outbox: asyncio.Queue[pb.FromWorker]
) -> None:
    try:
        while True:
            await call.write(await outbox.get())
    except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
        pass  # the call has ended, and its reader has the reason


async def _beat(outbox: asyncio.Queue[pb.FromWorker]) -> None:
    while True:
        await asyncio.sleep(_HEARTBEAT_SECONDS)
        if outbox.empty():
            outbox.put_nowait(pb.FromWorker(heartbeat=pb.Empty()))
