from functools import partial
from typing import ClassVar

import pytest

from tests.soak.cases import Mix
from tests.soak.feature_fleet import VARIANTS, FeatureFleet
from tests.soak.fleet import KINDS, MODEL, PROCESS_FAULTS, Fleet
from tests.soak.kv_fleet import CACHES, KVFleet
from tests.soak.run import soak


class SmallFleet(Fleet):
    faults = PROCESS_FAULTS
    mix = Mix(KINDS, {MODEL: 1})
    router_parts: ClassVar = [1]


async def survive_each_fault(fleet, **options):
    start, faults = partial(fleet, **options), len(fleet.faults)
    report = await soak(requests=2000, faults=faults, seed=0, cases=60, start=start)
    assert report.problems() == []
    assert len(report.faults) == faults


async def test_a_short_soak_in_which_services_die_and_freeze_keeps_every_promise():
    await survive_each_fault(SmallFleet)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("cache", CACHES)
async def test_tiers_pulls_splits_and_warm_drains_keep_them_over_bad_links(cache):
    await survive_each_fault(KVFleet, cache=cache)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("variant", VARIANTS)
async def test_real_workers_with_many_features_keep_them_over_bad_links(variant):
    await survive_each_fault(FeatureFleet, variant=variant)
