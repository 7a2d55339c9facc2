"""One step, while it is being planned and then while it is in flight."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from octavo_core.protocol.plan import NewRequest, Plan
from octavo_core.protocol.step_stats import BlockedReason
from scheduler_svc.core.block_pool import IndexEntry
from scheduler_svc.core.request_state import RunningRequest

# A cached prompt spends next to none of the token budget, yet travels whole. Unchecked, a crowd of
# long ones would make a plan that takes seconds to build and is too large for gRPC to send.
MOST_ADMITTED_BYTES = 4 << 20


class SchedulerStats(NamedTuple):
    """How things stood once a step was planned."""

    running: int
    waiting: int
    held_blocks: int
    waiting_blocks: int
    held_by: BlockedReason


class PlanBuilder:
    """Collects grants from a token budget, and remembers whom each entry of the plan was for."""

    # Set by `build`.
    plan: Plan
    stats: SchedulerStats

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.scheduled: dict[RunningRequest, int] = {}  # to its entry in the plan
        self.indexed: list[IndexEntry] = []  # blocks that this step fills
        self._new_requests: list[NewRequest] = []
        self._admitted_bytes = 0
        self._block_rows: list[int] = []
        self._block_columns: list[int] = []
        self._block_ids: list[int] = []
        self._counts: list[int] = []
        self._drafts: list[int] = []
        # For the flight recorder; `StepRecord` explains them.
        self.decodes = self.prefill_tokens = self.drafts = self.preemptions = 0
        self.admitted_tokens = self.cached_tokens = self.evicted_tokens = self.lacking_blocks = 0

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
        self.add_blocks(running, running.blocks.block_ids)

    def count_lookup(self, tokens: int, cached: int, evicted: int, lacking_blocks: int) -> None:
        self.admitted_tokens += tokens
        self.cached_tokens += cached
        self.evicted_tokens += evicted
        self.lacking_blocks = max(self.lacking_blocks, lacking_blocks)

    def add_blocks(self, running: RunningRequest, blocks: Sequence[int]) -> None:
        self._block_rows += [running.row] * len(blocks)
        held = len(running.blocks.block_ids)
        self._block_columns += range(held - len(blocks), held)
        self._block_ids += blocks

    def add(self, running: RunningRequest, count: int, drafts: int = 0) -> None:
        """Spend budget on a seat. A second grant lengthens its entry."""
        if (entry := self.scheduled.get(running)) is None:
            self.scheduled[running] = len(self._counts)
            self._counts.append(count)
            self._drafts.append(drafts)
            running.in_flight += 1
        else:
            self._counts[entry] += count
        running.num_scheduled_tokens += count + drafts
        self.budget -= count + drafts

    def build(self, number: int, stats: SchedulerStats) -> Plan:
        self.stats, self.drafts = stats, sum(self._drafts)
        self.plan = Plan(
            number=number,
            new_requests=self._new_requests,
            released_rows=np.zeros(0, np.int32),
            block_groups=np.zeros(len(self._block_ids), np.int32),
            block_columns=np.array(self._block_columns, dtype=np.int32),
            block_rows=np.array(self._block_rows, dtype=np.int32),
            block_ids=np.array(self._block_ids, dtype=np.int32),
            rows=np.array([running.row for running in self.scheduled], dtype=np.int32),
            counts=np.array(self._counts, dtype=np.int32),
            drafts=np.array(self._drafts, dtype=np.int32),
        )
        return self.plan
