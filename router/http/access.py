"""The edge of the HTTP API: who is calling, whether they may, and the record of a failure.

A path needs a key unless it is listed here, so a new route starts closed.
"""

import uuid

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo_core.errors import OctavoError, PermissionDenied
from router.admission.bodies import OpenBody
from router.admission.control import Admission
from router.admission.exchange import Exchange
from router.diagnostics import routes as diagnostics
from router.http.endpoints import MODEL_PATHS, error_response
from router.keys import secret_in
from router.records.recorder import RequestRecorder

OPEN_PATHS = (
    frozenset({"/health", "/health/live", "/health/ready", "/openapi.json"})
    | diagnostics.OPEN_PATHS
)
# These describe the load of every key.
FLEET_PATHS = frozenset({"/doctor", "/trace", "/dashboard/state"})
TOKENIZER_PATHS = frozenset({"/tokenize", "/detokenize", "/v1/messages/count_tokens"})
LOAD_ADAPTER_PATH, UNLOAD_ADAPTER_PATH = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
ADAPTER_PATHS = frozenset({LOAD_ADAPTER_PATH, UNLOAD_ADAPTER_PATH})
# Any other path may be the caller's own text, so it is not logged.
_NAMED_PATHS = (
    frozenset(MODEL_PATHS)
    | TOKENIZER_PATHS
    | FLEET_PATHS
    | ADAPTER_PATHS
    | {"/explain", "/v1/models", "/tokenizer_info"}
)


class Access:
    """Runs before the body is read, and leaves the request's `Exchange` in `request.state`."""

    def __init__(self, app: ASGIApp, admission: Admission, recorder: RequestRecorder) -> None:
        self._app = app
        self._admission = admission
        self._recorder = recorder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            # Older Starlette routes a path with a newline after it, which no list here would match.
            scope["path"] = scope["path"].rstrip("\n")
        if scope["type"] != "http" or scope["path"] in OPEN_PATHS:
            await self._app(scope, receive, send)
            return
        exchange = begin_exchange(scope)
        if runs_a_model(scope):
            with self._recorder.recording(exchange, Headers(scope=scope).get):
                await self._answer(exchange, scope, receive, send)
        else:
            await self._answer(exchange, scope, receive, send)

    async def _answer(self, exchange: Exchange, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._admit(exchange, scope)
        except OctavoError as error:
            self._admission.failures.record(exchange, error)
            await error_response(error, scope)(scope, receive, send)
            return
        await self._serve(exchange, scope, receive, send)

    def _admit(self, exchange: Exchange, scope: Scope) -> None:
        path = scope["path"]
        exchange.key = key = self._admission.keyring.find(secret_in(Headers(scope=scope).get))
        if path in FLEET_PATHS and not key.reads_fleet:
            raise PermissionDenied(
                f"Key {key.name} may not read {path}: it needs `admin: true` in --api-keys-file."
            )
        if runs_a_model(scope) or (scope["method"] == "POST" and path in TOKENIZER_PATHS):
            self._admission.usage.count_request(exchange, generates=runs_a_model(scope))

    async def _serve(self, exchange: Exchange, scope: Scope, receive: Receive, send: Send) -> None:
        with OpenBody(self._admission.bodies, exchange.key) as body:
            exchange.body = body

            async def counted() -> Message:
                message = await receive()
                body.grow(len(message.get("body", b"")))
                return message

            try:
                await self._app(scope, counted, send)
            except BaseException as error:  # one that no handler has turned into a response
                is_first = exchange.failure is None
                self._admission.failures.record(exchange, error)
                if not (is_first and isinstance(error, Exception)):
                    raise
                # Raised further, it would be logged again by uvicorn, which has no bound.
                await error_response(error, scope)(scope, receive, send)


def begin_exchange(scope: Scope) -> Exchange:
    exchange = Exchange(
        route=scope["path"] if scope["path"] in _NAMED_PATHS else "another path",
        request_id=Headers(scope=scope).get("x-request-id") or uuid.uuid4().hex,
    )
    scope.setdefault("state", {})["exchange"] = exchange
    return exchange


def runs_a_model(scope: Scope) -> bool:
    return bool(scope["method"] == "POST" and scope["path"] in MODEL_PATHS)
