"""Workers in the test's own process, behind a real router and scheduler that all cases share."""

import asyncio
import sys
from functools import partial
from itertools import count

from gpu_worker.multiproc.launch import start_engine
from gpu_worker.service.scheduler_client import SchedulerClient
from gpu_worker.service.step_loop import StepLoop
from octavo import AsyncClient
from octavo_core.settings.parallel import ParallelSettings
from octavo_core.settings.peers import PeerSettings
from octavo_core.settings.service import DialSettings, RebalanceSettings, ServiceSettings
from octavo_core.settings.worker import WorkerSettings
from tests.combinations.features import F
from tests.fleet.traffic import until
from tests.support.scraping import metric
from tests.support.services import PATIENCE

KEYS = [f"key-{number}" for number in range(8)]
PLAN_STEPS = 4
_CHUNK = 56  # tokens: less than a prompt, and no multiple of a block
_SILENCE = 60  # seconds, since loading a model here holds up the event loop
_SERVICE = ServiceSettings(heartbeat_timeout=_SILENCE)
_names = count()


class Services:
    """One scheduler makes plans of one step, and the other of several."""

    def __init__(self, cluster):
        program = [sys.executable, "-m", "tests.combinations.steady_scheduler"]
        shared = {"heartbeat_timeout": _SILENCE, "redis_url": cluster.redis().ready().url}
        self.schedulers = [
            cluster.scheduler(program, max_plan_steps=steps, plan_window=3, **shared)
            for steps in (1, PLAN_STEPS)
        ]
        routing = {"routing_policy": "round-robin", "split_min_tokens": 64, "split_patience": 99}
        routing["redis_timeout"] = _SILENCE
        self.router = cluster.router(self.schedulers, api_key=KEYS, **routing, **shared)


class Worker(StepLoop):
    """The parts of `octavo worker`. It keeps its plans for the test, which may hold them back."""

    def __init__(self, load, scheduler, adapters):
        super().__init__(load)
        self.plans, self._held, self._holds_from = [], [], None
        dial = DialSettings(scheduler_address=(scheduler.grpc_address,))
        self.client = SchedulerClient(self, _SERVICE, dial, RebalanceSettings(rebalance_interval=0))
        self.start()
        self.running = asyncio.create_task(self._serve(adapters))

    async def _serve(self, adapters):
        await self.client.run(await asyncio.wrap_future(self.loaded), adapters)

    @property
    def spec(self):
        return self.loaded.result().spec

    @property
    def id(self):
        return self.client._attachment.spec.id

    def submit(self, plan, report):
        self.plans.append(plan)
        if self._held or (self._holds_from and self._holds_from(plan)):
            self._held.append((plan, report))
        else:
            super().submit(plan, report)

    def hold(self, from_plan=lambda plan: True):
        self._holds_from = from_plan

    @property
    def is_held(self):
        return bool(self._held)

    def release(self):
        held, self._held, self._holds_from = self._held, [], None
        for each in held:
            super().submit(*each)

    async def close(self):
        self.running.cancel()
        await asyncio.wait([self.running])
        await asyncio.to_thread(self.stop, PATIENCE)


class Fleet:
    """The replicas of one case, under a name of their own."""

    def __init__(self, services, case, folder):
        self.case, self.workers, self.plans = case, [], []
        self.scheduler = services.schedulers[F.MULTI_STEP in case]
        self.name = f"model-{next(_names)}"
        self.adapter = f"{self.name}-tuned"
        self._router = services.router
        self._folder = folder

    async def run(self, journey):
        """Its end, or the failure of a worker, whichever comes first."""
        address = self._router.grpc_address
        self.clients = [AsyncClient(address, model=self.name, api_key=key) for key in KEYS]
        task = asyncio.create_task(journey)
        try:
            async with asyncio.timeout(2 * PATIENCE):
                while not task.done():
                    await asyncio.wait([task], timeout=0.1)
                    for worker in self.workers:
                        worker.check(0, PATIENCE)
                        assert not worker.running.done() or worker.running.result() is None
            task.result()
        finally:
            task.cancel()
            await asyncio.gather(*(each.close() for each in [*self.workers, *self.clients]))

    def start(self, machine, role="both"):
        """Workers of one `machine` have one folder for their disk tiers."""
        case = self.case
        flags = case.flags(self._folder / machine) | {"served_model_name": self.name, "role": role}
        worker = WorkerSettings(**flags, max_num_seqs=8, max_num_batched_tokens=_CHUNK)
        parallel = ParallelSettings(**case.layout(), rank_timeout=_SILENCE)
        peers = PeerSettings(service=_SERVICE, silence_seconds=_SILENCE)
        load = partial(start_engine, str(case.path), worker, parallel, _SERVICE, peers=peers)
        adapters = {self.adapter: str(case.adapter)} if F.ADAPTERS in case else {}
        self.workers.append(started := Worker(load, self.scheduler, adapters))
        started.plans = self.plans
        return started

    async def add(self, machine, role="both"):
        worker = self.start(machine, role)
        await self.expect_replicas(len(self.workers))
        return worker

    async def remove(self, worker):
        """As SIGTERM does. Its streams are given no time to finish."""
        worker.client.drain(within=0)
        await self.expect_replicas(len(self.workers) - 1)
        worker.release()
        await worker.running
        await worker.close()
        self.workers.remove(worker)

    async def expect_replicas(self, wanted):
        await until(lambda: all(each.loaded.done() for each in self.workers))
        if self.workers[-1:] and wanted:
            await asyncio.to_thread(self._router.ready)
        names = [self.name, self.adapter] if F.ADAPTERS in self.case else [self.name]
        while True:
            listed = {each.name: each.replicas for each in await self.clients[0].models()}
            if all(listed.get(name, 0) == wanted for name in names):
                return
            await asyncio.sleep(0.02)

    async def ask(self, call, key=0, **options):
        model = self.adapter if call.adapted else self.name
        result = await self.clients[key].chat(call.messages, call.params, model=model, **options)
        return result.outputs[0]

    def gauge(self, name):
        return metric(self.scheduler, name)
