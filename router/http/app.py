"""The HTTP routes.

A generating route reads its body into its endpoint's schema, has the endpoint translate that into a
job, and leaves the rest to `JobResponse`, which drives the same dispatcher as gRPC.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from octavo_core.errors import InvalidRequest, ModelNotFound, OctavoError, Unavailable
from octavo_core.runtime.version import installed_version
from octavo_core.settings.router import RouterSettings
from router.api.endpoint import Caller, Endpoint
from router.api.response import JobResponse
from router.api.schema import Fields
from router.diagnostics.routes import diagnostic_routes
from router.dispatch import Dispatcher
from router.http.access import RequireKey
from router.http.body import parse_object, read_body, reason_of, validate
from router.http.budget import BodyBudget
from router.http.endpoints import ENDPOINTS, error_response
from router.http.openapi import ERRORS, STREAMED, complete_document, takes
from router.openai import requests, schemas, tokenization

R = TypeVar("R", bound=Fields)

INLINE_BODY_BYTES = 32_768  # a smaller body is parsed faster than it is handed to a thread
TOKENIZER_SHAPES = (
    requests.TokenizeTextRequest,
    requests.TokenizeChatRequest,
    requests.DetokenizeRequest,
)


def build_app(dispatcher: Dispatcher, settings: RouterSettings) -> FastAPI:
    app = FastAPI(
        title="Octavo",
        summary="An OpenAI-compatible API, with vLLM's extra fields.",
        version=installed_version(),
        responses=ERRORS,
        redoc_url=None,
    )
    for endpoint in ENDPOINTS:
        app.include_router(_generation_route(dispatcher, endpoint))
    app.include_router(_tokenizer_routes(dispatcher, settings.tool_call_parser))
    app.include_router(_model_routes(dispatcher))
    app.include_router(_health_routes(dispatcher, app.version))
    app.include_router(diagnostic_routes(dispatcher))
    complete_document(app, [*(each.schema for each in ENDPOINTS), *TOKENIZER_SHAPES])
    for kind in (OctavoError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _handle_error)
    app.add_middleware(BodyBudget)
    app.add_middleware(RequireKey, dispatcher=dispatcher)
    if origins := settings.allowed_origins:  # added last, so it runs first: a preflight has no key
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


def _generation_route(dispatcher: Dispatcher, endpoint: Endpoint[Any]) -> APIRouter:
    routes = APIRouter(tags=["Generation"], responses=STREAMED)

    @routes.post(
        endpoint.path,
        name=endpoint.name,
        response_model=endpoint.response_schema,
        openapi_extra=takes(endpoint.schema, example=endpoint.example),
    )
    async def generate(http: Request) -> Response:
        request = await _receive(dispatcher, http, lambda _: endpoint.schema)
        caller = Caller(http.state.tenant, http.headers.get("x-request-id", ""))
        job = await dispatcher.offload(endpoint.translate, request, caller, size=http.state.size)
        return JobResponse(dispatcher, job)

    return routes


def _tokenizer_routes(dispatcher: Dispatcher, tool_call_parser: str) -> APIRouter:
    routes = APIRouter(tags=["Tokenizer"])
    shapes = requests.TokenizeTextRequest, requests.TokenizeChatRequest

    @routes.post(
        "/tokenize",
        response_model=schemas.Tokenized,
        openapi_extra=takes(*shapes, example={"prompt": "Hello!"}),
    )
    async def tokenize(http: Request) -> Response:
        request = await _receive(dispatcher, http, tokenization.shape_of)
        model = await dispatcher.resolve(request.model)
        job = partial(tokenization.tokenize, request, model, tool_call_parser)
        return _json(await dispatcher.offload(job, size=http.state.size))

    @routes.post(
        "/detokenize",
        response_model=schemas.Detokenized,
        openapi_extra=takes(requests.DetokenizeRequest, example={"tokens": [100, 200]}),
    )
    async def detokenize(http: Request) -> Response:
        request = await _receive(dispatcher, http, lambda _: requests.DetokenizeRequest)
        model = await dispatcher.resolve(request.model)
        job = partial(tokenization.detokenize, request, model)
        return _json(await dispatcher.offload(job, size=http.state.size))

    @routes.get("/tokenizer_info")
    async def tokenizer_info(model: str = "") -> schemas.TokenizerInfo:
        return tokenization.tokenizer_info(await dispatcher.resolve(model))

    return routes


def _model_routes(dispatcher: Dispatcher) -> APIRouter:
    routes = APIRouter(tags=["Models"])
    started = int(time.time())

    def by_name() -> dict[str, schemas.Model]:
        """During an update one name has two identities. A client can rely on what both offer."""
        served = dispatcher.models()
        return {
            name: {
                "id": name,
                "object": "model",
                "created": started,
                "owned_by": "octavo",
                "root": name,
                "parent": None,
                "max_model_len": min(
                    s.model_spec.max_model_len for s in served if s.model_spec.name == name
                ),
                "replicas": sum(s.replicas for s in served if s.model_spec.name == name),
            }
            for name in sorted({each.model_spec.name for each in served})
        }

    @routes.get("/v1/models")
    async def list_models() -> schemas.ModelList:
        return {"object": "list", "data": list(by_name().values())}

    @routes.get("/v1/models/{model:path}")
    async def retrieve_model(model: str) -> schemas.Model:
        if found := by_name().get(model):
            return found
        raise ModelNotFound(f"No model is served as {model[:100]!r}.")

    return routes


def _health_routes(dispatcher: Dispatcher, release: str) -> APIRouter:
    routes = APIRouter(tags=["Health"])

    @routes.get("/health", response_class=Response)
    async def ready() -> Response:
        """200 while this router can take a request."""
        if not dispatcher.ready:
            raise Unavailable("Shutting down." if dispatcher.draining else "No replica is ready.")
        return Response()

    @routes.get("/health/live", response_class=Response)
    async def live() -> Response:
        """200 while the process answers at all."""
        return Response()

    @routes.get("/version")
    async def show_version() -> dict[str, str]:
        return {"version": release}

    return routes


async def _receive(
    dispatcher: Dispatcher, http: Request, shape_of: Callable[[dict[str, Any]], type[R]]
) -> R:
    def parse(body: bytes) -> R:
        document = parse_object(body)
        return validate(document, shape_of(document))

    body = await read_body(http)
    http.state.size = size = len(body)  # of the jobs that it leads to
    small = size <= INLINE_BODY_BYTES
    return parse(body) if small else await dispatcher.offload(parse, body, size=size)


def _json(content: object) -> Response:
    return Response(to_json(content), media_type="application/json")


async def _handle_error(http: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):  # in the query string, which FastAPI parses
        fault = error.errors()[0]
        error = InvalidRequest(fault["loc"][-1], reason_of(fault))
    return error_response(error, http.scope["path"])
