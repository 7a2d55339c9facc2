"""The API key check. A path needs a key unless it is listed here, so a new route starts closed."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo_core.errors import Unauthenticated
from router.diagnostics import routes as diagnostics
from router.dispatch import Dispatcher
from router.openai.errors import error_response

OPEN_PATHS = (
    frozenset({"/health", "/health/live", "/docs", "/openapi.json"}) | diagnostics.OPEN_PATHS
)


class RequireKey:
    """Runs before the body is read, and leaves the caller's tenant in `request.state`."""

    def __init__(self, app: ASGIApp, dispatcher: Dispatcher) -> None:
        self._app = app
        self._dispatcher = dispatcher

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] not in OPEN_PATHS:
            try:
                tenant = self._dispatcher.authenticate(_bearer_key(Headers(scope=scope)))
            except Unauthenticated as error:
                await error_response(error)(scope, receive, send)
                return
            scope.setdefault("state", {})["tenant"] = tenant
        await self._app(scope, receive, send)


def _bearer_key(headers: Headers) -> str | None:
    value = headers.get("authorization", "").encode("latin-1").decode(errors="replace")
    scheme, _, key = value.partition(" ")
    return key.strip() if scheme.lower() == "bearer" else None
