"""Real schedulers and workers' clients in the test's own event loop, with fake engines."""

import asyncio
import contextlib

from gpu_worker.service.scheduler_client import SchedulerClient
from octavo_core.pb.internal_pb2_grpc import SchedulerStub
from octavo_core.runtime import rpc
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.service import DialSettings, RebalanceSettings, ServiceSettings
from scheduler_svc.scheduler import Scheduler
from scheduler_svc.servicer import Servicer
from tests.router.scripted import until
from tests.support.fake_engine import FakeEngine, fake_spec
from tests.support.fake_worker import TimerLoop
from tests.support.services import free_port

CALM = ServiceSettings(heartbeat_timeout=60)


class Fleet(contextlib.AsyncExitStack):
    async def scheduler(self, port=0, settings=CALM):
        server = rpc.new_server(rpc.keepalive_options(settings))
        scheduler = Scheduler(settings, PlannerSettings(), None)
        Servicer(scheduler, settings).add_to(server)
        scheduler.port = rpc.listen(server, "127.0.0.1", port)
        scheduler.stop = lambda: server.stop(None)
        await server.start()
        self.push_async_callback(scheduler.stop)
        return scheduler

    def worker(self, ports, engine=None, interval=0, settings=CALM, loop=None):
        engine = engine or FakeEngine(fake_spec())
        dial = DialSettings(scheduler_address=tuple(f"127.0.0.1:{port}" for port in ports))
        rebalance = RebalanceSettings(rebalance_interval=interval)
        client = SchedulerClient(loop or TimerLoop(engine), settings, dial, rebalance)
        client.running = asyncio.create_task(client.run(engine))
        self.push_async_callback(asyncio.wait, [client.running])
        self.callback(client.running.cancel)
        return client

    async def attached(self, engine):
        scheduler = await self.scheduler()
        client = self.worker([scheduler.port], engine)
        await until(lambda: scheduler.replicas)
        return scheduler, next(iter(scheduler.replicas.values())), client

    async def crowded(self, workers, others):
        """A scheduler with all the workers, which know of other ports where none listens yet."""
        scheduler, ports = await self.scheduler(), [free_port() for _ in range(others)]
        clients = [self.worker([scheduler.port, *ports], interval=0.02) for _ in range(workers)]
        await until(lambda: len(scheduler.replicas) == workers)
        return scheduler, ports, clients

    async def stub(self, scheduler):
        channel = rpc.dial_scheduler(f"127.0.0.1:{scheduler.port}", CALM)
        return SchedulerStub(await self.enter_async_context(channel))
