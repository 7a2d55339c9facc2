"""The routes that generate, of every API, and the shape of error that goes with each path."""

from typing import Any

from starlette.responses import JSONResponse

from router.api.endpoint import Endpoint
from router.api.errors import status_of
from router.openai import chat, completions
from router.openai.errors import error_body

ENDPOINTS: list[Endpoint[Any]] = [chat.ENDPOINT, completions.ENDPOINT]


def error_response(error: Exception, path: str = "") -> JSONResponse:
    """In the shape of the API that has this path, and for any other path in OpenAI's."""
    shape = next((each.error_body for each in ENDPOINTS if each.path == path), error_body)
    return JSONResponse(shape(error), *status_of(error))
