"""The router's /metrics: its own, and under `octavo serve` those of the other services too."""

import asyncio
import ssl
from collections.abc import Iterator, Sequence
from functools import cache

import httpx2
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from router.dispatch import Dispatcher

SCRAPE_SECONDS = 3.0


class RoutingMetrics(Collector):
    """Figures that the dispatcher keeps anyway."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def collect(self) -> Iterator[Metric]:
        dispatcher, routing = self._dispatcher, self._dispatcher.routing
        yield GaugeMetricFamily("octavo:open_requests", "Held here.", dispatcher.open_requests)
        replicas = GaugeMetricFamily(
            "octavo:replicas", "Replicas that take requests.", labels=["model_name", "identity"]
        )
        for pool in routing.fleet.pools.values():
            replicas.add_metric([pool.model.name, pool.model.identity[:12]], len(pool.replicas))
        routes = CounterMetricFamily("octavo:routes", "Choices of a replica.", labels=["reason"])
        for reason, count in routing.routes.items():
            routes.add_metric([reason], count)
        yield from (replicas, routes)
        if routing.lookup:
            up = routing.lookup.reachable
            yield GaugeMetricFamily("octavo:redis_reachable", "1 while Redis answers.", up)


class _Merged(Collector):
    """Several expositions as one. A `source` label keeps their series apart."""

    def __init__(self, own: bytes, others: Sequence[tuple[str, str | None]]) -> None:
        self._texts = [("router", own.decode()), *others]

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("octavo:source_up", "1 if it answered.", labels=["source"])
        families: dict[str, Metric] = {}
        for source, text in self._texts:
            up.add_metric([source], text is not None)
            for family in text_string_to_metric_families(text or ""):
                for sample in family.samples:
                    sample.labels["source"] = source
                if (first := families.setdefault(family.name, family)) is not family:
                    first.samples += family.samples
        yield from (*families.values(), up)


async def scrape(dispatcher: Dispatcher, sources: Sequence[str]) -> bytes:
    """`sources` are NAME=URL, as --metrics-from takes them."""
    own = generate_latest(dispatcher.metrics.registry)
    if not sources:
        return own
    names, urls = zip(*(source.split("=", 1) for source in sources), strict=True)
    tls = await dispatcher.offload(_tls_context)
    async with httpx2.AsyncClient(timeout=SCRAPE_SECONDS, trust_env=False, verify=tls) as client:
        texts = await asyncio.gather(*(_fetch(client, url) for url in urls))
    merged = _Merged(own, list(zip(names, texts, strict=True)))
    return await dispatcher.offload(generate_latest, merged)


@cache
def _tls_context() -> ssl.SSLContext:
    """Left to itself, each new client would stall every stream while it read the authorities."""
    return httpx2.create_ssl_context(trust_env=False)


async def _fetch(client: httpx2.AsyncClient, url: str) -> str | None:
    try:
        return (await client.get(url)).raise_for_status().text
    except httpx2.HTTPError:
        return None
