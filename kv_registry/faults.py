"""The ways in which Redis fails the index, and the metric that shows them."""

from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from redis import exceptions


class Reason(StrEnum):
    UNREACHABLE = "unreachable"
    READ_ONLY = "read_only"
    DENIED = "denied"  # a wrong password, or an ACL that lacks a command or the keys
    FULL = "full"
    ERROR = "error"  # any other refusal


class Fault(NamedTuple):
    reason: Reason
    message: str

    @classmethod
    def of(cls, error: Exception) -> "Fault":
        return cls(_reason(error), str(error) or type(error).__name__)


def _reason(error: Exception) -> Reason:
    if isinstance(error, exceptions.ReadOnlyError):
        return Reason.READ_ONLY
    if isinstance(error, exceptions.OutOfMemoryError):
        return Reason.FULL
    if isinstance(error, exceptions.AuthenticationError | exceptions.NoPermissionError):
        return Reason.DENIED
    if isinstance(error, exceptions.ResponseError):
        # Inside a script an ACL's refusal has no code of its own. Redis 7.2 changed its words.
        denials = "The user executing the script", "ACL failure in script"
        return Reason.DENIED if any(words in str(error) for words in denials) else Reason.ERROR
    return Reason.UNREACHABLE


class FaultMetrics(Collector):
    def __init__(self, fault: Callable[[], Fault | None]) -> None:
        self._fault = fault

    def collect(self) -> Iterator[Metric]:
        fault = self._fault()
        gauge = GaugeMetricFamily(
            "octavo:redis_fault", "1 while Redis fails the index in this way.", labels=["reason"]
        )
        for reason in Reason:
            gauge.add_metric([reason], fault is not None and fault.reason is reason)
        yield gauge
