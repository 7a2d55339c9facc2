"""Errors in Anthropic's shape."""

from octavo_core.errors import ContextTooLong
from router.anthropic.schemas import MessageError
from router.api.errors import message_of, status_of

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: Exception) -> MessageError:
    message = message_of(error)
    if isinstance(error, ContextTooLong):
        message += ". The prompt is too long."  # on these words, agents shorten a conversation
    kind = _TYPES.get(status_of(error).code, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}
