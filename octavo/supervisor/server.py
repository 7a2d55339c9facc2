"""A whole server on this machine: a router, a scheduler and workers under one supervisor."""

import json
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPException
from threading import Event, Thread

from octavo.install import require_worker_extra
from octavo.supervisor.layout import ServerSettings, lay_out
from octavo.supervisor.supervisor import Supervisor, termination
from octavo_core.protocol.pooling import Task
from octavo_core.runtime.rpc import join_address

_METRICS_SECONDS = 5.0
_NO_GRPCURL = "grpcurl is not on PATH; it comes from https://github.com/fullstorydev/grpcurl\n"


class LocalServer(Supervisor):
    def __init__(self, model: str, settings: ServerSettings) -> None:
        require_worker_extra()
        tls = settings.routing.ssl_certfile is not None
        super().__init__(lay_out(model, settings), settings.service, tls)
        self._settings = settings
        ports = self._specs[0].ports
        self.grpc_address = join_address(self._host, ports.grpc)
        self.http_url = f"http{'s' * tls}://{join_address(self._host, ports.http)}"

    def banner(self, model: str) -> str:
        method, call = _example(self._task(), self._settings.worker.load_format == "dummy")
        options = [] if self._tls else ["-plaintext"]
        if self._settings.routing.api_key or self._settings.routing.api_keys_file:
            options += ["-H", "authorization: Bearer KEY"]
        command = ["grpcurl", *options, "-d", json.dumps(call), self.grpc_address]
        return (
            f"\nOctavo is serving {self._settings.worker.served_model_name or model}\n"
            f"  gRPC  {self.grpc_address}\n"
            f"  HTTP  {self.http_url}/v1\n"
            f"The dashboard is at {self.http_url}/dashboard\n"
            f"Try\n  {shlex.join(command)} octavo.v1.Inference/{method}\n"
        ) + ("" if shutil.which("grpcurl") else _NO_GRPCURL)

    def _task(self) -> str:
        """From the router's metrics, which need no key. "" if they do not come."""
        connection = self._connect(self._specs[0], _METRICS_SECONDS)
        with suppress(OSError, HTTPException), closing(connection):
            connection.request("GET", "/metrics")
            metrics = connection.getresponse().read().decode()
            return "".join(re.findall(r'^octavo:model_task{.*task="(\w+)"', metrics, re.M)[:1])
        return ""


def _example(task: str, is_dummy: bool) -> tuple[str, dict[str, object]]:
    """A method and its request. A model with dummy weights may have no tokenizer."""
    question, tokens = "Why is the sky blue?", {"tokens": {"ids": [1, 2, 3]}}
    if task == Task.EMBED:
        return "Embed", {"input": [tokens if is_dummy else {"text": question}]}
    if task == Task.SCORE:
        return "Rerank", {"query": question, "documents": ["Ice floats.", "Air scatters blue."]}
    chat = {"chat": {"messages": [{"role": "user", "content": question}]}}
    return "Generate", {**(tokens if is_dummy else chat), "sampling": {"max_tokens": 40}}


def run_server(model: str, settings: ServerSettings) -> None:
    """Serve until SIGTERM, which drains, or Ctrl-C, which does not wait."""
    stop = termination()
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
