"""From the bytes of a request to a typed value, or to an error that names the field at fault."""

import codecs
import json
import math
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails, from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from octavo_core.api.checks import TOO_DEEP
from octavo_core.api.json_size import check_json_size
from octavo_core.api.limits import MAX_JSON_DEPTH, MAX_REQUEST_BYTES
from octavo_core.errors import InvalidRequest
from router.api.schema import UNSUPPORTED, Fields

F = TypeVar("F", bound=Fields)
Path = Sequence[str | int]

# Python's parser gives the better errors, but needs the whole body as one string, which one emoji
# makes four times as large. Pydantic's reads the bytes.
_LARGE_BYTES = 8 << 20
_MAX_NAME_CHARS = 200


async def read_body(request: Request) -> bytearray:
    # A web page can make a browser post any other type to a loopback port without asking first.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json":
        raise HTTPException(415, "The body must be sent with `Content-Type: application/json`.")
    too_large = HTTPException(413, f"The body is larger than {MAX_REQUEST_BYTES} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_REQUEST_BYTES:
                raise too_large
    except ClientDisconnect:
        raise HTTPException(499, "The connection closed before the body ended.") from None
    return body


def parse_object(body: bytes | bytearray) -> dict[str, Any]:
    try:
        if (encoding := json.detect_encoding(body)) == "utf-8-sig":
            body = body.removeprefix(codecs.BOM_UTF8)
        elif encoding != "utf-8":
            body = body.decode(encoding, "surrogatepass").encode(errors="surrogatepass")
        check_json_size("body", body)
        document = _parse_large(body) if len(body) > _LARGE_BYTES else _parse(body)
    except UnicodeError:
        raise InvalidRequest("body", "is not UTF-8") from None
    if not isinstance(document, dict):
        raise InvalidRequest("body", "must be a JSON object")
    _check_values(document)
    return document


def _parse(body: bytes | bytearray) -> Any:
    text = body.decode(errors="surrogatepass")
    try:
        return json.loads(text)
    except RecursionError:
        raise InvalidRequest("body", TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise InvalidRequest("body", f"is not valid JSON ({error})") from None
    except ValueError:
        raise InvalidRequest("body", "holds an overlong integer") from None


def _parse_large(body: bytes | bytearray) -> Any:
    try:
        return from_json(body)
    except ValueError as error:
        raise InvalidRequest("body", f"is not valid JSON ({error})") from None


def validate(document: dict[str, Any], shape: type[F]) -> F:
    try:
        return shape.model_validate(document)
    except ValidationError as invalid:
        faults = invalid.errors(include_url=False, include_input=False)
    # Each branch of a union reports a fault. The one that got furthest is the one meant.
    field = faults[0]["loc"][:1]
    located = [(_locate(each, document), each) for each in faults if each["loc"][:1] == field]
    path, fault = max(located, key=lambda pair: len(pair[0]))
    raise InvalidRequest(_name(path), reason_of(fault))


def _check_values(document: dict[str, Any]) -> None:
    """Refuses what Python's parser lets through and JSON cannot carry back out."""
    pending: list[tuple[Path, Any]] = [((), document)]
    while pending:
        path, container = pending.pop()
        if len(path) >= MAX_JSON_DEPTH:
            raise InvalidRequest(_name(path[:1]), TOO_DEEP)
        is_object = isinstance(container, dict)
        if is_object and not _is_unicode("".join(container)):
            raise InvalidRequest(_name(path), "has a key with a lone surrogate")
        for key, value in container.items() if is_object else enumerate(container):
            if (kind := type(value)) is int:
                continue
            if kind is str and not _is_unicode(value):
                raise InvalidRequest(_name((*path, key)), "is not valid Unicode: a lone surrogate")
            if kind is float and not math.isfinite(value):
                raise InvalidRequest(_name((*path, key)), "must be a finite number")
            if kind in (dict, list) and value:
                pending.append(((*path, key), value))


def _is_unicode(text: str) -> bool:
    if text.isascii():  # which is known without a look at it, as for an image's data URL
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _locate(fault: ErrorDetails, document: Any) -> Path:
    """The fault's place in the document, without the labels that pydantic gives to branches."""
    missing = fault["loc"][-1:] if fault["type"] == "missing" else ()
    path = []
    for step in fault["loc"][: len(fault["loc"]) - len(missing)]:
        in_object = isinstance(document, dict) and step in document
        if in_object or (isinstance(document, list) and isinstance(step, int)):
            document = document[step]
            path.append(step)
    if fault["type"].startswith("union_tag"):  # reported at the object whose `type` is at fault
        path.append("type")
    return [*path, *missing]


def _name(path: Path) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".")[:_MAX_NAME_CHARS] or "body"


def reason_of(fault: ErrorDetails) -> str:
    match fault["type"]:
        case "missing" | "union_tag_not_found":
            return "is required"
        case "none_required":
            return UNSUPPORTED
        case "union_tag_invalid":
            given, known = fault["ctx"]["tag"][:_MAX_NAME_CHARS], fault["ctx"]["expected_tags"]
            return f"{given!r} is not supported; it must be one of {known}"
        case "string_too_long":
            return fault["msg"].replace("String should", "must")
        case "model_type" | "model_attributes_type":
            return "must be an object"
        case _:
            return fault["msg"].replace("Input should", "must")
