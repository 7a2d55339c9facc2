"""One step, while it is being planned and then while it is in flight."""

from collections.abc import Iterable, Sequence

import numpy as np

from octavo_core.protocol.plan import NewRequest, Plan
from scheduler_svc.core.request_blocks import NewBlocks
from scheduler_svc.core.request_state import RunningRequest

# A cached prompt spends next to none of the token budget, yet all of it travels. Unchecked, many
# long ones would make a plan that takes seconds to build and is too large for gRPC to send.
MOST_ADMITTED_BYTES = 4 << 20


class PlanBuilder:
    """Spends a token budget, and remembers whom each entry of the plan was for."""

    plan: Plan  # set by `build`

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.scheduled: dict[RunningRequest, int] = {}  # to its entry in the plan
        self._new_requests: list[NewRequest] = []
        self._admitted_bytes = 0
        self._block_groups: list[int] = []
        self._block_rows: list[int] = []
        self._block_columns: list[int] = []
        self._block_ids: list[int] = []
        self._counts: list[int] = []
        self._drafts: list[int] = []

    @property
    def is_full(self) -> bool:
        """Whether further admissions should be left to the next plan."""
        return self._admitted_bytes >= MOST_ADMITTED_BYTES

    def admit(self, running: RunningRequest) -> None:
        request = running.state.request
        new_request = NewRequest(
            row=running.row,
            token_ids=running.state.tokens(),
            prompt_len=len(request.prompt),
            computed=running.num_scheduled_tokens,
            sampling=request.sampling,
            label=request.label,
        )
        self._new_requests.append(new_request)
        self._admitted_bytes += new_request.token_ids.nbytes + len(request.sampling.grammar)

    def add_blocks(self, running: RunningRequest, added: Iterable[NewBlocks]) -> None:
        for group, column, ids in added:
            self._block_groups += [group] * len(ids)
            self._block_rows += [running.row] * len(ids)
            self._block_columns += range(column, column + len(ids))
            self._block_ids += ids

    def add(self, running: RunningRequest, count: int, drafts: int = 0) -> None:
        """Spend budget on a request. A second call for it lengthens its entry."""
        if (entry := self.scheduled.get(running)) is None:
            self.scheduled[running] = len(self._counts)
            self._counts.append(count)
            self._drafts.append(drafts)
            running.in_flight += 1
        else:
            self._counts[entry] += count
        running.num_scheduled_tokens += count + drafts
        self.budget -= count + drafts

    def build(self, number: int, released_rows: Sequence[int]) -> Plan:
        self.plan = Plan(
            number=number,
            released_rows=np.array(released_rows, dtype=np.int32),
            new_requests=self._new_requests,
            block_groups=np.array(self._block_groups, dtype=np.int32),
            block_rows=np.array(self._block_rows, dtype=np.int32),
            block_columns=np.array(self._block_columns, dtype=np.int32),
            block_ids=np.array(self._block_ids, dtype=np.int32),
            rows=np.array([running.row for running in self.scheduled], dtype=np.int32),
            counts=np.array(self._counts, dtype=np.int32),
            drafts=np.array(self._drafts, dtype=np.int32),
        )
        return self.plan
