"""Start the children, wait until they answer, restart any that fail or hang, and stop them all."""

import logging
import signal
import socket
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from itertools import groupby
from threading import Event, Thread
from typing import Self

from octavo.supervisor.child import Child
from octavo.supervisor.layout import LOOPBACK, ProcessSpec
from octavo.supervisor.watchdog import Watchdog
from octavo_core.errors import RestartNeeded, StartupError
from octavo_core.settings.service import ServiceSettings

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_PROBE_SECONDS = 2.0
_EXIT_SECONDS = 15.0  # beyond the time to drain, in which a worker may still save its KV


class Supervisor:
    """A context manager. Leaving it kills whatever still runs."""

    def __init__(
        self, specs: list[ProcessSpec], service: ServiceSettings, tls: bool = False
    ) -> None:
        self._specs = specs
        self._service = service
        self._host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(service.host, service.host)
        self._tls = tls
        self._children: list[Child] = []
        self._held = ExitStack()
        self._watchdogs: list[Watchdog] = []

    def __enter__(self) -> Self:
        if self._specs[0].private_port:
            for port in self._specs[0].ports:
                self._held.enter_context(_hold_port(self._service.host, port))
        self._children = [Child(spec.command, spec.variables) for spec in self._specs]
        for spec, child in zip(self._specs, self._children, strict=True):
            watchdog = Watchdog(child, partial(self._status, spec), self._service)
            self._watchdogs.append(self._held.enter_context(closing(watchdog)))
        return self

    def __exit__(self, *exception: object) -> None:
        for child in self._children:
            child.kill()
        for child in self._children:  # only now, or one would log the loss of another
            child.process.wait()
        self._held.close()

    def wait_until_ready(self, stop: Event, path: str = "/health") -> bool:
        """False if stopped first. A child that fails to start is restarted if it asks or hangs."""
        starting = list(self._specs)
        while starting := [spec for spec in starting if not self._answers(spec, path)]:
            self._watch()
            for child in self._children:
                if (status := child.process.poll()) == 1:
                    sys.exit(status)  # it has said why
                if status == RestartNeeded.EXIT_STATUS or child.hang:
                    if news := child.restart():
                        logger.warning("%s", news)
                elif status is not None:
                    raise StartupError(f"The {child.command} {child.exit_reason()}.")
            if stop.wait(_POLL_SECONDS):
                return False
        return True

    def supervise(self, stop: Event) -> None:
        while not stop.wait(_POLL_SECONDS):
            for child in self._children:
                if notice := child.restart():
                    logger.warning("%s", notice)
            self._watch()

    def drain(self) -> None:
        """The router first: once its streams have ended, the others have nothing left to do."""
        deadline = time.monotonic() + self._service.drain_timeout + _EXIT_SECONDS
        for _, alike in groupby(self._children, lambda child: child.command):
            processes = [child.process for child in alike]
            for process in processes:
                process.terminate()
            for process in processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0.0, deadline - time.monotonic()))

    def _watch(self) -> None:
        for watchdog in self._watchdogs:
            watchdog.check()

    def _answers(self, spec: ProcessSpec, path: str) -> bool:
        return self._status(spec, path, _PROBE_SECONDS) == 200

    def _status(self, spec: ProcessSpec, path: str, timeout: float) -> int | None:
        """0 if nothing listens or the connection breaks, and None if no answer comes in time."""
        try:
            with closing(self._connect(spec, timeout)) as connection:
                connection.request("GET", path)
                return connection.getresponse().status
        except (OSError, HTTPException) as error:
            return None if isinstance(error, TimeoutError) else 0

    def _connect(self, spec: ProcessSpec, timeout: float) -> HTTPConnection:
        # A probe of a shared port would mostly reach the other processes.
        public = spec.command == "router" and not spec.private_port
        host, port = self._host if public else LOOPBACK, spec.private_port or spec.ports.http
        # Our own child on our own machine: its certificate names some other host.
        return (
            HTTPSConnection(host, port, timeout=timeout, context=ssl._create_unverified_context())
            if public and self._tls
            else HTTPConnection(host, port, timeout=timeout)
        )


def _hold_port(host: str, port: int) -> socket.socket:
    """Keep a shared port taken while no process listens, or a second server could join it.

    This socket never listens, so it gets no connection.
    """
    holder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # past an earlier run's leftovers
    try:
        holder.bind((host, port))
    except OSError as error:
        holder.close()
        raise StartupError(f"Cannot listen on {host} port {port} ({error.strerror}).") from None
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return holder


def termination() -> Event:
    """An event that SIGTERM sets, in place of ending the process."""
    stop = Event()
    # From a thread, since a handler that took the event's lock could interrupt its holder.
    signal.signal(signal.SIGTERM, lambda *_: Thread(target=stop.set).start())
    return stop


def run_router(specs: list[ProcessSpec], service: ServiceSettings) -> None:
    """Run a router's processes until SIGTERM. They need no replica to have started."""
    stop = termination()
    with Supervisor(specs, service) as supervisor:
        supervisor.wait_until_ready(stop, "/health/live")
        supervisor.supervise(stop)
        supervisor.drain()
