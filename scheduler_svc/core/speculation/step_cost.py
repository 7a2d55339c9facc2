"""What drafts add to the time of a step, at each size of batch.

A *plain* step decodes with no drafts. A step with drafts costs a plain step, one *round* of the
drafter for each token of the deepest draft, and one *slot* in the batch for each draft. The costs
of a round and of a slot are shares of a plain step.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import median_low

from octavo_core.protocol.plan import Plan, StepResult

DECAY = 0.9


@dataclass(slots=True)
class _PlainSteps:
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    step: int = 0  # the latest


@dataclass(slots=True)
class _DraftSteps:
    rounds: deque[float] = field(default_factory=lambda: deque(maxlen=8))
    # The decayed sums of a least-squares line through (slots, extra time).
    products: float = 0.0
    squares: float = 0.0


def draft_slots(result: StepResult) -> int:
    """The slots that a step computed for drafts, whether or not a draft filled them."""
    return int(result.drafted.sum()) + result.empty_draft_slots


class StepCostModel:
    def __init__(self) -> None:
        self.pads = False  # the replica also computes the slots that got no draft
        self._plain: dict[int, _PlainSteps] = defaultdict(_PlainSteps)
        self._drafted: dict[int, _DraftSteps] = defaultdict(_DraftSteps)
        self._prompt_seconds = self._prompt_tokens = 0.0

    def plain_seconds(self, requests: int) -> float | None:
        recent = self._plain_for(requests).seconds
        return median_low(recent) if recent else None

    def plain_age(self, requests: int, step: int) -> int:
        """The steps since a plain one of about this size was measured."""
        return step - self._plain_for(requests).step

    def round_cost(self, requests: int) -> float | None:
        # The lower quartile, for in some steps a draft model also prefills a prompt.
        recent = sorted(self._drafted[requests.bit_length()].rounds)
        return recent[len(recent) // 4] if recent else None

    def slot_cost(self, requests: int, plain_seconds: float) -> float:
        # A few slots in a large batch vanish in the noise. Until many have been measured, take
        # a slot to cost what a prompt token does, and at most what a request does.
        prior = 1 / requests
        if self._prompt_tokens:
            prior = min(prior, self._prompt_seconds / self._prompt_tokens / plain_seconds)
        drafted, weight = self._drafted[requests.bit_length()], 2 * requests**2
        return max(drafted.products + weight * prior, 0) / (drafted.squares + weight)

    def learn(self, plan: Plan, result: StepResult, step: int) -> None:
        requests, seconds = len(plan.rows), result.device_seconds - result.draft_seconds
        slots = draft_slots(result)
        self.pads |= result.empty_draft_slots > 0
        if seconds <= 0 or any(each.encoded for each in plan.encoder_changes):
            return
        if (tokens := int(plan.counts.sum())) > requests:
            self._prompt_seconds = DECAY * self._prompt_seconds + seconds
            self._prompt_tokens = DECAY * self._prompt_tokens + tokens + slots
            return
        if not slots:
            plain = self._plain_for(requests)
            plain.seconds.append(seconds)
            plain.step = step
        if plan.drafts.any() and (plain_seconds := self.plain_seconds(requests)):
            drafted = self._drafted[requests.bit_length()]
            drafted.rounds.append(result.draft_seconds / plain_seconds / int(plan.drafts.max()))
            if slots:
                # No step is slower than running each slot apart; beyond that it was held up.
                extra = min(seconds / plain_seconds - 1, slots / requests)
                drafted.products = DECAY * drafted.products + slots * extra
                drafted.squares = DECAY * drafted.squares + slots**2

    def _plain_for(self, requests: int) -> _PlainSteps:
        return self._plain[round(4 * math.log2(requests))]
