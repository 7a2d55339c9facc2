"""What the planner tells whoever watches it. Nothing that it decides depends on the watcher."""

from collections.abc import Mapping
from typing import Literal

from octavo_core.protocol.kv_transfer import Tier
from octavo_core.protocol.plan import Plan
from octavo_core.protocol.step_stats import BlockedReason
from scheduler_svc.core.kv_cache.entries import CacheEntry
from scheduler_svc.core.request_state import RequestState

LoadOutcome = Literal["complete", "partial", "failed", "cancelled"]


class PlannerObserver:
    """This one ignores everything. Each event belongs to the next plan that is reported."""

    def admitted(self, state: RequestState, cached_tokens: int) -> None:
        """A request has left the queue, and none of its blocks has been allocated yet."""

    def preempted(self, state: RequestState) -> None:
        """A request has gone back to the queue."""

    def evicted(self, entries: list[CacheEntry]) -> None:
        """The prefix cache has lost these blocks."""

    def kv_loaded(self, source: Tier, outcome: LoadOutcome, tokens: int, seconds: float) -> None:
        """A load has ended, with the KV of so many tokens. `source` is the slowest that it used."""

    def kv_declined(self, source: Tier, tokens: int) -> None:
        """These tokens' KV was to be had, but computing them is quicker."""

    def kv_reused(self, tokens: Mapping[Tier, int]) -> None:
        """Of the cached tokens of the request just admitted, these were loaded for it."""

    def encoded(self, tokens: int) -> None:
        """The plan makes so many embeddings of images."""

    def planned(self, plan: Plan, decodes: int, blocked_by: BlockedReason) -> None:
        """A plan that computes something is complete. Its first `decodes` entries decode."""
