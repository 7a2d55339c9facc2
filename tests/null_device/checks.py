"""An engine that fails as soon as it asks the null device for something that it should not."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

from gpu_worker.runner.dummy_plan import dummy_plan
from octavo_core.protocol.request import Sampling
from tests.null_device.device import Kind, take_calls

NEVER_AFTER_START_UP = (Kind.VIOLATION, Kind.COMPILE, Kind.SYNC, Kind.PAGEABLE_COPY)


class DeviceFault(AssertionError):
    pass


class Operations(NamedTuple):
    """What one step costs."""

    launches: int  # from the host, a graph replay counting as one
    total: int  # those, and all that the graphs hold


@contextmanager
def forbidding(kinds, when):
    """Yields the calls made inside, filled in at the end. A fault outranks any other exception,
    which is usually PyTorch's vaguer report of the same thing."""
    take_calls()
    calls = {}
    try:
        yield calls
    finally:
        calls |= take_calls()
        if faults := [f"{kind}: {name}" for kind in kinds for name in calls[kind]]:
            raise DeviceFault(f"{when}: {'; '.join(faults)}")


class CheckedEngine:
    def __init__(self, load):
        """`load` starts a runner."""
        with forbidding([Kind.VIOLATION], "at start-up") as self.start_up:
            self.runner = load()
        self.spec = self.runner.spec
        self.steps = []  # each plan, with the calls that launching it made

    def launch(self, plan):
        with forbidding([*NEVER_AFTER_START_UP, Kind.EVENT_WAIT], "launching a step") as calls:
            step = self.runner.launch(plan)
        self.steps.append((plan, calls))

        def result():
            with forbidding(NEVER_AFTER_START_UP, "reading a step"):
                return step.result()

        return SimpleNamespace(result=result)

    def take_operations(self):
        """The most that a step of each phase has cost since the last time that this was asked."""
        most = {}
        for plan, calls in self.steps:
            launches = calls[Kind.LAUNCH].total()
            cost = launches, launches + calls[Kind.GRAPH_NODE].total()
            most[_phase(plan)] = Operations(*map(max, most.get(_phase(plan), cost), cost))
        self.steps.clear()
        return most


def _phase(plan):
    if not len(plan.rows):
        return "release-only"
    decoding = plan.counts == 1
    return "decode" if decoding.all() else "mixed" if decoding.any() else "prefill"


def check_operations(measured, recorded):
    """Both hold `Operations` by phase. Work may move from the host into a graph."""
    rises = [
        f"a {phase} step takes {cost}, and {recorded.get(phase)} is recorded"
        for phase, cost in measured.items()
        if phase not in recorded or any(map(int.__gt__, cost, recorded[phase]))
    ]
    if rises:
        advice = "If that is meant, run `make test-null-device ARGS=--record-operations`."
        raise DeviceFault(f"more operations: {'; '.join(rises)}. {advice}")


REPLAY = "graph replay"


def launch(engine, rows, options=(), drafts=0, steps=1):
    """The calls of a plan that admits its requests, each with a new block, and decodes them."""
    sampling = Sampling(max_tokens=99, **dict(options) | {"prompt_logprobs": None})
    plan = dummy_plan(engine.spec, sampling, [3] * rows, [1] * rows, drafts)
    engine.launch(replace(plan, steps=steps)).result()
    _, calls = engine.steps.pop()
    replays = calls[Kind.LAUNCH].pop(REPLAY, 0)
    return replays, calls[Kind.LAUNCH].total(), calls[Kind.GRAPH_NODE].total()
