"""The real planner with a fake device at the far end of a link, on a simulated clock."""

import heapq
import random
from functools import partial
from itertools import count

import pytest

from octavo_core.errors import StartupError
from octavo_core.protocol.plan import MAX_PLAN_STEPS
from tests.support.planning import Rig

MS = 1e-3
STEPS = [0.1 * MS, 0.7 * MS, 1.4 * MS, 2 * MS, 25 * MS]


class Simulation:
    """`streams` requests that never end are running when it has been built."""

    def __init__(self, step, round_trip, streams=2, token_seconds=0.0, **settings):
        engine = {"step_seconds": step, "token_seconds": token_seconds, "check_kv": False}
        self.rig = Rig(settings, engine, block_size=16, num_blocks=4096, max_model_len=30_000)
        self.round_trip = round_trip
        self.now = 0.0
        self.runs = []  # (plan, start, end) on the device
        self.first_tokens = {}
        self.most_in_flight = 0
        self._events, self._order = [], count()
        self.streams = [self.submit([i], 20_000) for i in range(streams)]
        self.settle()

    def submit(self, prompt, max_tokens, **sampling):
        request = self.rig.submit(prompt, max_tokens, **sampling)
        self._plan()
        return request

    def settle(self):
        self.run(plans=24)
        self.most_in_flight = 0

    def run(self, *, plans):
        for _ in range(plans):
            self.now, _, event = heapq.heappop(self._events)
            event()

    def wait(self, share):
        """Go this share of the way to the next result."""
        self.now += share * (self._events[0][0] - self.now)

    def busy_share(self):
        self.run(plans=60)
        runs = self.runs[-50:]
        return sum(end - start for _, start, end in runs) / (runs[-1][2] - runs[0][1])

    def _plan(self):
        while (plan := self.rig.plan()) is not None:
            arrives = self.now + self.round_trip / 2
            start = max(arrives, self.runs[-1][2] if self.runs else 0.0)
            end = start + self.rig.results[-1].device_seconds
            self.runs.append((plan, start, end))
            event = partial(self._complete, self.round_trip)
            heapq.heappush(self._events, (end + self.round_trip / 2, next(self._order), event))
        self.most_in_flight = max(self.most_in_flight, self.rig.planner.in_flight)

    def _complete(self, round_trip):
        self.rig.planner.pacing.observe_round_trip(round_trip)
        self.rig.complete()
        for request, output in self.rig.outputs.items():
            if output:
                self.first_tokens.setdefault(request, self.now)
        self._plan()


def first_token_waits(simulation, step):
    """What each of many arrivals waits beyond the link and its own step."""
    chance = random.Random(0)
    for _ in range(20):
        simulation.run(plans=chance.randint(1, 14))
        simulation.wait(chance.choice([0, chance.random()]))
        arrived, request = simulation.now, simulation.submit([7, 8, 9], 1)
        while request not in simulation.first_tokens:
            simulation.run(plans=1)
        yield simulation.first_tokens[request] - arrived - simulation.round_trip - step


@pytest.mark.parametrize("round_trip", [0.2 * MS, 2 * MS, 10 * MS])
@pytest.mark.parametrize("step", STEPS)
def test_a_new_request_finds_at_most_7_ms_or_two_steps_of_work_ahead_of_it(step, round_trip):
    waits = list(first_token_waits(Simulation(step, round_trip), step))
    assert 0 < max(waits) <= max(7 * MS, 2 * step)


@pytest.mark.parametrize("round_trip", [0.2 * MS, 2 * MS, 10 * MS])
@pytest.mark.parametrize("step", STEPS)
def test_the_device_drops_a_cancelled_request_within_7_ms_or_two_steps(step, round_trip):
    simulation = Simulation(step, round_trip)
    rig, cancelled = simulation.rig, simulation.streams[0]
    known = simulation.now + round_trip / 2  # the earliest that the worker could hear of it
    rig.abort(cancelled)  # the rig fails if it gets another update
    assert rig.planner.load().running == 1
    simulation.run(plans=12)
    last = max(end for plan, _, end in simulation.runs if 0 in plan.rows)
    assert 0 < last - known <= max(7 * MS, 2 * step)


