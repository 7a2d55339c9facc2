"""One router process's keys, rates, shared limits and counts, as both APIs use them."""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from octavo_core.api.call import GenerateInput
from octavo_core.api.limits import MAX_CHOICES
from octavo_core.api.pooling import PoolingInput
from octavo_core.errors import Overloaded, TooLarge
from octavo_core.runtime.shared_limit import SharedLimit
from octavo_core.settings.router import RouterSettings
from router.admission.bodies import MAX_OPEN_BODY_BYTES
from router.admission.failures import FailureLog
from router.admission.key_metrics import KeyMetrics
from router.admission.keyring import Keyring
from router.admission.rates import RateLimiter
from router.admission.usage import UsageCounter
from router.keys import Key
from router.metrics import RouterMetrics

SWEEP_SECONDS = 0.5
# Few of a pooling call's inputs are out at once, so this many calls always fit the open requests.
POOLING_CALLS = 64


class Admission:
    def __init__(self, settings: RouterSettings, metrics: RouterMetrics) -> None:
        self._key_metrics = KeyMetrics(metrics.registry)
        self.rates = RateLimiter()
        self.keyring = Keyring(settings.api_key, settings.api_keys_file, self._use_keys)
        self.usage = UsageCounter(self.rates, self._key_metrics)
        self.failures = FailureLog(metrics, self._key_metrics)
        self.bodies = SharedLimit(MAX_OPEN_BODY_BYTES)
        self.open = SharedLimit(settings.max_open_requests)
        self.idle = asyncio.Event()  # set whenever the last open request ends
        self._key_metrics.watch_file(lambda: not self.keyring.error)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.keyring.run())
            while True:
                await asyncio.sleep(SWEEP_SECONDS)
                self.usage.sweep()

    def choices_of(self, given: GenerateInput | PoolingInput, prompts: int) -> int:
        """What one of a request's prompts counts as. Raises `TooLarge` if they can never fit."""
        if isinstance(given, PoolingInput):
            return max(1, min(len(given.texts), self.open.limit // POOLING_CALLS))
        n = given.params.n
        choices = n if n and 1 <= n <= MAX_CHOICES else 1  # a bad `n` is refused by name later
        if prompts * choices > self.open.limit:
            raise TooLarge(
                "n" if choices > 1 else "prompt",
                f"the request has {prompts * choices} choices in all, and the router holds at "
                f"most {self.open.limit} (--max-open-requests)",
            )
        return choices

    @contextmanager
    def holding(self, key: Key, requests: int) -> Iterator[None]:
        """Count so many requests as open, or raise `Overloaded`."""
        if not self.open.has_room(key, requests):
            raise Overloaded(
                f"The router holds its limit of {self.open.limit} requests (--max-open-requests); "
                "try again later."
            )
        self.open.add(key, requests)
        try:
            yield
        finally:
            self.open.add(key, -requests)
            if not self.open.total:
                self.idle.set()

    def _use_keys(self, keys: Collection[Key]) -> None:
        self.rates.configure(keys)
        self._key_metrics.start_at_zero(keys)
