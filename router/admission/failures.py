"""Counts and logs each request that was refused or cut short, once, and without its text."""

import asyncio
import logging
import re
from collections import Counter

from starlette.exceptions import HTTPException

from octavo_core.api.limits import MAX_LABEL_CHARS
from octavo_core.errors import InvalidRequest, ModelNotFound, OctavoError, TooLarge
from router.admission.exchange import Exchange
from router.admission.key_metrics import KeyMetrics
from router.keys import NO_KEY
from router.metrics import RouterMetrics

logger = logging.getLogger(__name__)

# For each key and reason, so that a flood hides nobody else's lines.
LINES_A_WINDOW = 10
WINDOW_SECONDS = 10.0
MAX_DETAIL_CHARS = 400

CANCELLED = "Cancelled"
_BY_STATUS = {
    404: "RouteNotFound",
    405: "RouteNotFound",
    408: "ReadTimeout",
    413: "TooLarge",
    431: "TooLarge",
    499: CANCELLED,
}
_SERVERS_FAULT = frozenset({"Overloaded", "Unavailable", "RequestFailed"})


class FailureLog:
    def __init__(self, metrics: RouterMetrics, key_metrics: KeyMetrics) -> None:
        self._metrics = metrics
        self._key_metrics = key_metrics
        self._in_window: Counter[tuple[str, str]] = Counter()

    def record(self, exchange: Exchange, error: BaseException) -> None:
        """Only the first error of an exchange counts. Any later one follows from it."""
        drop_tracebacks_soon(error)
        reason, detail = reason_of(error), safe_detail(error)
        left_at_the_end = reason == CANCELLED and exchange.answered == exchange.prompts
        if exchange.failure or left_at_the_end:
            return
        exchange.failure = reason, detail
        self._metrics.count_failure(exchange.model, reason)
        if (key := exchange.key) is not NO_KEY:
            self._key_metrics.failures.labels(key.name, reason).inc()
        who = "no valid key" if key is NO_KEY else f"key {key.name}"
        if not self._in_window:
            asyncio.get_running_loop().call_later(WINDOW_SECONDS, self.end_window)
        self._in_window[who, reason] += 1
        if self._in_window[who, reason] <= LINES_A_WINDOW:
            extra = {"request_id": exchange.request_id[:MAX_LABEL_CHARS]}
            line = f"{reason} on {exchange.route}, with {who}. {detail}"
            if _is_a_crash(error):
                logger.error("%s", line.rstrip(), extra=extra, exc_info=error)
            else:
                logger.log(_level(reason), "%s", line.rstrip(), extra=extra)

    def end_window(self) -> None:
        """Say how many lines were left out."""
        for (who, reason), count in self._in_window.items():
            if count > LINES_A_WINDOW:
                line = "%s %d more times in the last %g s, with %s."
                logger.log(
                    _level(reason), line, reason, count - LINES_A_WINDOW, WINDOW_SECONDS, who
                )
        self._in_window.clear()


def drop_tracebacks_soon(error: BaseException) -> None:
    """A traceback holds the request, in a cycle with the future or call that holds the error.

    The collector counts objects and not bytes, so it would let gigabytes of refused bodies gather.
    """
    asyncio.get_running_loop().call_soon(_drop_tracebacks, error)


def _drop_tracebacks(error: BaseException) -> None:
    grouped = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    related = (error.__cause__, error.__context__, *grouped)
    error.__traceback__ = error.__cause__ = error.__context__ = None
    for each in related:
        if each is not None:
            _drop_tracebacks(each)


def reason_of(error: BaseException) -> str:
    """The `reason` of octavo:request_failure_total."""
    if isinstance(error, OctavoError):
        return type(error).__name__
    if isinstance(error, HTTPException):
        return _BY_STATUS.get(error.status_code, InvalidRequest.__name__)
    return "RequestFailed" if isinstance(error, Exception) else CANCELLED


def _is_a_crash(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, OctavoError | HTTPException)


def _level(reason: str) -> int:
    return logging.WARNING if reason in _SERVERS_FAULT else logging.INFO


def safe_detail(error: BaseException) -> str:
    """A message about the request itself may quote it, so only the field at fault is kept."""
    if isinstance(error, InvalidRequest) and not isinstance(error, TooLarge):
        field = re.match(r"[a-z_]{1,40}(?=$|[.\[ ])", error.field)
        return f"The fault is in {field[0]}." if field else ""
    if isinstance(error, HTTPException):
        return f"Its status was {error.status_code}."
    if isinstance(error, OctavoError) and not isinstance(error, ModelNotFound):
        return " ".join(str(error)[:MAX_DETAIL_CHARS].split())
    return ""
