"""What the services' Prometheus endpoints have in common."""

from prometheus_client import (
    CollectorRegistry,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from octavo_core.runtime.probes import ProbeReply

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# From a GPU's millisecond to a CPU's minutes.
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


def new_registry() -> CollectorRegistry:
    """A service's own registry, which starts with its process's memory, CPU and descriptors."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return registry


def exposition(registry: CollectorRegistry) -> ProbeReply:
    return ProbeReply(200, generate_latest(registry), CONTENT_TYPE)
