"""The router's Prometheus metrics: what its clients were sent, and how long they waited."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field

from prometheus_client import Counter, Histogram
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from octavo_core.api.call import Delta
from octavo_core.frontend.phases import PhaseLog
from octavo_core.runtime.metrics import SECONDS, new_registry
from router.histogram import Buckets

HISTORY_SECONDS = 300
# fmt: off
VLLM_GAP_SECONDS = (
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
)
# fmt: on


@dataclass(slots=True)
class Second:
    """One second of all models' traffic, for the dashboard and the doctor."""

    time: int
    tokens: int = 0
    finished: int = 0
    first_tokens: int = 0
    first_token_seconds: float = 0.0
    gaps: int = 0
    gap_seconds: float = 0.0
    failures: dict[str, int] = field(default_factory=dict)  # by reason


class _InterTokenLatency(Collector):
    """It counts in vLLM's buckets as well as ours, so that showing both costs a message nothing."""

    def __init__(self) -> None:
        bounds = sorted({*SECONDS, *VLLM_GAP_SECONDS})
        self.by_model: defaultdict[str, Buckets] = defaultdict(lambda: Buckets(bounds))

    def collect(self) -> Iterator[Metric]:
        name, doc = "octavo:inter_token_latency_seconds", "From one token to the next."
        family = HistogramMetricFamily(name, doc, labels=["model_name"])
        for model, gaps in self.by_model.items():
            family.add_metric([model], gaps.cumulative(SECONDS), gaps.total)
        yield family


class _AdapterUsage(Collector):
    """An adapter's series go when it is unloaded, or names that come and go would pile up."""

    _COUNTERS = (
        ("requests", "Choices finished."),
        ("prompt_tokens", "Prompt tokens of finished calls."),
        ("generation_tokens", "Tokens of finished choices."),
    )

    def __init__(self, loaded: Callable[[], Container[str]]) -> None:
        self._loaded = loaded
        self._counts: dict[tuple[str, str], tuple[int, int, int]] = {}  # by model and adapter

    def count_choice(self, model: str, adapter: str, prompt_tokens: int, tokens: int) -> None:
        if (model, adapter) not in self._counts:
            self._drop_unloaded()
        choices, prompts, outputs = self._counts.get((model, adapter), (0, 0, 0))
        self._counts[model, adapter] = choices + 1, prompts + prompt_tokens, outputs + tokens

    def collect(self) -> Iterator[Metric]:
        self._drop_unloaded()
        for column, (name, doc) in enumerate(self._COUNTERS):
            labels = ["model_name", "adapter"]
            family = CounterMetricFamily(f"octavo:adapter_{name}", doc, labels=labels)
            for key, counts in self._counts.items():
                family.add_metric(key, counts[column])
            yield family

    def _drop_unloaded(self) -> None:
        loaded = self._loaded()
        self._counts = {key: counts for key, counts in self._counts.items() if key[1] in loaded}


class RouterMetrics:
    """`model_name` is always a base model's. `adapters` gives the names of those now loaded."""

    def __init__(self, adapters: Callable[[], Container[str]] = tuple) -> None:
        self.registry = new_registry()
        self.adapters = _AdapterUsage(adapters)
        self.registry.register(self.adapters)
        self.history: deque[Second] = deque(maxlen=HISTORY_SECONDS)
        self.first_token = self._histogram("time_to_first_token", "From a call to a first token.")
        self.gap = _InterTokenLatency()
        self.registry.register(self.gap)
        self.queued = self._histogram("request_queue_time", "A request's time in queues.")
        self.e2e_latency = self._histogram("e2e_request_latency", "From a call to a last token.")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens of finished calls.")
        self.tokens = self._counter("generation_tokens", "Tokens sent to clients.")
        self.migrations = self._counter("migrations", "Moves of finished requests to a replica.")
        self.finished = self._counter("request_success", "Choices finished.", "finished_reason")
        self.failed = self._counter("request_failure", "Requests refused or cut short.", "reason")
        self.images = self._counter("prompt_images", "Images in prompts.")
        self.image_calls = self._counter("image_calls", "Images sent to be expanded.", "outcome")
        self.fetched_bytes = self._counter("image_fetched_bytes", "Bytes of remote images.")

    def add_image_series(self, model: str) -> None:
        """At 0, since `rate` misses the first count of a series that begins with it."""
        self.images.labels(model)
        self.fetched_bytes.labels(model)
        for outcome in ("expanded", "broken", "unavailable"):
            self.image_calls.labels(model, outcome)

    def count_failure(self, model: str, reason: str) -> None:
        self.failed.labels(model, reason).inc()
        failures = self.this_second().failures
        failures[reason] = failures.get(reason, 0) + 1

    def this_second(self) -> Second:
        now = int(time.time())
        if not self.history or self.history[-1].time != now:
            self.history.append(Second(now))
        return self.history[-1]

    def _histogram(self, name: str, doc: str) -> Histogram:
        name = f"octavo:{name}_seconds"
        return Histogram(name, doc, ["model_name"], buckets=SECONDS, registry=self.registry)

    def _counter(self, name: str, doc: str, *labels: str) -> Counter:
        return Counter(f"octavo:{name}", doc, ["model_name", *labels], registry=self.registry)


