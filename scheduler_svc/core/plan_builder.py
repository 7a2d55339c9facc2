"""One plan, while it is being planned and then while it is in flight."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from octavo_core.protocol.images import EncoderChanges
from octavo_core.protocol.kv_transfer import KVChanges
from octavo_core.protocol.plan import AdapterLoad, MatcherTask, NewRequest, Plan, StateCopy
from octavo_core.protocol.request import Ints
from scheduler_svc.core.request_blocks import NewBlocks
from scheduler_svc.core.request_state import RequestState, RunningRequest
from scheduler_svc.core.row_table import Rows

# A cached prompt spends next to none of the token budget, yet all of it travels. Unchecked, many
# long ones would make a plan that takes seconds to build and is too large for gRPC to send.
MAX_ADMITTED_BYTES = 4 << 20

_NO_INTS = np.zeros(0, np.int32)
_NO_ROWS = np.zeros(0, np.intp)


class PlanBuilder:
    """Spends a token budget. The entries that decode come first, and then the prompts."""

    plan: Plan  # set by `build`

    def __init__(self, number: int, budget: int, attention_ranks: int) -> None:
        self.number = number
        self.budget = budget
        self.budgets = [budget // attention_ranks] * attention_ranks  # each one's part of it
        self._full_budget = self.budgets[0]
        self.steps = 1
        self.decodes = 0
        self.rows = _NO_ROWS  # of the entries that decode, and after `build` of all
        self.chunks: dict[RunningRequest, int] = {}  # the tokens of each prompt
        self.whole_prompts: list[RequestState] = []  # an encoder's entries, and its only ones
        self.kv_changes: list[KVChanges] = []
        self.adapter_loads: list[AdapterLoad] = []
        self.encoder_changes: list[EncoderChanges] = []
        self.images_read: dict[RunningRequest, set[bytes]] = {}  # by each chunk: their digests
        self.image_chunk_starts: dict[RunningRequest, int] = {}  # of those chunks
        self.encoded_tokens = self.image_bytes = 0
        self.restores: list[StateCopy] = []
        self.saves: list[StateCopy] = []
        self._drafts: list[Ints] = []
        self._new_requests: list[NewRequest] = []
        self._admitted_bytes = 0
        self._block_groups: list[int] = []
        self._block_rows: list[int] = []
        self._block_columns: list[int] = []
        self._block_ids: list[int] = []

    @property
    def is_full(self) -> bool:
        """Whether further admissions should be left to the next plan."""
        return self._admitted_bytes >= MAX_ADMITTED_BYTES

    @property
    def has_entries(self) -> bool:
        return bool(self.decodes or self.chunks or self.whole_prompts)

    @property
    def prompts(self) -> list[RequestState]:
        """The requests of the entries that do not decode."""
        return self.whole_prompts or [running.state for running in self.chunks]

    @property
    def most_tokens(self) -> int:
        """That any one attention rank computes in a step."""
        return self._full_budget - min(self.budgets)

    @property
    def drafts(self) -> Ints | None:
        """Of the entries that decode, if the replica drafts."""
        return np.concatenate(self._drafts) if self._drafts else None

    def admit(
        self, running: RunningRequest, matcher: int, masks_ahead: bool, adapter_slot: int | None
    ) -> None:
        request = running.state.request
        new_request = NewRequest(
            row=running.row,
            token_ids=running.state.tokens(),
            prompt_len=len(request.prompt),
            computed=running.num_scheduled_tokens,
            sampling=replace(request.sampling, grammar="") if matcher else request.sampling,
            label=request.label,
            matcher=matcher,
            masks_ahead=masks_ahead,
            adapter_slot=adapter_slot,
            images=request.images,
            second_segment=request.second_segment,
        )
        self._new_requests.append(new_request)
        self._admitted_bytes += new_request.token_ids.nbytes

    def add_blocks(self, running: RunningRequest, added: Iterable[NewBlocks]) -> None:
        for group, column, ids in added:
            self._block_groups += [group] * len(ids)
            self._block_rows += [running.row] * len(ids)
            self._block_columns += range(column, column + len(ids))
            self._block_ids += ids

    def add_columns(self, rows: list[int], columns: list[int], ids: list[int]) -> None:
        """`ids` has a block for each of these places in the first group, then in the next."""
        for group in range(len(ids) // len(rows)):
            self._block_groups += [group] * len(rows)
            self._block_rows += rows
            self._block_columns += columns
        self._block_ids += ids

    def add_decodes(self, attention_rank: int, rows: Rows, drafts: Ints | None) -> None:
        """Either every attention rank's have `drafts`, or none's."""
        tokens = len(rows) if drafts is None else len(rows) + int(drafts.sum())
        self._spend(attention_rank, tokens)
        self.rows = np.concatenate([self.rows, rows]) if self.decodes else rows
        self.decodes += len(rows)
        if drafts is not None:
            self._drafts.append(drafts)

    def add_chunk(self, running: RunningRequest, tokens: int) -> None:
        """Spend budget on a prompt. A second call for it lengthens its entry."""
        self.chunks[running] = self.chunks.get(running, 0) + tokens
        self._spend(running.attention_rank, tokens)

    def add_whole_prompt(self, state: RequestState) -> None:
        """An encoder keeps nothing in a row, so every plan counts them from 0 and releases none."""
        request = state.request
        self._new_requests.append(
            NewRequest(
                row=len(self.whole_prompts),
                token_ids=request.prompt,
                prompt_len=state.num_tokens,
                computed=0,
                sampling=request.sampling,
                label=request.label,
                second_segment=request.second_segment,
            )
        )
        self.whole_prompts.append(state)
        self._spend(0, state.num_tokens)

    def _spend(self, attention_rank: int, tokens: int) -> None:
        self.budget -= tokens
        self.budgets[attention_rank] -= tokens

    def build(
        self,
        released_rows: Sequence[int],
        matcher_tasks: Sequence[MatcherTask],
        released_matchers: Sequence[int],
    ) -> Plan:
        counts = np.empty(self.decodes + len(self.chunks), np.int32)
        counts.fill(1)
        if self.chunks:
            self.rows = np.concatenate([self.rows, [running.row for running in self.chunks]])
            counts[self.decodes :] = list(self.chunks.values())
        elif self.whole_prompts:
            self.rows = np.arange(len(self.whole_prompts))
            counts = _ints([state.num_tokens for state in self.whole_prompts])
        drafts = np.zeros(len(counts), np.int32)
        if self._drafts:
            np.concatenate(self._drafts, out=drafts[: self.decodes])
        self.plan = Plan(
            number=self.number,
            released_rows=_ints(released_rows),
            kv_changes=self.kv_changes,
            adapter_loads=self.adapter_loads,
            encoder_changes=self.encoder_changes,
            new_requests=self._new_requests,
            block_groups=_ints(self._block_groups),
            block_rows=_ints(self._block_rows),
            block_columns=_ints(self._block_columns),
            block_ids=_ints(self._block_ids),
            rows=self.rows.astype(np.int32),
            counts=counts,
            drafts=drafts,
            steps=self.steps,
            restores=self.restores,
            saves=self.saves,
            matcher_tasks=matcher_tasks,
            released_matchers=released_matchers,
        )
        return self.plan


def _ints(values: Sequence[int]) -> Ints:
    return np.array(values, np.int32) if values else _NO_INTS
