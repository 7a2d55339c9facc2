import math

import pytest

from octavo_core.protocol.step_stats import BlockedReason, Record, StepRecord, StepSummary
from router.diagnostics import rules
from scheduler_svc.stats.recorder import Recorder, summarize
from scheduler_svc.streams import ReplicaStream
from tests.support.planning import Rig


def record_all(rig, recorder):
    now = 0
    while rig.plan() is not None:
        now += 1
        result = rig.results.popleft()
        rig.planner.complete(result)
        recorder.record(result, now)


def test_a_step_is_recorded_under_the_right_names():
    rig = Rig(engine={"step_seconds": 7.0}, max_num_seqs=2)
    recorder = Recorder(rig.planner)
    for tail in (1, 2, 3):
        rig.submit([5, 5, 5, 5, tail, tail], 2)
    record_all(rig, recorder)
    first = StepRecord(*(column[0] for column in recorder.steps(since=0).values()))
    assert first == StepRecord(
        ended=1,
        device_seconds=7,
        draft_seconds=0,
        starved_seconds=0,
        decodes=0,
        prefill_tokens=8,
        encoded_tokens=0,
        drafted_tokens=0,
        accepted_tokens=0,
        sampled_tokens=2,
        admitted_tokens=12,
        cached_tokens=4,
        evicted_tokens=0,
        lacking_blocks=0,
        preemptions=0,
        running=2,
        waiting=1,
        held_blocks=3,
        waiting_blocks=2,
        held_by=BlockedReason.SEQUENCE_CAP,
    )


@pytest.mark.parametrize("tokens", [3, 8, 21])
def test_the_ring_keeps_the_latest_steps_and_the_totals_keep_all(tokens):
    rig = Rig()
    recorder = Recorder(rig.planner, capacity=8)
    rig.submit([1], tokens)
    record_all(rig, recorder)
    assert recorder.steps(since=0)["ended"].tolist() == list(range(1, tokens + 1))[-8:]
    assert recorder.steps(since=tokens - 2)["ended"].tolist() == [tokens - 1, tokens]
    assert recorder.totals()["sampled_tokens"] == tokens


def test_a_plan_of_several_steps_is_read_as_that_many_steps():
    rig = Rig({"max_plan_steps": 4}, {"step_seconds": 0.0005})
    recorder = Recorder(rig.planner, capacity=8)
    rig.submit([1], 10)
    record_all(rig, recorder)  # plans of 1, 1, 4 and 4 steps, of which the last 8 are read
    steps = recorder.steps(since=0)
    ends = [second - later * 0.0005 for second in (3, 4) for later in (3, 2, 1, 0)]
    assert steps["ended"].tolist() == pytest.approx(ends)
    assert steps["device_seconds"].tolist() == pytest.approx([0.0005] * 8)
    assert steps["decodes"].tolist() == steps["sampled_tokens"].tolist() == [1] * 8
    assert recorder.count == recorder.totals()["sampled_tokens"] == 10


def test_the_summary_recovers_what_a_step_costs():
    rig = Rig(engine={"step_seconds": 0.5, "token_seconds": 0.01})
    recorder = Recorder(rig.planner)
    rig.submit([1] * 40, 5)
    record_all(rig, recorder)
    summary = summarize(recorder.steps(since=0))
    assert (summary.fixed_cost, summary.token_cost) == pytest.approx((0.5, 0.01))


def test_a_plan_that_only_releases_rows_is_no_step():
    rig = Rig()
    recorder = Recorder(rig.planner)
    rig.submit([1], 3)
    record_all(rig, recorder)
    assert (recorder.count, rig.engine.rows) == (3, {})


@pytest.mark.parametrize("windows", [(None,), (8, None)])
async def test_the_doctor_advises_a_pool_that_keeps_evicted_prefixes_in_the_flags_unit(windows):
    async def run(flag):
        rig = Rig(windows=windows, num_blocks=flag * len(windows))
        replica = ReplicaStream(rig.planner)
        for first in (1, 2, 3, 1):
            rig.submit([first] * 41, 1)
            record_all(rig, replica.recorder)
        return await replica.record(seconds=math.inf, most_steps=0)

    tight = await run(12)
    assert tight.summary.evicted_tokens == 40
    advice = rules._prefixes_evicted(tight).value
    assert 31 <= advice <= 35  # three prompts of ten full blocks, and one block for a last token
    assert (await run(advice)).summary.evicted_tokens == 0


async def test_a_recurrent_model_loses_only_what_its_snapshots_would_have_spared():
    async def run(blocks):
        rig = Rig(num_blocks=blocks, snapshot_blocks=6)
        replica = ReplicaStream(rig.planner)
        for first in (1, 2, 1):
            rig.submit([first] * 73, 1)
            record_all(rig, replica.recorder)
        return await replica.record(seconds=math.inf, most_steps=0)

    tight = await run(30)
    assert tight.summary.evicted_tokens == 64
    roomy = (await run(rules._prefixes_evicted(tight).value)).summary
    assert roomy.evicted_tokens == 0


@pytest.mark.parametrize(("window", "advice"), [(None, None), (2, 3)])
def test_the_doctor_advises_a_wider_window_only_where_one_is_set(window, advice):
    summary = StepSummary(device_seconds=10, starved_seconds=10)
    record = Record(replicas=(), plan_window=window, cpu_share=0.1)
    assert rules._starved(summary, record).value == advice
