"""The router's /metrics: those of all its processes, and under `octavo serve` of every service."""

import asyncio
import ssl
from collections.abc import Collection, Iterator, Sequence
from functools import cache

import httpx2
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from kv_registry.faults import FaultMetrics
from router.dispatch import Dispatcher
from router.records.vllm_metrics import join_processes

SCRAPE_SECONDS = 3.0


class RoutingMetrics(Collector):
    """Figures that the dispatcher keeps anyway."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def collect(self) -> Iterator[Metric]:
        dispatcher, routing = self._dispatcher, self._dispatcher.routing
        yield GaugeMetricFamily("octavo:open_requests", "Held here.", dispatcher.open_requests)
        routes = CounterMetricFamily("octavo:routes", "Choices of a replica.", labels=["reason"])
        for reason, count in routing.routes.items():
            routes.add_metric([reason], count)
        yield routes
        if lookup := routing.lookup:
            up = lookup.reachable
            yield GaugeMetricFamily("octavo:redis_reachable", "1 while Redis answers.", up)
            yield from FaultMetrics(lambda: lookup.fault).collect()


class _Merged(Collector):
    """Several expositions as one. Labels keep their series apart.

    Were the processes' counters added up here, the restart of one would make the sum fall, and
    Prometheus would take all that is left of it for new traffic.
    """

    def __init__(self, texts: Sequence[tuple[dict[str, str], str | None]]) -> None:
        self._texts = texts

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("octavo:source_up", "1 if it answered.")
        families: dict[str, Metric] = {}
        for labels, text in self._texts:
            up.add_sample(up.name, labels, text is not None)
            for family in text_string_to_metric_families(text or ""):
                for sample in family.samples:
                    sample.labels.update(labels | sample.labels)  # KV has a `source` of its own
                if (first := families.setdefault(family.name, family)) is not family:
                    first.samples += family.samples
        for family in families.values():
            join_processes(family)
        yield from (*families.values(), up)


async def scrape(dispatcher: Dispatcher, sources: Sequence[str]) -> bytes:
    """`sources` are NAME=URL, as --metrics-from takes them."""
    process, own = dispatcher.process, generate_latest(dispatcher.metrics.registry)

    def labels_of(number: int) -> dict[str, str]:
        return {"source": "router"} | ({"process": str(number)} if process.shares_ports else {})

    others = [
        (labels_of(number), url) for number, url in process.urls_of_others("/metrics").items()
    ]
    others += [({"source": name}, url) for name, url in (each.split("=", 1) for each in sources)]
    if not others:
        return own
    labels, urls = zip(*others, strict=True)
    texts = zip(labels, await fetch_all(dispatcher, urls), strict=True)
    merged = _Merged([(labels_of(process.number), own.decode()), *texts])
    return await dispatcher.offload(generate_latest, merged)


async def fetch_all(
    dispatcher: Dispatcher, urls: Collection[str], headers: Sequence[tuple[bytes, bytes]] = ()
) -> list[str | None]:
    """The body at each address, or None if it did not come."""
    if not urls:
        return []
    tls = await dispatcher.offload(_tls_context, size=0)
    async with httpx2.AsyncClient(
        timeout=SCRAPE_SECONDS, trust_env=False, verify=tls, headers=headers
    ) as client:
        return await asyncio.gather(*(_fetch(client, url) for url in urls))


@cache
def _tls_context() -> ssl.SSLContext:
    """Left to itself, each new client would stall every stream while it read the authorities."""
    return httpx2.create_ssl_context(trust_env=False)


async def _fetch(client: httpx2.AsyncClient, url: str) -> str | None:
    try:
        return (await client.get(url)).raise_for_status().text
    except httpx2.HTTPError:
        return None
