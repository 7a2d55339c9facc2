"""Prefetches a waiting request's KV into the prefix cache."""

from collections.abc import Sequence

from octavo_core.protocol.kv_transfer import KVLoad, KVQuery, KVReport
from scheduler_svc.core.request_state import RequestState


class KVLoader:
    @property
    def has_news(self) -> bool:
        """Whether a plan must go out, even if it computes nothing."""
        return False

    def take_changes(self, attention_rank: int) -> tuple[Sequence[KVLoad], Sequence[int]]:
        """For the plan being made: the loads to start, and the ids of those to cancel."""
        return (), ()

    def take_queries(self) -> list[KVQuery]:
        return []

    def take_report(self, report: KVReport) -> None:
        pass

    def prefill_ended(self, state: RequestState) -> None:
        pass
