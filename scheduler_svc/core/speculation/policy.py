"""What the planner asks of a policy for speculative decoding."""

from collections.abc import Sequence
from typing import Protocol

from octavo_core.protocol.plan import Plan, StepResult
from scheduler_svc.core.request_state import RunningRequest


class DraftPolicy(Protocol):
    """The planner asks only when the replica can draft, and cuts the answer to what fits."""

    def choose(self, decoders: Sequence[RunningRequest]) -> list[int]:
        """The drafts wanted for each of the requests that decode in the next step."""

    def observe(self, request_ids: Sequence[int | None], plan: Plan, result: StepResult) -> None:
        """Learn from a step. An entry's id is None if its request has ended or been preempted."""

    def forget(self, request_id: int) -> None:
        """The request has ended."""
