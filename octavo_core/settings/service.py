"""Flags that the router, the scheduler and the worker all take."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from octavo_core.settings.flags import Settings, flag


class Ports(NamedTuple):
    http: int
    grpc: int


ROUTER_PORTS = Ports(8000, 50051)
SCHEDULER_PORTS = Ports(8001, 50052)
WORKER_PORTS = Ports(8002, 50053)


@dataclass(frozen=True, kw_only=True)
class ServiceSettings(Settings):
    host: str = flag("127.0.0.1", "Address to listen on.")
    port: int | None = flag(
        None, "HTTP port: 8000 for a router, 8001 a scheduler, 8002 a worker.", least=0, most=65535
    )
    grpc_port: int | None = flag(
        None,
        "gRPC port: 50051 for a router, 50052 a scheduler, 50053 a worker.",
        least=0,
        most=65535,
    )
    drain_timeout: float = flag(
        30.0, "Seconds that running streams get to finish after SIGTERM.", least=0
    )
    heartbeat_timeout: float = flag(
        5.0, "Seconds of silence after which another service counts as frozen.", least=1
    )
    step_timeout: float = flag(
        120.0, "Seconds that one step may take before its replica counts as hung.", above=0
    )
    internal_token: str | None = flag(
        None,
        "Secret that routers and workers show to a scheduler, and a replica's nodes to each other.",
        secret=True,
    )
    internal_tls_cert: str | None = flag(
        None, "Certificate (PEM) of a scheduler's gRPC port; on every node, of --master-port."
    )
    internal_tls_key: str | None = flag(None, "Private key (PEM) for --internal-tls-cert.")
    internal_tls_ca: str | None = flag(
        None, "Authority (PEM) that signed the schedulers' certificate; dials them over TLS."
    )
    internal_tls_name: str = flag(
        "octavo-scheduler", "Name that the schedulers' certificate must carry."
    )
    log_level: Literal["debug", "info", "warning", "error"] = flag("info", "Least level to log.")
    log_format: Literal["text", "json"] = flag("text", "Form of log lines.")

    def ports(self, defaults: Ports) -> Ports:
        return Ports(
            defaults.http if self.port is None else self.port,
            defaults.grpc if self.grpc_port is None else self.grpc_port,
        )


@dataclass(frozen=True, kw_only=True)
class DialSettings(Settings):
    """For routers and workers."""

    scheduler_address: tuple[str, ...] = flag(
        (f"127.0.0.1:{SCHEDULER_PORTS.grpc}",),
        "HOST:PORT of the schedulers. Every address of HOST is one. May be repeated.",
    )


@dataclass(frozen=True, kw_only=True)
class RebalanceSettings(Settings):
    """For workers."""

    rebalance_interval: float = flag(
        30.0,
        "Seconds between checks for a scheduler with fewer replicas to move to; 0 is off.",
        least=0,
    )


@dataclass(frozen=True, kw_only=True)
class RegistrySettings(Settings):
    """For routers and schedulers."""

    redis_url: str | None = flag(
        None, "redis:// or rediss:// URL of the registry of cached prefixes.", secret=True
    )
