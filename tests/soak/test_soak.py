from tests.soak.fleet import FAULTS
from tests.soak.run import soak


async def test_a_short_soak_with_every_kind_of_fault_keeps_every_promise():
    report = await soak(requests=2000, faults=len(FAULTS), seed=0, cases=60)
    assert report.problems() == []
    assert len(report.faults) == len(FAULTS)
