"""A plan tells a replica what to compute in one step; a result tells the scheduler what came out.

A replica runs every plan it is sent, in order. The scheduler leans on that: it hands a freed row
or block to another request at once, and lets a request read a block that an earlier plan, or
another request in the same plan, writes.

Plans hold counts, never sampled tokens, so the scheduler can plan step n+1 before it has seen
step n. The replica keeps each request's tokens and position in a *row* of its own tables.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from octavo_core.protocol.images import EncoderChanges, ImageSpan
from octavo_core.protocol.kv_transfer import KVChanges
from octavo_core.protocol.request import Floats, Ints, Logprobs, Sampling

MAX_PLAN_STEPS = 64  # a replica has room for this many results of each row


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class NewRequest:
    """Gives a row to a request. Whatever the row held, its block list too, is forgotten."""

    row: int
    token_ids: Ints  # the prompt, then any output from before a preemption or a failover
    prompt_len: int
    computed: int  # leading tokens whose KV is cached; always fewer than all
    sampling: Sampling  # without its grammar
    label: str = ""  # for logs
    # Under a grammar: a matcher that is past the output, and has no task. The row takes a copy.
    matcher: int = 0
    # Instead, the row reads that matcher's mask, which a task makes before each of its entries.
    masks_ahead: bool = False
    adapter_slot: int | None = None  # below the replica's `max_loras`; None is the base model
    images: tuple[ImageSpan, ...] = ()  # all of the prompt's, those among the cached tokens too
    second_segment: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class AdapterLoad:
    """Copies a LoRA adapter from host memory into a slot that no running request uses."""

    slot: int
    digest: str


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class MatcherTask:
    """Work on a grammar's matcher, which the replica does beside its steps.

    The matcher is compiled from `grammar`, or copied from the matcher `source`, or is there
    already. It takes the tokens and then makes its next mask. It has one task at a time.
    """

    matcher: int  # above 0
    tenant: str
    grammar: str = ""
    source: int = 0
    token_ids: Ints


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class StateCopy:
    """A row's recurrent state, and the blocks that hold a snapshot of it."""

    row: int
    block_ids: Ints  # as many as the replica's `snapshot_blocks`
    step: int = 0  # a save follows this step of its plan


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Plan:
    """One step, as a difference from the step before. Apply the fields in order."""

    number: int
    # Rows whose requests have ended or been preempted. A plan may have no entries.
    released_rows: Ints
    kv_changes: Sequence[KVChanges] = ()  # only for a replica with a `KVSpec`
    adapter_loads: Sequence[AdapterLoad] = ()  # on every rank
    encoder_changes: Sequence[EncoderChanges] = ()  # only for a replica with an `EncoderSpec`
    new_requests: Sequence[NewRequest]
    # Put block_ids[i] in the block table of cache group block_groups[i], at row block_rows[i]
    # and column block_columns[i]. A column that lies behind its group's window is never read
    # again, so it may be left unset, and its block is freed with no word to the replica.
    block_groups: Ints
    block_rows: Ints
    block_columns: Ints
    block_ids: Ints
    # The state that each new request with cached tokens starts from, if the model is recurrent.
    # This plan may write to the same blocks.
    restores: Sequence[StateCopy] = ()
    # The batch. Entry i computes the next counts[i] known tokens of row rows[i], and samples if
    # they are the last known ones. A decoding entry (count 1) may add up to drafts[i] drafted
    # tokens. Entries come in no particular order.
    rows: Ints
    counts: Ints
    drafts: Ints
    # Run the batch this many times, each step on the tokens that the step before sampled. Above 1
    # only if every entry decodes with no drafts, and has blocks for all the steps.
    steps: int = 1
    saves: Sequence[StateCopy] = ()
    # A plan with no entries waits a little for a task to end. Plan 0 forgets all matchers.
    matcher_tasks: Sequence[MatcherTask] = ()
    released_matchers: Sequence[int] = ()


def reset_plan(kv_changes: Sequence[KVChanges] = ()) -> Plan:
    """It computes nothing. Like any plan numbered 0, it ends all that earlier plans began."""
    none = np.zeros(0, np.int32)
    return Plan(
        number=0,
        kv_changes=kv_changes,
        released_rows=none,
        new_requests=(),
        block_groups=none,
        block_rows=none,
        block_columns=none,
        block_ids=none,
        rows=none,
        counts=none,
        drafts=none,
    )


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class StepResult:
    """The outcome of one plan. Arrays and keys go by the plan's entries."""

    number: int
    counts: Ints  # tokens sampled: 0 amid a prompt, else the plan's steps plus the accepted drafts
    token_ids: Ints  # all of them, entry after entry
    drafted: Ints  # drafts that were really proposed
    logprobs: Mapping[int, Logprobs] = field(default_factory=dict)
    # For the prompt tokens that this step's chunk predicts.
    prompt_logprobs: Mapping[int, Logprobs] = field(default_factory=dict)
    # Of a pooling model, whose counts are all 0: for each entry that reaches the end of its prompt.
    pooled: Mapping[int, Floats] = field(default_factory=dict)
    # Entries that broke. Their tokens are ignored, and plans in flight may still name their rows.
    errors: Mapping[int, str] = field(default_factory=dict)
    # Entries whose masks took too long. As with errors, but they can go on with masks ahead.
    deferred: Sequence[int] = ()
    ready_matchers: Sequence[int] = ()  # whose tasks have ended since the last result
    # Draft slots that were computed with no draft in them, since a GPU step has a fixed shape.
    empty_draft_slots: int = 0
    device_seconds: float = 0.0  # spent on this step
    draft_seconds: float = 0.0  # the part of that spent drafting
    idle_seconds: float = 0.0  # between the step before and this one

    @staticmethod
    def without_tokens(number: int, entries: int, **fields: Any) -> "StepResult":
        """As a pooling model gives."""
        zeros = np.zeros(entries, np.int32)
        return StepResult(number=number, counts=zeros, token_ids=zeros[:0], drafted=zeros, **fields)
