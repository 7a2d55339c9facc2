"""The draft policy and the real planner, against a simulated device whose costs are known."""

import random
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest

from octavo_core.protocol.plan import StepResult
from octavo_core.protocol.replica import ModelSpec, ReplicaSpec
from octavo_core.protocol.request import Request, Sampling
from octavo_core.settings.scheduler import PlannerSettings
from scheduler_svc.core.planner import Planner

PROMPT = 200


@dataclass(frozen=True)
class Device:
    """A fake replica and its drafter. A step costs 1, plus `slot` for each token."""

    slot: float
    round: float  # a pass of the drafter, as a share of a pass of the model on as many tokens
    pads: bool
    prefills: bool = True
    proposes: float = 1.0
    head: bool = False

    def seconds(self, tokens):
        return 1 + self.slot * tokens


GPU = Device(slot=0.005, round=0.15, pads=True)
CPU = Device(slot=0.13, round=0.4, pads=False)
GPU_NGRAM = replace(GPU, round=0.003, prefills=False)
CPU_NGRAM = replace(CPU, round=0.001, prefills=False)


class Simulation:
    """A closed loop of `concurrency` requests. `chance(request, output so far)` is acceptance."""

    def __init__(self, device, concurrency, chance, most=7, tokens=400):
        self.device, self.chance, self.tokens = device, chance, tokens
        model = ModelSpec(name="", identity="", vocab_size=9, max_model_len=9999, block_size=16)
        spec = ReplicaSpec(
            id="",
            model=model,
            num_blocks=50_000,
            max_num_seqs=concurrency,
            max_num_batched_tokens=4096,
            spec_tokens=most,
            draft_head=device.head,
        )
        self.planner = Planner(spec, PlannerSettings(enable_prefix_caching=False))
        self.random = random.Random(0)
        self.rows = {}  # [request, uncomputed, output, tokens that the drafter has missed]
        self.asked = []  # (request, output so far, drafts)
        self.seconds = 0.0

    def run(self, requests):
        prompt = np.zeros(PROMPT, np.int32)
        for index in range(requests):
            sampling = Sampling(max_tokens=self.tokens, seed=index)
            self.planner.submit(
                [
                    Request(
                        id=index, prompt=prompt, sampling=sampling, cache_root=b"", prompt_hashes=[]
                    )
                ]
            )
        in_flight = []
        while not self.planner.idle:
            in_flight += [self.step(plan) for plan in iter(self.planner.plan, None)]
            self.planner.complete(in_flight.pop(0))
        return self

    def step(self, plan):
        device = self.device
        if not len(plan.rows):
            return StepResult(
                number=plan.number, counts=plan.rows, token_ids=plan.rows, drafted=plan.rows
            )
        for new_request in plan.new_requests:
            self.rows[new_request.row] = [new_request.sampling.seed, PROMPT, 0, 0]
        entries = list(
            zip(plan.rows.tolist(), plan.counts.tolist(), plan.drafts.tolist(), strict=True)
        )
        missed = sum(max(self.rows[row][3] - 3, 0) for row, _, asked in entries if asked)
        counts, drafted = np.array([self.entry(*entry) for entry in entries], np.int32).T
        rounds = [(plan.drafts > depth).sum() for depth in range(plan.drafts.max())]
        rounds += [missed] if missed and device.prefills else []
        draft_seconds = device.round * sum(map(device.seconds, rounds))
        slots = (plan.drafts if device.pads else drafted).sum()
        seconds = device.seconds(plan.counts.sum() + slots) * self.random.uniform(0.9, 1.1)
        self.seconds += seconds + draft_seconds
        return StepResult(
            number=plan.number,
            counts=counts,
            token_ids=np.zeros(counts.sum(), np.int32),
            drafted=drafted,
            empty_draft_slots=int(slots - drafted.sum()),
            device_seconds=seconds + draft_seconds,
            draft_seconds=draft_seconds,
        )

    def entry(self, row, count, asked):
        request, uncomputed, output, missed = self.rows[row]
        drafted = asked if self.random.random() < self.device.proposes else 0
        sampled = int(count == uncomputed)
        while 0 < sampled <= drafted and self.random.random() < self.chance(request, output):
            sampled += 1
        missed = 0 if asked else missed + count
        self.rows[row] = [request, max(uncomputed - count, 1), output + sampled, missed]
        if output:
            self.asked.append((request, output, asked))
        return sampled, drafted


