"""The HTTP routes."""

from fastapi import FastAPI, Response

from octavo_core.settings.router import RouterSettings
from router.dispatch import Dispatcher


def build_app(dispatcher: Dispatcher, settings: RouterSettings) -> FastAPI:
    app = FastAPI(title="Octavo")

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=200 if dispatcher.ready else 503)

    @app.get("/health/live")
    async def live() -> Response:
        return Response()

    return app
