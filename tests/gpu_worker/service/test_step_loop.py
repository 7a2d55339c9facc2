from threading import Event

import pytest

from gpu_worker.service.step_loop import StepLoop
from octavo_core.errors import StartupError, Unavailable
from tests.support.services import wait_for


class GatedEngine:
    """A fake engine whose plans are events: each step ends when its event is set."""

    def __init__(self):
        self.launched, self.closed = [], False

    def launch(self, gate):
        self.launched.append(gate)
        return type("LaunchedStep", (), {"done": gate.is_set, "result": lambda _: gate})()

    def check(self):
        pass

    def close(self):
        self.closed = True


@pytest.fixture
def running():
    engine = GatedEngine()
    loop = StepLoop(lambda: engine)
    loop.start()
    yield loop, engine
    loop.stop(timeout=60)
    assert engine.closed


def test_a_plan_that_arrives_mid_step_is_launched_before_that_step_ends(running):
    loop, engine = running
    gates, reported = [Event(), Event()], []
    for count, gate in enumerate(gates, 1):
        loop.submit(gate, reported.append)
        wait_for(lambda count=count: len(engine.launched) == count)
    assert reported == []
    for gate in reversed(gates):
        gate.set()
    wait_for(lambda: len(reported) == 2)
    assert reported == gates


def test_a_step_that_never_ends_fails_the_worker(running):
    loop, engine = running
    loop.submit(Event(), print)
    wait_for(lambda: engine.launched)
    loop.check(6, step_timeout=10)
    with pytest.raises(Unavailable, match="--step-timeout"):
        loop.check(6, step_timeout=10)


def test_a_failure_to_load_reaches_the_service():
    def load():
        raise StartupError("No such model.")

    loop = StepLoop(load)
    loop.start()
    loop.stop(timeout=60)
    with pytest.raises(StartupError, match="No such model"):
        loop.check(0, step_timeout=10)


def test_a_stuck_worker_drops_its_old_plans_and_is_not_idle_until_the_step_ends(running):
    loop, engine = running
    stuck, old, new = Event(), Event(), Event()
    engine.launch = lambda gate, launch=engine.launch: (launch(gate), gate.wait(60))[0]
    loop.submit(stuck, print)
    wait_for(lambda: engine.launched)
    loop.submit(old, print)
    idle = loop.abandon()
    assert not idle.done()
    stuck.set()
    idle.result(timeout=60)
    new.set()
    loop.submit(new, print)
    wait_for(lambda: len(engine.launched) == 2)
    assert engine.launched == [stuck, new]


def test_a_step_that_has_been_launched_is_reported_before_an_abandoned_loop_is_idle(running):
    loop, engine = running
    gate, reported = Event(), []
    loop.submit(gate, reported.append)
    wait_for(lambda: engine.launched)
    idle = loop.abandon()
    wait_for(loop._inbox.empty)
    gate.set()
    idle.result(timeout=60)
    assert reported == [gate]


def test_no_plan_runs_after_an_earlier_one_has_been_dropped(running):
    """It would read, and give names to, blocks that were never written."""
    loop, engine = running
    first, plans = Event(), [Event() for _ in range(3)]
    engine.launch = lambda gate, launch=engine.launch: (launch(gate), first.wait(60))[0]
    loop.submit(first, id)
    wait_for(lambda: engine.launched)
    for plan in plans:
        plan.set()
        loop.submit(plan, id)

    def take_one_and_lose_the_gil(take=loop._inbox.get_nowait):
        take()
        first.set()
        wait_for(loop._inbox.empty)

    loop._inbox.get_nowait = take_one_and_lose_the_gil
    idle = loop.abandon()
    first.set()
    idle.result(timeout=60)
    assert engine.launched == [first]
