"""Runs the HTTP application inside the router's own event loop."""

import asyncio
import contextlib
import ssl
from collections.abc import Generator
from functools import partial
from typing import cast

import uvicorn

from octavo_core.errors import StartupError
from octavo_core.runtime.probes import listen_socket
from octavo_core.settings.router import RouterSettings
from octavo_core.settings.service import ROUTER_PORTS, ServiceSettings
from router.dispatch import Dispatcher
from router.http.app import build_app
from router.http.connection import HttpConnection
from router.http.connection_limit import ConnectionLimiter

# Longer than the 60 s for which load balancers and SDKs reuse an idle connection. Were we to close
# first, a request could be sent down a closing socket.
KEEP_ALIVE_SECONDS = 75
# The router has drained its streams before it stops us. This only lets their last bytes out.
FLUSH_SECONDS = 3


class _EmbeddedServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        """Leaves signals to the router, which must drain before the port closes."""
        yield


class HttpServer:
    def __init__(
        self, dispatcher: Dispatcher, service: ServiceSettings, router: RouterSettings
    ) -> None:
        self._address = (service.host, service.ports(ROUTER_PORTS).http)
        self._shared = dispatcher.process.shares_ports
        self._serving: asyncio.Task[None] | None = None
        self._limiter = ConnectionLimiter(router)
        self._server = _EmbeddedServer(
            uvicorn.Config(
                build_app(dispatcher, router),
                http=cast(
                    type[asyncio.Protocol],
                    partial(HttpConnection, self._limiter, dispatcher),
                ),
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="warning",
                access_log=False,
                server_header=False,
                proxy_headers=False,
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=FLUSH_SECONDS,
                ssl_certfile=router.ssl_certfile,
                ssl_keyfile=router.ssl_keyfile,
            )
        )

    async def start(self) -> int:
        """Starts listening and returns the port."""
        try:
            self._server.config.load()
        except (OSError, ssl.SSLError) as error:
            raise StartupError(
                f"Cannot read --ssl-certfile and --ssl-keyfile as PEM files: {error}."
            ) from error
        listener = listen_socket(*self._address, shared=self._shared)
        listener.listen(self._server.config.backlog)
        # uvloop accepts one connection for each listening descriptor in a pass of the loop. With
        # only one, every key would wait behind a flood's connections on a busy router.
        copies = [listener.dup() for _ in range(self._limiter.accepts_a_pass - 1)]
        self._serving = asyncio.create_task(self._server.serve([listener, *copies]))
        return int(listener.getsockname()[1])

    async def stop(self) -> None:
        if self._serving is not None:
            self._server.should_exit = True
            await self._serving
