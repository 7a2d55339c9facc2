"""The API key check. A path needs a key unless it is listed here, so a new route starts closed."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo_core.errors import Unauthenticated
from router.diagnostics import routes as diagnostics
from router.dispatch import Dispatcher
from router.http.endpoints import error_response
from router.keys import bearer_key

OPEN_PATHS = (
    frozenset({"/health", "/health/live", "/health/ready", "/docs", "/openapi.json"})
    | diagnostics.OPEN_PATHS
)


class RequireKey:
    """Runs before the body is read, and leaves the caller's tenant in `request.state`."""

    def __init__(self, app: ASGIApp, dispatcher: Dispatcher) -> None:
        self._app = app
        self._dispatcher = dispatcher

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] not in OPEN_PATHS:
            try:
                tenant = self._dispatcher.authenticate(_api_key(Headers(scope=scope)))
            except Unauthenticated as error:
                await error_response(error, scope)(scope, receive, send)
                return
            scope.setdefault("state", {})["tenant"] = tenant
        await self._app(scope, receive, send)


def _api_key(headers: Headers) -> str | None:
    """Anthropic's clients send theirs as `x-api-key`."""

    def value(name: str) -> str:
        return headers.get(name, "").encode("latin-1").decode(errors="replace")

    return bearer_key(value("authorization")) or value("x-api-key")
