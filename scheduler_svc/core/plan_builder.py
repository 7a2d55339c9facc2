"""One plan, while it is being planned and then while it is in flight."""

from collections.abc import Iterable, Sequence

import numpy as np

from octavo_core.protocol.plan import NewRequest, Plan
from octavo_core.protocol.request import Ints
from scheduler_svc.core.request_blocks import NewBlocks
from scheduler_svc.core.request_state import RunningRequest
from scheduler_svc.core.row_table import Rows

# A cached prompt spends next to none of the token budget, yet all of it travels. Unchecked, many
# long ones would make a plan that takes seconds to build and is too large for gRPC to send.
MOST_ADMITTED_BYTES = 4 << 20

_NO_INTS = np.zeros(0, np.int32)
_NO_ROWS = np.zeros(0, np.intp)


class PlanBuilder:
    """Spends a token budget. The entries that decode come first, and then the prompts."""

    plan: Plan  # set by `build`

    def __init__(self, number: int, budget: int) -> None:
        self.number = number
        self.budget = budget
        self.steps = 1
        self.decodes = 0
        self.rows = _NO_ROWS  # of the entries that decode, and after `build` of all
        self.chunks: dict[RunningRequest, int] = {}  # the tokens of each prompt
        self._drafts: Ints | None = None
        self._new_requests: list[NewRequest] = []
        self._admitted_bytes = 0
        self._blocks: list[int] = []  # for each: its group, row, column and id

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
        for group, first, ids in added:
            for column, block in enumerate(ids, first):
                self._blocks += group, running.row, column, block

    def add_decodes(self, rows: Rows, drafts: Ints | None) -> None:
        self.rows, self.decodes, self._drafts = rows, len(rows), drafts
        self.budget -= len(rows) if drafts is None else len(rows) + int(drafts.sum())

    def add_chunk(self, running: RunningRequest, tokens: int) -> None:
        """Spend budget on a prompt. A second call for it lengthens its entry."""
        self.chunks[running] = self.chunks.get(running, 0) + tokens
        self.budget -= tokens

    def build(self, released_rows: Sequence[int]) -> Plan:
        counts = np.empty(self.decodes + len(self.chunks), np.int32)
        counts.fill(1)
        if self.chunks:
            self.rows = np.concatenate([self.rows, [running.row for running in self.chunks]])
            counts[self.decodes :] = list(self.chunks.values())
        drafts = np.zeros(len(counts), np.int32)
        if self._drafts is not None:
            drafts[: self.decodes] = self._drafts
        groups = rows = columns = ids = _NO_INTS
        if self._blocks:
            groups, rows, columns, ids = np.array(self._blocks, np.int32).reshape(-1, 4).T.copy()
        self.plan = Plan(
            number=self.number,
            released_rows=np.array(released_rows, np.int32) if released_rows else _NO_INTS,
            new_requests=self._new_requests,
            block_groups=groups,
            block_rows=rows,
            block_columns=columns,
            block_ids=ids,
            rows=self.rows.astype(np.int32),
            counts=counts,
            drafts=drafts,
            steps=self.steps,
        )
        return self.plan
