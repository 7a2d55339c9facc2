"""Start-up, graph capture and steps at real shapes. `CheckedEngine` fails on any fault in them."""

import gc

import pytest
import torch

from octavo_core.protocol.request import End
from tests.null_device.checks import CheckedEngine, check_operations
from tests.null_device.device import Kind
from tests.null_device.scenarios import MODELS, WORKLOADS


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return request.param


@pytest.fixture(scope="module")
def engine(model, tmp_path_factory):
    engine = CheckedEngine(lambda: MODELS[model].load(tmp_path_factory.mktemp("shapes")))
    yield engine
    engine.runner.close()
    gc.collect()
    torch.cuda.empty_cache()


@pytest.mark.parametrize("workload", WORKLOADS)
def test_steps_have_no_fault_and_no_more_operations(
    request, engine, model, workload, recorded_operations
):
    engine.steps.clear()
    answers = WORKLOADS[workload].run(engine)
    assert {answer.end for answer in answers} == {End.LENGTH}
    measured, name = engine.take_operations(), f"{model}, {workload}"
    if request.config.getoption("--record-operations"):
        recorded_operations[name] = measured
    check_operations(measured, recorded_operations.get(name, {}))


def test_the_pool_the_graphs_and_large_steps_fill_about_the_cards_share(engine):
    """The default is 0.9. The pool also leaves room for costlier steps than these."""
    assert engine.start_up[Kind.CAPTURE]
    WORKLOADS["sampling options"].run(engine)
    WORKLOADS["prefill"].run(engine)
    _, total = torch.cuda.mem_get_info()
    assert 0.8 < torch.cuda.memory_reserved() / total < 0.91
