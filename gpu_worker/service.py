"""`octavo worker`: load the model, attach to a scheduler, and drain on SIGTERM."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from threading import Event, Thread

from prometheus_client import CollectorRegistry

from gpu_worker.engine import Engine
from gpu_worker.link import Link
from gpu_worker.loop import StepLoop
from octavo_core import rpc
from octavo_core.health import add_health
from octavo_core.metrics import exposition, new_registry
from octavo_core.probes import serve_probes, termination, verdict
from octavo_core.settings.service import WORKER_PORTS, DialSettings, ServiceSettings

_WATCH_SECONDS = 0.1
_CLOSE_SECONDS = 5.0


async def serve(
    load_engine: Callable[[], Engine], service: ServiceSettings, dial: DialSettings
) -> None:
    """Run a replica until it has drained. Raises if it breaks, so that it gets restarted."""
    stop = termination()
    for address in dial.scheduler_address:
        rpc.split_address(address)  # a typo should not cost the time of a model's load
    loop = StepLoop(load_engine)
    link = Link(loop, service, dial)
    # The ports first, so that a taken one is reported at once and probes see a model that loads.
    async with _ports(service, lambda: link.attached and not stop.is_set(), link.metrics.registry):
        loop.start()
        while not loop.loaded.done():
            if stop.is_set():
                return
            await _watch(loop, service)
        running = asyncio.create_task(link.run(loop.loaded.result()))
        try:
            while not stop.is_set() and not running.done():
                await _watch(loop, service)
            link.drain()
            while not running.done():
                await _watch(loop, service)
            running.result()
        finally:
            running.cancel()
            await asyncio.wait([running])
            await asyncio.to_thread(loop.stop, _CLOSE_SECONDS)


async def serve_follower(
    follow: Callable[[Callable[[], None]], None], service: ServiceSettings
) -> None:
    """Run the ranks of a node other than the first, until the first closes the replica."""
    stop, loaded = termination(), Event()
    ended: Future[None] = Future()

    def run() -> None:
        try:
            follow(loaded.set)
        except BaseException as error:
            ended.set_exception(error)
        else:
            ended.set_result(None)

    async with _ports(service, loaded.is_set, new_registry()):
        Thread(target=run, name="ranks", daemon=True).start()
        # When the whole replica is told to stop, its first node needs this one while it drains.
        patience = service.drain_timeout
        while not ended.done():
            await asyncio.sleep(_WATCH_SECONDS)
            if stop.is_set() and (
                (patience := patience - _WATCH_SECONDS) < 0 or not loaded.is_set()
            ):
                return
        ended.result()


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
    routes = {
        "/health": lambda: verdict(ready(), "loading, draining or without a scheduler"),
        # A worker whose steps hang exits by itself, so to answer is to be alive.
        "/health/live": lambda: verdict(True, ""),
        "/metrics": lambda: exposition(metrics),
    }
    with serve_probes(service.host, ports.http, routes):
        await server.start()
        try:
            yield
        finally:
            await server.stop(grace=None)
