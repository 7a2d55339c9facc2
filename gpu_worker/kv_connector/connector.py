"""One rank's KV connector: it follows the plans, keeps what they evict, and runs their loads.

    a plan evicts  ->  host tier  ->  (spilled)  ->  disk tier
    a plan loads   <-  the host tier, the disk tier or a peer

The steps' thread keeps the books and starts copies. It waits for no link, disk, peer or report. All
that a step waits for is one copy, within the pool's own memory, of the cached blocks that it is
about to overwrite. Whatever goes wrong here is logged, and costs a miss.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from gpu_worker.kv_connector.directory import Directory
from gpu_worker.kv_connector.entries import Entry, Key, Shape, pack
from gpu_worker.kv_connector.eviction import Evictor
from gpu_worker.kv_connector.host_tier import Changed, HostTier
from gpu_worker.kv_connector.load import Load
from gpu_worker.kv_connector.memory import BlockMemory
from gpu_worker.kv_connector.queries import Queries
from gpu_worker.kv_connector.spill import Spiller
from gpu_worker.kv_connector.tier_reports import Report, TierReports
from gpu_worker.kv_connector.tiers import Disk, Padding, TieredStore
from gpu_worker.kv_connector.transport import Transport
from octavo_core.protocol.kv_transfer import KVChanges, KVHoldings, KVLoaded, KVQuery, KVReport
from octavo_core.protocol.plan import Plan

logger = logging.getLogger(__name__)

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
        buffer_blocks: int = 0,
        transport: Transport | None = None,
        padding: Padding | None = None,
    ) -> None:
        """With a disk and no `host_blocks`, up to `buffer_blocks` may wait to be written."""
        self.host_blocks = host_blocks
        self._shape, self._memory, self._transport = shape, memory, transport
        self._attention_rank, self._shard = attention_rank, shard
        self._loads: dict[int, Load] = {}
        self._report: Report = _ignore
        self._reporting = threading.RLock()  # held while it is called, which may block
        self._directory = Directory(shape, memory)
        self._tier_reports = TierReports(shape, attention_rank)
        changed = self._tier_reports.note
        self._host = host = None  # it comes first: if it cannot be pinned, no file is open
        if blocks := host_blocks or (buffer_blocks if open_disk else 0):
            young = int(host_blocks * UNSPILLED_SHARE) if open_disk else host_blocks
            self._host = host = HostTier(shape, memory, blocks, changed, young)
        disk = open_disk(changed) if open_disk else None
        self.disk_blocks = 0 if disk is None else disk.capacity
        tiers = self._directory, host, disk
        self.store = TieredStore(shape, *tiers, host_is_buffer=not host_blocks, padding=padding)
        self._queries = Queries(self.store, transport, shard)
        self._evictor = Evictor(host, memory) if host else None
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
                    self._directory.add(changes.cached)
                    if self._host:
                        self._host.demote(each.key for each in self._shape.unpack(changes.cached))

    def _apply(self, changes: KVChanges) -> None:
        parts = self.store, self._memory, self._transport, self._shard
        loads = [Load(order, *parts) for order in changes.loads]
        with self._or_forget_pool():
            self._directory.remove(changes.dropped.tolist())
            if len(changes.evicted):
                self._evict(list(self._shape.unpack(changes.evicted)), loads)
        if changes.spoiled:
            with self._or_forget_pool():
                self._forget(changes.spoiled)
        for load in loads:
            self._directory.note_loading(load.entries)
            self._loads[load.id] = load
            load.start(self._load_ended)
        for load_id in changes.cancelled_loads:
            if running := self._loads.get(load_id):
                running.cancel()

    def _evict(self, entries: list[Entry], loads: Sequence[Load]) -> None:
        if self._evictor:
            self._evictor.save(entries, loads)
        self._directory.remove(entry.block_ids[0] for entry in entries)

    def _forget(self, names: Sequence[bytes]) -> None:
        keys = [Key(group, name) for name in names for group in self._shape.all_groups]
        if self._host:
            self._host.forget(keys)
        if self._spiller:
            self._spiller.forget(keys)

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
            logger.exception("The KV connector has failed, so it forgets what the pool holds.")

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
        self._queries.ask(query, partial(self._answered, self._report))

    def _answered(self, report: Report, answer: KVHoldings) -> None:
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
            logger.exception("KV could not be saved to the disk tier.")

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
