"""The HTTP routes for operators. The page and /metrics are open; the data takes the API key."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic_core import to_json

from octavo_core.runtime.metrics import CONTENT_TYPE
from router.diagnostics.doctor import Diagnosis, diagnose
from router.diagnostics.gauges import HealthMetrics
from router.diagnostics.page_state import page_state
from router.diagnostics.pages import PAGE_PATHS, page_routes
from router.diagnostics.scrape import RoutingMetrics, scrape
from router.diagnostics.snapshot import take_snapshot
from router.diagnostics.timeline import timeline
from router.dispatch import Dispatcher

DEFAULT_SECONDS = 60.0
PAGE_STEPS = 120
PAGE_PATIENCE = 3.0  # for a scheduler; the page waits longer than this for the router
TRACE_STEPS = 100_000  # over all replicas

OPEN_PATHS = PAGE_PATHS | {"/metrics"}

Seconds = Annotated[float, Query(gt=0, le=86_400, description="How far back to look.")]


def diagnostic_routes(dispatcher: Dispatcher) -> APIRouter:
    routes = APIRouter(tags=["Operations"])
    dispatcher.metrics.registry.register(RoutingMetrics(dispatcher))
    dispatcher.metrics.registry.register(HealthMetrics(dispatcher))

    @routes.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """Prometheus metrics."""
        sources = dispatcher.routing.settings.metrics_from
        return Response(await scrape(dispatcher, sources), media_type=CONTENT_TYPE)

    @routes.get("/doctor")
    async def doctor(seconds: Seconds = DEFAULT_SECONDS) -> Diagnosis:
        """What is broken or holds the server back, with the evidence and the flag to try."""
        return diagnose(await take_snapshot(dispatcher, seconds))

    @routes.get("/trace", response_class=Response)
    async def trace(seconds: Seconds = DEFAULT_SECONDS) -> Response:
        """Recent steps, as a timeline that Perfetto opens."""
        replicas = sum(model.replicas for model in dispatcher.models())
        snapshot = await take_snapshot(dispatcher, seconds, TRACE_STEPS // max(1, replicas))
        body = await dispatcher.offload(lambda: to_json(timeline(snapshot)))
        return Response(body, media_type="application/json")

    @routes.get("/dashboard/state", include_in_schema=False)
    async def state() -> Response:
        snapshot = await take_snapshot(dispatcher, DEFAULT_SECONDS, PAGE_STEPS, PAGE_PATIENCE)
        body = await dispatcher.offload(lambda: to_json(page_state(snapshot)))
        return Response(body, headers={"Cache-Control": "no-store"}, media_type="application/json")

    routes.include_router(page_routes())
    return routes
