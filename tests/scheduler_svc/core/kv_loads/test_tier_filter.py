"""A request asks the tiers only if they may have something for it."""

import random

import pytest

from octavo_core.protocol.kv_transfer import KVReport, TierUsage
from scheduler_svc.core.kv_cache.entries import CacheEntry
from scheduler_svc.core.kv_cache.prefix_cache import Hit
from scheduler_svc.core.kv_loads.tier_filter import MIN_NAMES, TierFilter
from tests.support.tiered_planning import (
    KINDS,
    TieredRig,
    assert_all_right,
    computed,
    every_kind,
    evicted,
    prompt,
)

WITH_A_FULL_GROUP = {name: kind for name, kind in KINDS.items() if name != "windowed"}


def attached(**kind):
    (rig := TieredRig(**kind)).report_tiers()
    return rig


@pytest.mark.parametrize("kind", WITH_A_FULL_GROUP.values(), ids=WITH_A_FULL_GROUP)
def test_traffic_with_no_reuse_asks_nothing_and_gets_the_plans_of_a_replica_without_tiers(kind):
    def steps(rig):
        for seed in range(30):
            rig.submit(prompt(seed), 3)
            plan = rig.step()
            yield plan.rows.tolist(), plan.counts.tolist()
            if rig.tiers[0] and rig.spec.kv.host_blocks:
                rig.report_tiers()

    rig, plain = attached(**kind), TieredRig(tiers=False, **kind)
    assert list(steps(rig)) == list(steps(plain))
    assert rig.tiers[0] and not rig.all_queries


@every_kind
def test_what_has_been_evicted_is_asked_for_before_the_replica_has_reported_it(kind):
    rig = evicted(attached(**kind), prompt(0, 48))  # whose hit is not of an indexed depth
    request_id = rig.submit(prompt(0, 48))
    assert_all_right(rig)
    assert rig.loaded(request_id) == [(40, 40, 0) if "snapshot_blocks" in kind else (44, 44, 0)]


@every_kind
def test_what_the_tiers_kept_from_before_a_restart_is_asked_for(kind):
    before, rig = evicted(TieredRig(**kind), prompt(0, 48)), attached(**kind)
    evicted(rig, prompt(1))
    rig.tiers, rig.depths = before.tiers, before.depths  # as when the disk finds a leftover store
    rig.report_tiers()
    request_id = rig.submit(prompt(0, 48))
    assert_all_right(rig)
    assert rig.loaded(request_id) == [(40, 40, 0) if "snapshot_blocks" in kind else (44, 44, 0)]


def test_kept_prefix_is_found_behind_a_hit_that_ends_between_indexed_depths():
    before, rig = evicted(TieredRig(), prompt(0, 65)), computed(TieredRig(), prompt(0, 65)[:33])
    rig.tiers, rig.depths = before.tiers, before.depths
    rig.report_tiers()
    rig.submit(prompt(1))
    assert not rig.queries
    request_id = rig.submit(prompt(0, 65))
    assert_all_right(rig)
    assert rig.loaded(request_id) == [(64, 32, 0)]


def test_filter_keeps_as_many_names_as_the_tiers_and_does_not_fill_up():
    tiers, chance = TierFilter(TieredRig().spec), random.Random(0)
    tiers.note_report(KVReport(usage=TierUsage()))
    names = [chance.randbytes(16) for _ in range(10 * MIN_NAMES)]
    for start in range(0, len(names), 64):
        tiers.note_eviction([CacheEntry(0, name, 0, 1) for name in names[start : start + 64]])
    found = [tiers.may_deepen([name], Hit(0, [], 0)) for name in names]
    assert all(found[-MIN_NAMES:])
    assert sum(found[: 4 * MIN_NAMES]) < 0.04 * 4 * MIN_NAMES
