"""Sends a batch's requests to a server, and tells a line's faults from the server's.

A line's fault goes into its record and the run goes on. The server's would fail every line that is
left, so it ends the run instead, and the run can be resumed.
"""

import asyncio
import json
import ssl
import time
from typing import Any

import httpx2

from octavo.batch.lines import BadLine, Line, parse_request
from octavo.batch.results import Record, make_record
from octavo_core.api.notices import NOTICE_HEADERS
from octavo_core.errors import OctavoError

CONNECT_SECONDS = 10.0
OUTAGE_SECONDS = 60.0  # how long a server may stay away before the run gives up
FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 8.0
OUTAGE_STATUSES = (502, 503)
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


class Connection:
    """One request at a time: httpx2's shared pool costs time in proportion to its size."""

    def __init__(self, url: str, api_key: str | None, tls: ssl.SSLContext) -> None:
        base = base_url(url)
        self._shown_url = str(base.copy_with(userinfo=b""))
        self._client = httpx2.AsyncClient(
            base_url=base,
            headers={b"Authorization": f"Bearer {api_key}".encode()} if api_key else {},
            verify=tls,
            # A request may wait in a queue and then generate for as long as it likes.
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            trust_env=base.host not in LOOPBACK_HOSTS,  # a proxy cannot reach this machine
        )

    async def check(self) -> None:
        try:
            response = await self._client.get("/v1/models")
        except httpx2.HTTPError as error:
            raise OctavoError(f"Cannot reach {self._shown_url} ({error!r}).") from error
        self._check_key(response)
        if not response.is_success:
            raise OctavoError(
                f"{self._shown_url} answers /v1/models with status {response.status_code}; "
                "--url must be the address of an OpenAI-compatible server."
            )

    async def answer(self, line: Line) -> Record:
        try:
            request = parse_request(line)
        except BadLine as error:
            return make_record(line, error.custom_id, None, ("invalid_line", str(error)))
        response = await self._post(request.route, json.dumps(request.body).encode())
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

    async def _post(self, route: str, body: bytes) -> httpx2.Response:
        """Waits out a full queue for as long as it lasts, and an outage for a while."""
        pause = FIRST_PAUSE_SECONDS
        away_since = None
        while True:
            try:
                response = await self._client.post(
                    route, content=body, headers={"Content-Type": "application/json"}
                )
                self._check_key(response)
                if response.status_code not in (429, *OUTAGE_STATUSES):
                    return response
                outage = response.status_code != 429 and f"status {response.status_code}"
            except httpx2.HTTPError as error:
                outage = type(error).__name__
            away_since = (away_since or time.monotonic()) if outage else None
            if away_since and time.monotonic() - away_since >= OUTAGE_SECONDS:
                raise OctavoError(
                    f"{self._shown_url} has stopped serving ({outage}); "
                    "run the same command again to resume."
                )
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    def _check_key(self, response: httpx2.Response) -> None:
        if response.status_code in (401, 403):
            raise OctavoError(f"{self._shown_url} wants a valid key; give one with --api-key.")


def base_url(url: str) -> httpx2.URL:
    """People give the server's address with or without the /v1 that SDKs want."""
    try:
        base = httpx2.URL(url.rstrip("/").removesuffix("/v1"))
        if base.scheme in ("http", "https") and base.host:
            return base
    except httpx2.InvalidURL:
        pass
    raise OctavoError("--url must look like http://HOST:PORT.")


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
