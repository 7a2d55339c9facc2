"""The server as all of a run's connections see it: whether it is there, and whether it serves."""

import asyncio
import json
import math
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import Any, NoReturn

import httpx2
from rich.console import Console

from octavo_core.errors import OctavoError

CONNECT_SECONDS = 10.0
OUTAGE_SECONDS = 60.0  # how long a server may stay away before the run gives up
PROBE_SECONDS = 5.0  # without any reply, after which the server is asked whether it is there
REPEAT_SECONDS = 30.0  # between two notices of one kind
OUTAGE_STATUSES = (502, 503, 504)
MAX_MODELS = 8  # that are asked for a little work, to learn whether the server serves
# Every model answers one of these. An embedder scores too.
_SMALLEST_REQUESTS: dict[str, dict[str, Any]] = {
    "/v1/completions": {"prompt": [0], "max_tokens": 1},
    "/v1/score": {"text_1": "a", "text_2": "a"},
}
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


class Server:
    def __init__(self, url: str, api_key: str | None, models: Callable[[], list[str]]) -> None:
        """`models` reads the names in the input. It is called only when lines keep failing."""
        self.console = Console(stderr=True)
        self._base = base_url(url)
        self._shown_url = str(self._base.copy_with(userinfo=b""))
        self._headers = {b"Authorization": f"Bearer {api_key}".encode()} if api_key else {}
        self._tls = httpx2.create_ssl_context()
        self._read_models = models
        self._models: asyncio.Task[list[str]] | None = None
        self._heard_at = time.monotonic()  # any reply
        self._served_at = -math.inf  # a reply from a model
        self._told_at: dict[object, float] = {}

    def new_client(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            base_url=self._base,
            headers=self._headers,
            verify=self._tls,
            # A request may wait in a queue and then generate for as long as it likes.
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            trust_env=self._base.host not in LOOPBACK_HOSTS,  # a proxy cannot reach this machine
        )

    async def check(self) -> None:
        try:
            async with self.new_client() as client:
                response = await client.get("/v1/models", timeout=OUTAGE_SECONDS)
        except httpx2.HTTPError as error:
            raise OctavoError(f"Cannot reach {self._shown_url} ({error!r}).") from error
        self._note(response)
        if response.status_code in OUTAGE_STATUSES:
            self._stop(f"status {response.status_code}")
        if not response.is_success and response.status_code != 429:
            raise OctavoError(
                f"{self._shown_url} answers /v1/models with status {response.status_code}; "
                "--url must be the address of an OpenAI-compatible server."
            )

    async def post(self, client: httpx2.AsyncClient, route: str, body: bytes) -> httpx2.Response:
        headers, extensions = {"Content-Type": "application/json"}, {"trace": _keep_alive}
        response = await client.post(route, content=body, headers=headers, extensions=extensions)
        self._note(response)
        if response.is_success:
            self._served_at = time.monotonic()
        return response

    async def watch(self) -> NoReturn:
        """Raise when the server has gone silent. One that is only slow still lists its models."""
        async with self.new_client() as client:
            while True:
                await asyncio.sleep(PROBE_SECONDS)
                # Counted from here, so that a run that was itself suspended blames nobody.
                asked_at = time.monotonic()
                while self._heard_at < asked_at - PROBE_SECONDS:
                    if self.has_waited_enough(asked_at):
                        self._stop(f"no answer for {OUTAGE_SECONDS:g} s")
                    await self._probe(client)

    def has_waited_enough(self, since: float) -> bool:
        return time.monotonic() - since >= OUTAGE_SECONDS

    async def require_serving(self, client: httpx2.AsyncClient, since: float, trouble: str) -> None:
        """Raise, unless a line has been served since then or a model answers now."""
        if self._served_at > since:
            return
        self._models = self._models or asyncio.create_task(asyncio.to_thread(self._read_models))
        for model, route in product(await asyncio.shield(self._models), _SMALLEST_REQUESTS):
            body = _SMALLEST_REQUESTS[route] | ({"model": model} if model else {})
            with suppress(httpx2.HTTPError):
                await self.post(client, route, json.dumps(body).encode())
            if self._served_at > since:
                return
        self._stop(trouble)

    def tell(self, kind: object, notice: str) -> None:
        """Say why the run waits, but not for every connection and every try."""
        if (now := time.monotonic()) - self._told_at.get(kind, -math.inf) >= REPEAT_SECONDS:
            self._told_at[kind] = now
            self.console.out(notice, highlight=False)

    async def _probe(self, client: httpx2.AsyncClient) -> None:
        """One question, whose answer is awaited for as long as an outage may last."""
        notice = f"{self._shown_url} does not answer; waiting up to {OUTAGE_SECONDS:g} s."
        timer = asyncio.get_running_loop().call_later(PROBE_SECONDS, self.tell, "silent", notice)
        try:
            self._note(await client.get("/v1/models", timeout=OUTAGE_SECONDS))
        except httpx2.TimeoutException:
            pass
        except httpx2.HTTPError:
            await asyncio.sleep(PROBE_SECONDS)
        finally:
            timer.cancel()

    def _note(self, response: httpx2.Response) -> None:
        self._heard_at = time.monotonic()
        if response.status_code in (401, 403):
            raise OctavoError(f"{self._shown_url} wants a valid key; give one with --api-key.")

    def _stop(self, trouble: str) -> NoReturn:
        raise OctavoError(
            f"{self._shown_url} has stopped serving ({trouble}); "
            "run the same command again to resume."
        )


def base_url(url: str) -> httpx2.URL:
    """People give the server's address with or without the /v1 that SDKs want."""
    try:
        base = httpx2.URL(url.rstrip("/").removesuffix("/v1"))
        if base.scheme in ("http", "https") and base.host:
            return base
    except httpx2.InvalidURL:
        pass
    raise OctavoError("--url must look like http://HOST:PORT.")


async def _keep_alive(event: str, details: dict[str, Any]) -> None:
    """Behind a load balancer one connection's peer can vanish while the probes reach another."""
    if event != "connection.connect_tcp.complete":
        return
    connection = details["return_value"].get_extra_info("socket")
    with suppress(OSError):  # it has closed already
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
