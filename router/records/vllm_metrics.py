"""vLLM's metrics, under its names and labels and in its buckets (--vllm-metric-names).

Only routers have them, and each counts its own requests. So a sum over all that is scraped is the
fleet's figure, as it is over vLLM's servers.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from octavo_core.frontend.phases import CacheHit, PhaseLog
from octavo_core.protocol.request import Request
from router.histogram import Buckets
from router.metrics import VLLM_GAP_SECONDS, RouterMetrics
from router.routing.fleet import Fleet
from router.routing.pool import Replica
from router.timing import CallTiming, Output

_LABELS = ["model_name", "engine"]
_ENGINE = "0"  # the replicas of a model pass for one engine

# fmt: off
_FIRST_TOKEN_SECONDS = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40,
    80, 160, 640, 2560,
)
_REQUEST_SECONDS = (
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
)
# fmt: on
# These are shown as far as the model's context goes.
_TOKENS = tuple(first * 10**power for power in range(9) for first in (1, 2, 5))

_HISTOGRAMS: dict[str, tuple[Sequence[float], str]] = {
    "time_to_first_token_seconds": (_FIRST_TOKEN_SECONDS, "From arrival to a first token."),
    "e2e_request_latency_seconds": (_REQUEST_SECONDS, "From arrival to a last token."),
    "request_queue_time_seconds": (_REQUEST_SECONDS, "Time in queues."),
    "request_prefill_time_seconds": (_REQUEST_SECONDS, "Time in prefill."),
    "request_decode_time_seconds": (_REQUEST_SECONDS, "Time in decode."),
    "request_inference_time_seconds": (_REQUEST_SECONDS, "Time in prefill and decode."),
    "request_time_per_output_token_seconds": (VLLM_GAP_SECONDS, "Mean time from token to token."),
    "request_prompt_tokens": (_TOKENS, "Length of a prompt."),
    "request_prefill_kv_computed_tokens": (_TOKENS, "Prompt tokens that were not cached."),
    "request_generation_tokens": (_TOKENS, "Length of an output."),
    "request_max_num_generation_tokens": (_TOKENS, "Length of a prompt's longest output."),
    "request_params_max_tokens": (_TOKENS, "The max_tokens of a request."),
    "request_params_n": ((1, 2, 5, 10, 20), "The n of a request."),
}
_COUNTERS = {
    "prompt_tokens": "Tokens of prompts that reached a first token.",
    "generation_tokens": "Tokens generated.",
    "prefix_cache_queries": "Tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Tokens found in the prefix cache, on the device.",
    "external_prefix_cache_queries": "Tokens that the device lacked.",
    "external_prefix_cache_hits": "Tokens loaded from host memory, a disk or another replica.",
    "prompt_tokens_cached": "Of prompt_tokens, those that were cached or loaded.",
    "num_preemptions": "Requests that lost their blocks to another.",
    "spec_decode_num_draft_tokens": "Tokens drafted.",
    "spec_decode_num_accepted_tokens": "Drafted tokens accepted.",
}
# The labels of prompt_tokens_by_source, whose sum is prompt_tokens.
_SOURCES = ("local_compute", "local_cache_hit", "external_kv_transfer")
_GAUGES = {
    "num_requests_running": "This router's requests that hold a row.",
    "num_requests_waiting": "This router's requests in a queue or without a replica.",
    "kv_cache_usage_perc": "Share of the model's KV pools that requests hold, from 0 to 1.",
}
# vLLM has renamed these, and boards still ask for them.
_FORMER_NAMES = {
    "kv_cache_usage_perc": "gpu_cache_usage_perc",
    "prefix_cache_queries": "gpu_prefix_cache_queries",
    "prefix_cache_hits": "gpu_prefix_cache_hits",
    "inter_token_latency_seconds": "time_per_output_token_seconds",
}


class _Tally:
    """One model's figures."""

    def __init__(self) -> None:
        self.max_model_len = 0
        self.counters = dict.fromkeys((*_COUNTERS, *_SOURCES), 0)
        self.finished = {"stop": 0, "length": 0}
        self.histograms = {name: Buckets(bounds) for name, (bounds, _) in _HISTOGRAMS.items()}

    def count_prompt(self, sources: tuple[int, int, int]) -> None:
        self.counters["prompt_tokens"] += sum(sources)
        self.counters["prompt_tokens_cached"] += sum(sources[1:])
        for source, tokens in zip(_SOURCES, sources, strict=True):
            self.counters[source] += tokens


class _Counted:
    """What of an open call is in the tally already."""

    def __init__(self) -> None:
        self.counters: dict[str, int] = {}
        self.answered: set[int] = set()  # the choices that have a first token, or their vector


