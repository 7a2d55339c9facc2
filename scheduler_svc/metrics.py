"""The scheduler's Prometheus metrics, read off its replicas when they are scraped."""

import math
from collections.abc import Iterator
from itertools import product
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from scheduler_svc.balance import staying_replicas
from scheduler_svc.core.queues.limits import Limit, Reason
from scheduler_svc.kv_metrics import kv_metrics
from scheduler_svc.scheduler import Scheduler

# A replica's series go when it does, so there are never more of them than replicas.
_LABELS = ["model_name", "replica"]
_GAUGES = {
    "num_requests_running": "Requests that hold a row.",
    "num_requests_waiting": "Requests in the queue.",
    "kv_cache_usage_perc": "Share of the KV pool that requests hold, from 0 to 1.",
    "kv_cache_cached_perc": "Share of the KV pool that only caches prefixes, from 0 to 1.",
    "plan_round_trip_seconds": "Time that a plan and its result spend outside the worker.",
}
_COUNTERS = {  # with the field of StepRecord that each one sums
    "prefix_cache_queries": ("admitted_tokens", "Tokens looked up in the prefix cache."),
    "prefix_cache_hits": ("cached_tokens", "Tokens found in the prefix cache."),
    "prefix_cache_evicted": ("evicted_tokens", "Tokens missed because they had been evicted."),
    "prefill_tokens": ("prefill_tokens", "Prompt tokens computed, recomputation included."),
    "encoded_image_tokens": ("encoded_tokens", "Embeddings that the vision tower made."),
    "num_preemptions": ("preemptions", "Requests that lost their blocks to another."),
    "spec_decode_num_draft_tokens": ("drafted_tokens", "Tokens drafted."),
    "spec_decode_num_accepted_tokens": ("accepted_tokens", "Drafted tokens accepted."),
    "step_device_seconds": ("device_seconds", "Time that the device spent on steps."),
    "step_plan_wait_seconds": ("starved_seconds", "Time that it waited for a plan amid requests."),
}
_PARTS: dict[str, tuple[type[GaugeMetricFamily | CounterMetricFamily], str]] = {
    "lora_slot_usage_perc": (GaugeMetricFamily, "Share of the slots that requests pin, 0 to 1."),
    "lora_requests_waiting": (GaugeMetricFamily, "Requests that wait for an adapter's slot."),
    "lora_slot_loads": (CounterMetricFamily, "Adapters copied into a slot."),
    "encoded_images": (CounterMetricFamily, "Images that a prompt needed to have encoded."),
    "encoder_cache_hits": (CounterMetricFamily, "Images that a prompt found in the encoder cache."),
}


class SchedulerMetrics(Collector):
    """Collect on the scheduler's event loop."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def collect(self) -> Iterator[Metric]:
        gauges = [
            GaugeMetricFamily(f"octavo:{n}", doc, labels=_LABELS) for n, doc in _GAUGES.items()
        ]
        counters = {
            field: CounterMetricFamily(f"octavo:{name}", doc, labels=_LABELS)
            for name, (field, doc) in _COUNTERS.items()
        }
        steps = CounterMetricFamily("octavo:steps", "Steps completed.", labels=_LABELS)
        for replica in self._scheduler.replicas.values():
            labels = [replica.planner.spec.model.name, replica.id]
            planner, blocks = replica.planner, max(1, replica.planner.spec.num_blocks)
            levels = (
                planner.num_running,
                len(planner.queue),
                planner.kv_cache.used_blocks / blocks,
                planner.kv_cache.cached_blocks / blocks,
                planner.pacing.round_trip,
            )
            for gauge, level in zip(gauges, levels, strict=True):
                gauge.add_metric(labels, level)
            totals = replica.recorder.totals()
            for field, counter in counters.items():
                counter.add_metric(labels, totals[field])
            steps.add_metric(labels, replica.recorder.count)
        yield from (*gauges, *counters.values(), steps, self._refusals(), self._losses())
        yield self._departures()
        yield from self._parts()
        yield from kv_metrics(list(self._scheduler.replicas.values()))
        yield GaugeMetricFamily(
            "octavo:scheduler_replicas",
            "Replicas of any model that are attached and not draining.",
            staying_replicas(self._scheduler),
        )
        held = self._scheduler.image_memory.held_bytes
        yield GaugeMetricFamily("octavo:image_memory_bytes", "Image files that are held.", held)

    def _refusals(self) -> Metric:
        refusals = CounterMetricFamily(
            "octavo:queue_refusals",
            "Requests that a full queue turned away: on arrival (queue_full), or later (shed).",
            labels=[*_LABELS, "reason", "limit"],
        )
        for replica in self._scheduler.replicas.values():
            planner = replica.planner
            for kind in product(get_args(Reason), get_args(Limit)):
                labels = [planner.spec.model.name, replica.id, *kind]
                refusals.add_metric(labels, planner.queue.limits.refused[kind[0], kind[1]])
        return refusals

    def _parts(self) -> list[Metric]:
        """Of the adapter slots and the encoder cache."""
        families = [
            kind(f"octavo:{name}", doc, labels=_LABELS) for name, (kind, doc) in _PARTS.items()
        ]
        for replica in self._scheduler.replicas.values():
            planner = replica.planner
            slots = planner.spec.max_loras
            used = (slots - planner.adapters.free_slots) / max(slots, 1)
            values = [used, planner.queue.num_parked, planner.adapters.loads]
            values += planner.encoder.images_encoded, planner.encoder.cache_hits
            for family, value in zip(families, values, strict=True):
                family.add_metric([planner.spec.model.name, replica.id], value)
        return list(families)

    def _losses(self) -> Metric:
        doc = "Replicas that went without draining."
        family = CounterMetricFamily("octavo:replicas_lost", doc, labels=["model_name"])
        for model, count in self._scheduler.departures.lost.items():
            family.add_metric([model], count)
        return family

    def _departures(self) -> Metric:
        family = GaugeMetricFamily(
            "octavo:last_departure_age_seconds",
            "Time since a replica was last lost, and since one last drained. +Inf if none has.",
            labels=["model_name", "how"],
        )
        log = self._scheduler.departures
        ages = {(each.model, each.lost): each.age for each in log.read()}  # the latest stays
        for model, lost in product(log.lost, (True, False)):
            how = "lost" if lost else "drained"
            family.add_metric([model, how], ages.get((model, lost), math.inf))
        return family
