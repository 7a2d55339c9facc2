"""Errors in OpenAI's shape.

The status matters as much as the message: SDKs retry 408, 409, 429 and 5xx, so a request that can
never succeed must get none of those.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from octavo_core import errors
from router.openai.schemas import ErrorResponse


class _Kind(NamedTuple):
    status: int
    type: str
    code: str | None = None
    headers: Mapping[str, str] | None = None


_RETRY_SOON = {"Retry-After": "1"}
_KINDS: Mapping[type, _Kind] = {
    errors.ContextTooLong: _Kind(400, "invalid_request_error", "context_length_exceeded"),
    errors.InvalidRequest: _Kind(400, "invalid_request_error", "invalid_value"),
    errors.Unauthenticated: _Kind(
        401, "authentication_error", "invalid_api_key", {"WWW-Authenticate": "Bearer"}
    ),
    errors.ModelNotFound: _Kind(404, "invalid_request_error", "model_not_found"),
    errors.Overloaded: _Kind(429, "rate_limit_error", "overloaded", _RETRY_SOON),
    errors.Unavailable: _Kind(503, "server_error", "unavailable", _RETRY_SOON),
    Exception: _Kind(500, "server_error", "request_failed"),
}


def error_body(error: Exception) -> ErrorResponse:
    if isinstance(error, HTTPException):
        message = error.detail
    elif isinstance(error, errors.ContextTooLong):
        # Frameworks shorten a conversation when the message, not the code, has these words.
        words = "This model's maximum context length is exceeded (context_length_exceeded)"
        message = f"{error}. {words}."
    elif isinstance(error, errors.OctavoError):
        message = str(error)
    else:  # its text could quote a prompt
        message = f"The server failed on this request ({type(error).__name__})."
    kind = _kind(error)
    param = error.field if isinstance(error, errors.InvalidRequest) else None
    return {"error": {"message": message, "type": kind.type, "param": param, "code": kind.code}}


def error_response(error: Exception) -> JSONResponse:
    kind = _kind(error)
    return JSONResponse(error_body(error), kind.status, kind.headers)


@contextmanager
def aliased(aliases: Mapping[str, str]) -> Iterator[None]:
    """Make errors name a field by the alias that the client used for it."""
    try:
        yield
    except errors.InvalidRequest as error:
        start, clash, other = error.reason.partition("cannot be combined with ")
        reason = start + clash + aliases.get(other, other)
        raise type(error)(aliases.get(error.field, error.field), reason) from None


def _kind(error: Exception) -> _Kind:
    if isinstance(error, HTTPException):
        return _Kind(error.status_code, "invalid_request_error", headers=error.headers)
    return next(_KINDS[base] for base in type(error).__mro__ if base in _KINDS)