@cache
def seconds_taken(device, concurrency, acceptance=0.0, most=0):
    simulation = Simulation(device, concurrency, lambda *_: acceptance, most)
    return simulation.run(max(concurrency, 2)).seconds


def speed_up(device, concurrency, acceptance):
    return seconds_taken(device, concurrency) / seconds_taken(device, concurrency, acceptance, 7)


@pytest.mark.parametrize(
    ("device", "concurrency", "acceptance", "least"),
    [
        (GPU, 1, 0.8, 1.8),
        (GPU, 16, 0.8, 1.3),
        (GPU_NGRAM, 1, 0.95, 4.0),
        (CPU_NGRAM, 1, 0.95, 2.4),
        (CPU_NGRAM, 4, 0.95, 1.4),
    ],
)
def test_drafts_that_save_time_are_taken(device, concurrency, acceptance, least):
    assert speed_up(device, concurrency, acceptance) > least


@pytest.mark.parametrize("acceptance", [0.0, 0.4, 0.75])
@pytest.mark.parametrize("concurrency", [1, 4, 32])
@pytest.mark.parametrize(
    "device",
    [GPU, CPU, CPU_NGRAM, replace(GPU_NGRAM, proposes=0.05)],
    ids=["gpu", "cpu", "cpu n-gram", "gpu n-gram that seldom matches"],
)
def test_drafts_that_save_no_time_cost_little(device, concurrency, acceptance):
    assert speed_up(device, concurrency, acceptance) > 0.96


def test_the_draft_model_does_not_prefill_for_a_reply_too_short_to_gain():
    device = replace(CPU, slot=0.04, round=0.3)
    plain, drafting = (
        Simulation(device, 32, lambda *_: 0.95, most, tokens=24).run(64) for most in (0, 7)
    )
    probed = {request for request, _, asked in drafting.asked if asked}
    assert 1 <= len(probed) <= 2
    assert plain.seconds / drafting.seconds > 0.97


def test_a_head_has_no_prefill_to_pay_for_so_it_drafts_for_a_short_reply():
    device = replace(GPU, round=0.6, prefills=False, head=True)
    head, unannounced = (
        Simulation(each, 1, lambda *_: 0.95, tokens=8).run(40)
        for each in (device, replace(device, head=False))
    )
    drafted = [len({id_ for id_, _, asked in each.asked if asked}) for each in (head, unannounced)]
    assert drafted[0] == 40 > drafted[1] + 5


def mean_drafts(simulation, where):
    return np.mean([asked for request, output, asked in simulation.asked if where(request, output)])


def test_each_request_gets_the_depth_that_suits_its_acceptance_rate():
    simulation = Simulation(CPU_NGRAM, 2, lambda request, _: 0.95 * request, tokens=900).run(2)
    assert mean_drafts(simulation, lambda request, output: request == 0 and output < 150) < 1
    assert mean_drafts(simulation, lambda request, _: request == 1) > 5


def test_drafting_stops_and_is_taken_up_again():
    def chance(_, output):
        return 0.0 if 500 <= output < 1000 else 0.9

    simulation = Simulation(GPU, 1, chance, tokens=2500).run(1)
    assert mean_drafts(simulation, lambda _, output: 100 < output < 500) > 4
    assert mean_drafts(simulation, lambda _, output: 700 < output < 1000) < 0.3
    assert mean_drafts(simulation, lambda _, output: output > 1500) > 4


def test_a_replica_that_reports_no_time_is_not_asked_for_drafts():
    simulation = Simulation(GPU, 2, lambda *_: 1.0, tokens=50)
    step = simulation.step
    simulation.step = lambda plan: replace(step(plan), device_seconds=0.0, draft_seconds=0.0)
    assert mean_drafts(simulation.run(2), lambda *_: True) == 0
