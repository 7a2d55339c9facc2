"""How quickly a replica gets KV each way, as measured, and so whether a load is worth its while.

A load is judged by the quickest of the last few of about its size, so a stall costs nothing, and
short loads, which are mostly fixed cost, do not speak for long ones. Until there have been so many
it counts as free. A tier that has lost to computing is still tried now and then, since nothing else
would show that it has recovered.
"""

from collections import Counter, deque
from collections.abc import Callable, Mapping
from heapq import nlargest
from itertools import islice
from math import exp
from statistics import median_high, median_low
from typing import NamedTuple

from octavo_core.protocol.kv_transfer import FAILED_RATE, PROBE_EVERY, KVRates, Tier

MIN_SAMPLES = 3  # before a tier may lose
KEPT_SAMPLES = 32
LINK_SAMPLES = 12  # pulls, of which one is likely to have had the link to itself
SIZE_RATIO = 4  # within which two loads are alike
COMPUTE_MEMORY_TOKENS = 16384
ENCODING_STEPS = 9  # that are remembered

# A load may take so many times as long as computing would, and so many seconds besides.
DEADLINE_RATIO = 2
DEADLINE_SECONDS = 1.0
ASSUMED_COMPUTE_RATE = 500.0  # for deadlines, until a prompt has been computed

Tokens = Mapping[Tier, float]  # whose KV is to come from each


class _Sample(NamedTuple):
    size: float  # the tokens that were asked for, or 0 for a failure
    rate: float


class _Encoding(NamedTuple):
    """A step that encoded images."""

    embeddings: int
    tokens: int
    seconds: float


class _Samples:
    """Of one tier."""

    def __init__(self, counted: int, summary: Callable[[list[float]], float]) -> None:
        self.reported = 0.0  # the `summary` of its `counted` longest loads, once there are enough
        self._counted, self._summary = counted, summary
        self._latest_first: deque[_Sample] = deque(maxlen=KEPT_SAMPLES)

    def add(self, sample: _Sample) -> None:
        self._latest_first.appendleft(sample)
        if len(samples := self._latest_first) >= MIN_SAMPLES:
            longest = nlargest(self._counted, samples, key=lambda each: int(each.size).bit_length())
            self.reported = self._summary(
                [each.rate for each in longest if each.size] or [FAILED_RATE]
            )

    def seconds(self, tokens: float) -> float:
        least, most = tokens / SIZE_RATIO, tokens * SIZE_RATIO
        alike = (rate for size, rate in self._latest_first if least <= size <= most)
        rates = list(islice(alike, MIN_SAMPLES))
        return tokens / max(rates) if len(rates) == MIN_SAMPLES else 0.0


class Rates:
    def __init__(self) -> None:
        self._compute = self._compute_weight = 0.0
        self._tiers = {
            Tier.HOST: _Samples(MIN_SAMPLES, median_high),
            Tier.DISK: _Samples(MIN_SAMPLES, median_high),
            # Routers add the wait behind other pulls themselves, so they need a free link's rate.
            Tier.PEER: _Samples(LINK_SAMPLES, max),
        }
        self._lost = Counter[Tier]()
        self._encodings: deque[_Encoding] = deque(maxlen=ENCODING_STEPS)

    def report(self) -> KVRates:
        host, disk, peer = (each.reported for each in self._tiers.values())
        return KVRates(compute=self._compute, host=host, disk=disk, peer=peer)

    def computed(self, tokens: int, seconds: float, embeddings: int = 0) -> None:
        """A step that held a prompt. A short one is mostly fixed cost, and so counts for little.

        The mean is of the steps' rates, not of their times, so one stall moves it little.
        """
        if embeddings:
            self._encodings.append(_Encoding(embeddings, tokens, seconds))
        elif seconds > 0:
            weight = self._compute_weight * exp(-tokens / COMPUTE_MEMORY_TOKENS) + tokens**2
            self._compute += (tokens / seconds - self._compute) * tokens**2 / weight
            self._compute_weight = weight

    def as_tokens(self, embeddings: int) -> int:
        """How many tokens are computed in the time that it takes to encode so many."""
        if not (embeddings and self._encodings):
            return 0
        rate = self._compute or ASSUMED_COMPUTE_RATE
        ratios = ((each.seconds * rate - each.tokens) / each.embeddings for each in self._encodings)
        return max(0, round(embeddings * median_low(ratios)))

    def loaded(self, tokens: Tokens, seconds: float, asked: float, beside: float) -> None:
        """The slowest tier is charged with the time that the others are not known to take.

        It was `asked` for so many tokens, and meanwhile brought so many `beside` for other loads.
        """
        if seconds <= 0 or not (own := tokens[slowest := max(tokens)]):
            return
        others = self.load_seconds({tier: tokens[tier] for tier in tokens if tier != slowest})
        seconds = max(seconds - others, seconds * own / sum(tokens.values()))
        self._tiers[slowest].add(_Sample(max(own, asked), (own + beside) / seconds))

    def failed(self, tier: Tier) -> None:
        """It shows only in the report, and only once no recent load has worked."""
        self._tiers[tier].add(_Sample(0, FAILED_RATE))

    def load_seconds(self, tokens: Tokens) -> float:
        return sum(self._tiers[tier].seconds(count) for tier, count in tokens.items())

    def saving(self, spared: int, tokens: Tokens, round_trip: float) -> float:
        """The seconds gained by a load that spares computing so many tokens. It may be negative."""
        seconds = self.load_seconds(tokens)
        if not seconds or not self._compute:
            return self._compute_seconds(spared)
        return self._compute_seconds(spared) - seconds - round_trip

    def is_too_short(self, spared: int, round_trip: float) -> bool:
        """Whether so few tokens are computed before a query and a load could be answered."""
        is_measured = any(each.reported for each in self._tiers.values())
        if not is_measured or not self._compute:
            return False
        return self._compute_seconds(spared) < 2 * round_trip

    def is_probe_due(self, tier: Tier) -> bool:
        """Call it for each load that has lost to computing."""
        self._lost[tier] += 1
        return not self._lost[tier] % PROBE_EVERY

    def deadline(self, spared: int, expected_seconds: float) -> float:
        """`expected_seconds` are those of the load, and of the others that it must queue behind."""
        seconds = max(self._compute_seconds(spared), expected_seconds)
        return DEADLINE_SECONDS + DEADLINE_RATIO * seconds

    def _compute_seconds(self, tokens: int) -> float:
        return tokens / (self._compute or ASSUMED_COMPUTE_RATE)
