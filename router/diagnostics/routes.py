"""The HTTP routes for operators. The page and /metrics are open; the data takes the API key."""

import time
from dataclasses import asdict
from importlib.resources import files
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic_core import to_json

from octavo_core.protocol.step_stats import ReplicaRecord
from octavo_core.runtime.metrics import CONTENT_TYPE
from router.diagnostics.doctor import Diagnosis, diagnose
from router.diagnostics.scrape import RoutingMetrics, scrape
from router.diagnostics.snapshot import take_snapshot
from router.diagnostics.timeline import steps_of, timeline
from router.dispatch import Dispatcher

DEFAULT_SECONDS = 60.0
PAGE_STEPS = 120
TRACE_STEPS = 100_000  # over all replicas

_PAGE = {
    "/dashboard": ("index.html", "text/html"),
    "/dashboard/style.css": ("style.css", "text/css"),
    "/dashboard/app.js": ("app.js", "text/javascript"),
    "/dashboard/charts.js": ("charts.js", "text/javascript"),
}
OPEN_PATHS = frozenset({"/metrics", *_PAGE})
# Whatever a model writes, the browser runs no script but ours and fetches from nowhere else.
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}

Seconds = Annotated[float, Query(gt=0, le=86_400, description="How far back to look.")]


def diagnostic_routes(dispatcher: Dispatcher) -> APIRouter:
    routes = APIRouter(tags=["Operations"])
    dispatcher.metrics.registry.register(RoutingMetrics(dispatcher))

    @routes.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """Prometheus metrics."""
        sources = dispatcher.routing.settings.metrics_from
        return Response(await scrape(dispatcher, sources), media_type=CONTENT_TYPE)

    @routes.get("/doctor")
    async def doctor(seconds: Seconds = DEFAULT_SECONDS) -> Diagnosis:
        """What holds the server back, with the evidence and the flag to try."""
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
        snapshot = await take_snapshot(dispatcher, DEFAULT_SECONDS, PAGE_STEPS)
        now = {"now": time.time(), "history": snapshot.history}

        def describe() -> bytes:
            replicas = list(map(_describe, snapshot.replicas))
            return to_json(now | {"diagnosis": diagnose(snapshot), "replicas": replicas})

        return Response(await dispatcher.offload(describe), media_type="application/json")

    for path, (name, media_type) in _PAGE.items():
        _add_file(routes, path, (files(__package__) / "dashboard" / name).read_bytes(), media_type)
    return routes


def _add_file(routes: APIRouter, path: str, content: bytes, media_type: str) -> None:
    @routes.get(path, include_in_schema=False)
    async def file() -> Response:
        return Response(content, media_type=media_type, headers=_PAGE_HEADERS)


def _describe(replica: ReplicaRecord) -> dict[str, Any]:
    shown = "decodes", "prefill_tokens", "device_seconds"
    return asdict(replica.load) | {
        "model": replica.spec.model.name,
        "blocks": replica.spec.num_blocks,
        "cached_blocks": replica.cached_blocks,
        "steps": [[step[field] for field in shown] for step in steps_of(replica)],
    }
