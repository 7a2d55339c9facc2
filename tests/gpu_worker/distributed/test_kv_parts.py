"""Joining what ranks report of their KV: two attention ranks of two shards each."""

from dataclasses import replace

import numpy as np
import pytest

from gpu_worker.distributed.kv_parts import ReportJoiner, join_specs
from gpu_worker.kv_connector.entries import Entry, Key, Shape, pack
from octavo_core.protocol.kv_transfer import (
    STATE,
    KVHoldings,
    KVLoaded,
    KVReport,
    KVSpec,
    Tier,
    TierChanges,
    TierUsage,
)

SHARDS = [[0, 2], [1, 3]]  # as in a pipeline
SHAPE = Shape("", groups=1, block_bytes=1, snapshot_blocks=2)
NONE, DEVICE, HOST, DISK, PEER = Tier


def tiers(*values):
    return np.array(values, np.uint8)


def inventory(*entries):
    return KVReport(inventory=[pack(entries)])


@pytest.fixture
def joiner():
    joiner = ReportJoiner(SHARDS, SHAPE.snapshot_blocks)
    for rank in range(4):
        joiner.take(rank, inventory())
    return joiner


def test_addresses_go_by_attention_rank_and_need_every_rank():
    specs = [
        KVSpec(layout="l", block_bytes=10 + r // 2, addresses=(f"h:{r}",), disk_blocks=9 - r)
        for r in range(4)
    ]
    addresses = "h:0", "h:2", "h:1", "h:3"
    joined = KVSpec(layout="l", block_bytes=21, shards=2, addresses=addresses, disk_blocks=6)
    assert join_specs(specs, SHARDS) == joined
    assert join_specs([*specs[:3], replace(specs[3], addresses=())], SHARDS).addresses == ()


def test_the_inventory_is_what_all_shards_have_and_the_rest_is_dropped():
    state, block = Entry(Key(STATE, b"a"), 1, [4, 5]), Entry(Key(0, b"a"), 1, [6])
    stray, other = Entry(Key(STATE, b"b"), 2, [7, 8]), Entry(Key(0, b"c"), 1, [9])
    joiner = ReportJoiner(SHARDS, SHAPE.snapshot_blocks)
    late = KVReport(usage=TierUsage(damaged_blocks=5))
    assert joiner.take(0, late) == []  # meant for an earlier scheduler
    assert joiner.take(0, inventory(stray, state, block)) == []
    assert joiner.take(2, inventory(block, other, state)) == []
    assert joiner.take(2, KVReport(usage=TierUsage(damaged_blocks=1))) == []
    assert joiner.take(1, inventory(other)) == []
    first, then = joiner.take(3, inventory(other))
    assert [list(SHAPE.unpack(each)) for each in first.inventory] == [[state, block], [other]]
    assert then.usage.damaged_blocks == 1
    assert [(each.attention_rank, each.dropped.tolist()) for each in joiner.strays] == [(0, [7, 9])]


def test_an_answer_waits_for_every_shard_and_is_the_slowest(joiner):
    def answer(rank, values, error=""):
        holdings = KVHoldings(id=1, tiers=tiers(*values), error=error)
        loaded = KVLoaded(id=1, sources=tiers(*values), seconds=rank, error=error)
        return joiner.take(rank, KVReport(holdings=[holdings], loaded=[loaded]))

    assert answer(3, [DEVICE, DISK, PEER, NONE]) == []
    assert answer(0, [NONE] * 4) == []
    [report] = answer(1, [HOST, HOST, NONE, HOST], "gone")
    [holdings], [loaded] = report.holdings, report.loaded
    assert holdings.tiers.tolist() == loaded.sources.tolist() == [HOST, DISK, NONE, NONE]
    assert (holdings.error, loaded.error, loaded.seconds) == ("gone", "gone", 3)


def test_a_prefix_is_in_a_tier_only_while_every_shard_has_it(joiner):
    def moves(rank, tier):
        depths = np.array([8], np.int32)
        changes = TierChanges(attention_rank=0, hashes=[b"a"], depths=depths, tiers=tiers(tier))
        told = [
            each for it in joiner.take(rank, KVReport(changes=[changes])) for each in it.changes
        ]
        return [(each.attention_rank, *each.hashes, *each.depths, *each.tiers) for each in told]

    assert moves(1, HOST) == moves(0, HOST) == []
    assert moves(3, HOST) == [(1, b"a", 8, HOST)]
    assert moves(3, DISK) == [(1, b"a", 8, DISK)]
    assert moves(1, DISK) == []
    assert moves(1, NONE) == [(1, b"a", 8, NONE)]
    assert moves(3, NONE) == []


def test_usage_counts_whole_blocks_and_names_a_rank_at_fault(joiner):
    for rank, fault in enumerate(["", "", "it is full", ""]):
        usage = TierUsage(host_blocks=10 + rank, damaged_blocks=rank, disk_fault=fault)
        [report] = joiner.take(rank, KVReport(usage=usage))
    fault = "on rank 2, it is full"
    assert report.usage == TierUsage(host_blocks=21, damaged_blocks=6, disk_fault=fault)
