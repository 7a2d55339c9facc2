"""The step record: what each replica's recent steps ran, and what held the next request back.

It holds counts and times, never a token. A scheduler keeps it; routers read it for
`octavo doctor`, `octavo trace` and the dashboard.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo_core.protocol.kv_transfer import TierUsage
from octavo_core.protocol.replica import Load, ReplicaSpec

Column = NDArray[np.float64]


class BlockedReason(IntEnum):
    """Why the first waiting request was left out of a step."""

    NOTHING = 0
    TOKEN_BUDGET = 1
    SEQUENCE_CAP = 2
    FREE_BLOCKS = 3
    ADAPTER_SLOT = 4
    KV_LOAD = 5  # its KV is on its way from a lower tier or another replica
    IMAGE = 6  # one of its images is being decoded and resized
    ENCODER = 7  # other images have the step's encoder budget, or the encoder cache


class StepRecord(NamedTuple):
    ended: float  # when its result reached the scheduler, in seconds since 1970
    device_seconds: float
    draft_seconds: float
    starved_seconds: float  # the device was idle before it, with requests under way
    decodes: int
    prefill_tokens: int
    encoded_tokens: int  # embeddings of images
    drafted_tokens: int
    accepted_tokens: int
    sampled_tokens: int
    # Of the requests that it admitted for the first time: their tokens, those found cached, those
    # that had been cached but were evicted, and how many more blocks would have kept them.
    admitted_tokens: int
    cached_tokens: int
    evicted_tokens: int
    lacking_blocks: int
    preemptions: int
    # As its plan was made.
    running: int
    waiting: int
    held_blocks: int
    waiting_blocks: int
    held_by: BlockedReason


@dataclass(frozen=True, slots=True, kw_only=True)
class StepSummary:
    """A stretch of one replica's steps, boiled down to what the doctor asks."""

    span_seconds: float = 0  # from the first step's start to the last one's end
    device_seconds: float = 0
    draft_seconds: float = 0
    starved_seconds: float = 0
    # The time of the steps that left a request waiting, by the reason.
    budget_seconds: float = 0
    cap_seconds: float = 0
    blocks_seconds: float = 0
    adapter_seconds: float = 0
    encoder_seconds: float = 0
    # The integrals over time of the numbers of requests.
    running_seconds: float = 0
    waiting_seconds: float = 0
    peak_requests: float = 0
    peak_blocks: float = 0  # that running and waiting requests wanted between them
    preemptions: float = 0
    admitted_tokens: float = 0
    evicted_tokens: float = 0
    lacking_blocks: float = 0
    drafted_tokens: float = 0
    accepted_tokens: float = 0
    # A step costs about fixed_cost + token_cost * its tokens. Both are 0 if the steps were all
    # of a size, which says nothing of the split.
    fixed_cost: float = 0
    token_cost: float = 0
    held_step_seconds: float = 0  # the mean of the steps that left a request waiting
    decode_step_seconds: float = 0  # the median of the steps with no prompt in them
    decoding_seconds: float = 0  # summed over the requests that were decoding
    decodes: float = 0
    # The part of decoding_seconds spent in steps that a long prompt chunk made far slower.
    stalled_seconds: float = 0
    stalled_step_seconds: float = 0
    stalled_step_tokens: float = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class KVSummary:
    """Where a replica's KV came from over the same stretch, and how its tiers stand now."""

    # Of the requests that it admitted for the first time: computed, device, host, disk and peer.
    tokens: Mapping[str, int] = field(default_factory=dict)
    pulls: int = 0  # that it tried
    failed_pulls: int = 0  # the peer did not answer, or sent nothing
    peer_error: str = ""  # why the latest did not answer
    damaged_blocks: int = 0  # found on disk
    usage: TierUsage = field(default_factory=TierUsage)


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplicaRecord:
    spec: ReplicaSpec
    load: Load
    cached_blocks: int
    age_seconds: float
    unanswered_seconds: float = 0  # for how long it has owed a result
    summary: StepSummary
    steps: Mapping[str, Column]  # by the fields of StepRecord, oldest first
    kv: KVSummary = field(default_factory=KVSummary)


@dataclass(frozen=True, slots=True, kw_only=True)
class Departure:
    """A replica that has left its scheduler. Times are spans, so no two clocks need agree."""

    replica_id: str
    model: str
    lost: bool  # it did not drain
    reason: str
    lifetime: float  # seconds for which it was attached
    age: float = 0  # seconds since it left


@dataclass(frozen=True, slots=True, kw_only=True)
class Record:
    """One scheduler's."""

    replicas: tuple[ReplicaRecord, ...]
    plan_window: int | None = None  # None follows the round trip
    cpu_share: float  # of one core, lately
    redis_fault: str = ""  # what Redis said, while it fails
    draining: bool = False
    departures: tuple[Departure, ...] = ()
