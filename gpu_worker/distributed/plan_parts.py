"""Under data-parallel attention: each attention rank's part of a plan, and the result of all.

A part is an ordinary plan, for a replica as large as one attention rank. A request has no rank
while its grammar compiles, so every part has all the tasks on matchers. It has all the loads of
adapters too, since a slot is the same on every rank.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from octavo_core.protocol.images import EncoderChanges
from octavo_core.protocol.kv_transfer import KVChanges
from octavo_core.protocol.plan import NewRequest, Plan, StateCopy, StepResult
from octavo_core.protocol.request import Ints

_OfRow = TypeVar("_OfRow", NewRequest, StateCopy)
_OfRank = TypeVar("_OfRank", KVChanges, EncoderChanges)


def part_of(plan: Plan, attention_rank: int, ranks: int) -> Plan:
    """What concerns one attention rank's rows, which it numbers from 0."""

    def own(named: Ints) -> NDArray[np.intp]:
        return np.flatnonzero(named % ranks == attention_rank)

    def renumbered(named: Sequence[_OfRow]) -> list[_OfRow]:
        mine = (each for each in named if each.row % ranks == attention_rank)
        return [replace(each, row=each.row // ranks) for each in mine]

    def addressed(changes: Sequence[_OfRank]) -> list[_OfRank]:
        mine = (each for each in changes if each.attention_rank == attention_rank)
        return [replace(each, attention_rank=0) for each in mine]

    blocks, entries = own(plan.block_rows), own(plan.rows)
    return replace(
        plan,
        released_rows=plan.released_rows[own(plan.released_rows)] // ranks,
        kv_changes=addressed(plan.kv_changes),
        encoder_changes=addressed(plan.encoder_changes),
        new_requests=renumbered(plan.new_requests),
        restores=renumbered(plan.restores),
        saves=renumbered(plan.saves),
        block_groups=plan.block_groups[blocks],
        block_rows=plan.block_rows[blocks] // ranks,
        block_columns=plan.block_columns[blocks],
        block_ids=plan.block_ids[blocks],
        rows=plan.rows[entries] // ranks,
        counts=plan.counts[entries],
        drafts=plan.drafts[entries],
    )


class ResultJoiner:
    """It follows the plans as they are launched, and gives each a place for its parts' results."""

    def __init__(self, attention_ranks: int) -> None:
        self._count = attention_ranks
        self._preparing: dict[int, int] = {}  # by matcher: the ranks that are not done with it

    def expect(self, plan: Plan) -> "PartialResult":
        if plan.number == 0:  # from another scheduler, whose matchers have the same ids
            self._preparing = {}
        count = self._count
        self._preparing.update((task.matcher, count) for task in plan.matcher_tasks)
        for matcher in plan.released_matchers:
            self._preparing.pop(matcher, None)
        return PartialResult(plan.rows % count, count, self._preparing)


class PartialResult:
    def __init__(self, owners: Ints, attention_ranks: int, preparing: dict[int, int]) -> None:
        self.parts: list[StepResult | None] = [None] * attention_ranks
        self._owners = owners  # by entry
        self._preparing = preparing

    def joined(self) -> StepResult | None:
        """The plan's result, once it has every part. Take that once, in the order of the plans."""
        parts = [part for part in self.parts if part is not None]
        if len(parts) < len(self.parts):
            return None
        if len(parts) == 1:
            return parts[0]
        ready = [each for part in parts for each in part.ready_matchers if self._is_last(each)]
        return replace(_join(parts, self._owners), ready_matchers=ready)

    def _is_last(self, matcher: int) -> bool:
        if (others := self._preparing.pop(matcher, 0) - 1) > 0:
            self._preparing[matcher] = others
        return others == 0


def _join(parts: Sequence[StepResult], owners: Ints) -> StepResult:
    entries = [np.flatnonzero(owners == index).tolist() for index in range(len(parts))]
    paired = list(zip(parts, entries, strict=True))

    def interleave(columns: list[Ints], owners: Ints) -> Ints:
        joined = np.empty(len(owners), np.int32)
        joined[owners.argsort(kind="stable")] = np.concatenate(columns)
        return joined

    counts = interleave([part.counts for part in parts], owners)
    # The ranks keep step with each other. One with no entries counts its waiting as work.
    busy = [part for part, own in paired if own] or parts
    return StepResult(
        number=parts[0].number,
        counts=counts,
        token_ids=interleave([part.token_ids for part in parts], owners.repeat(counts)),
        drafted=interleave([part.drafted for part in parts], owners),
        logprobs={own[i]: each for part, own in paired for i, each in part.logprobs.items()},
        prompt_logprobs={
            own[i]: each for part, own in paired for i, each in part.prompt_logprobs.items()
        },
        pooled={own[i]: each for part, own in paired for i, each in part.pooled.items()},
        errors={own[i]: each for part, own in paired for i, each in part.errors.items()},
        deferred=sorted(own[i] for part, own in paired for i in part.deferred),
        empty_draft_slots=sum(part.empty_draft_slots for part in parts),
        device_seconds=max(part.device_seconds for part in busy),
        draft_seconds=max(part.draft_seconds for part in busy),
        idle_seconds=min(part.idle_seconds for part in busy),
    )
