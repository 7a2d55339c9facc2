import pytest

from gpu_worker.checkpoint.hub import fetch_tokenizer
from tests.support.checkpoints import reference_model, write_checkpoint
from tests.support.driving import load
from tests.support.fake_engine import MODEL


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random Llama with no tokenizer."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_reference(tiny_folder):
    return reference_model(tiny_folder)


@pytest.fixture(scope="session")
def tiny_runner(tiny_folder):
    """Shared on purpose: every test inherits the rows and KV that the one before left behind."""
    return load(tiny_folder)


@pytest.fixture(scope="session")
def worded_folder(tmp_path_factory):
    """A random Llama with SmolLM2's tokenizer, and a vocabulary padded to an odd size."""
    tokenizer = fetch_tokenizer(MODEL)
    sizes = {"vocab_size": 49_155, "hidden_size": 24, "num_hidden_layers": 1}
    return write_checkpoint(tmp_path_factory.mktemp("worded"), tokenizer=tokenizer, **sizes)