@pytest.mark.parametrize("step", STEPS)
def test_a_plan_holds_up_to_3_ms_of_work_or_one_step(step):
    _, start, end = Simulation(step, 0.2 * MS).runs[-1]
    assert 2 * MS - 1e-9 <= end - start <= max(3 * MS, step) + 1e-9


def test_a_plan_is_not_sized_by_the_steps_from_before_a_request_joined():
    simulation = Simulation(0.0, 0.2 * MS, streams=1, token_seconds=0.1 * MS)
    before = len(simulation.runs)
    for i in range(19):
        simulation.submit([i], 1000)
    simulation.run(plans=12)
    assert max(end - start for _, start, end in simulation.runs[before:]) <= 3 * MS


def test_a_long_context_shortens_plans_until_its_step_has_been_measured():
    simulation = Simulation(0.1 * MS, 0.2 * MS)
    before = len(simulation.runs)
    simulation.submit([5] * 20_000, 1000)
    simulation.run(plans=20)
    steps = [plan.steps for plan, *_ in simulation.runs[before:] if plan.counts.max() == 1]
    assert max(steps[:2]) <= 2 and steps[-1] > 20


@pytest.mark.parametrize("settings", [{}, {"max_plan_steps": 1}])
@pytest.mark.parametrize("step", STEPS[1:])
def test_a_round_trip_of_2_ms_never_leaves_the_device_idle(step, settings):
    assert Simulation(step, 2 * MS, **settings).busy_share() == pytest.approx(1)


def test_the_window_grows_and_shrinks_with_the_round_trip():
    simulation, windows = Simulation(0.95 * MS, 0.2 * MS), []
    for simulation.round_trip in (0.2 * MS, 10 * MS, 0.2 * MS):
        simulation.settle()
        assert simulation.busy_share() == pytest.approx(1)
        windows.append(simulation.most_in_flight)
    assert windows == [2, 5, 2]


def test_one_stall_does_not_widen_the_window():
    simulation = Simulation(25 * MS, 0.2 * MS)
    simulation.rig.planner.pacing.observe_round_trip(0.5)
    simulation.run(plans=5)
    assert simulation.most_in_flight == 2


def test_long_prefill_steps_are_not_queued_as_deep_as_short_decode_steps():
    simulation = Simulation(1 * MS, 10 * MS, token_seconds=0.02 * MS)
    simulation.submit([5] * 20_000, 1)
    assert simulation.rig.planner.in_flight > 4
    simulation.run(plans=12)
    assert simulation.runs[-1][0].counts.sum() == 2048
    assert simulation.rig.planner.in_flight == 2


@pytest.mark.parametrize("window", [1, 2, 4])
def test_a_window_that_is_set_stays_fixed(window):
    simulation = Simulation(1 * MS, 20 * MS, plan_window=window)
    assert simulation.busy_share() < 0.6
    assert simulation.most_in_flight == window


def test_steps_are_single_while_a_request_has_a_grammar():
    simulation = Simulation(0.1 * MS, 0.2 * MS)
    request = simulation.submit([1], 1000, grammar="the fake ignores it")
    simulation.settle()
    assert simulation.runs[-1][0].steps == 1
    simulation.rig.abort(request)
    simulation.settle()
    assert simulation.runs[-1][0].steps > 1


def test_the_flag_allows_the_longest_plan_that_a_worker_takes_and_no_longer():
    simulation = Simulation(0.01 * MS, 0.2 * MS, max_plan_steps=MAX_PLAN_STEPS)
    assert simulation.runs[-1][0].steps == MAX_PLAN_STEPS
    with pytest.raises(StartupError, match="--max-plan-steps must be at most"):
        Rig({"max_plan_steps": MAX_PLAN_STEPS + 1})
