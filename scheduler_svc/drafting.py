"""How many tokens to draft for each decoding request."""

from collections.abc import Sequence

from octavo_core.plan import Plan, StepResult


class DraftPolicy:
    """The planner asks only when the replica can draft, and cuts the answer to what fits."""

    def __init__(self, most: int) -> None:
        self._most = most

    def choose(self, request_ids: Sequence[int]) -> list[int]:
        """The drafts wanted for each of the requests that decode in the next step."""
        return [self._most] * len(request_ids)

    def observe(self, request_ids: Sequence[int | None], plan: Plan, result: StepResult) -> None:
        """Learn from a step. An entry's id is None if its request has ended or been preempted."""

    def forget(self, request_id: int) -> None:
        """The request has ended."""
