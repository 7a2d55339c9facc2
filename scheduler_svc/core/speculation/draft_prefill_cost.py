"""Before its first draft for a request, a draft model must prefill the tokens that it missed."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from scheduler_svc.core.request_state import RunningRequest

DECAY = 0.9
FEW_TOKENS = 32  # the time for fewer is mostly that of the drafts
AMORTIZE_TOKENS = 128  # of output, within which drafts must save the time of the prefill


class DraftPrefillCost:
    def __init__(self) -> None:
        self._prefilled: dict[int, int] = {}  # by request: its length when last asked for drafts
        self._in_flight: Counter[int] = Counter()  # by request: tokens being prefilled
        self._seconds = self._tokens = 0.0

    def seconds_a_token(self, decoders: Sequence[RunningRequest]) -> NDArray[np.float64]:
        """[requests, 1]: the time of each prefill, spread over the output that follows it."""
        shares = [
            [self._missed(running) / min(running.remaining_tokens, AMORTIZE_TOKENS)]
            for running in decoders
        ]
        return np.array(shares, np.float64) * (self._seconds / max(self._tokens, 1))

    def ask(self, running: RunningRequest) -> None:
        """The next plan asks for drafts for this request."""
        self._in_flight[running.state.request.id] += self._missed(running)
        self._prefilled[running.state.request.id] = running.num_scheduled_tokens

    def learn(self, request_ids: Sequence[int | None], seconds: float) -> None:
        if tokens := sum(self._in_flight.pop(id_, 0) for id_ in request_ids if id_ is not None):
            self._seconds = DECAY * self._seconds + seconds
            self._tokens = DECAY * self._tokens + tokens

    def forget(self, request_id: int) -> None:
        self._prefilled.pop(request_id, None)
        self._in_flight.pop(request_id, None)

    def _missed(self, running: RunningRequest) -> int:
        missed = running.num_scheduled_tokens - self._prefilled.get(running.state.request.id, 0)
        return missed if missed > FEW_TOKENS else 0