class VllmMetrics(Collector):
    """An open call is counted as far as it has come at each scrape, so a token costs nothing."""

    def __init__(
        self,
        fleet: Fleet,
        metrics: RouterMetrics,
        open_calls: Callable[[], Iterable[tuple[str, CallTiming]]],
    ) -> None:
        """`open_calls` gives each with its model's name."""
        self._fleet = fleet
        self._gaps = metrics.gap.by_model
        self._open_calls = open_calls
        self._tallies: defaultdict[str, _Tally] = defaultdict(_Tally)
        self._counted: defaultdict[CallTiming, _Counted] = defaultdict(_Counted)

    def ended(self, call: CallTiming) -> None:
        self._catch_up(call)
        self._counted.pop(call, None)
        if (prepared := call.prepared) is None:
            return
        tally, outputs = self._tallies[prepared.model_spec.name], call.outputs()
        for request, log, output in zip(prepared.requests, call.logs, outputs, strict=False):
            if output.finish_reason:
                tally.finished[output.finish_reason] += 1
                for name, value in _observations(request, log, output):
                    tally.histograms[name].observe(value)
        if all(output.finish_reason and output.tokens for output in outputs):
            longest = max(output.tokens for output in outputs)
            tally.histograms["request_max_num_generation_tokens"].observe(longest)
            tally.histograms["request_params_n"].observe(len(outputs))

    def collect(self) -> Iterator[Metric]:
        running: Counter[str] = Counter()
        waiting: Counter[str] = Counter()
        adapters: defaultdict[tuple[str, bool], set[str]] = defaultdict(set)  # by model and wait
        for name, call in self._open_calls():
            self._catch_up(call)
            waiting[name] += not call.logs and call.stages.current == "model"
            for log in call.logs:
                if log.stopped_at is None:
                    waits = log.phase in ("route", "queue")
                    (waiting if waits else running)[name] += 1
                    if call.prepared and call.prepared.adapter:
                        adapters[name, waits].add(call.prepared.adapter.name)
        replicas: dict[str, list[Replica]] = {name: [] for name in self._fleet.catalog.models}
        for replica in self._fleet.replicas():
            model = replica.spec.model
            replicas.setdefault(model.name, []).append(replica)
            tally = self._tallies[model.name]
            tally.max_model_len = max(tally.max_model_len, model.max_model_len)
        yield from _gauges(running, waiting, replicas)
        yield _cache_config(replicas)
        yield _lora_requests(adapters, replicas)
        yield from self._counters()
        yield from self._histograms()

    def _catch_up(self, call: CallTiming) -> None:
        if (prepared := call.prepared) is None:
            return
        tally, counted = self._tallies[prepared.model_spec.name], self._counted[call]
        tally.max_model_len = max(tally.max_model_len, prepared.model_spec.max_model_len)
        counters = dict.fromkeys(_COUNTERS, 0)
        for index, (log, output) in enumerate(zip(call.logs, call.outputs(), strict=False)):
            prompt_tokens = len(prepared.requests[index].prompt)
            _, local, loaded = sources = _by_source(log.first_hit, prompt_tokens)
            if log.first_hit:
                counters["prefix_cache_queries"] += prompt_tokens
                counters["prefix_cache_hits"] += local
                counters["external_prefix_cache_queries"] += prompt_tokens - local
                counters["external_prefix_cache_hits"] += loaded
            first_token = log.first_token_seconds
            if (first_token is not None or output.finish_reason) and index not in counted.answered:
                if prepared.model_spec.pooling or not counted.answered:  # choices share a prompt
                    tally.count_prompt(sources)
                counted.answered.add(index)
                if first_token is not None:
                    tally.histograms["time_to_first_token_seconds"].observe(first_token)
            counters["generation_tokens"] += output.tokens
            counters["num_preemptions"] += log.preemptions
            counters["spec_decode_num_draft_tokens"] += log.drafted
            counters["spec_decode_num_accepted_tokens"] += log.accepted
        for name, count in counters.items():
            tally.counters[name] += max(0, count - counted.counters.get(name, 0))
        counted.counters = counters

    def _counters(self) -> Iterator[Metric]:
        for name, doc in _COUNTERS.items():
            for shown in _names(name):
                family = CounterMetricFamily(shown, doc, labels=_LABELS)
                for model, tally in self._tallies.items():
                    family.add_metric([model, _ENGINE], tally.counters[name])
                yield family
        name, doc = "vllm:prompt_tokens_by_source", "prompt_tokens, by where their KV came from."
        family = CounterMetricFamily(name, doc, labels=[*_LABELS, "source"])
        for model, tally in self._tallies.items():
            for source in _SOURCES:
                family.add_metric([model, _ENGINE, source], tally.counters[source])
        yield family
        labels = [*_LABELS, "finished_reason"]
        family = CounterMetricFamily("vllm:request_success", "Choices finished.", labels=labels)
        for model, tally in self._tallies.items():
            for reason, count in tally.finished.items():
                family.add_metric([model, _ENGINE, reason], count)
        yield family

    def _histograms(self) -> Iterator[Metric]:
        gaps = {"inter_token_latency_seconds": (VLLM_GAP_SECONDS, "From one token to the next.")}
        for name, (bounds, doc) in (_HISTOGRAMS | gaps).items():
            for shown in _names(name):
                family = HistogramMetricFamily(shown, doc, labels=_LABELS)
                for model, tally in self._tallies.items():
                    buckets = self._gaps[model] if name in gaps else tally.histograms[name]
                    kept = (b for b in bounds if bounds is not _TOKENS or b <= tally.max_model_len)
                    family.add_metric([model, _ENGINE], buckets.cumulative(kept), buckets.total)
                yield family