class Meter:
    """Call `start` once the call is valid, then `see` with each delta, or `see_pooled` once."""

    def __init__(self, metrics: RouterMetrics) -> None:
        # Only the name of a model that is served becomes a label, never what a caller wrote.
        self.model = self._adapter = ""
        self._metrics = metrics
        self._started = time.monotonic()
        self._last_seen: dict[int, float] = {}
        self._choices = self._finished = 0

    @property
    def complete(self) -> bool:
        return self._finished == self._choices > 0

    def start(self, model: str, choices: int, adapter: str = "") -> None:
        self.model, self._choices, self._adapter = model, choices, adapter
        self._tokens = self._metrics.tokens.labels(model)
        if model not in self._metrics.gap.by_model:
            self._metrics.add_image_series(model)
        self._gap = self._metrics.gap.by_model[model]

    def see_pooled(self, logs: Sequence[PhaseLog], prompt_lengths: Sequence[int]) -> None:
        """Each input counts as a choice that has no tokens, and so no time to one."""
        metrics, model = self._metrics, self.model
        latency, queued = metrics.e2e_latency.labels(model), metrics.queued.labels(model)
        for log, length in zip(logs, prompt_lengths, strict=True):
            assert log.stopped_at is not None
            latency.observe(log.stopped_at - self._started)
            queued.observe(log.totals(log.stopped_at)[0])
            if self._adapter:
                metrics.adapters.count_choice(model, self._adapter, length, 0)
        self._finished = len(logs)
        metrics.this_second().finished += len(logs)
        metrics.finished.labels(model, "stop").inc(len(logs))
        metrics.prompt_tokens.labels(model).inc(sum(prompt_lengths))
        metrics.migrations.labels(model).inc(sum(log.migrations for log in logs))

    def see(self, delta: Delta) -> None:
        now, count, second = time.monotonic(), len(delta.token_ids), self._metrics.this_second()
        self._tokens.inc(count)
        second.tokens += count
        if (last := self._last_seen.get(delta.index)) is None:
            self._metrics.first_token.labels(self.model).observe(now - self._started)
            second.first_tokens += 1
            second.first_token_seconds += now - self._started
        else:
            self._gap.observe(now - last, count)  # its tokens share the gap before it
            second.gaps += count
            second.gap_seconds += now - last
        self._last_seen[delta.index] = now
        if delta.usage and delta.receipt:
            metrics, model = self._metrics, self.model
            prompt = 0 if self._finished else delta.usage.prompt_tokens  # choices share theirs
            metrics.prompt_tokens.labels(model).inc(prompt)
            if self._adapter:
                tokens = delta.usage.completion_tokens
                metrics.adapters.count_choice(model, self._adapter, prompt, tokens)
            self._finished += 1
            second.finished += 1
            metrics.finished.labels(model, delta.finish_reason).inc()
            metrics.e2e_latency.labels(model).observe(now - self._started)
            metrics.queued.labels(model).observe(delta.receipt.queue_seconds)
            metrics.migrations.labels(model).inc(delta.receipt.migrations)
