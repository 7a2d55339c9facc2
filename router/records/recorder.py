"""Follows each request that generates, and at its end stores, traces and counts it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from octavo_core.api.limits import MAX_LABEL_CHARS
from octavo_core.settings.router import RouterSettings
from router.admission.exchange import Exchange
from router.keys import Key
from router.metrics import RouterMetrics
from router.records.record import RECORD, RequestRecord, record_of
from router.records.store import RecordStore
from router.records.vllm_metrics import VllmMetrics
from router.routing.fleet import Fleet
from router.timing import CallTiming

if TYPE_CHECKING:
    from router.records.tracing import Tracing

MAX_RECORDS = 20_000
MAX_RECORD_BYTES = 48 << 20
MAX_MATCHES = 16  # of requests that share an id

HeaderLookup = Callable[[str], str | None]


class RequestRecorder:
    def __init__(self, fleet: Fleet, metrics: RouterMetrics, settings: RouterSettings) -> None:
        self._open: dict[Exchange, None] = {}  # oldest first
        self._store = RecordStore(MAX_RECORDS, MAX_RECORD_BYTES)
        endpoint = settings.otlp_traces_endpoint
        self._tracing = _start_tracing(endpoint) if endpoint else None
        self._vllm = None
        if settings.vllm_metric_names:
            self._vllm = VllmMetrics(fleet, metrics, self._open_calls)
            metrics.registry.register(self._vllm)

    @contextmanager
    def recording(self, exchange: Exchange, header: HeaderLookup) -> Iterator[None]:
        """Any failure must be in the exchange before the block ends."""
        self._open[exchange] = None
        try:
            yield
        finally:
            del self._open[exchange]
            self.keep(exchange, header)
            exchange.calls.clear()  # an idle connection keeps its last exchange

    @contextmanager
    def timing(self, exchange: Exchange) -> Iterator[CallTiming]:
        """One of an exchange's prompts."""
        exchange.calls.append(call := CallTiming(exchange.stages.branch()))
        try:
            yield call
        finally:
            call.end()
            if self._vllm:
                self._vllm.ended(call)

    def keep(self, exchange: Exchange, header: HeaderLookup) -> None:
        """Store and trace an exchange that has ended."""
        record = record_of(exchange, is_open=False)
        # A stranger could fill the queue of spans, and have each sampled into any trace.
        if self._tracing and record.key is not None:
            record.trace_id = self._tracing.export(exchange, record, header)
        in_a_header = quote(record.request_id)[:MAX_LABEL_CHARS]
        ids = {record.request_id, in_a_header, exchange.label or record.request_id}
        self._store.add(exchange.key.tenant, ids, RECORD.dump_json(record))

    def find(self, request_id: str, key: Key) -> list[RequestRecord]:
        """The latest with this id that the key may see, open ones too."""
        forms = {request_id, unquote(request_id)} - {""}
        opened = (
            record_of(each, is_open=True)
            for each in reversed(self._open)
            if (each.request_id in forms or each.label in forms)
            and (key.admin or each.key.tenant == key.tenant)
        )
        found = list(islice(opened, MAX_MATCHES))
        for tenant in self._store.tenants() if key.admin else [key.tenant]:
            stored = islice(self._store.find(request_id, tenant), MAX_MATCHES)
            found += map(RECORD.validate_json, stored)
        return latest(found)

    def close(self) -> None:
        if self._tracing:
            self._tracing.close()

    def _open_calls(self) -> Iterator[tuple[str, CallTiming]]:
        for exchange in self._open:
            yield from ((exchange.model, call) for call in exchange.calls if call.ended_at is None)


def latest(records: list[RequestRecord]) -> list[RequestRecord]:
    return sorted(records, key=lambda record: -record.arrived)[:MAX_MATCHES]


def _start_tracing(endpoint: str) -> "Tracing":
    from router.records.tracing import Tracing  # only a router with traces pays for loading it

    return Tracing(endpoint)
