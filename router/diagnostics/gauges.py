"""Metrics of what the doctor reports and no other part counts. Alerts read them."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.dispatch import Dispatcher


class HealthMetrics(Collector):
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def collect(self) -> Iterator[Metric]:
        fleet, draining = self._dispatcher.routing.fleet, self._dispatcher.draining
        yield GaugeMetricFamily("octavo:router_draining", "1 while it shuts down.", draining)
        doc = "Schedulers that have an address, but that this router cannot use."
        unusable = fleet.unreachable.keys() | fleet.version_mismatches.keys()
        yield GaugeMetricFamily("octavo:schedulers_unreachable", doc, len(unusable))
        doc = "Replicas that finish their requests and take no more."
        family = GaugeMetricFamily("octavo:replicas_draining", doc, labels=["model_name"])
        counts = Counter(each.spec.model.name for each in fleet.replicas() if each.load.draining)
        for model in fleet.catalog.models:
            family.add_metric([model], counts[model])
        yield family
