"""Counts each request that fails on this replica, and logs its id and none of its text."""

import logging

from prometheus_client import Counter

from octavo_core.protocol.plan import Plan, StepResult

logger = logging.getLogger(__name__)


class FailureLog:
    """Show it every plan, in order."""

    def __init__(self, counter: Counter) -> None:
        self._counter = counter
        self._labels: dict[int, str] = {}  # by row, until its request has failed

    def observe(self, plan: Plan, result: StepResult) -> None:
        for request in plan.new_requests:
            self._labels[request.row] = request.label
        for entry, error in result.errors.items():
            # The plans that were in flight fail the same row again.
            if (label := self._labels.pop(int(plan.rows[entry]), None)) is not None:
                self._counter.inc()
                logger.warning(
                    "A request failed: %s", _own_words(error), extra={"request_id": label}
                )


def _own_words(error: str) -> str:
    """After the colon of a grammar's error come its library's words, which may quote the reply."""
    summary = error.partition(":")[0]
    return summary if "grammar" in summary else error
