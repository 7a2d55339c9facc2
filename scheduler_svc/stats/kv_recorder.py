"""Counts where one replica's prompt tokens came from, and how its loads of KV went.

Each count is kept as a total, for the metrics, and by the second, for the doctor.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import get_args

from octavo_core.protocol.kv_transfer import KVReport, Tier, TierUsage
from octavo_core.protocol.step_stats import KVSummary
from scheduler_svc.core.observer import LoadOutcome

KEPT_SECONDS = 3600  # of those in which anything was counted
# Where a prompt's KV may come from, by the name that users see.
SOURCES = {tier.name.lower() if tier else "computed": tier for tier in Tier}
LOADED_FROM = {name: tier for name, tier in SOURCES.items() if tier > Tier.DEVICE}

Counted = tuple[str, Tier]  # what is counted, and its source


class KVRecorder:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.totals: dict[Counted, float] = {}
        self.usage = TierUsage()
        self._clock = clock
        self._seconds: deque[tuple[int, dict[Counted, float]]] = deque(maxlen=KEPT_SECONDS)
        self._peer_error = ""

    def admitted(self, tokens: int, cached_tokens: int) -> None:
        self._add("tokens", Tier.NONE, tokens - cached_tokens)
        self._add("tokens", Tier.DEVICE, cached_tokens)

    def reused(self, tokens: Mapping[Tier, int]) -> None:
        """These were among the cached tokens of the last admission."""
        for source, count in tokens.items():
            self._add("tokens", source, count)
            self._add("tokens", Tier.DEVICE, -count)

    def loaded(self, source: Tier, outcome: LoadOutcome, tokens: int, seconds: float) -> None:
        self._add(outcome, source, 1)
        self._add("loaded_tokens", source, tokens)
        self._add("load_seconds", source, seconds)

    def declined(self, source: Tier, tokens: int) -> None:
        self._add("declined_tokens", source, tokens)

    def take_report(self, report: KVReport) -> None:
        for error in filter(None, (each.error for each in report.holdings)):
            self._add("unanswered", Tier.PEER, 1)
            self._peer_error = error
        if usage := report.usage:
            self._add("damaged", Tier.DISK, usage.damaged_blocks - self.usage.damaged_blocks)
            self.usage = usage

    def summarize(self, seconds: float) -> KVSummary:
        since = self._clock() - seconds
        sums = Counter[Counted]()
        for _, counts in takewhile(lambda each: each[0] + 1 > since, reversed(self._seconds)):
            sums.update(counts)
        unanswered = sums["unanswered", Tier.PEER]
        pulls = sum(sums[outcome, Tier.PEER] for outcome in get_args(LoadOutcome))
        return KVSummary(
            tokens={name: sums["tokens", tier] for name, tier in SOURCES.items()},
            pulls=pulls + unanswered,
            failed_pulls=sums["failed", Tier.PEER] + unanswered,
            peer_error=self._peer_error if unanswered else "",
            damaged_blocks=sums["damaged", Tier.DISK],
            usage=self.usage,
        )

    def _add(self, what: str, source: Tier, amount: float) -> None:
        if not amount:
            return
        now = int(self._clock())
        if not self._seconds or self._seconds[-1][0] != now:
            self._seconds.append((now, {}))
        for counts in (self.totals, self._seconds[-1][1]):
            counts[what, source] = counts.get((what, source), 0) + amount
