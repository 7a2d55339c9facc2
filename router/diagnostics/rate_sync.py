"""Makes a key's rates hold for a whole router, whichever of its processes a client reaches."""

import asyncio
import contextlib

import httpx2
from pydantic import TypeAdapter

from octavo_core.runtime.probes import ProbeReply
from router.admission.rates import BucketReport
from router.dispatch import Dispatcher

SYNC_SECONDS = 0.5
READS_A_SECOND = 8  # by each process, so with many the interval is longer
TIMEOUT_SECONDS = 3.0

_REPORTS = TypeAdapter(list[BucketReport])


def rates_reply(dispatcher: Dispatcher) -> ProbeReply:
    """For a process's private port."""
    body = _REPORTS.dump_json(dispatcher.admission.rates.report())
    return ProbeReply(200, body, "application/json")


class RateSync:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._rates = dispatcher.admission.rates
        self._urls = dispatcher.process.urls_of_others("/rates")

    async def run(self) -> None:
        if not self._urls:
            return
        # These are plain HTTP on loopback, so no authorities need be read.
        client = httpx2.AsyncClient(timeout=TIMEOUT_SECONDS, trust_env=False, verify=False)
        async with client, asyncio.TaskGroup() as group:
            for process, url in self._urls.items():
                group.create_task(self._follow(client, process, url))

    async def _follow(self, client: httpx2.AsyncClient, process: int, url: str) -> None:
        while True:
            if self._rates.has_rates:
                # Its reports are running totals, so the next makes up for one that is missed.
                with contextlib.suppress(httpx2.HTTPError):
                    reply = (await client.get(url)).raise_for_status()
                    self._rates.follow(process, _REPORTS.validate_json(reply.content))
            await asyncio.sleep(max(SYNC_SECONDS, len(self._urls) / READS_A_SECOND))
