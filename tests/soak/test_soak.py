from functools import partial

import pytest

from tests.soak.fleet import FAULTS
from tests.soak.kv_fleet import CACHES, KVFleet
from tests.soak.run import soak


async def test_a_short_soak_with_every_kind_of_fault_keeps_every_promise():
    report = await soak(requests=2000, faults=len(FAULTS), seed=0, cases=60)
    assert report.problems() == []
    assert len(report.faults) == len(FAULTS)


@pytest.mark.slow
@pytest.mark.parametrize("cache", CACHES)
async def test_tiers_pulls_splits_and_warm_drains_keep_them_too(cache):
    start, faults = partial(KVFleet, cache=cache), len(KVFleet.faults)
    report = await soak(requests=2000, faults=faults, seed=0, cases=60, start=start)
    assert report.problems() == []
    assert len(report.faults) == faults
