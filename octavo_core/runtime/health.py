"""The standard gRPC health service, answering from a service's own state."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

Check = Callable[[], bool]

_WATCH_SECONDS = 0.2


def add_health(server: grpc.aio.Server, healthy: Check, *services: str, **checks: Check) -> None:
    """Answer for the server as a whole and for the services named, and for further checks."""
    checks |= dict.fromkeys(("", *services), healthy)
    health_pb2_grpc.add_HealthServicer_to_server(_Health(checks), server)


class _Health:
    def __init__(self, services: dict[str, Check]) -> None:
        self._services = services

    def _status(self, service: str) -> str:
        if service not in self._services:
            return "SERVICE_UNKNOWN"
        return "SERVING" if self._services[service]() else "NOT_SERVING"

    async def Check(self, request: Any, context: grpc.aio.ServicerContext[Any, Any]) -> Any:
        if request.service not in self._services:
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return health_pb2.HealthCheckResponse(status=self._status(request.service))

    async def List(self, request: Any, context: object) -> Any:
        statuses = {name: {"status": self._status(name)} for name in self._services}
        return health_pb2.HealthListResponse(statuses=statuses)

    async def Watch(self, request: Any, context: object) -> AsyncIterator[Any]:
        last = None
        while True:
            if (status := self._status(request.service)) != last:
                last = status
                yield health_pb2.HealthCheckResponse(status=status)
            await asyncio.sleep(_WATCH_SECONDS)
