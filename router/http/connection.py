"""Bounds on HTTP connections: how slow, and how large before a request is complete.

uvicorn has none of these. Its only timer runs between two requests, and it keeps whatever headers
and pipelined requests it is sent.
"""

import asyncio
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import httptools
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from octavo_core.errors import Unauthenticated
from router.admission.exchange import Exchange
from router.dispatch import Dispatcher
from router.http.access import begin_exchange, runs_a_model
from router.http.connection_limit import ConnectionLimiter
from router.http.endpoints import error_response
from router.keys import NO_KEY, Key, secret_in

MAX_HEAD_BYTES = 65_536  # the request line and the headers
# A router that is merely full must not look dead, or its supervisor would restart it.
PROBE_PATHS = frozenset({"/health", "/health/live", "/health/ready", "/metrics"})


class HttpConnection(HttpToolsProtocol):
    """Takes one request at a time, and runs a timer whenever it is the client's turn."""

    def __init__(
        self, limiter: ConnectionLimiter, dispatcher: Dispatcher, **arguments: Any
    ) -> None:
        super().__init__(**arguments)
        self._limiter = limiter
        self._dispatcher = dispatcher
        self._api = self.app
        self._timer: asyncio.TimerHandle | None = None
        self._receiving = False  # a request has begun and is not yet complete
        self._closing = False  # nothing more that the client sends will be read as a request
        self._framing_bytes = 0  # read since the last piece of a body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()
        self._limiter.enter(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._limiter.leave(self)
        self._stop_timer()
        super().connection_lost(exc)

    def reject(self, error: Exception) -> None:
        """Closes the connection, saying why unless the request already has an answer."""
        self._closing = True
        is_current = self.cycle is not None and self.cycle.scope is self.scope
        if not (is_current and self.cycle.response_started):
            exchange = self.scope.get("state", {}).get("exchange") if is_current else None
            self._dispatcher.admission.failures.record(
                exchange or Exchange(route="a connection"), error
            )
            self.transport.write(_error_bytes(error))
        if self.responding:
            self.cycle.disconnected = True
        self.transport.close()

    def data_received(self, data: bytes) -> None:
        if self._closing:
            return
        self._unset_keepalive_if_required()
        # In slices, because the parser tells of a header only when it has all of it.
        rest = memoryview(data)
        while rest and not self._closing:
            room = MAX_HEAD_BYTES - self._framing_bytes
            if room <= 0:
                reason = f"The request line and headers are larger than {MAX_HEAD_BYTES} bytes."
                self.reject(HTTPException(431, reason))
                return
            self._framing_bytes += len(piece := rest[:room])
            rest = rest[self._parse(piece) :]
        if self._receiving or not self.responding:
            self._start_timer()

    def _parse(self, piece: memoryview) -> int:
        """Returns how many bytes it has used."""
        try:
            try:
                self.parser.feed_data(piece)
            except httptools.HttpParserUpgrade as upgrade:
                if self._offers_upgrade and not self._closing:
                    self._decline_upgrade()
                return int(upgrade.args[0])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            if not self._closing:
                self.reject(HTTPException(400, "The request is not valid HTTP/1.1."))
        return len(piece)

    def _decline_upgrade(self) -> None:
        """Java's client offers HTTP/2 with every request, and the parser would skip its body."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (method, self.url, version)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.feed_data(b"\r\n".join([*lines, b"", b""]))

    def on_message_begin(self) -> None:
        if self.responding:
            # Pipelining. The client sends again what is unanswered when the connection closes.
            self._closing, self.cycle.keep_alive = True, False
        if self._closing:
            raise _Unwanted
        self._receiving = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self._offers_upgrade:
            return
        self._framing_bytes, key = 0, NO_KEY
        with suppress(Unauthenticated):
            key = self._dispatcher.admission.keyring.find(secret_in(Headers(raw=self.headers).get))
        if self._limiter.admit(self, key):
            self.app = self._api
            super().on_headers_complete()
        else:
            self.app = _OnlyProbes(self._api, self._dispatcher, key, self._limiter.refusal)
            super().on_headers_complete()
            self.cycle.keep_alive = False

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._offers_upgrade:
            self._receiving, self._framing_bytes = False, 0
            self._stop_timer()
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._limiter.rest(self)
        super().on_response_complete()

    @property
    def responding(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def _offers_upgrade(self) -> bool:
        return self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)

    def _start_timer(self) -> None:
        if self._timer is None:
            self._timer = self.loop.call_later(self._limiter.read_timeout, self._time_out)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _time_out(self) -> None:
        if self.transport.is_closing():
            return
        if self._receiving:
            limit = f"{self._limiter.read_timeout:g} s (--request-read-timeout)"
            self.reject(HTTPException(408, f"The request was not complete within {limit}."))
        else:  # a pool that opened it ahead of need would take a 408 for its next answer
            self.transport.close()


class _Unwanted(Exception):
    """Stops the parser."""


class _OnlyProbes:
    """The application as a connection past the limit sees it."""

    def __init__(self, app: ASGIApp, dispatcher: Dispatcher, key: Key, refusal: Exception) -> None:
        self._app = app
        self._dispatcher = dispatcher
        self._key = key
        self._refusal = refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in PROBE_PATHS:
            await self._app(scope, receive, send)
            return
        exchange = begin_exchange(scope)
        exchange.key = self._key
        self._dispatcher.admission.failures.record(exchange, self._refusal)
        if runs_a_model(scope):
            self._dispatcher.recorder.keep(exchange, Headers(scope=scope).get)
        # Closing on a client that is still sending would reset it before it read the answer.
        while (await receive()).get("more_body"):
            pass
        await error_response(self._refusal, scope)(scope, receive, send)


def _error_bytes(error: Exception) -> bytes:
    response = error_response(error)
    status = HTTPStatus(response.status_code)
    lines = [f"HTTP/1.1 {status.value} {status.phrase}".encode(), b"connection: close"]
    lines += [b"%s: %s" % header for header in response.raw_headers]
    return b"\r\n".join([*lines, b"", bytes(response.body)])
