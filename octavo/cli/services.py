"""The commands that run services: all three together, or one to a container."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from gpu_worker.platform.openmp import shorten_spinning
from octavo.cli.options import Model
from octavo.install import require_worker_extra
from octavo.supervisor.child import die_with_supervisor
from octavo.supervisor.layout import ServerSettings, lay_out_router
from octavo_core.errors import OctavoError, RestartNeeded, StartupError
from octavo_core.runtime import logs
from octavo_core.settings.lora_modules import parse_lora_modules
from octavo_core.settings.parallel import ParallelSettings
from octavo_core.settings.peers import KVPortSettings, PeerSettings
from octavo_core.settings.router import RouterSettings
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.serve import ServeSettings
from octavo_core.settings.service import (
    DialSettings,
    RebalanceSettings,
    RegistrySettings,
    ServiceSettings,
)
from octavo_core.settings.worker import WorkerSettings
from router.process import RouterProcess

if TYPE_CHECKING:
    from gpu_worker.engine import Engine

logger = logging.getLogger(__name__)


def serve(
    model: Model,
    worker: WorkerSettings,
    replicas: ServeSettings,
    parallel: ParallelSettings,
    planning: PlannerSettings,
    routing: RouterSettings,
    registry: RegistrySettings,
    service: ServiceSettings,
) -> None:
    """Serve a model: a router, a scheduler and workers, as supervised processes."""
    from octavo.supervisor.server import run_server

    if parallel.nnodes > 1 and not service.internal_token:
        # The supervisor would make one up, which no other node could know.
        raise StartupError(
            "With --nnodes, give every node the same --internal-token (OCTAVO_INTERNAL_TOKEN)."
        )
    if not planning.enable_prefix_caching:
        worker.refuse_kv_tiers()
    logs.configure("serve", service)
    run_server(
        model, ServerSettings(worker, replicas, parallel, planning, routing, registry, service)
    )


def router(
    routing: RouterSettings,
    dial: DialSettings,
    registry: RegistrySettings,
    service: ServiceSettings,
) -> None:
    """Run one router: the public gRPC and HTTP ports."""
    process = RouterProcess.from_environment()
    if routing.api_server_count > 1 and not process.shares_ports:
        from octavo.supervisor.supervisor import run_router

        logs.configure("router", service)
        run_router(lay_out_router(routing, dial, registry, service), service)
    else:
        from router.service import serve

        _run("router", service, serve(service, routing, dial, registry, process))


def scheduler(
    planning: PlannerSettings, registry: RegistrySettings, service: ServiceSettings
) -> None:
    """Run one scheduler, which plans the steps of any number of replicas."""
    from scheduler_svc.service import serve

    _run("scheduler", service, serve(service, planning, registry))


def worker(
    model: Model,
    worker: WorkerSettings,
    parallel: ParallelSettings,
    dial: DialSettings,
    rebalance: RebalanceSettings,
    kv_port: KVPortSettings,
    service: ServiceSettings,
) -> None:
    """Run one replica of a model, or this machine's part of one."""
    require_worker_extra()
    shorten_spinning()
    from gpu_worker.multiproc.launch import follow, start_engine
    from gpu_worker.service.first_step import require_finite_logits
    from gpu_worker.service.serve import serve, serve_follower

    replica = model, worker, parallel, service
    peers = PeerSettings(service=service, port=kv_port, toward=dial.scheduler_address)
    if parallel.node_rank > 0:
        _run("worker", service, serve_follower(partial(follow, *replica, peers=peers), service))
    leaving: Future[float] = Future()

    def load() -> "Engine":
        with _without_collections():
            engine = start_engine(*replica, leaving, peers)
        if worker.kernel_check == "off":
            require_finite_logits(engine, model, worker)
        return engine

    modules = parse_lora_modules(worker.lora_modules)
    _run("worker", service, serve(load, service, dial, rebalance, leaving, modules))


@contextmanager
def _without_collections() -> Iterator[None]:
    """Importing torch makes a million objects that stay, which the collector need never walk."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _run(name: str, service: ServiceSettings, work: Coroutine[Any, Any, None]) -> NoReturn:
    import uvloop

    die_with_supervisor()
    logs.configure(name, service)
    status = 1
    try:
        uvloop.run(work)
        status = 0
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except OctavoError as error:
        print(f"Error: {error}", file=sys.stderr)
        if isinstance(error, RestartNeeded):
            status = error.EXIT_STATUS
    except Exception:
        logger.exception("The %s has failed", name)
    # An orderly exit would wait for a thread that may be stuck in a kernel or a download.
    sys.stdout.flush()
    os._exit(status)
