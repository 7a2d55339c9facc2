"""What the recorder, the metrics and the doctor make of encoders and of steps with images."""

import math
from dataclasses import replace

import pytest

from octavo_core.protocol.step_stats import Record
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.service import ServiceSettings
from router.diagnostics import rules
from scheduler_svc.metrics import SchedulerMetrics
from scheduler_svc.scheduler import Scheduler
from tests.support.fake_images import fake_image, image_limits
from tests.support.planning import Rig
from tests.support.pooled_planning import PoolingRig


class Attached:
    """A rig whose planner is a scheduler's. `seconds(plan)` is what a step takes."""

    def __init__(self, rig, seconds=lambda plan: 0.01):
        self.scheduler = Scheduler(ServiceSettings(), PlannerSettings(max_plan_steps=1), None)
        self.replica = self.scheduler.attach(rig.spec, b"")
        rig.planner = self.replica.planner
        self._rig, self._seconds, self._now = rig, seconds, 0.0

    def run(self, idle_seconds=0.0):
        rig = self._rig
        while (plan := rig.plan()) is not None or rig.image_tasks:
            while rig.image_tasks:
                rig.prepare()
            if plan is not None:
                times = {"device_seconds": self._seconds(plan), "idle_seconds": idle_seconds}
                rig.results[0] = result = replace(rig.results[0], **times)
                rig.complete()
                self._now += sum(times.values())
                self.replica.recorder.record(result, self._now)

    def metric(self, name):
        families = SchedulerMetrics(self.scheduler).collect()
        [sample] = (s for each in families for s in each.samples if s.name == f"octavo:{name}")
        return sample.value

    async def findings(self):
        """Their codes, and whether requests queued."""
        record = await self.replica.record(seconds=math.inf, most_steps=0)
        found = rules.examine(record, Record(replicas=(record,), cpu_share=0.1))
        return {each.code for each in found}, rules.is_queueing(record.summary)


@pytest.mark.parametrize(("seconds", "codes"), [(0.2, set()), (0.01, {"token_budget"})])
async def test_a_busy_encoder_is_advised_a_larger_step_only_if_its_steps_are_short(seconds, codes):
    rig = PoolingRig("encoder", max_num_batched_tokens=20)
    attached = Attached(rig, lambda plan: seconds)
    for _ in range(300):
        rig.submit([5] * 10)
    attached.run()
    assert await attached.findings() == (codes, True)
    assert attached.metric("kv_cache_usage_perc") == 0
    assert attached.metric("prefill_tokens_total") == 3000


def test_an_encoder_waits_for_plans_only_while_it_has_a_queue():
    attached = Attached(rig := PoolingRig("encoder", max_num_batched_tokens=10))
    for texts in (1, 1, 3):
        for _ in range(texts):
            rig.submit([5] * 10)
        attached.run(idle_seconds=1.0)
    assert attached.metric("step_plan_wait_seconds_total") == 2


def test_a_second_question_about_an_image_counts_no_encoding():
    attached = Attached(rig := Rig(**image_limits()))
    image, counts = fake_image(lengths=(8, 8)), []
    names = "encoded_images_total", "encoded_image_tokens_total", "encoder_cache_hits_total"
    for prompt in ([1, image, 2, 2, 3], [1, image, 2, 2, 4], [2, image, 3]):
        rig.submit(prompt)
        attached.run()
        counts.append(tuple(map(attached.metric, names)))
    assert counts == [(1, 16, 0), (1, 16, 0), (1, 16, 1)]


async def test_time_spent_on_encoding_is_not_blamed_on_the_token_budget():
    rig = Rig(num_blocks=4096, **image_limits(step_tokens=300))
    attached = Attached(rig, lambda plan: 1.0 if plan.encoder_changes else 0.01)
    rig.submit([5], 40)
    for name in range(12):
        rig.submit([name, fake_image(bytes([name]), (300, 300)), 7], 1)
    attached.run()
    assert await attached.findings() == (set(), True)
