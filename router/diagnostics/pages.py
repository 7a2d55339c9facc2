"""The two pages, /dashboard and /docs. They need no key, and nothing from any other host."""

from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import PurePath

import fastapi_offline
from fastapi import APIRouter, Response
from fastapi.responses import RedirectResponse

_OWN = files(__package__)
_SWAGGER_UI = files(fastapi_offline) / "static"
_DASHBOARD_PARTS = [
    "style.css",
    "app.js",
    "charts.js",
    "findings.js",
    "image.js",
    "page.js",
    "prompt.js",
    "replicas.js",
]
_FILES = {
    "/dashboard": _OWN / "dashboard" / "index.html",
    **{f"/dashboard/{name}": _OWN / "dashboard" / name for name in _DASHBOARD_PARTS},
    "/docs": _OWN / "docs" / "index.html",
    "/docs/start.js": _OWN / "docs" / "start.js",
    **{f"/docs/{name}": _SWAGGER_UI / name for name in ("swagger-ui.css", "swagger-ui-bundle.js")},
}
PAGE_PATHS = frozenset({"/", *_FILES})

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# Whatever a model writes, the browser runs no script but ours and fetches from nowhere else.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def page_routes() -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    @routes.api_route("/", methods=["GET", "HEAD"])
    async def home() -> Response:
        return RedirectResponse("dashboard")  # relative, so that it holds under a proxy's prefix

    for path, source in _FILES.items():
        _add_file(routes, path, source)
    return routes


def _add_file(routes: APIRouter, path: str, source: Traversable) -> None:
    content, media_type = source.read_bytes(), _MEDIA_TYPES[PurePath(source.name).suffix]

    @routes.api_route(path, methods=["GET", "HEAD"])
    async def file() -> Response:
        return Response(content, media_type=media_type, headers=_HEADERS)