def join_processes(family: Metric) -> None:
    """Makes one series of a gauge's many, since autoscalers and gateways expect one a server."""
    if family.type != "gauge" or not family.name.startswith("vllm:"):
        return
    values = defaultdict(list)
    for sample in family.samples:
        labels = tuple(label for label in sample.labels.items() if label[0] != "process")
        values[labels].append(sample.value)
    own = family.name.startswith("vllm:num_requests_")  # the others are the fleet's
    family.samples = [
        Sample(family.name, dict(labels), sum(each) if own else max(each))
        for labels, each in values.items()
    ]


def _observations(request: Request, log: PhaseLog, output: Output) -> Iterator[tuple[str, float]]:
    """Of a finished choice. A pooled one has no figures of tokens."""
    queue, prefill, decode = log.totals(0.0)
    whole = log.prepare_seconds + queue + prefill + decode
    uncached = max(0, len(request.prompt) - (log.first_hit or CacheHit()).cached)
    yield "e2e_request_latency_seconds", whole
    yield "request_queue_time_seconds", queue
    yield "request_prefill_time_seconds", prefill
    yield "request_inference_time_seconds", prefill + decode
    yield "request_prompt_tokens", len(request.prompt)
    yield "request_prefill_kv_computed_tokens", uncached
    if log.first_token_seconds is not None:
        gap = (whole - log.first_token_seconds) / max(1, output.tokens - 1)
        yield "request_decode_time_seconds", decode
        yield "request_time_per_output_token_seconds", max(0.0, gap)
        yield "request_generation_tokens", output.tokens
        yield "request_params_max_tokens", request.sampling.max_tokens


def _by_source(hit: CacheHit | None, prompt_tokens: int) -> tuple[int, int, int]:
    """In the order of `_SOURCES`. As in vLLM, offloaded KV is external, like a peer's."""
    cached, restored, transferred = (hit or CacheHit()).within(prompt_tokens)
    return prompt_tokens - cached, cached - restored - transferred, restored + transferred


def _names(name: str) -> list[str]:
    return [f"vllm:{each}" for each in (name, _FORMER_NAMES.get(name)) if each]


def _gauges(
    running: Counter[str], waiting: Counter[str], replicas: dict[str, list[Replica]]
) -> Iterator[Metric]:
    used = {model: _kv_usage(each) for model, each in replicas.items()}
    every: list[Mapping[str, float]] = [running, waiting, used]
    for (name, doc), levels in zip(_GAUGES.items(), every, strict=True):
        for shown in _names(name):
            family = GaugeMetricFamily(shown, doc, labels=_LABELS)
            for model in replicas:
                family.add_metric([model, _ENGINE], levels[model])
            yield family


def _kv_usage(replicas: list[Replica]) -> float:
    blocks = sum(replica.spec.num_blocks for replica in replicas)
    return 1 - sum(replica.load.free_blocks for replica in replicas) / blocks if blocks else 0.0


def _cache_config(replicas: dict[str, list[Replica]]) -> Metric:
    labels = [*_LABELS, "block_size", "num_gpu_blocks"]
    family = GaugeMetricFamily("vllm:cache_config_info", "The model's KV pools.", labels=labels)
    for model, each in replicas.items():
        if each:
            blocks = sum(replica.spec.num_blocks for replica in each)
            family.add_metric([model, _ENGINE, str(each[0].spec.model.block_size), str(blocks)], 1)
    return family


def _lora_requests(
    adapters: Mapping[tuple[str, bool], set[str]], replicas: dict[str, list[Replica]]
) -> Metric:
    """Its readers take the series with the highest value, which is a time, for the latest."""
    labels = [*_LABELS, "max_lora", "running_lora_adapters", "waiting_lora_adapters"]
    doc = "The adapters of this router's requests."
    family = GaugeMetricFamily("vllm:lora_requests_info", doc, labels=labels)
    for model, each in replicas.items():
        if slots := sum(replica.spec.max_loras for replica in each):
            names = (",".join(sorted(adapters.get((model, waits), ()))) for waits in (False, True))
            family.add_metric([model, _ENGINE, str(slots), *names], time.time())
    return family
