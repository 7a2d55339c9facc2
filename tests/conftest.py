import importlib
import importlib.util
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.support.fake_engine import MODEL
from tests.support.services import Cluster

# The same examples on every run, and no verdict that depends on the machine's speed.
settings.register_profile(
    "octavo", deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("octavo")


def pytest_configure(config):
    # The oldest transformers that is allowed has only this name for its cache.
    config.addinivalue_line("filterwarnings", "ignore:`past_key_values` is deprecated")
    # A shell's background job ignores SIGINT, and so would the programs that tests send Ctrl-C to.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if "fla" not in sys.modules and importlib.util.find_spec("fla"):
        _keep_fla_from_the_references()


def _keep_fla_from_the_references():
    """transformers 5.17 gives fla's kernels even a CPU's tensors, if it finds them at import."""
    sys.modules["fla"] = None
    for family in ("qwen3_5", "qwen3_5_moe", "qwen3_next"):
        importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    del sys.modules["fla"]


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
