"""How often each request's drafts are proposed, and how often they are accepted."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

DECAY = 0.9  # of a request's counts, with each step that asks for drafts for it
AGEING = 0.99  # of a request's counts, with every step
REPLICA_DECAY = 0.98
PRIOR = (0.7, 1.0)  # the two rates before there is any record


@dataclass(slots=True)
class _Counts:
    """Sums in which older steps count for less."""

    accepted: float = 0.0
    judged: float = 0.0  # drafts up to the first rejected one; those behind it say nothing
    proposed: float = 0.0
    asked: float = 0.0
    step: int = 0

    def add(self, decay: float, accepted: int, judged: int, proposed: int, asked: int) -> None:
        self.accepted = decay * self.accepted + accepted
        self.judged = decay * self.judged + judged
        self.proposed = decay * self.proposed + proposed
        self.asked = decay * self.asked + asked

    def rates(self, weight: float, prior: tuple[float, float]) -> tuple[float, float]:
        """The chances that a draft is accepted and that one is proposed, smoothed by a prior."""
        return (
            (weight * self.accepted + 2 * prior[0]) / (weight * self.judged + 2),
            (weight * self.proposed + 4 * prior[1]) / (weight * self.asked + 4),
        )


class AcceptanceRate:
    """As a request's own counts age, its rates tend to those of the replica."""

    def __init__(self) -> None:
        self._replica = _Counts()
        self._requests: dict[int, _Counts] = {}

    def of(self, request_ids: Sequence[int], step: int) -> NDArray[np.float64]:
        """[requests, 2]: the chance that a draft is accepted, and that one is proposed."""
        usual = self._replica.rates(1, PRIOR)
        rates = np.full((len(request_ids), 2), usual)
        for index, request_id in enumerate(request_ids):
            if counts := self._requests.get(request_id):
                rates[index] = counts.rates(AGEING ** (step - counts.step), usual)
        return rates

    def learn(self, request_id: int, step: int, asked: int, proposed: int, accepted: int) -> None:
        seen = (accepted, min(accepted + 1, proposed), proposed, asked)
        self._replica.add(REPLICA_DECAY, *seen)
        counts = self._requests.setdefault(request_id, _Counts())
        counts.add(DECAY * AGEING ** (step - counts.step), *seen)
        counts.step = step

    def forget(self, request_id: int) -> None:
        self._requests.pop(request_id, None)
