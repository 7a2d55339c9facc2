"""Keeps a replica attached to a scheduler: find one, relay its plans, and move to a lighter one.

A move attaches to the new scheduler before it leaves the old, so the model is never without a
replica, and a move that fails costs nothing. The new scheduler's plans wait until the old stream
has ended, and routers resume the old one's requests as they do after a drain. The replica keeps
its cache, and tells each scheduler what is in it.
"""

import asyncio
import logging
import math
import random
import time
from collections.abc import Mapping
from functools import partial

import grpc

from gpu_worker.engine import Engine
from gpu_worker.service.adapter_library import AdapterLibrary
from gpu_worker.service.adapter_tasks import serve_adapters
from gpu_worker.service.attachment import Attachment, Refused
from gpu_worker.service.discovery import RETRY_SECONDS, Discovery, explain
from gpu_worker.service.failure_log import FailureLog
from gpu_worker.service.image_tasks import ImageTasks
from gpu_worker.service.kv_link import KVLink
from gpu_worker.service.metrics import WorkerMetrics
from gpu_worker.service.step_loop import StepLoop, run_own_plan
from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.balance import ReplicaCount
from octavo_core.protocol.plan import Plan, StepResult, reset_plan
from octavo_core.settings.service import DialSettings, RebalanceSettings, ServiceSettings

logger = logging.getLogger(__name__)

# How long after its time to drain a replica may still serve peers and save KV. Whatever started it
# allows 15 seconds, and the other nodes of a replica 10.
LEAVE_SECONDS = 8.0


