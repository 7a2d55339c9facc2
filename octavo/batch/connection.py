"""Sends a batch's requests to a server, and tells a line's faults from the server's.

A line's fault goes into its record and the run goes on. The server's would fail every line that is
left, so it ends the run instead, and the run can be resumed. A 502, 503 or 504 or a broken
connection can be either, and what decides is whether the server serves other requests meanwhile.
"""

import asyncio
import json
import time
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2

from octavo.batch.lines import BadLine, Line, parse_request
from octavo.batch.results import Record, make_record
from octavo.batch.server import OUTAGE_STATUSES, Server
from octavo_core.api.notices import NOTICE_HEADERS

FIRST_PAUSE_SECONDS = 0.25
MAX_PAUSE_SECONDS = 8.0
MAX_RETRY_AFTER_SECONDS = 3600.0
# After failing for as long as an outage may last, a line gets these more on a server that serves.
LAST_TRIES = 2

Outcome = httpx2.Response | httpx2.HTTPError


class Connection:
    """One request at a time: httpx2's shared pool costs time in proportion to its size."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._client = server.new_client()

    async def answer(self, line: Line) -> Record:
        try:
            request = parse_request(line)
        except BadLine as error:
            return make_record(line, error.custom_id, None, ("invalid_line", str(error)))
        response = await self._post(line, request.route, json.dumps(request.body).encode())
        if isinstance(response, httpx2.HTTPError):
            reason = f"every try ended in {_describe(response)}, while other requests were served"
            return make_record(line, request.custom_id, None, ("no_response", reason))
        reply = _json_object(response)
        summary: Record = {
            "status_code": response.status_code,
            "request_id": response.headers.get("x-request-id", ""),
            "body": reply,
        }
        for header in NOTICE_HEADERS:
            if header in response.headers:
                summary.setdefault("headers", {})[header] = response.headers[header]
        failed = reply is None or not response.is_success
        failure = _failure(response.status_code, reply) if failed else None
        return make_record(line, request.custom_id, summary, failure)

    async def close(self) -> None:
        await self._client.aclose()

    async def _post(self, line: Line, route: str, body: bytes) -> Outcome:
        """Waits out a full queue for as long as it lasts, and an outage for a while."""
        server, pause = self._server, FIRST_PAUSE_SECONDS
        failing_since, tries_left = None, LAST_TRIES
        while True:
            sent_at = time.monotonic()
            outcome = await self._try(route, body)
            status = outcome.status_code if isinstance(outcome, httpx2.Response) else None
            if status == 429:
                failing_since, tries_left = None, LAST_TRIES
            elif status is not None and status not in OUTAGE_STATUSES:
                return outcome
            elif server.has_waited_enough(failing_since := failing_since or time.monotonic()):
                await server.require_serving(self._client, sent_at, _describe(outcome))
                if not tries_left:
                    return outcome
                tries_left -= 1
            seconds = max(pause, _retry_after(outcome))
            reason = (
                f"Line {line.number} got {_describe(outcome)}; trying again in {seconds:.4g} s."
            )
            server.tell(status, reason)
            await asyncio.sleep(seconds)
            pause = min(2 * pause, MAX_PAUSE_SECONDS)

    async def _try(self, route: str, body: bytes) -> Outcome:
        try:
            return await self._server.post(self._client, route, body)
        except httpx2.HTTPError as error:
            return error


def _describe(outcome: Outcome) -> str:
    if isinstance(outcome, httpx2.HTTPError):
        return type(outcome).__name__
    error = (_json_object(outcome) or {}).get("error")
    message = error.get("message") if isinstance(error, dict) else None
    # Quoted, since a server's words could hold a terminal's control characters.
    return f"status {outcome.status_code}" + (f" {str(message)[:300]!r}" if message else "")


def _retry_after(outcome: Outcome) -> float:
    """The seconds that the header asks for, as a number or as a date. 0 if it cannot be read."""
    value = outcome.headers.get("retry-after", "") if isinstance(outcome, httpx2.Response) else ""
    try:
        seconds = float(value)
    except ValueError:
        try:
            date = parsedate_to_datetime(value)
        except (ValueError, OverflowError):
            return 0.0
        seconds = (date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return min(seconds, MAX_RETRY_AFTER_SECONDS) if seconds > 0 else 0.0


def _json_object(response: httpx2.Response) -> dict[str, Any] | None:
    try:
        reply = response.json()
    except ValueError:
        return None
    return reply if isinstance(reply, dict) else None


def _failure(status: int, reply: dict[str, Any] | None) -> tuple[str, str]:
    error = (reply or {}).get("error")
    if not isinstance(error, dict):
        return "bad_response", f"the server answered with status {status} and no explanation"
    return str(error.get("code") or error.get("type") or status), str(error.get("message"))
