import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support.fake_engine import MODEL
from tests.support.services import Cluster

# The same examples on every run, and no verdict that depends on the machine's speed.
settings.register_profile(
    "octavo", deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("octavo")


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would the programs that tests send Ctrl-C to.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if marked:
        import torch

        if not torch.cuda.is_available():
            for item in marked:
                item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture
def cluster():
    """Starts service processes for one test. Their logs are shown if it fails."""
    with Cluster() as started:
        yield started
        print(started.logs())


@pytest.fixture(scope="session")
def server():
    """`octavo serve` of the real SmolLM2-135M-Instruct in float32, shared by all tests."""
    with Cluster() as started:
        yield started.serve(MODEL, device="cpu", num_gpu_blocks_override=1024).ready()
