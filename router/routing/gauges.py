"""Each model's replicas and load, as Prometheus metrics.

The load is that of the whole fleet, so every router process reports the same. What is counted, and
the calls that wait for a replica, are this process's own.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import product

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.routing.fleet import Fleet
from router.routing.pool import Replica
from router.routing.split_rule import Outcome


class FleetMetrics(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        fleet, models = self._fleet, self._fleet.catalog.models
        yield self._replicas()
        yield self._tasks()
        expected = {name: model.expected for name, model in models.items()}
        yield self._by_model("model_expected", "1 if --expected-models names it.", expected)
        ejected = Counter(each.model for each in fleet.ejected.values())
        yield self._by_model("replicas_ejected", "Replicas taken out for failing.", ejected)
        unplaced = {name: model.unplaced for name, model in models.items()}
        doc = "Calls that wait for a replica, or lately waited in vain."
        yield self._by_model("requests_unplaced", doc, unplaced)
        yield from self._load()
        yield from self._adapters()
        doc = "Calls that a replica failed, other than by their grammar."
        yield self._by_model("replica_failures", doc, fleet.failures, CounterMetricFamily)
        doc = "Waiting requests moved to a replica that could start them sooner."
        yield self._by_model("requeued", doc, fleet.requeued, CounterMetricFamily)
        yield self._long_prompts()

    def _long_prompts(self) -> Metric:
        doc = "Long prompts of a model that has prefill replicas, by what became of them."
        family = CounterMetricFamily("octavo:long_prompts", doc, labels=["model_name", "outcome"])
        for labels in product(self._fleet.catalog.models, map(str, Outcome)):
            family.add_metric(labels, self._fleet.long_prompts[labels])
        return family

    def _replicas(self) -> Metric:
        family = GaugeMetricFamily(
            "octavo:replicas", "Replicas that take requests.", labels=["model_name", "identity"]
        )
        pools = self._fleet.pools
        for (name, identity), pool in pools.items():
            family.add_metric([name, identity[:12]], len(pool.replicas))
        for name in self._fleet.catalog.models.keys() - {name for name, _ in pools}:
            family.add_metric([name, self._fleet.catalog.models[name].identity[:12]], 0)
        return family

    def _tasks(self) -> Metric:
        doc, labels = "1 for what the model does: generate, embed or score.", ["model_name", "task"]
        family = GaugeMetricFamily("octavo:model_task", doc, labels=labels)
        for name, model in self._fleet.catalog.models.items():
            if model.task:
                family.add_metric([name, model.task.value], 1)
        return family

    def _adapters(self) -> Iterator[Metric]:
        fleet, missing = self._fleet, Counter[str]()
        doc, labels = "Replicas that take an adapter's requests.", ["model_name", "adapter"]
        family = GaugeMetricFamily("octavo:adapter_replicas", doc, labels=labels)
        for base, spec in fleet.adapters.served.values():
            holds = [replica.holds(spec.digest) for replica in fleet.replicas_of(base)]
            family.add_metric([base, spec.name], sum(holds))
            missing[base] += not all(holds)
        yield family
        yield self._by_model("adapters_missing", "Adapters that some replica lacks.", missing)

    def _load(self) -> Iterator[Metric]:
        replicas = self._fleet.replicas()

        def total(figure: Callable[[Replica], int]) -> Counter[str]:
            totals: Counter[str] = Counter()
            for replica in replicas:
                totals[replica.spec.model.name] += figure(replica)
            return totals

        waiting, running = total(lambda r: r.load.waiting), total(lambda r: r.load.running)
        yield self._by_model("model_requests_waiting", "Requests in all queues.", waiting)
        yield self._by_model("model_requests_running", "Requests that hold a row.", running)
        blocks, free = total(lambda r: r.spec.num_blocks), total(lambda r: r.load.free_blocks)
        used = {name: 1 - free[name] / blocks[name] for name in blocks if blocks[name]}
        doc = "Share of all KV pools that requests hold, from 0 to 1."
        yield self._by_model("model_kv_cache_usage_perc", doc, used)

    def _by_model(
        self,
        name: str,
        doc: str,
        values: Mapping[str, float],
        kind: type[GaugeMetricFamily | CounterMetricFamily] = GaugeMetricFamily,
    ) -> Metric:
        family = kind(f"octavo:{name}", doc, labels=["model_name"])
        for model in self._fleet.catalog.models:
            family.add_metric([model], values.get(model, 0))
        return family
