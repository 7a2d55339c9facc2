"""Start the children, say when they serve, restart any that crash, and stop them all."""

import json
import logging
import shlex
import signal
import ssl
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from threading import Event, Thread

from octavo.install import require_worker_extra
from octavo.supervisor.child import Child
from octavo.supervisor.layout import LOOPBACK, Role, ServerSettings, lay_out
from octavo_core.errors import RestartNeeded, StartupError
from octavo_core.runtime.rpc import join_address

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


class LocalServer:
    """A context manager. Leaving it kills whatever still runs."""

    def __init__(self, model: str, settings: ServerSettings) -> None:
        require_worker_extra()
        self._settings = settings
        self._roles = lay_out(model, settings)
        self._children: list[Child] = []
        host, ports = settings.service.host, self._roles[0].ports
        self._host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
        self._tls = settings.routing.ssl_certfile is not None
        self.grpc_address = join_address(self._host, ports.grpc)
        self.http_url = f"http{'s' * self._tls}://{join_address(self._host, ports.http)}"

    def __enter__(self) -> "LocalServer":
        self._children = [Child(role.command, role.variables) for role in self._roles]
        return self

    def __exit__(self, *exception: object) -> None:
        for child in self._children:
            child.kill()

    def wait_until_ready(self, stop: Event) -> bool:
        """False if stopped first. A child that fails to start is restarted only if it asks."""
        starting = list(self._roles)
        while starting := [role for role in starting if not self._is_ready(role)]:
            for child in self._children:
                if (status := child.process.poll()) == 1:
                    sys.exit(status)  # it has said why
                if status == RestartNeeded.EXIT_STATUS:
                    if news := child.restart():
                        logger.warning("%s", news)
                elif status is not None:
                    raise StartupError(f"The {child.command} {child.exit_reason()}.")
            if stop.wait(_POLL_SECONDS):
                return False
        return True

    def _is_ready(self, role: Role) -> bool:
        public = role.command == "router"
        host, port = self._host if public else LOOPBACK, role.ports.http
        # Our own child on our own machine: its certificate names some other host.
        connection = (
            HTTPSConnection(host, port, timeout=2, context=ssl._create_unverified_context())
            if public and self._tls
            else HTTPConnection(host, port, timeout=2)
        )
        with closing(connection), suppress(OSError, HTTPException):
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False

    def supervise(self, stop: Event) -> None:
        while not stop.wait(_POLL_SECONDS):
            for child in self._children:
                if notice := child.restart():
                    logger.warning("%s", notice)

    def drain(self) -> None:
        """The router first: once its streams have ended, the others have nothing left to do."""
        deadline = time.monotonic() + self._settings.service.drain_timeout + 5
        for child in self._children:
            child.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(max(0.0, deadline - time.monotonic()))

    def banner(self, model: str) -> str:
        chat = {"chat": {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}}
        dummy = self._settings.worker.load_format == "dummy"
        call = ({"tokens": {"ids": [1, 2, 3]}} if dummy else chat) | {
            "sampling": {"max_tokens": 40}
        }
        options = [] if self._tls else ["-plaintext"]
        if self._settings.routing.api_key:
            options += ["-H", "authorization: Bearer KEY"]
        command = ["grpcurl", *options, "-d", json.dumps(call), self.grpc_address]
        return (
            f"\nOctavo is serving {self._settings.worker.served_model_name or model}\n"
            f"  gRPC  {self.grpc_address}\n"
            f"  HTTP  {self.http_url}/v1\n"
            f"Try\n  {shlex.join(command)} octavo.v1.Inference/Generate\n"
        )


def run_server(model: str, settings: ServerSettings) -> None:
    """Serve until SIGTERM, which drains, or Ctrl-C, which does not wait."""
    stop = Event()
    # From a thread, since a handler that took the event's lock could interrupt its holder.
    signal.signal(signal.SIGTERM, lambda *_: Thread(target=stop.set).start())
    with LocalServer(model, settings) as server:
        if server.wait_until_ready(stop):
            if settings.parallel.node_rank == 0:
                print(server.banner(model), flush=True)
            server.supervise(stop)
            server.drain()


@contextmanager
def local_server(model: str, settings: ServerSettings) -> Iterator[LocalServer]:
    """A supervised server for the length of a `with` block."""
    stop = Event()
    with LocalServer(model, settings) as server:
        server.wait_until_ready(stop)
        supervisor = Thread(target=server.supervise, args=(stop,), name="supervisor")
        supervisor.start()
        try:
            yield server
        finally:
            stop.set()
            supervisor.join()
