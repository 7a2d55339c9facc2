"""One thing that the doctor reports, and the wording that its checks share."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum

MAX_LISTED = 4


class Severity(StrEnum):
    """In the order in which findings are reported."""

    OUTAGE = "outage"  # calls fail, or would
    WARNING = "warning"  # a part is lost or broken, or calls are turned away
    NOTICE = "notice"  # a change that is probably meant, such as a drain
    TUNING = "tuning"  # nothing is broken, but it could be faster


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    code: str
    severity: Severity = Severity.TUNING
    title: str
    evidence: str
    advice: str
    flag: str | None = None
    value: int | str | None = None
    model: str | None = None
    replicas: tuple[str, ...] = ()
    weight: float = 1.0  # roughly the share of time or work at stake; it orders one severity


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(items: Collection[str]) -> str:
    more = len(items) - MAX_LISTED
    return "; ".join(list(items)[:MAX_LISTED]) + f"; and {more} more" * (more > 0)


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(0.0, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"
