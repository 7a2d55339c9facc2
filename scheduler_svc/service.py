"""`octavo scheduler`: start the ports, keep time, and drain on SIGTERM."""

import asyncio
import gc
import logging
import time
from collections.abc import Callable

from kv_registry.faults import FaultMetrics
from kv_registry.publisher import Publisher
from octavo_core.runtime import rpc
from octavo_core.runtime.health import add_health
from octavo_core.runtime.metrics import exposition, new_registry
from octavo_core.runtime.probes import ProbeReply, health_reply, serve_probes, termination
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.service import SCHEDULER_PORTS, RegistrySettings, ServiceSettings
from scheduler_svc.metrics import SchedulerMetrics
from scheduler_svc.scheduler import Scheduler
from scheduler_svc.servicer import Servicer

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_CPU_MEMORY_SECONDS = 10.0


class _Clock:
    """Feeds the scheduler its time, and shows the probes that the event loop is running."""

    def __init__(self, scheduler: Scheduler, timeout: float) -> None:
        self._scheduler = scheduler
        self._timeout = timeout
        self._last = time.monotonic()

    def alive(self) -> bool:
        return time.monotonic() - self._last < self._timeout

    async def tick(self) -> None:
        cpu_before = time.thread_time()
        await asyncio.sleep(_TICK_SECONDS)
        elapsed, self._last = time.monotonic() - self._last, time.monotonic()
        excess = time.thread_time() - cpu_before - self._scheduler.cpu_share * elapsed
        self._scheduler.cpu_share += excess / max(elapsed, _CPU_MEMORY_SECONDS)
        # If this process was the one that stood still, the replicas are not to blame.
        self._scheduler.tick(min(elapsed, 2 * _TICK_SECONDS))


def _metrics_route(scheduler: Scheduler, publisher: Publisher | None) -> Callable[[], ProbeReply]:
    registry, loop = new_registry(), asyncio.get_running_loop()
    registry.register(SchedulerMetrics(scheduler))
    if publisher:
        registry.register(FaultMetrics(lambda: publisher.fault))

    async def scrape() -> ProbeReply:
        return exposition(registry)

    # Probes are answered from a thread, which must not read replicas while the loop changes them.
    return lambda: asyncio.run_coroutine_threadsafe(scrape(), loop).result()


async def serve(
    service: ServiceSettings, planning: PlannerSettings, registry: RegistrySettings
) -> None:
    gc.freeze()  # a collection that walked the imported modules would outlast the plans in flight
    stop = termination()
    publisher = Publisher(registry.redis_url) if registry.redis_url else None
    scheduler = Scheduler(service, planning, publisher)
    clock = _Clock(scheduler, service.heartbeat_timeout)

    def ready() -> bool:
        return clock.alive() and not scheduler.draining

    ports = service.ports(SCHEDULER_PORTS)
    server = rpc.new_server(options=rpc.keepalive_options(service))
    Servicer(scheduler, service).add_to(server)
    add_health(server, ready)
    tls = service.internal_tls_cert, service.internal_tls_key
    address = rpc.join_address(service.host, rpc.listen(server, service.host, ports.grpc, *tls))
    routes = {
        "/health": lambda: health_reply(ready(), "draining or stalled"),
        "/health/live": lambda: health_reply(clock.alive(), "stalled"),
        "/metrics": _metrics_route(scheduler, publisher),
    }
    with serve_probes(service.host, ports.http, routes):
        await server.start()
        logger.info("Scheduler listening on %s", address)
        if not service.internal_token and service.host not in ("127.0.0.1", "::1", "localhost"):
            logger.warning("Without --internal-token, whoever reaches this port can read prompts")
        publishing = asyncio.create_task(publisher.run()) if publisher else None
        try:
            while not stop.is_set():
                await clock.tick()
            scheduler.start_draining()
            while scheduler.replicas:
                await clock.tick()
        finally:
            scheduler.close()
            await server.stop(grace=1)
            if publishing:
                publishing.cancel()
