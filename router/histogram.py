"""A histogram for the event loop. The library's takes a lock, and one value at a time."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate

from prometheus_client.utils import floatToGoString


class Buckets:
    __slots__ = ("_bounds", "_counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.total = 0.0
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)

    def observe(self, total: float, count: int = 1) -> None:
        """Takes `count` equal values that add up to `total`."""
        self._counts[bisect_left(self._bounds, total / count)] += count
        self.total += total

    def cumulative(self, bounds: Iterable[float]) -> list[tuple[str, int]]:
        """As Prometheus shows them, at these of its bounds."""
        *counts, every = accumulate(self._counts)
        at = dict(zip(self._bounds, counts, strict=True))
        return [*((_label(bound), at[bound]) for bound in bounds), ("+Inf", every)]


def _label(bound: float) -> str:
    return str(floatToGoString(bound))  # type: ignore[no-untyped-call]
