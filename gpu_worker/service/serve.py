"""`octavo worker`: load the model, attach to a scheduler, and drain on SIGTERM."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from threading import Event

from prometheus_client import CollectorRegistry

from gpu_worker.engine import Engine
from gpu_worker.service.scheduler_client import SchedulerClient
from gpu_worker.service.step_loop import StepLoop
from gpu_worker.service.threads import start_daemon
from octavo_core.runtime import rpc
from octavo_core.runtime.health import add_health
from octavo_core.runtime.metrics import exposition, new_registry
from octavo_core.runtime.probes import health_reply, serve_probes, termination
from octavo_core.settings.service import (
    WORKER_PORTS,
    DialSettings,
    RebalanceSettings,
    ServiceSettings,
)

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 0.1
_CLOSE_SECONDS = 5.0
# After a drain's time is up, the first node has yet to hear so and to close the replica.
_GRACE_SECONDS = 10.0


async def serve(
    load_engine: Callable[[], Engine],
    service: ServiceSettings,
    dial: DialSettings,
    rebalance: RebalanceSettings,
    leaving: Future[float] | None = None,
    lora_modules: Mapping[str, str] | None = None,
) -> None:
    """Run a replica until it has drained. Raises if it breaks, so that it gets restarted.

    It drains on SIGTERM, or when `leaving` gives the seconds that another of its nodes has left.
    """
    stop, leaving = termination(), leaving or Future()
    rpc.check_dialling(dial.scheduler_address, service)  # before a typo costs a model's load
    loop = StepLoop(load_engine)
    client = SchedulerClient(loop, service, dial, rebalance)
    # The ports first, so that a taken one is reported at once and probes see a model that loads.
    async with _ports(
        service, lambda: client.attached and not stop.is_set(), client.metrics.registry
    ):
        loop.start()
        loaded = asyncio.wrap_future(loop.loaded)
        while not loaded.done():
            if stop.is_set():
                return
            await asyncio.wait([loaded], timeout=_WATCH_SECONDS)
            loop.check(0, service.step_timeout)
        running = asyncio.create_task(client.run(loop.loaded.result(), lora_modules))
        try:
            while not (stop.is_set() or leaving.done() or running.done()):
                await _watch(loop, service)
            stop.set()
            _drain(client, leaving)
            while not running.done():
                await _watch(loop, service)
            running.result()
        finally:
            running.cancel()
            await asyncio.wait([running])
            await asyncio.to_thread(loop.stop, _CLOSE_SECONDS)


async def serve_follower(
    follow: Callable[[Callable[[], None], Future[float]], None], service: ServiceSettings
) -> None:
    """Run the ranks of a node other than the first, until the first closes the replica."""
    stop, loaded = termination(), Event()
    leaving: Future[float] = Future()
    async with _ports(service, lambda: loaded.is_set() and not stop.is_set(), new_registry()):
        ended = start_daemon("ranks", lambda: follow(loaded.set, leaving))
        seconds_left = service.drain_timeout + _GRACE_SECONDS
        while not ended.done():
            await asyncio.sleep(_WATCH_SECONDS)
            if not stop.is_set():
                continue
            if not loaded.is_set():
                return
            # A replica cannot do without a node, so all of it drains, and needs this one meanwhile.
            if not leaving.done():
                leaving.set_result(service.drain_timeout)
            if (seconds_left := seconds_left - _WATCH_SECONDS) < 0:
                logger.warning("Leaving, though node 0 has not drained (--drain-timeout)")
                return
        ended.result()


def _drain(client: SchedulerClient, leaving: Future[float]) -> None:
    if leaving.done():
        logger.info("Draining, because another node of the replica is leaving")
        client.drain(within=leaving.result())
    else:
        client.drain()


async def _watch(loop: StepLoop, service: ServiceSettings) -> None:
    """Wait a moment, and raise if steps no longer advance."""
    await asyncio.sleep(_WATCH_SECONDS)
    loop.check(_WATCH_SECONDS, service.step_timeout)


@asynccontextmanager
async def _ports(
    service: ServiceSettings, ready: Callable[[], bool], metrics: CollectorRegistry
) -> AsyncIterator[None]:
    ports = service.ports(WORKER_PORTS)
    server = rpc.new_server()
    add_health(server, ready)
    rpc.listen(server, service.host, ports.grpc)
    events = asyncio.get_running_loop()

    def loop_answers() -> bool:
        """The event loop watches the steps, and ends a worker whose steps hang."""
        answered = Event()
        with suppress(RuntimeError):  # it has closed
            events.call_soon_threadsafe(answered.set)
        return answered.wait(service.heartbeat_timeout)

    routes = {
        "/health": lambda: health_reply(ready(), "loading, draining or without a scheduler"),
        "/health/live": lambda: health_reply(loop_answers(), "stalled"),
        "/metrics": lambda: exposition(metrics),
    }
    with serve_probes(service.host, ports.http, routes):
        await server.start()
        try:
            yield
        finally:
            await server.stop(grace=None)
