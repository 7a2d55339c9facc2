"""Errors in OpenAI's shape."""

from collections.abc import Mapping

from starlette.exceptions import HTTPException

from octavo_core import errors
from router.api.errors import message_of
from router.openai.schemas import ErrorResponse

# The error's `type` and its `code`.
_KINDS: Mapping[type, tuple[str, str | None]] = {
    HTTPException: ("invalid_request_error", None),
    errors.ContextTooLong: ("invalid_request_error", "context_length_exceeded"),
    errors.InvalidRequest: ("invalid_request_error", "invalid_value"),
    errors.Unauthenticated: ("authentication_error", "invalid_api_key"),
    errors.PermissionDenied: ("permission_error", "permission_denied"),
    errors.ModelNotFound: ("invalid_request_error", "model_not_found"),
    errors.RateLimited: ("rate_limit_error", "rate_limit_exceeded"),
    errors.Overloaded: ("rate_limit_error", "overloaded"),
    errors.Unavailable: ("server_error", "unavailable"),
    Exception: ("server_error", "request_failed"),
}


def error_body(error: Exception) -> ErrorResponse:
    message = message_of(error)
    if isinstance(error, errors.ContextTooLong):
        # Frameworks shorten a conversation when the message, not the code, has these words.
        message += ". This model's maximum context length is exceeded (context_length_exceeded)."
    kind, code = next(_KINDS[base] for base in type(error).__mro__ if base in _KINDS)
    param = error.field if isinstance(error, errors.InvalidRequest) else None
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
