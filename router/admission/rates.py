"""Request and token rates, as token buckets that hold one minute's worth.

Every router process keeps every key's whole bucket, and takes from it what the others report as
well as what it admits itself. A bucket can go into debt, so whatever was let through between two
reports, or was generated after admission, is paid for later.
"""

import math
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from octavo_core.errors import RateLimited, TooLarge
from router.admission.exchange import Exchange
from router.keys import Key

UNITS = REQUESTS, TOKENS = "requests", "tokens"
TOGETHER_SECONDS = 5.0  # buckets that were made within this time of each other started together
RATE_HEADERS = (
    "retry-after",
    "retry-after-ms",
    *(f"x-ratelimit-{part}-{unit}" for unit in UNITS for part in ("limit", "remaining", "reset")),
)


class BucketReport(NamedTuple):
    """What one process tells the others of one of its buckets."""

    name: str
    unit: str
    created: float
    spent: int
    used: float


class _Bucket:
    def __init__(self, per_minute: int, now: float) -> None:
        self.per_minute = per_minute
        self.created = now  # the monotonic clock is the same in all processes of a machine
        self.used = 0.0
        self.spent = 0  # here, ever, less refunds
        self._refilled_at = now
        self._last_reports: dict[int, BucketReport] = {}  # by process

    def refill(self, now: float) -> None:
        self.used = max(0.0, self.used - (now - self._refilled_at) * self.per_minute / 60)
        self._refilled_at = now

    def resize(self, per_minute: int) -> None:
        """What a higher rate allowed is no debt, and a debt takes no longer to pay than before."""
        self.used = min(self.used, per_minute * max(1.0, self.used / self.per_minute))
        self.per_minute = per_minute

    def take(self, amount: int) -> None:
        self.used = max(0.0, self.used + amount)

    def follow(self, process: int, report: BucketReport) -> None:
        last, self._last_reports[process] = self._last_reports.get(process), report
        if last and last.created == report.created:
            self.take(report.spent - last.spent)
        elif report.created > self.created - TOGETHER_SECONDS:
            self.take(report.spent)
        else:  # this process has restarted, and most of that spending has long been refilled
            self.used = max(self.used, report.used)

    def seconds_until(self, amount: int) -> float:
        """Until it holds so much."""
        return max(0.0, self.used + amount - self.per_minute) * 60 / self.per_minute


class RateLimiter:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._buckets: dict[tuple[str, str], _Bucket] = {}

    def configure(self, keys: Iterable[Key]) -> None:
        """A name keeps what it has used, whatever else about it has changed."""
        buckets = {}
        for key in keys:
            for unit, rate in zip(UNITS, key.rates, strict=True):
                if rate is not None:
                    bucket = self._bucket(key.name, unit) or _Bucket(rate, self._clock())
                    bucket.resize(rate)
                    buckets[key.name, unit] = bucket
        self._buckets = buckets

    def admit_request(self, exchange: Exchange, *, generates: bool) -> None:
        """Raises `RateLimited`. A key with no tokens left is refused before it costs any work."""
        self._take(exchange, REQUESTS, 1, also_needs={TOKENS: 1} if generates else {})

    def admit_prompts(self, exchange: Exchange) -> None:
        """Raises `RateLimited`, or `TooLarge` if no wait would help."""
        name, tokens = exchange.key.name, exchange.prompt_tokens
        if (bucket := self._buckets.get((name, TOKENS))) and tokens > bucket.per_minute:
            limit = f"{bucket.per_minute} tokens a minute (tokens_per_minute in --api-keys-file)"
            raise TooLarge("prompt", f"has {tokens} tokens, and key {name} may use {limit}")
        self._take(exchange, TOKENS, tokens, also_needs={})

    def spend(self, name: str, unit: str, amount: int) -> None:
        """A negative amount is a refund."""
        if bucket := self._bucket(name, unit):
            bucket.take(amount)
            bucket.spent += amount

    @property
    def has_rates(self) -> bool:
        return bool(self._buckets)

    def report(self) -> list[BucketReport]:
        for bucket in self._buckets.values():
            bucket.refill(self._clock())
        return [BucketReport(*key, b.created, b.spent, b.used) for key, b in self._buckets.items()]

    def follow(self, process: int, reports: Iterable[BucketReport]) -> None:
        """Take what another process has spent since its last report."""
        for report in reports:
            if bucket := self._bucket(report.name, report.unit):
                bucket.follow(process, report)

    def _take(self, exchange: Exchange, unit: str, amount: int, also_needs: dict[str, int]) -> None:
        name = exchange.key.name
        buckets = {each: bucket for each in UNITS if (bucket := self._bucket(name, each))}
        if not buckets:
            return
        needs = {unit: amount} | also_needs
        waits = {each: b.seconds_until(needs[each]) for each, b in buckets.items() if each in needs}
        if not any(waits.values()):
            self.spend(name, unit, amount)
            exchange.rate_headers = _headers(buckets)
            return
        short = max(waits, key=waits.__getitem__)
        seconds, milliseconds = math.ceil(waits[short]), math.ceil(1000 * waits[short])
        retry = {"retry-after": str(seconds), "retry-after-ms": str(milliseconds)}
        exchange.rate_headers = _headers(buckets) | retry
        raise RateLimited(
            f"Key {name} is at its limit of {buckets[short].per_minute} {short} a minute "
            f"({short}_per_minute in --api-keys-file); try again in {seconds} s."
        )

    def _bucket(self, name: str, unit: str) -> _Bucket | None:
        if bucket := self._buckets.get((name, unit)):
            bucket.refill(self._clock())
        return bucket


def _headers(buckets: dict[str, _Bucket]) -> dict[str, str]:
    """OpenAI's. `reset` is the time until the bucket is full again."""
    headers = {}
    for unit, bucket in buckets.items():
        remaining = max(0, math.floor(bucket.per_minute - bucket.used))
        headers[f"x-ratelimit-limit-{unit}"] = str(bucket.per_minute)
        headers[f"x-ratelimit-remaining-{unit}"] = str(remaining)
        headers[f"x-ratelimit-reset-{unit}"] = _duration(bucket.seconds_until(bucket.per_minute))
    return headers


def _duration(seconds: float) -> str:
    """Such as 120ms, 8s or 6m0s."""
    if 0 < seconds < 1:
        return f"{math.ceil(1000 * seconds)}ms"
    minutes, rest = divmod(math.ceil(seconds), 60)
    return f"{minutes}m{rest}s" if minutes else f"{rest}s"
