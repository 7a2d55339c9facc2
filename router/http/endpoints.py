"""The routes that run a model, of every API, and the shape of error that goes with each path."""

from typing import Any

from starlette.responses import JSONResponse
from starlette.types import Scope

from router.anthropic import messages
from router.api.endpoint import Endpoint, request_id_headers
from router.api.errors import status_of
from router.api.pooling import PoolingEndpoint
from router.openai import chat, completions, embeddings, scoring
from router.openai.errors import error_body
from router.openai.responses import endpoint as responses

ENDPOINTS: list[Endpoint[Any]] = [
    chat.ENDPOINT,
    completions.ENDPOINT,
    responses.ENDPOINT,
    messages.ENDPOINT,
]
POOLING_ENDPOINTS: list[PoolingEndpoint[Any]] = [embeddings.ENDPOINT, scoring.RERANK, scoring.SCORE]
MODEL_PATHS = (
    *(each.path for each in ENDPOINTS),
    *(path for each in POOLING_ENDPOINTS for path in each.paths),
)


def error_response(error: Exception, scope: Scope | None = None) -> JSONResponse:
    """In the shape of the API that has the request's path, and for any other in OpenAI's."""
    path = scope["path"] if scope else ""
    shape = next((each.error_body for each in ENDPOINTS if path.startswith(each.path)), error_body)
    response = JSONResponse(shape(error), *status_of(error))
    if scope and (exchange := scope.get("state", {}).get("exchange")):
        response.headers.update(request_id_headers(exchange.request_id) | exchange.rate_headers)
    return response
