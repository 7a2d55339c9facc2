"""The status and the message of an error, which are the same in every API's shape.

The status matters as much as the message: SDKs retry 408, 409, 429 and 5xx, so a request that can
never succeed must get none of those.
"""

from collections.abc import Mapping
from typing import NamedTuple

from starlette.exceptions import HTTPException

from octavo_core import errors


class Status(NamedTuple):
    code: int
    headers: Mapping[str, str] | None = None


_RETRY_SOON = {"Retry-After": "1"}
_STATUSES: Mapping[type, Status] = {
    errors.InvalidRequest: Status(400),
    errors.Unauthenticated: Status(401, {"WWW-Authenticate": "Bearer"}),
    errors.PermissionDenied: Status(403),
    errors.ModelNotFound: Status(404),
    errors.Overloaded: Status(429, _RETRY_SOON),
    errors.Unavailable: Status(503, _RETRY_SOON),
    Exception: Status(500),
}


def status_of(error: Exception) -> Status:
    if isinstance(error, HTTPException):
        return Status(error.status_code, error.headers)
    return next(_STATUSES[base] for base in type(error).__mro__ if base in _STATUSES)


def message_of(error: Exception) -> str:
    if isinstance(error, HTTPException):
        return error.detail
    if isinstance(error, errors.OctavoError):
        return str(error)
    return f"The server failed on this request ({type(error).__name__})."  # its text may be private
