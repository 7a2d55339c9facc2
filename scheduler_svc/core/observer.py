"""What the planner tells whoever watches it. Nothing that it decides depends on the watcher."""

from octavo_core.protocol.plan import Plan
from octavo_core.protocol.step_stats import BlockedReason
from scheduler_svc.core.request_state import RequestState


class PlannerObserver:
    """This one ignores everything. Each event belongs to the next plan that is reported."""

    def admitted(self, state: RequestState, cached_tokens: int) -> None:
        """A request has left the queue, and none of its blocks has been allocated yet."""

    def preempted(self, state: RequestState) -> None:
        """A request has gone back to the queue."""

    def evicted(self, group: int, block_hash: bytes) -> None:
        """A cache group has lost a block."""

    def planned(self, plan: Plan, decodes: int, blocked_by: BlockedReason) -> None:
        """A plan that computes something is complete. Its first `decodes` entries decode."""
