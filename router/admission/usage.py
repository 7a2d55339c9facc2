"""What each key has used, for its rates and for the metrics.

Output is read from the length of each choice's token log, when a call ends and at each `sweep`. So
a token costs nothing to count, and those of a cancelled call count too.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from octavo_core.frontend.output_processor import OutputProcessor
from router.admission.exchange import Exchange
from router.admission.key_metrics import KeyMetrics
from router.admission.rates import TOKENS, RateLimiter


@dataclass(slots=True, eq=False)
class CallUsage:
    exchange: Exchange
    prompt_lengths: Sequence[int]  # as in `Prepared`
    choices: Sequence[OutputProcessor] = ()
    output_tokens: int = 0  # counted so far


class UsageCounter:
    def __init__(self, rates: RateLimiter, metrics: KeyMetrics) -> None:
        self._rates = rates
        self._metrics = metrics
        self._swept: set[CallUsage] = set()

    def count_request(self, exchange: Exchange, *, generates: bool) -> None:
        """Raises `RateLimited`."""
        self._rates.admit_request(exchange, generates=generates)
        self._metrics.requests.labels(exchange.key.name).inc()

    @contextmanager
    def counting(self, exchange: Exchange, prompt_lengths: Sequence[int]) -> Iterator[CallUsage]:
        """One prepared call. A prompt is free if it ends before a replica has started on it."""
        usage = CallUsage(exchange, prompt_lengths)
        exchange.prompt_tokens += sum(prompt_lengths)
        if exchange.key.rates.tokens_per_minute:
            self._swept.add(usage)
        try:
            yield usage
        finally:
            self._swept.discard(usage)
            self._count_output(usage)
            if exchange.charged:
                self._count_prompts(usage)

    def charge_prompts(self, exchange: Exchange) -> None:
        """Take all of an exchange's prompts from its key's rate, once, or refuse it."""
        if not exchange.charged:
            self._rates.admit_prompts(exchange)
            exchange.charged = True

    def sweep(self) -> None:
        """Charge the open calls of keys with a token rate for their output so far."""
        for usage in self._swept:
            self._count_output(usage)

    def _count_output(self, usage: CallUsage) -> None:
        if new := sum(len(choice.output) for choice in usage.choices) - usage.output_tokens:
            usage.output_tokens += new
            name = usage.exchange.key.name
            self._rates.spend(name, TOKENS, new)
            self._metrics.generated_tokens.labels(name).inc(new)

    def _count_prompts(self, usage: CallUsage) -> None:
        name, lengths = usage.exchange.key.name, usage.prompt_lengths
        started = cached = 0
        for first, length in enumerate(lengths):
            logs = [each.log for each in usage.choices[first :: len(lengths)]]  # of this prompt
            if usage.output_tokens or any(log.has_started for log in logs):
                started += length
                # A replica says how much was cached as it starts.
                cached += next((log.hit(length).cached for log in logs if log.first_hit), 0)
        if unused := sum(lengths) - started:
            self._rates.spend(name, TOKENS, -unused)
        if started:
            self._metrics.prompt_tokens.labels(name).inc(started)
            self._metrics.cached_tokens.labels(name).inc(cached)
