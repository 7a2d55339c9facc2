"""How quickly a replica gets KV each way, as measured, and so whether a load is worth its while.

A rate is a weighted mean of the samples' rates, not of their times, so one stall moves it little.
A tier counts as free until it has been measured a few times. One that has lost to computing is
still tried now and then, since nothing else would show that it has recovered.
"""

from collections import Counter
from collections.abc import Mapping
from math import exp

from octavo_core.protocol.kv_transfer import KVRates, Tier

LEAST_SAMPLES = 3  # before a tier may lose
PROBE_EVERY = 16  # of the loads that a tier loses, one is made all the same
LOAD_MEMORY = 0.7  # the weight that earlier loads keep at each new one
COMPUTE_MEMORY_TOKENS = 16384

# A load may take so many times as long as computing would, and so many seconds besides.
DEADLINE_RATIO = 2
DEADLINE_SECONDS = 1.0
ASSUMED_COMPUTE_RATE = 500.0  # for deadlines, until a prompt has been computed

Tokens = Mapping[Tier, float]  # whose KV is to come from each


class _Rate:
    def __init__(self) -> None:
        self.value = self._weight = 0.0
        self.samples = 0

    def add(self, rate: float, weight: float, memory: float) -> None:
        self._weight = self._weight * memory + weight
        self.value += (rate - self.value) * weight / self._weight
        self.samples += 1


class Rates:
    def __init__(self) -> None:
        self._compute = _Rate()
        self._tiers = {tier: _Rate() for tier in (Tier.HOST, Tier.DISK, Tier.PEER)}
        self._lost = Counter[Tier]()

    def report(self) -> KVRates:
        host, disk, peer = (each.value for each in self._tiers.values())
        return KVRates(compute=self._compute.value, host=host, disk=disk, peer=peer)

    def computed(self, tokens: int, seconds: float) -> None:
        """A step that held a prompt. A short one is mostly fixed cost, and so counts for little."""
        if seconds > 0:
            self._compute.add(tokens / seconds, tokens**2, exp(-tokens / COMPUTE_MEMORY_TOKENS))

    def loaded(self, tokens: Tokens, seconds: float) -> None:
        """The slowest tier is charged with the time that the others are not known to take."""
        if seconds <= 0 or not (own := tokens[slowest := max(tokens)]):
            return
        others = self.load_seconds({tier: tokens[tier] for tier in tokens if tier != slowest})
        seconds = max(seconds - others, seconds * own / sum(tokens.values()))
        self._tiers[slowest].add(own / seconds, own, LOAD_MEMORY)

    def load_seconds(self, tokens: Tokens) -> float:
        measured = (tier for tier in tokens if self._tiers[tier].samples >= LEAST_SAMPLES)
        return sum(tokens[tier] / self._tiers[tier].value for tier in measured)

    def saving(self, spared: int, tokens: Tokens, round_trip: float) -> float:
        """The seconds gained by a load that spares computing so many tokens. It may be negative."""
        seconds = self.load_seconds(tokens)
        if not seconds or not self._compute.samples:
            return self._compute_seconds(spared)
        return self._compute_seconds(spared) - seconds - round_trip

    def is_too_short(self, spared: int, round_trip: float) -> bool:
        """Whether so few tokens are computed before a query and a load could be answered."""
        is_measured = any(each.samples >= LEAST_SAMPLES for each in self._tiers.values())
        if not is_measured or not self._compute.samples:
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
        return tokens / (self._compute.value or ASSUMED_COMPUTE_RATE)
