from contextlib import closing

import pytest

from tests.support.driving import load


@pytest.fixture(scope="session")
def lora_runner(tiny_folder):
    """Shared on purpose: every test inherits the slots that the one before left behind."""
    with closing(load(tiny_folder, enable_lora=True, max_loras=8, max_lora_rank=16)) as runner:
        yield runner
