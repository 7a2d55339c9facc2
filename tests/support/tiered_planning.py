"""A `Rig` whose replica has tiers and can pull from a peer. Nothing happens until a test says so.

The replica's side is a model of the connector, with no thread. It copies the fake engine's real
blocks, so a wrong entry fails the step that reads it. A load's blocks are filled with rubbish as
its plan starts, and again wherever an entry does not arrive.
"""

from collections import Counter, deque
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from gpu_worker.kv_connector.entries import Shape
from octavo_core.protocol.hashing import HASH_BYTES
from octavo_core.protocol.indexed_depths import is_indexed_depth
from octavo_core.protocol.kv_transfer import (
    STATE,
    Handover,
    KVHoldings,
    KVLoad,
    KVLoaded,
    KVReport,
    KVSource,
    KVSpec,
    Tier,
    TierChanges,
    TierUsage,
)
from octavo_core.protocol.request import End
from scheduler_svc.core.observer import PlannerObserver
from tests.support.planning import Rig


@dataclass(eq=False)
class PendingLoad:
    attention_rank: int
    load: KVLoad
    cancelled: bool = False


class TieredRig(Rig):
    """`peer` is another of the same model. Evicted entries go to `evicts_to`, if it has tiers.

    Until `report_tiers`, the planner knows nothing of them, and so every request asks.
    """

    def __init__(self, settings=None, engine=None, *, tiers=True, peer=None, **limits):
        kv = KVSpec(layout="fake", block_bytes=1, host_blocks=512 * tiers, disk_blocks=512 * tiers)
        super().__init__(settings, engine, kv=kv, **limits)
        self.peer, self.evicts_to = peer, Tier.HOST
        engines = getattr(self.engine, "engines", [self.engine])
        for rank, each in enumerate(engines):
            apply = partial(self._apply_changes, rank)
            each.kv_connector = SimpleNamespace(before_launch=apply, after_launch=lambda _: None)
        self.pools = [each.pool for each in engines]
        self.directories = [{} for _ in self.pools]  # by key: the blocks
        self.tiers = [{} for _ in self.pools]  # by key: the tier and the bytes
        self.depths = {}  # by key, of what has been evicted
        self.queries, self.loads = deque(), []  # not yet answered
        self.all_queries, self.all_loads = [], []
        self.arrived = Counter()  # entries, by tier
        self.token_seconds = {}  # that it reports: by tier, and for a step under `Tier.DEVICE`
        self._shape = Shape("", len(self.spec.kv_groups), 0, self.spec.snapshot_blocks)
        self._launch, self.engine.launch = self.engine.launch, self._launch_with_changes

    def request(self, *args, handover=None, **kwargs):
        request = super().request(*args, **kwargs)
        if handover:
            addresses = tuple(map(str, range(len(self.peer.pools))))
            source = KVSource(replica_id="peer", addresses=addresses, handover=Handover(handover))
            request = self.requests[request.id] = replace(request, kv_source=source)
        return request

    def answer(self, query=None, error=""):
        """The oldest query, if none is given."""
        self.queries.remove(query := query or self.queries[0])
        holder, rank = (
            (self.peer, int(query.peer[0])) if query.peer else (self, query.attention_rank)
        )
        rows = [*range(len(self.spec.kv_groups)), STATE]
        tiers = [holder.tier_of(rank, (row, name)) for row in rows for name in query.names]
        tiers = np.array([] if error else tiers, np.uint8)
        self._report(KVReport(holdings=[KVHoldings(id=query.id, tiers=tiers, error=error)]))

    def end_load(self, pending=None, arrives=lambda entry: True, error="", overhead=0.0):
        """The oldest load, if none is given. `arrives` is asked of each entry, by its place."""
        self.loads.remove(pending := pending or self.loads[0])
        load, rank = pending.load, pending.attention_rank
        sources, seconds = [], overhead
        for index, (key, _, blocks) in enumerate(self._shape.unpack(load.entries)):
            tier, data = self.tiers[rank].get(key, (Tier.NONE, None))
            if not tier and load.peer and (data := self.peer.read(int(load.peer[0]), key)):
                tier = Tier.PEER
            if tier and arrives(index):
                self.pools[rank].write(blocks, data)
                tokens = len(blocks) * self.spec.model.block_size / len(self.spec.kv_groups)
                seconds += tokens * self.token_seconds.get(tier, 0.0)
            else:
                tier = Tier.NONE
                self._spoil(rank, blocks)
            sources.append(tier)
        self.arrived.update(sources)
        sources = np.array(sources, np.uint8)
        loaded = KVLoaded(id=load.id, sources=sources, seconds=seconds, error=error)
        self._report(KVReport(loaded=[loaded]))

    def report_tiers(self):
        """All that they hold, as a replica that attaches does."""
        group, changes = STATE if self.spec.snapshot_blocks else 0, []
        for rank, held in enumerate(self.tiers):
            keys = [key for key in held if key[0] == group and is_indexed_depth(self.depths[key])]
            changes.append(
                TierChanges(
                    attention_rank=rank,
                    hashes=[name[:HASH_BYTES] for _, name in keys],
                    depths=np.array([self.depths[key] for key in keys], np.int32),
                    tiers=np.array([held[key][0] for key in keys], np.uint8),
                )
            )
        usage = TierUsage(host_blocks=sum(map(len, self.tiers)))
        self._report(KVReport(changes=changes, usage=usage))

    def prefill_ended(self, request_id):
        self.planner.prefill_ended(request_id)
        self._collect()

    def answer_all(self):
        """The queries that are out now."""
        for _ in range(len(self.queries)):
            self.answer()

    def run(self):
        """With a full window, until nothing more can happen without an answer."""
        for _ in range(3_000):
            while self.plan() is not None:
                self.check_integrity()
            if self.fetches:
                self.fetch()
            elif self.image_tasks:
                self.prepare()
            elif self.results:
                self.complete()
            else:
                return
        raise AssertionError("requests never end")

    def finish(self):
        for _ in range(2_000):
            self.answer_all()
            while self.loads:
                self.end_load()
            self.run()
            if self.planner.idle:
                assert self.planner.load().free_blocks == self.spec.num_blocks
                return
            assert self.queries or self.loads, "requests wait, but for nothing"
        raise AssertionError("requests never end")

    def evict_all(self):
        """Push all that the pools cache into the tiers. No request may be there."""
        for each in self.planner.batch.attention_ranks:
            pool = each.kv_cache.pool
            pool.free(pool.allocate(pool.num_blocks))
        self.run()

    def check_integrity(self):
        batch = self.planner.batch
        for each in batch.attention_ranks:
            each.kv_cache.check_integrity(r.blocks for r in batch.running if r.row in each.rows)

    def loaded(self, request_id):
        """The tokens that were cached, restored and transferred, at each admission."""
        admissions = [u for u in self.updates[request_id] if u.cached_tokens is not None]
        return [(u.cached_tokens, u.restored_tokens, u.transferred_tokens) for u in admissions]

    # ---- The replica's side ----

    def tier_of(self, rank, key):
        if key in self.directories[rank]:
            return Tier.DEVICE
        return self.tiers[rank].get(key, (Tier.NONE,))[0]

    def read(self, rank, key):
        if key in self.directories[rank]:
            return self._copy(rank, self.directories[rank][key])
        return self.tiers[rank].get(key, (Tier.NONE, None))[1]

    def _apply_changes(self, rank, _plan=None):
        """An engine calls it once it has read the plan's restores."""
        if (changes := self._changes.pop(rank, None)) is None:
            return
        directory, dropped = self.directories[rank], set(changes.dropped.tolist())
        for key in [key for key, blocks in directory.items() if blocks[0] in dropped]:
            del directory[key]
        for key, depth, blocks in self._shape.unpack(changes.evicted):
            directory.pop(key, None)
            self.tiers[rank][key] = self.evicts_to, self._copy(rank, blocks)
            self.depths[key] = depth
        for load in changes.loads:
            assert len(load.entries) and load.seconds > 0
            self._spoil(rank, load.entries.block_ids.tolist())
            self.loads.append(PendingLoad(rank, load))
            self.all_loads.append(load)
        for pending in self.loads:
            pending.cancelled |= pending.load.id in changes.cancelled_loads

    def _launch_with_changes(self, plan):
        self._changes = {each.attention_rank: each for each in plan.kv_changes}
        step = self._launch(plan)
        for rank in list(self._changes):  # those with nothing to compute
            self._apply_changes(rank)
        for changes in plan.kv_changes:
            for key, _, blocks in self._shape.unpack(changes.cached):
                self.directories[changes.attention_rank][key] = blocks
        if seconds := self.token_seconds.get(Tier.DEVICE):
            step.output = replace(step.output, device_seconds=seconds * int(plan.counts.sum()))
        return step

    def _copy(self, rank, blocks):
        pool = self.pools[rank]
        pool.evict(blocks, data := [pool.host_buffer(1) for _ in blocks])
        return data

    def _spoil(self, rank, blocks):
        self.pools[rank].write(blocks, [self.pools[rank].host_buffer(1)] * len(blocks))

    def _report(self, report):
        self.planner.take_kv_report(report)
        self._collect()
        self.check_integrity()

    def _collect(self):
        self.queries += (queries := self.planner.take_kv_queries())
        self.all_queries += queries
        super()._collect()


