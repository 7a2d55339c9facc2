from http.server import ThreadingHTTPServer
from threading import Thread

import pytest
from huggingface_hub import constants, set_client_factory
from huggingface_hub.utils._http import default_client_factory

from gpu_worker.checkpoint.hub import fetch_tokenizer
from tests.support.checkpoints import reference_model, write_checkpoint
from tests.support.driving import load
from tests.support.fake_engine import MODEL
from tests.support.fake_hub import COMMIT, DECOYS, FakeHub, Guard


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


@pytest.fixture
def hub_guard(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)  # which has a client of its own
    hub_guard = Guard(monkeypatch)
    # A factory, because the client replaces its session after a failure to connect.
    set_client_factory(hub_guard.new_session)
    yield hub_guard
    set_client_factory(default_client_factory)
    assert hub_guard.stopped == []  # the code under test turns any exception into a sentence


@pytest.fixture(scope="module")
def hub_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("source"), shard_size="400KB")


@pytest.fixture
def hub(hub_folder, tmp_path, monkeypatch, hub_guard):
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHub) as server:
        server.files = {file.name: file.read_bytes() for file in hub_folder.iterdir()}
        server.files |= {name: name.encode() for name in DECOYS}
        server.commit, server.withheld, server.page = COMMIT, set(), None
        server.paths = []
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hub_guard.point_at(server.server_port)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server
        server.shutdown()
