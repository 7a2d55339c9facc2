"""Starts a router's parts, and stops them in the order that loses no stream."""

import asyncio
import contextlib
import gc
import logging
import sys
import time

from kv_registry.lookup import PrefixLookup
from octavo_core.errors import Unavailable
from octavo_core.runtime import probes, rpc
from octavo_core.settings.router import RouterSettings
from octavo_core.settings.service import DialSettings, RegistrySettings, ServiceSettings
from router.diagnostics.processes import read_states, serve_private_port
from router.diagnostics.rate_sync import RateSync
from router.dispatch import Dispatcher
from router.grpc_server import GrpcServer
from router.http.server import HttpServer
from router.process import ALONE, RouterProcess
from router.routing.fleet import Fleet

logger = logging.getLogger(__name__)

# How long a thread that prepares a prompt may keep the interpreter from the event loop. The loop
# asks for it back after every system call, so Python's 5 ms would add up.
SWITCH_SECONDS = 0.001
CATCH_UP_SECONDS = 10.0


async def serve(
    service: ServiceSettings,
    router: RouterSettings,
    dial: DialSettings,
    registry: RegistrySettings,
    process: RouterProcess = ALONE,
) -> None:
    """Run a router until SIGTERM, then drain it."""
    terminated = probes.termination()
    # It costs 100 MB or more, which is spent so that one key's first grammar stalls no other key.
    shared = len(router.api_key) > 1 or bool(router.api_keys_file)
    linger, expected = router.replica_timeout, router.expected_models
    fleet = Fleet(service, dial, linger, expected, warms_up_grammars=shared)
    lookup = None
    if registry.redis_url:
        lookup = PrefixLookup(registry.redis_url, router.redis_timeout)
    dispatcher = Dispatcher(fleet, lookup, router, process)
    grpc_server = GrpcServer(dispatcher, service, router)
    http_server = HttpServer(dispatcher, service, router)
    _tune_interpreter()
    parts = fleet, lookup, dispatcher.admission, RateSync(dispatcher)
    async with contextlib.AsyncExitStack() as started:
        started.callback(dispatcher.close)
        started.push_async_callback(http_server.stop)
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(part.run()) for part in parts if part]
                await _catch_up(dispatcher)
                http_port, grpc_port = await http_server.start(), await grpc_server.start()
                started.push_async_callback(grpc_server.stop)
                if process.shares_ports:
                    started.enter_context(serve_private_port(dispatcher))
                _log_ports(service.host, grpc_port, http_port, bool(router.ssl_certfile))
                await terminated.wait()
                logger.info("Draining %d open requests.", dispatcher.open_requests)
                await dispatcher.drain(service.drain_timeout)
                for task in tasks:
                    task.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None


def _log_ports(host: str, grpc_port: int, http_port: int, has_tls: bool) -> None:
    logger.info(
        "Listening for gRPC on %s and for HTTP on %s%s.",
        rpc.join_address(host, grpc_port),
        rpc.join_address(host, http_port),
        ", with TLS" if has_tls else "",
    )


def _tune_interpreter() -> None:
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()  # the collector need never walk the imported modules again
    # A full collection walks every open stream, and stops them all meanwhile. By default there is
    # one each time that their number grows by a quarter; now one takes two million new objects.
    gc.set_threshold(2000, 10, 100)


async def _catch_up(dispatcher: Dispatcher) -> None:
    """A process that joins ready ones takes no connection before it knows the replicas too."""
    if any(state and state.ready for state in (await read_states(dispatcher)).values()):
        deadline = time.monotonic() + CATCH_UP_SECONDS
        with contextlib.suppress(Unavailable):
            await dispatcher.routing.fleet.wait_for(lambda: dispatcher.ready or None, deadline)
