"""The HTTP routes.

A generating route reads its body into its endpoint's schema, has the endpoint translate that into a
job, and leaves the rest to `JobResponse`, which drives the same dispatcher as gRPC.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from octavo_core.api.notices import NOTICE_HEADERS
from octavo_core.errors import InvalidRequest, OctavoError, Unavailable
from octavo_core.runtime.version import installed_version
from octavo_core.settings.router import RouterSettings
from router.admission.failures import FailureLog
from router.admission.rates import RATE_HEADERS
from router.anthropic import messages
from router.anthropic.requests import PromptParams
from router.anthropic.schemas import MessageError, TokenCount
from router.api.body_sender import HeldResponse
from router.api.endpoint import REQUEST_ID_HEADERS, Caller, Endpoint
from router.api.notices import IgnoredFieldPolicy
from router.api.pooling import PoolingEndpoint, PoolingResponse
from router.api.response import JobResponse
from router.api.schema import JsonObject
from router.api.token_query import TokenQuery, answer_query
from router.diagnostics.explain import explain_route
from router.diagnostics.routes import diagnostic_routes
from router.dispatch import Dispatcher, ResolvedModel
from router.http.access import ADAPTER_PATHS, Access
from router.http.body import reason_of
from router.http.endpoints import ENDPOINTS, MODEL_PATHS, POOLING_ENDPOINTS, error_response
from router.http.missing_routes import missing_route
from router.http.model_routes import ADAPTER_SHAPES, adapter_routes, model_routes
from router.http.openapi import STREAMED, complete_document, errors, takes
from router.http.receiver import Receiver
from router.openai import requests, schemas, tokenization

TOKENIZER_SHAPES = (
    requests.TokenizeTextRequest,
    requests.TokenizeChatRequest,
    requests.DetokenizeRequest,
    PromptParams,
)


def build_app(dispatcher: Dispatcher, settings: RouterSettings) -> FastAPI:
    app = FastAPI(
        title="Octavo",
        summary="OpenAI's and Anthropic's APIs, with vLLM's extra fields.",
        version=installed_version(),
        responses=errors(schemas.ErrorResponse),
        docs_url=None,  # FastAPI's own page needs a CDN
        redoc_url=None,
    )
    policy = IgnoredFieldPolicy(dispatcher.metrics.registry, strict=settings.strict_requests)
    receiver = Receiver(dispatcher, policy)
    for endpoint in ENDPOINTS:
        app.include_router(_generation_route(dispatcher, receiver, endpoint))
    for pooling in POOLING_ENDPOINTS:
        app.include_router(_pooling_route(dispatcher, receiver, pooling))
    app.include_router(_tokenizer_routes(dispatcher, receiver, settings.tool_call_parser))
    app.include_router(_vocabulary_routes(dispatcher, receiver))
    app.include_router(model_routes(dispatcher))
    app.include_router(adapter_routes(dispatcher, receiver))
    app.include_router(_health_routes(dispatcher, app.version))
    app.include_router(diagnostic_routes(dispatcher))
    app.include_router(explain_route(dispatcher))
    shapes = [each.schema for each in ENDPOINTS] + [each.schema for each in POOLING_ENDPOINTS]
    complete_document(app, [*shapes, *TOKENIZER_SHAPES, *ADAPTER_SHAPES])
    for kind in (OctavoError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, partial(_handle_error, dispatcher.admission.failures))
    app.router.default = _no_route
    app.add_middleware(Access, admission=dispatcher.admission, recorder=dispatcher.recorder)
    if origins := settings.allowed_origins:  # added last, so it runs first: a preflight has no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[*REQUEST_ID_HEADERS, *NOTICE_HEADERS, *RATE_HEADERS],
        )
    return app


def _generation_route(
    dispatcher: Dispatcher, receiver: Receiver, endpoint: Endpoint[Any]
) -> APIRouter:
    routes = APIRouter(tags=["Generation"], responses=STREAMED | errors(endpoint.error_schema))

    @routes.post(
        endpoint.path,
        name=endpoint.name,
        response_model=endpoint.response_schema,
        openapi_extra=takes(endpoint.schema, example=endpoint.example),
    )
    async def generate(http: Request) -> Response:
        request, notices = await receiver.receive(http, lambda _: endpoint.schema)
        caller, exchange = Caller(http.headers.get("x-request-id", "")), http.state.exchange
        job = await dispatcher.offload(
            endpoint.translate, request, caller, size=http.state.size, tenant=exchange.key.tenant
        )
        exchange.request_id = job.request_id
        exchange.label = caller.request_id or exchange.label
        if len(job.inputs) > 1:
            exchange.stages.enter("turn")
        notices.ignore(job.ignored)
        return JobResponse(dispatcher, job, notices, exchange)

    return routes


def _pooling_route(
    dispatcher: Dispatcher, receiver: Receiver, endpoint: PoolingEndpoint[Any]
) -> APIRouter:
    routes = APIRouter(tags=["Embeddings and reranking"])

    async def pool(http: Request) -> Response:
        request, notices = await receiver.receive(http, lambda _: endpoint.schema)
        caller, exchange = Caller(http.headers.get("x-request-id", "")), http.state.exchange
        job = endpoint.translate(request, caller)
        exchange.request_id = job.input.request_id
        exchange.label = caller.request_id or exchange.label
        return PoolingResponse(dispatcher, job, notices, exchange)

    for path in endpoint.paths:
        routes.post(
            path,
            name=endpoint.name,
            response_model=endpoint.response_schema,
            openapi_extra=takes(endpoint.schema, example=endpoint.example),
            include_in_schema=path == endpoint.paths[0],
        )(pool)
    return routes


def _tokenizer_routes(
    dispatcher: Dispatcher, receiver: Receiver, tool_call_parser: str
) -> APIRouter:
    routes = APIRouter(tags=["Tokenizer"])
    shapes = requests.TokenizeTextRequest, requests.TokenizeChatRequest

    async def answer(
        http: Request,
        shape_of: Callable[[JsonObject], Any],
        query_of: Callable[[Any, ResolvedModel], TokenQuery[bytes]],
    ) -> Response:
        request, notices = await receiver.receive(http, shape_of)
        exchange, size = http.state.exchange, http.state.size
        model = await dispatcher.resolve(request.model, exchange)
        query = partial(query_of, request, model)
        body = await answer_query(dispatcher, exchange, model, query, size, tool_call_parser)
        return HeldResponse(body, notices.report() | exchange.rate_headers, dispatcher, exchange)

    @routes.post(
        "/tokenize",
        response_model=schemas.Tokenized,
        openapi_extra=takes(*shapes, example={"prompt": "Hello!"}),
    )
    async def tokenize(http: Request) -> Response:
        return await answer(http, tokenization.shape_of, tokenization.tokenize)

    @routes.post(
        "/v1/messages/count_tokens",
        response_model=TokenCount,
        responses=errors(MessageError),
        openapi_extra=takes(
            PromptParams, example={"messages": [{"role": "user", "content": "Hi"}]}
        ),
    )
    async def count_tokens(http: Request) -> Response:
        return await answer(http, lambda _: PromptParams, messages.count_tokens)

    return routes


def _vocabulary_routes(dispatcher: Dispatcher, receiver: Receiver) -> APIRouter:
    routes = APIRouter(tags=["Tokenizer"])

    @routes.post(
        "/detokenize",
        response_model=schemas.Detokenized,
        openapi_extra=takes(requests.DetokenizeRequest, example={"tokens": [100, 200]}),
    )
    async def detokenize(http: Request) -> Response:
        request, notices = await receiver.receive(http, lambda _: requests.DetokenizeRequest)
        exchange = http.state.exchange
        model = await dispatcher.resolve(request.model, exchange)
        body = await dispatcher.offload(
            lambda: to_json(tokenization.detokenize(request, model)),
            size=http.state.size,
            tenant=exchange.key.tenant,
        )
        return HeldResponse(body, notices.report() | exchange.rate_headers, dispatcher, exchange)

    @routes.get("/tokenizer_info")
    async def tokenizer_info(model: str = "") -> schemas.TokenizerInfo:
        return tokenization.tokenizer_info(await dispatcher.resolve(model))

    return routes


def _health_routes(dispatcher: Dispatcher, release: str) -> APIRouter:
    routes = APIRouter(tags=["Health"])

    @routes.get("/health", response_class=Response)
    async def ready() -> Response:
        """200 while this router can take a request."""
        if not dispatcher.ready:
            raise Unavailable("Shutting down." if dispatcher.draining else "No replica is ready.")
        return Response()

    @routes.get("/health/ready", response_class=Response)
    async def connected() -> Response:
        """200 while this router is connected to a scheduler and is not draining."""
        if not dispatcher.connected:
            raise Unavailable("Shutting down." if dispatcher.draining else "No scheduler answers.")
        return Response()

    @routes.get("/health/live", response_class=Response)
    async def live() -> Response:
        """200 while the process answers at all."""
        return Response()

    @routes.get("/version")
    async def show_version() -> dict[str, str]:
        return {"version": release}

    return routes


async def _no_route(scope: Scope, _receive: Receive, _send: Send) -> None:
    routes = [*MODEL_PATHS, "/v1/models", "/tokenize", "/detokenize"]
    raise missing_route(scope["method"], scope["path"], [*routes, *ADAPTER_PATHS])


async def _handle_error(failures: FailureLog, http: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):  # in the query string, which FastAPI parses
        fault = error.errors()[0]
        error = InvalidRequest(fault["loc"][-1], reason_of(fault))
    if exchange := getattr(http.state, "exchange", None):  # a probe's 503 is an answer
        failures.record(exchange, error)
    return error_response(error, http.scope)
