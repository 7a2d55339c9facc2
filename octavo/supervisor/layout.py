"""Which processes one server is made of, and what each is told."""

import logging
import secrets
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from octavo.supervisor.devices import share_devices
from octavo_core.errors import StartupError
from octavo_core.runtime.cgroup import available_memory
from octavo_core.runtime.probes import listen_socket
from octavo_core.settings.flags import Settings
from octavo_core.settings.parallel import ParallelSettings
from octavo_core.settings.router import RouterSettings
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.serve import ServeSettings
from octavo_core.settings.service import (
    ROUTER_PORTS,
    DialSettings,
    Ports,
    RegistrySettings,
    ServiceSettings,
)
from octavo_core.settings.worker import WorkerSettings
from router.process import RouterProcess

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class ServerSettings:
    worker: WorkerSettings = field(default_factory=WorkerSettings)
    replicas: ServeSettings = field(default_factory=ServeSettings)
    parallel: ParallelSettings = field(default_factory=ParallelSettings)
    planning: PlannerSettings = field(default_factory=PlannerSettings)
    routing: RouterSettings = field(default_factory=RouterSettings)
    registry: RegistrySettings = field(default_factory=RegistrySettings)
    service: ServiceSettings = field(default_factory=ServiceSettings)


class ProcessSpec(NamedTuple):
    command: str
    ports: Ports
    variables: dict[str, str]
    private_port: int | None = None  # of a router process that shares `ports` with others


def lay_out(model: str, settings: ServerSettings) -> list[ProcessSpec]:
    """The router, the workers and the scheduler: the order in which to stop them."""
    replicas, parallel = settings.replicas.data_parallel_size, settings.parallel
    if replicas > 1 and parallel.nnodes > 1:
        raise StartupError(
            "--data-parallel-size cannot be combined with --nnodes; "
            "start each replica with `octavo worker` instead."
        )
    if replicas > 1 and parallel.enable_expert_parallel and parallel.stage_ranks == 1:
        logger.warning(
            "Each replica of --data-parallel-size holds all the experts. To spread one copy of "
            "them, as vLLM does, use --data-parallel-attention-size in its place."
        )
    _check_host_tiers(settings.worker, replicas)
    devices = share_devices(settings.worker.device, replicas, parallel.local_ranks)
    # Only the router faces the network, and even on loopback the others ask for a token.
    token = settings.service.internal_token or secrets.token_urlsafe()
    public = replace(settings.service, internal_token=token)
    private = replace(public, host=LOOPBACK, port=0, grpc_port=0)
    if parallel.node_rank > 0:
        public = private
    count = _private_ports_needed(settings.routing)
    router, scheduler, *others = _reserve_ports([public, *[private] * (1 + replicas + count)])
    workers, processes = others[:replicas], others[replicas:]
    dial = DialSettings(scheduler_address=(f"{LOOPBACK}:{scheduler.grpc_port}",))

    specs = [
        _process_spec("worker", [flags, parallel, dial], worker, OCTAVO_MODEL=model, **device)
        for flags, worker, device in zip(_workers(settings), workers, devices, strict=True)
    ]
    if parallel.node_rank > 0:
        return specs
    sources = {"scheduler": scheduler} | {f"worker-{i}": each for i, each in enumerate(workers)}
    urls = (f"{name}=http://{LOOPBACK}:{each.port}/metrics" for name, each in sources.items())
    routing = replace(settings.routing, metrics_from=(*urls, *settings.routing.metrics_from))
    return [
        *_routers([routing, dial, settings.registry], router, processes),
        *specs,
        _process_spec("scheduler", [settings.planning, settings.registry], scheduler),
    ]


def lay_out_router(
    routing: RouterSettings,
    dial: DialSettings,
    registry: RegistrySettings,
    service: ServiceSettings,
) -> list[ProcessSpec]:
    private = replace(service, host=LOOPBACK, port=0, grpc_port=0)
    public, *processes = _reserve_ports([service, *[private] * _private_ports_needed(routing)])
    return _routers([routing, dial, registry], public, processes)


def _workers(settings: ServerSettings) -> list[WorkerSettings]:
    """Each replica's flags."""
    worker, count = settings.worker, settings.replicas.data_parallel_size
    if not (prefills := settings.replicas.prefill_replicas):
        if worker.role != "both":
            logger.warning(
                "--role %s is given to every replica, so each does the whole job. "
                "To put prefill and decode apart, use --prefill-replicas.",
                worker.role,
            )
        return [worker] * count
    if worker.role != "both":
        raise StartupError("--prefill-replicas gives each replica its role, so leave out --role.")
    if not settings.planning.enable_prefix_caching:
        raise StartupError(
            "--prefill-replicas cannot be combined with --no-enable-prefix-caching, "
            "since a prompt's KV reaches its decoder through the prefix cache."
        )
    return [replace(worker, role="prefill" if i < prefills else "decode") for i in range(count)]


def _check_host_tiers(worker: WorkerSettings, replicas: int) -> None:
    """Each worker checks its own, but they start together and would count the same memory."""
    if replicas > 1 and replicas * worker.kv_host_bytes > (available := available_memory()):
        raise StartupError(
            f"--kv-offloading-size {worker.kv_offloading_size:g} is for each of {replicas} "
            f"replicas, and this machine has {available / 2**30:.2f} GiB to spare within its "
            f"memory limit, so lower it."
        )


def _private_ports_needed(routing: RouterSettings) -> int:
    if routing.api_server_count == 1:
        return 0
    if sys.platform != "linux":
        raise StartupError(
            "--api-server-count needs Linux, which deals a port's connections out among processes."
        )
    return routing.api_server_count


def _routers(
    groups: list[Settings], public: ServiceSettings, processes: list[ServiceSettings]
) -> list[ProcessSpec]:
    spec = _process_spec("router", groups, public)
    ports = tuple(each.ports(ROUTER_PORTS).http for each in processes)
    return [
        spec._replace(
            variables=spec.variables | RouterProcess(number, ports).variables(), private_port=port
        )
        for number, port in enumerate(ports)
    ] or [spec]


def _process_spec(
    command: str, groups: list[Settings], service: ServiceSettings, **more: str
) -> ProcessSpec:
    variables = {k: v for group in [*groups, service] for k, v in group.variables().items()}
    return ProcessSpec(command, service.ports(ROUTER_PORTS), variables | more)


def _reserve_ports(services: list[ServiceSettings]) -> list[ServiceSettings]:
    """Check the ports, and replace each 0 by a free one, which a restarted child takes again."""
    with ExitStack() as held:

        def reserve(host: str, port: int, flag: str) -> int:
            return int(held.enter_context(listen_socket(host, port, flag)).getsockname()[1])

        return [
            replace(
                service,
                port=reserve(service.host, service.ports(ROUTER_PORTS).http, "--port"),
                grpc_port=reserve(service.host, service.ports(ROUTER_PORTS).grpc, "--grpc-port"),
            )
            for service in services
        ]
