import json
from pathlib import Path

import pytest

from tests.null_device import device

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
