"""Reads a batch file one request at a time, however the file was saved."""

import hashlib
import json
import re
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from octavo_core.api.json_size import check_json_size
from octavo_core.api.limits import MAX_REQUEST_BYTES
from octavo_core.errors import InvalidRequest, OctavoError

ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    *("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score"),
)
MAX_LINE_CHARS = MAX_REQUEST_BYTES
ID_PREFIX = "batch_req_"

# Joining files leaves byte order marks in the middle, and Windows's `copy` a Ctrl-Z at the end.
PADDING = " \t\n\ufeff\x1a\x00\xa0"
UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True, slots=True)
class Line:
    number: int  # as an editor counts, blank lines included
    # Made of the request's position and its text, so that a result can be matched with its
    # request when a run resumes.
    id: str
    text: str


@dataclass(frozen=True, slots=True)
class BatchRequest:
    custom_id: str | int
    route: str
    body: dict[str, Any]


class BadLine(Exception):
    def __init__(self, reason: str, custom_id: str | int | None = None) -> None:
        super().__init__(reason)
        self.custom_id = custom_id


def read_lines(path: Path) -> Generator[Line, None, None]:
    """The lines that are not blank. Bytes that are not UTF-8 spoil only their own line."""
    encoding = _encoding(path)
    position = 0
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        try:
            for number, raw in enumerate(_bounded_lines(file), 1):
                if text := raw if len(raw) > MAX_LINE_CHARS else raw.strip(PADDING):
                    position += 1
                    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
                    yield Line(number, f"{ID_PREFIX}{position}_{digest[:16]}", text)
        except UnicodeError as error:
            raise OctavoError(f"{path} begins as {encoding.upper()} text but is not.") from error


def parse_request(line: Line) -> BatchRequest:
    request = parse_object(line.text)
    custom_id = request.get("custom_id")
    if not isinstance(custom_id, str | int):
        raise BadLine("custom_id is missing, or is not a string")
    if str(request.get("method", "POST")).upper() != "POST":
        raise BadLine("method must be POST", custom_id)
    if request.get("url") not in ROUTES:
        raise BadLine(f"url must be one of {', '.join(ROUTES)}", custom_id)
    if not isinstance(body := request.get("body"), dict):
        raise BadLine("body is missing, or is not an object", custom_id)
    if body.get("stream"):
        raise BadLine("body.stream cannot be true in a batch", custom_id)
    return BatchRequest(custom_id, request["url"], body)


def model_names(path: Path, most: int) -> list[str]:
    """The first few models that a file's requests name. "" stands for none."""
    names: dict[str, None] = {}
    for line in read_lines(path):
        with suppress(BadLine):
            names[str(parse_request(line).body.get("model") or "")] = None
        if len(names) == most:
            break
    return list(names)


def parse_object(text: str) -> dict[str, Any]:
    if len(text) > MAX_LINE_CHARS:
        raise BadLine(f"longer than {MAX_LINE_CHARS} characters")
    if undecoded := UNDECODED_BYTE.search(text):
        raise BadLine(f"not UTF-8 at column {undecoded.start() + 1}; save the file as UTF-8")
    advice = "each line must be one whole JSON object"
    try:
        check_json_size("line", text.encode())
        request = json.loads(text)
    except InvalidRequest as error:
        raise BadLine(error.reason) from None
    except json.JSONDecodeError as error:
        raise BadLine(f"not JSON at column {error.colno} ({error.msg}); {advice}") from None
    except (ValueError, RecursionError):
        raise BadLine("nested too deeply, or holds an integer too long to read") from None
    if not isinstance(request, dict):
        raise BadLine(advice)
    return request


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(4)
    if head.startswith((b"\x1f\x8b", b"PK\x03\x04")):
        raise OctavoError(f"{path} is compressed; unpack it first.")
    return json.detect_encoding(head)


def _bounded_lines(file: TextIO) -> Iterator[str]:
    """Each line, cut off just past the limit, so that no line can exhaust memory."""
    while line := file.readline(MAX_LINE_CHARS + 1):
        yield line
        while line and not line.endswith("\n"):
            line = file.readline(MAX_LINE_CHARS)