class SchedulerClient:
    def __init__(
        self,
        loop: StepLoop,
        service: ServiceSettings,
        dial: DialSettings,
        rebalance: RebalanceSettings,
    ) -> None:
        self.metrics = WorkerMetrics()
        self.metrics.attached.set_function(lambda: self.attached)
        self._loop = loop
        self._service = service
        self._interval = rebalance.rebalance_interval
        self._discovery = Discovery(service, dial)
        self._failures = FailureLog(self.metrics.failures)
        self._attachment: Attachment | None = None  # during a move, the new one
        self._attaching: asyncio.Task[None] | None = None  # looks for the next one
        self._adapters: AdapterLibrary | None = None
        self._images: ImageTasks | None = None
        self._kv: KVLink | None = None
        self._has_had_plans = False  # since it last looked for a scheduler
        self._draining = False
        self._leave_by = math.inf

    @property
    def attached(self) -> bool:
        return self._attachment is not None

    def drain(self, within: float = math.inf) -> None:
        """Ask the scheduler to let the replica go. `run` returns when it has."""
        self._draining = True
        if self._attaching:
            self._attaching.cancel()
        seconds = min(within, self._service.drain_timeout)
        self._leave_by = time.monotonic() + seconds + LEAVE_SECONDS
        if self._attachment:
            self._attachment.send(pb.FromWorker(drain_seconds=seconds))

    async def run(self, engine: Engine, lora_modules: Mapping[str, str] | None = None) -> None:
        """Stay attached to some scheduler, whichever of them come and go."""
        self.metrics.describe(engine.spec)
        if engine.kv_connector:
            self._kv = KVLink(engine.kv_connector, engine.spec, self._loop)
        if engine.images:
            self._images = ImageTasks(engine.images)
        pause = 0.0
        try:
            if engine.adapters:
                self._adapters = AdapterLibrary(engine.adapters)
                await self._adapters.start(lora_modules or {})
            while (current := self._attachment) or not self._draining:
                work = self._rebalance(engine, current) if current else self._search(engine, pause)
                self._attaching = task = asyncio.create_task(work)
                if current:
                    await self._follow(current, task)
                    pause = RETRY_SECONDS * random.random()  # its workers all lose a scheduler
                await asyncio.wait([task])
                if not task.cancelled():
                    task.result()
            if self._kv:
                await self._kv.leave(self._leave_by)
        finally:
            if self._attaching:
                self._attaching.cancel()
            if self._attachment:
                await self._attachment.close()
            if self._adapters:
                self._adapters.close()
            if self._images:
                self._images.close()

    # ---- Choosing a scheduler ----

    async def _search(self, engine: Engine, pause: float) -> None:
        await asyncio.wrap_future(self._loop.abandon())  # a stuck worker is offered to nobody
        if self._has_had_plans:
            await self._release_requests()
        while not self._attachment:
            await asyncio.sleep(pause)
            address, pause = await self._discovery.choose(), RETRY_SECONDS
            try:
                await self._attach(engine, address)
            except Refused as error:
                self._discovery.warn(address, f"Cannot use the scheduler at {address}: {error}")

    async def _release_requests(self) -> None:
        """Those of a lost scheduler. The next one's first plan would, but may be long in coming."""
        self._has_had_plans = False
        await run_own_plan(self._loop, reset_plan())

    async def _rebalance(self, engine: Engine, current: Attachment) -> None:
        """Move to a scheduler that is lighter at two surveys in a row, so not to one that flaps."""
        lighter: dict[str, int] = {}
        while self._interval and not self._draining:
            await asyncio.sleep(self._interval * random.uniform(0.5, 1.5))
            before, lighter = lighter, await self._discovery.lighter_than(current.address)
            if steady := lighter.keys() & before.keys():
                try:
                    await self._move(engine, current, steady)
                except Refused as error:
                    logger.info("Not moving to another scheduler yet: %s", error)

    async def _move(self, engine: Engine, current: Attachment, steady: set[str]) -> None:
        async with current.grant_to_move() as count:
            # Counted again, since others have moved meanwhile. Any but the lightest wastes a move.
            lighter = await self._discovery.lighter_than(current.address)
            lightest = [
                at for at in steady & lighter.keys() if lighter[at] == min(lighter.values())
            ]
            if not lightest:
                raise Refused("the counts have changed")
            await self._attach(engine, random.choice(lightest), count)
            current.send(pb.FromWorker(moved=pb.Empty()))
            self.metrics.moves.inc()
            logger.info("Moved from %s, which had %d replicas", current.address, count.replicas)
            await asyncio.Event().wait()  # with the grant, until the old stream's end cancels this

    async def _attach(
        self, engine: Engine, address: str, moving_from: ReplicaCount | None = None
    ) -> None:
        attachment = Attachment(address, engine, self._service)
        adapters = self._adapters.report(attachment.spec.id) if self._adapters else None
        await attachment.open(moving_from, adapters)
        self._attachment = attachment
        self._discovery.forget_warning(address)
        logger.info("Attached to the scheduler at %s as %s", address, attachment.spec.id)

    # ---- Serving it ----

    async def _follow(self, current: Attachment, rebalancing: asyncio.Task[None]) -> None:
        """Run its plans until its stream ends."""
        address, library = current.address, self._adapters
        beside = [asyncio.create_task(serve_adapters(library, current))] if library else []
        if self._images:
            beside.append(asyncio.create_task(self._images.serve(current)))
        try:
            if self._kv:
                await self._kv.attach(current, self._service.step_timeout)
                beside.append(asyncio.create_task(self._kv.answer_queries(current)))
            async for message in current.plans():
                if codec.has_unknown_fields(message):
                    reason = (
                        "its plan has fields that this worker does not know, so upgrade the worker"
                    )
                    self._discovery.warn(address, f"Leaving the scheduler at {address}: {reason}")
                    return
                plan, self._has_had_plans = codec.decode_plan(message), True
                self._loop.submit(plan, partial(self._report, current, time.monotonic(), plan))
                for each in plan.new_requests:
                    logger.debug("Given row %d", each.row, extra={"request_id": each.label})
        except grpc.aio.AioRpcError as error:
            self._discovery.warn(address, f"Lost the scheduler at {address}: {explain(error)}")
        finally:
            for task in (rebalancing, *beside):
                task.cancel()
            self._loop.abandon()
            if self._attachment is current:
                self._attachment = None
            await current.close()

    def _report(self, to: Attachment, arrived: float, plan: Plan, result: StepResult) -> None:
        held = time.monotonic() - arrived
        to.send(pb.FromWorker(result=codec.encode_result(result), held_seconds=held))
        self.metrics.observe(result, plan.steps)
        self._failures.observe(plan, result)
        if self._kv:
            self._kv.observe(plan, result)
