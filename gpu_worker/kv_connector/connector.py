"""One rank's KV connector: it follows the plans, keeps what they evict, and runs their loads.

    a plan evicts  ->  host tier  ->  (spilled)  ->  disk tier
    a plan loads   <-  the host tier, the disk tier or a peer

The steps' thread only keeps the books and starts copies. Whatever goes wrong here is logged, and
costs a miss.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from gpu_worker.kv_connector.directory import Directory
from gpu_worker.kv_connector.entries import Entry, Key, Shape, pack
from gpu_worker.kv_connector.eviction import save_evicted
from gpu_worker.kv_connector.host_tier import Changed, HostTier
from gpu_worker.kv_connector.load import NO_TRANSPORT, Load
from gpu_worker.kv_connector.memory import BlockMemory
from gpu_worker.kv_connector.spill import Spiller
from gpu_worker.kv_connector.tier_reports import Report, TierReports
from gpu_worker.kv_connector.tiers import Disk, Padding, TieredStore
from gpu_worker.kv_connector.transport import PeerFailed, Transport
from octavo_core.protocol.kv_transfer import (
    KVChanges,
    KVHoldings,
    KVLoaded,
    KVQuery,
    KVReport,
    Tiers,
)
from octavo_core.protocol.plan import Plan

log = logging.getLogger(__name__)

UNSPILLED_SHARE = 0.5  # of the host tier; its older entries are on the disk too
# A leaving worker stays until its peers have been quiet for so long, or for the longer time if
# requests have just moved to them.
QUIET_SECONDS = 0.05
HANDOVER_SECONDS = 1.0
CLOSE_SECONDS = 5.0


class RankConnector:
    def __init__(
        self,
        shape: Shape,
        memory: BlockMemory,
        *,
        attention_rank: int = 0,
        shard: int = 0,
        host_blocks: int = 0,
        open_disk: Callable[[Changed], Disk] | None = None,
        buffer_blocks: int | None = None,
        transport: Transport | None = None,
        padding: Padding | None = None,
    ) -> None:
        """With a disk and no `host_blocks`, up to `buffer_blocks` may wait to be written."""
        self.host_blocks = host_blocks
        self._shape, self._memory, self._transport = shape, memory, transport
        self._attention_rank, self._shard = attention_rank, shard
        self._report: Report = _ignore
        self._loads: dict[int, Load] = {}
        self._reporting = threading.RLock()  # guards the last two
        self._directory = Directory(shape, memory)
        self._tier_reports = TierReports(shape, attention_rank)
        changed = self._tier_reports.note
        disk = open_disk(changed) if open_disk else None
        self.disk_blocks = 0 if disk is None else disk.capacity
        self._host = host = None
        if host_blocks:
            young = host_blocks if disk is None else int(host_blocks * UNSPILLED_SHARE)
            self._host = host = HostTier(shape, memory, host_blocks, changed, young)
        elif disk is not None:
            blocks = buffer_blocks or disk.capacity
            self._host = host = HostTier(shape, memory, blocks, changed, young=0)
        self.store = TieredStore(
            shape,
            self._directory,
            host,
            disk,
            host_is_buffer=not host_blocks,
            padding=padding or {},
        )
        self._spiller = Spiller(self.store, host, disk) if host and disk is not None else None
        if host:
            self._tier_reports.start(self.store)
        self.address = transport.serve(self.store) if transport else None

    # ---- From the steps' thread ----

    def before_launch(self, plan: Plan) -> None:
        """Once the plan's `restores` have been read, and before anything of it writes a block."""
        self._directory.note_uses(plan)
        for changes in plan.kv_changes:
            if changes.attention_rank == self._attention_rank:
                self._apply(changes)

    def after_launch(self, plan: Plan) -> None:
        """Once all of the plan's work has been queued."""
        for changes in plan.kv_changes:
            if changes.attention_rank == self._attention_rank and len(changes.cached):
                with self._or_forget_pool():
                    entries = list(self._shape.unpack(changes.cached))
                    self._directory.add(entries)
                    if self._host:
                        self._host.demote(entry.key for entry in entries)

    def _apply(self, changes: KVChanges) -> None:
        loads: list[Load] = []
        unstarted = {order.id: order for order in changes.loads}
        with self._or_forget_pool():
            self._directory.remove(changes.dropped.tolist())
            parts = self.store, self._memory, self._transport, self._shard
            loads += [Load(order, *parts) for order in changes.loads]
            if len(changes.evicted):
                self._evict(list(self._shape.unpack(changes.evicted)), loads)
            if changes.spoiled:
                self._forget(changes.spoiled)
            for load in loads:
                self._start(load)
                del unstarted[load.id]
        for load in loads:
            if load.id in unstarted:
                load.evicted.abandon()
        for order in unstarted.values():
            nothing = np.zeros(len(order.entries), np.uint8)
            error = "the worker could not start it"
            self._load_ended(KVLoaded(id=order.id, sources=nothing, seconds=0.0, error=error))
        for load_id in changes.cancelled_loads:
            if running := self._loads.get(load_id):
                running.cancel()

    def _evict(self, entries: list[Entry], loads: Sequence[Load]) -> None:
        if self._host:
            save_evicted(entries, loads, self._host, self._memory)
        self._directory.remove(entry.block_ids[0] for entry in entries)

    def _forget(self, names: Sequence[bytes]) -> None:
        keys = [Key(group, name) for name in names for group in self._shape.all_groups]
        if self._host:
            self._host.forget(keys)
        if self._spiller:
            self._spiller.forget(keys)

    def _start(self, load: Load) -> None:
        self._directory.note_loading(load.entries)
        with self._reporting:
            self._loads[load.id] = load
        load.start(self._memory.mark(), self._load_ended)

    def _load_ended(self, loaded: KVLoaded) -> None:
        with self._reporting:
            self._loads.pop(loaded.id, None)
            self._report(KVReport(loaded=[loaded]))

    @contextmanager
    def _or_forget_pool(self) -> Iterator[None]:
        """A directory that has missed a change could give a reader another prefix's KV."""
        try:
            yield
        except Exception:
            self._directory.clear()
            log.exception("The KV connector has failed, so it forgets what the pool holds.")

    # ---- From any thread ----

    def attach(self, report: Report) -> None:
        self._detach()
        with self._reporting:
            report(KVReport(inventory=[pack(self._directory.inventory())]))
            self._report = partial(report)  # a new object, even if the caller's is not
        if self._host:
            self._tier_reports.attach(self.store, report)

    def _detach(self) -> None:
        self._tier_reports.detach()
        with self._reporting:
            self._report = _ignore
            loads = list(self._loads.values())
        for load in loads:
            load.cancel()
        for load in loads:
            load.join()

    def ask(self, query: KVQuery) -> None:
        report = self._report
        if not query.peer:
            self._answer(query, report)
            return
        asking = threading.Thread(
            target=self._answer, args=[query, report], name="kv-query", daemon=True
        )
        try:
            asking.start()
        except RuntimeError as fault:  # the process may have no more threads
            self._send(self._unanswered(query, str(fault)), report)

    def _answer(self, query: KVQuery, report: Report) -> None:
        try:
            answer = KVHoldings(id=query.id, tiers=self._holdings(query))
        except PeerFailed as failure:
            answer = self._unanswered(query, str(failure))
        except Exception as fault:
            log.exception("A query about KV has failed, so its prefix will be computed.")
            answer = self._unanswered(query, f"{type(fault).__name__}: {fault}")
        self._send(answer, report)

    def _holdings(self, query: KVQuery) -> Tiers:
        if not query.peer:
            return self.store.holdings(query.names)
        if not self._transport:
            raise PeerFailed(NO_TRANSPORT)
        return self._transport.ask(query.peer[self._shard], query.names, query.waits)

    def _unanswered(self, query: KVQuery, error: str) -> KVHoldings:
        nothing = np.zeros((self._shape.groups + 1) * len(query.names), np.uint8)
        return KVHoldings(id=query.id, tiers=nothing, error=error)

    def _send(self, answer: KVHoldings, report: Report) -> None:
        with self._reporting:
            if self._report is report:  # else an earlier scheduler asked
                report(KVReport(holdings=[answer]))

    def leave(self, seconds: float, awaits_peers: bool) -> None:
        deadline = time.monotonic() + seconds
        self._save(deadline)  # peers are served meanwhile
        if self._transport and self.address:
            quiet = HANDOVER_SECONDS if awaits_peers else QUIET_SECONDS
            self._transport.wait_until_quiet(quiet, max(0.0, deadline - time.monotonic()))

    def _save(self, deadline: float) -> None:
        try:
            if self._spiller:
                self._spiller.save_all(deadline)
        except Exception:
            log.exception("KV could not be saved to the disk tier.")

    def close(self) -> None:
        """After it, nothing writes to the pool."""
        if self._transport:
            self._transport.close()
        self._detach()
        self._tier_reports.close()
        self._directory.clear()
        if self._host:
            self._host.close()
        if self._spiller:
            self._spiller.join(CLOSE_SECONDS)
        if self.store.disk is not None:
            self.store.disk.close()
        self._memory.close()


def _ignore(report: KVReport) -> None:
    """No scheduler is listening."""
