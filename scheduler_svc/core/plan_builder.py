"""One step, while it is being planned and then while it is in flight."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from octavo_core.protocol.plan import Admission, Plan
from octavo_core.protocol.step_stats import Hold
from scheduler_svc.core.block_pool import IndexEntry
from scheduler_svc.core.request_state import Seat

# A cached prompt spends next to none of the token budget, yet travels whole. Unchecked, a crowd of
# long ones would make a plan that takes seconds to build and is too large for gRPC to send.
MOST_ADMITTED_BYTES = 4 << 20


class Census(NamedTuple):
    """How things stood once a step was planned."""

    running: int
    waiting: int
    held_blocks: int
    waiting_blocks: int
    held_by: Hold


class Step:
    """Collects grants from a token budget, and remembers whom each entry of the plan was for."""

    # Set by `seal`.
    plan: Plan
    census: Census

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.seats: dict[Seat, int] = {}  # to its entry in the plan
        self.indexed: list[IndexEntry] = []  # blocks that this step fills
        self._admissions: list[Admission] = []
        self._admitted_bytes = 0
        self._block_rows: list[int] = []
        self._block_ids: list[int] = []
        self._counts: list[int] = []
        self._drafts: list[int] = []
        # For the flight recorder; `StepRecord` explains them.
        self.decodes = self.prefill_tokens = self.drafts = self.preemptions = 0
        self.admitted_tokens = self.cached_tokens = self.evicted_tokens = self.lacking_blocks = 0

    @property
    def bulky(self) -> bool:
        """Whether further admissions should be left to the next plan."""
        return self._admitted_bytes >= MOST_ADMITTED_BYTES

    def admit(self, seat: Seat) -> None:
        request = seat.progress.request
        admission = Admission(
            row=seat.row,
            token_ids=seat.progress.tokens(),
            prompt_len=len(request.prompt),
            computed=seat.planned,
            sampling=request.sampling,
            label=request.label,
        )
        self._admissions.append(admission)
        self._admitted_bytes += admission.token_ids.nbytes + len(request.sampling.grammar)
        self.add_blocks(seat, seat.lease.blocks)

    def count_lookup(self, tokens: int, cached: int, evicted: int, lacking_blocks: int) -> None:
        self.admitted_tokens += tokens
        self.cached_tokens += cached
        self.evicted_tokens += evicted
        self.lacking_blocks = max(self.lacking_blocks, lacking_blocks)

    def add_blocks(self, seat: Seat, blocks: Sequence[int]) -> None:
        self._block_rows += [seat.row] * len(blocks)
        self._block_ids += blocks

    def grant(self, seat: Seat, count: int, drafts: int = 0) -> None:
        """Spend budget on a seat. A second grant lengthens its entry."""
        if (entry := self.seats.get(seat)) is None:
            self.seats[seat] = len(self._counts)
            self._counts.append(count)
            self._drafts.append(drafts)
            seat.in_flight += 1
        else:
            self._counts[entry] += count
        seat.planned += count + drafts
        self.budget -= count + drafts

    def seal(self, number: int, census: Census) -> Plan:
        self.census, self.drafts = census, sum(self._drafts)
        self.plan = Plan(
            number=number,
            admissions=self._admissions,
            block_rows=np.array(self._block_rows, dtype=np.int32),
            block_ids=np.array(self._block_ids, dtype=np.int32),
            rows=np.array([seat.row for seat in self.seats], dtype=np.int32),
            counts=np.array(self._counts, dtype=np.int32),
            drafts=np.array(self._drafts, dtype=np.int32),
        )
        return self.plan