KINDS = {
    "full": {},
    "windowed": {"windows": (8,)},
    "mixed": {"windows": (None, 8)},
    "recurrent": {"snapshot_blocks": 3},
    "draft head": {"spec_tokens": 1, "draft_head": True},
    "attention ranks": {"attention_ranks": 2},
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def prompt(seed, tokens=33):
    return np.random.default_rng(seed).integers(50, size=tokens).tolist()


def computed(rig, *prompts):
    for each in prompts:
        rig.submit(each, 1)
        rig.finish()
    return rig


def evicted(rig, *prompts):
    """Leave these prompts' KV in the tiers alone."""
    for each in prompts:
        computed(rig, each).evict_all()
    rig.all_queries.clear()
    return rig


def start_loads(rig):
    rig.answer_all()
    rig.run()


def assert_all_right(rig, may_fail=False):
    rig.finish()
    for request_id, end in rig.ends.items():
        assert may_fail or end not in (End.FAILED, End.REFUSED), rig.updates[request_id][-1].error
        assert end is not End.LENGTH or rig.outputs[request_id] == rig.expected(request_id)
    assert rig.ends.keys() == rig.requests.keys()


class LoadEvents(PlannerObserver):
    """What the planner has said of loads, in order."""

    def __init__(self, rig):
        self.events, self.blocked_by = [], []
        rig.planner.observer = self

    def kv_loaded(self, source, outcome, tokens, seconds):
        self.events.append((outcome, source, tokens))

    def kv_declined(self, source, tokens):
        self.events.append(("declined", source, tokens))

    def kv_reused(self, tokens):
        self.events.append(("reused", dict(tokens)))

    def planned(self, plan, decodes, blocked_by):
        self.blocked_by.append(blocked_by)
