"""How a service meets its supervisor: a port to probe, and a signal to stop."""

import asyncio
import errno
import signal
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import NamedTuple
from urllib.parse import parse_qsl

from octavo_core.errors import StartupError


class ProbeReply(NamedTuple):
    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


class ProbeQuery(NamedTuple):
    parameters: dict[str, str]
    header: Callable[[str], str | None]


def health_reply(healthy: bool, trouble: str) -> ProbeReply:
    return ProbeReply(200, b"ok\n") if healthy else ProbeReply(503, f"{trouble}\n".encode())


def listen_socket(
    host: str, port: int, flag: str = "--port", shared: bool = False
) -> socket.socket:
    """If `shared`, the kernel deals connections out among all who listen there in that way."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=4096, reuse_port=shared)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {port} is in use; choose another with {flag}.") from None
        raise StartupError(
            f"Cannot listen on {host} port {port} ({error.strerror}); check --host and {flag}."
        ) from None


@contextmanager
def serve_probes(
    host: str,
    port: int,
    routes: Mapping[str, Callable[[], ProbeReply]],
    queries: Mapping[str, Callable[[ProbeQuery], ProbeReply]] | None = None,
) -> Iterator[int]:
    """Answer GETs from a thread, so that a busy service still reports. Yields the port."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def handle(self) -> None:
            with suppress(ConnectionError):  # the prober has hung up
                super().handle()

        def do_GET(self) -> None:
            path, _, query = self.path.partition("?")
            if queries and path in queries:
                reply = queries[path](ProbeQuery(dict(parse_qsl(query)), self.headers.get))
            else:
                reply = routes[path]() if path in routes else ProbeReply(404, b"not found\n")
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.content_type)
            self.send_header("Content-Length", str(len(reply.body)))
            self.end_headers()
            self.wfile.write(reply.body)

        def log_message(self, format: str, *args: object) -> None:
            """Probes come every few seconds and say nothing."""

    listener = listen_socket(host, port)
    with ThreadingHTTPServer((host, port), Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener
        Thread(target=server.serve_forever, args=(0.1,), name="probes", daemon=True).start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.shutdown()


def termination() -> asyncio.Event:
    """An event that SIGTERM sets, in place of ending the process."""
    event = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, event.set)
    return event
