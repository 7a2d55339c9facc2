import gc
import json
from pathlib import Path

import pytest
import torch

from octavo_core.protocol.request import End
from tests.null_device import device
from tests.null_device.checks import CheckedEngine, check_operations
from tests.null_device.scenarios import WORKLOADS

# These tests are for `make test-null-device`, which starts Python through run.py.
collect_ignore_glob = [] if device.is_loaded() else ["test_*.py"]

RECORD = Path(__file__).with_name("operations.json")


def pytest_addoption(parser):
    parser.addoption("--record-operations", action="store_true", help=f"rewrite {RECORD.name}")


@pytest.fixture(scope="session")
def recorded_operations(request):
    """By model and workload, then by phase: the launches of a step, and its total operations."""
    recorded = json.loads(RECORD.read_text())
    yield recorded
    if request.config.getoption("--record-operations"):
        lines = [f"  {json.dumps(name)}: {json.dumps(recorded[name])}" for name in sorted(recorded)]
        RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


@pytest.fixture(scope="module")
def engine(shapes, tmp_path_factory):
    """For a module whose `shapes` fixture gives a `Model`, and whose `model` fixture its name."""
    engine = CheckedEngine(lambda: shapes.load(tmp_path_factory.mktemp("shapes")))
    yield engine
    engine.runner.close()
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # or one may keep a large block for the next engine
    torch.cuda.empty_cache()


@pytest.fixture
def check_workload(request, engine, model, recorded_operations):
    def check(workload):
        engine.steps.clear()
        assert {answer.end for answer in WORKLOADS[workload].run(engine)} == {End.LENGTH}
        measured, name = engine.take_operations(), f"{model}, {workload}"
        if request.config.getoption("--record-operations"):
            recorded_operations[name] = measured
        check_operations(measured, recorded_operations.get(name, {}))

    return check
