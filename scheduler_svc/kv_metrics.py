"""The scheduler's metrics of KV beyond the pool: where tokens came from, the tiers, and loads."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from octavo_core.protocol.kv_transfer import KVRates, Tier
from scheduler_svc.core.observer import LoadOutcome
from scheduler_svc.stats.kv_recorder import LOADED_FROM, SOURCES
from scheduler_svc.streams import ReplicaStream

Series = Mapping[tuple[str, ...], float]  # by the labels that follow the model and the replica


class _Family(NamedTuple):
    doc: str
    labels: tuple[str, ...] = ()


_COUNTERS = {
    "prompt_tokens_by_source": _Family(
        "Tokens of admitted requests, by where their KV came from.", ("source",)
    ),
    "kv_loads": _Family("Loads that have ended, by their slowest source.", ("source", "outcome")),
    "kv_loaded_tokens": _Family("Tokens whose KV those loads brought.", ("source",)),
    "kv_load_seconds": _Family("Time that those loads spent copying.", ("source",)),
    "kv_declined_tokens": _Family("Tokens computed since that beat loading them.", ("source",)),
    "kv_peer_failures": _Family("Times that a peer did not say what KV it holds."),
    "kv_disk_damaged_blocks": _Family("Blocks on disk that failed their checksum."),
}
_GAUGES = {
    "kv_tier_used_blocks": _Family("Blocks that a tier holds.", ("tier",)),
    "kv_tier_capacity_blocks": _Family("Blocks that a tier has room for.", ("tier",)),
    "kv_block_bytes": _Family("The size of one of those blocks."),
    "kv_disk_fault": _Family("1 while the disk tier is full, hung or failing."),
    "kv_tokens_per_second": _Family("The measured rate of each source, or 0.", ("source",)),
    "num_requests_loading": _Family("Waiting requests whose KV is on its way."),
    "replica_role": _Family("1 for the replica's --role.", ("role",)),
}


def kv_metrics(replicas: Sequence[ReplicaStream]) -> Iterator[Metric]:
    for kind, families, read in (
        (CounterMetricFamily, _COUNTERS, _counts),
        (GaugeMetricFamily, _GAUGES, _levels),
    ):
        figures = [(each.planner.spec, read(each)) for each in replicas]
        for name, (doc, labels) in families.items():
            family = kind(f"octavo:{name}", doc, labels=["model_name", "replica", *labels])
            for spec, series in figures:
                for values, value in series[name].items():
                    family.add_metric([spec.model.name, spec.id, *values], value)
            yield family


def _counts(replica: ReplicaStream) -> dict[str, Series]:
    totals = replica.recorder.kv.totals

    def by_source(what: str, sources: Mapping[str, Tier] = LOADED_FROM) -> Series:
        return {(name,): totals.get((what, tier), 0) for name, tier in sources.items()}

    return {
        "prompt_tokens_by_source": by_source("tokens", SOURCES),
        "kv_loads": {
            (name, outcome): totals.get((outcome, LOADED_FROM[name]), 0)
            for name, outcome in product(LOADED_FROM, get_args(LoadOutcome))
        },
        "kv_loaded_tokens": by_source("loaded_tokens"),
        "kv_load_seconds": by_source("load_seconds"),
        "kv_declined_tokens": by_source("declined_tokens"),
        "kv_peer_failures": {(): totals.get(("unanswered", Tier.PEER), 0)},
        "kv_disk_damaged_blocks": {(): totals.get(("damaged", Tier.DISK), 0)},
    }


def _levels(replica: ReplicaStream) -> dict[str, Series]:
    spec, usage, load = replica.planner.spec, replica.recorder.kv.usage, replica.load()
    rates, kv, ranks = load.kv_rates or KVRates(), spec.kv, spec.attention_ranks
    return {
        "kv_tier_used_blocks": {("host",): usage.host_blocks, ("disk",): usage.disk_blocks},
        "kv_tier_capacity_blocks": {
            ("host",): kv.host_blocks * ranks if kv else 0,
            ("disk",): kv.disk_blocks * ranks if kv else 0,
        },
        "kv_block_bytes": {(): kv.block_bytes} if kv else {},
        "kv_disk_fault": {(): bool(usage.disk_fault)},
        "kv_tokens_per_second": {("computed",): rates.compute}
        | {(name,): getattr(rates, name) for name in LOADED_FROM},
        "num_requests_loading": {(): load.loading},
        "replica_role": {(spec.role.value,): 1},
    }
