"""The scheduler's end of what one replica says about its KV: queries go down, reports come up.

A replica may come with a full pool, from another scheduler or from this one's last life. Its first
reports say what is there, and no plan may be made before them, since it would overwrite blocks.

While requests wait only for their KV no step runs, so no step's timeout would show a fault in the
replica. Its answers have timeouts of their own.
"""

import logging
from itertools import takewhile

import numpy as np

from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.kv_transfer import KVHoldings, KVReport
from octavo_core.protocol.plan import Plan
from scheduler_svc.core.planner import Planner
from scheduler_svc.links.outbox import Outbox

logger = logging.getLogger(__name__)

QUERY_SECONDS = 10.0  # far longer than a replica waits for a frozen peer
LOAD_OVERRUN_SECONDS = 10.0  # a load looks at its deadline only between calls to its disk


class KVLink:
    def __init__(self, planner: Planner) -> None:
        self.awaits_inventory = planner.spec.kv is not None
        self.queries: Outbox[pb.KVQuery] = Outbox()
        self._planner = planner
        self._now = 0.0  # the seconds that it has been told of
        self._asked_at: dict[int, float] = {}  # by unanswered query, the oldest first
        # By load under way: its plan and its seconds or, once that plan has run, when it is due.
        self._planned: dict[int, tuple[int, float]] = {}
        self._due_at: dict[int, float] = {}

    def take_report(self, report: KVReport) -> None:
        if report.inventory and self.awaits_inventory:
            self._adopt(report)
        for holdings in report.holdings:
            self._asked_at.pop(holdings.id, None)
        for loaded in report.loaded:
            self._planned.pop(loaded.id, None)
            self._due_at.pop(loaded.id, None)
        self._planner.take_kv_report(report)

    def send_queries(self) -> None:
        for query in self._planner.take_kv_queries():
            self._asked_at[query.id] = self._now
            self.queries.put(codec.encode_kv_query(query))

    def note_plan(self, plan: Plan) -> None:
        for changes in plan.kv_changes:
            for load in changes.loads:
                self._planned[load.id] = plan.number, load.seconds

    def note_result(self, plan_number: int) -> None:
        for load_id in [each for each, (at, _) in self._planned.items() if at == plan_number]:
            _, seconds = self._planned.pop(load_id)
            self._due_at[load_id] = self._now + seconds + LOAD_OVERRUN_SECONDS

    def tick(self, seconds: float) -> bool:
        """Let time pass. Returns whether it has given up on a query, so a request may start."""
        self._now += seconds
        asked_at, oldest = self._asked_at, self._now - QUERY_SECONDS
        if late := list(takewhile(lambda each: asked_at[each] < oldest, asked_at)):
            error = f"no answer in {QUERY_SECONDS:g} seconds"
            logger.warning("Replica %s was asked about KV: %s", self._planner.spec.id, error)
            none = np.empty(0, np.uint8)
            holdings = [KVHoldings(id=each, tiers=none, error=error) for each in late]
            self.take_report(KVReport(holdings=holdings))
        return bool(late)

    @property
    def overdue_seconds(self) -> float:
        """Of its most overdue load. None can be given up on, since it may yet write its blocks."""
        return self._now - min(self._due_at.values(), default=self._now)

    def _adopt(self, report: KVReport) -> None:
        replica_id = self._planner.spec.id
        fault = self._planner.adopt(report.inventory, report.more_inventory)
        self.awaits_inventory = report.more_inventory and not fault
        if fault:
            logger.warning("Doing without the KV inventory of replica %s: %s", replica_id, fault)
        elif not self.awaits_inventory and (blocks := self._planner.kv_cache.cached_blocks):
            logger.info("Replica %s has kept %d cached blocks", replica_id, blocks)
