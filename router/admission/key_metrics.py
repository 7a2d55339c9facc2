"""The Prometheus metrics by API key. Only a name from the server's own keys becomes a label."""

from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge

from router.keys import Key


class KeyMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self.requests = self._counter("requests", "Requests that passed the key's request rate.")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens, cached ones too.")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens found in a cache.")
        self.generated_tokens = self._counter("generation_tokens", "Tokens generated.")
        self.failures = self._counter("failures", "Requests refused or cut short.", "reason")

    def start_at_zero(self, keys: Iterable[Key]) -> None:
        """Prometheus would miss the first increase of a series that began above zero."""
        counters = self.requests, self.prompt_tokens, self.cached_tokens, self.generated_tokens
        for key in keys:
            for counter in counters:
                counter.labels(key.name)

    def watch_file(self, is_in_force: Callable[[], bool]) -> None:
        doc = "0 while --api-keys-file cannot be used, and its last good keys stay in force."
        Gauge("octavo:api_keys_file_ok", doc, registry=self._registry).set_function(is_in_force)

    def _counter(self, name: str, doc: str, *labels: str) -> Counter:
        return Counter(f"octavo:key_{name}", doc, ["key", *labels], registry=self._registry)
