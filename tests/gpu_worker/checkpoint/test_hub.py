"""The real hub client, against a fake hub on loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest
from huggingface_hub import close_session, constants, get_session, hf_hub_download
from transformers.utils.logging import enable_progress_bar
from typer.testing import CliRunner

from gpu_worker.checkpoint import fingerprint
from gpu_worker.checkpoint import hub as hub_module
from octavo.cli.main import build_app
from octavo_core.errors import StartupError
from octavo_core.runtime import logs
from tests.support.checkpoints import write_checkpoint
from tests.support.fake_hub import COMMIT
from tests.support.gguf_files import convert
from tests.support.opening import opened
from tests.support.pooling_checkpoints import write_embedder

pytestmark = pytest.mark.usefixtures("hub_guard")

NEXT_COMMIT = "decade" * 6 + "4567"
JUDGE = """
import sys
from gpu_worker.checkpoint.checkpoint import WorkerSettings, open_checkpoint
open_checkpoint(sys.argv[1], WorkerSettings())
"""


def names(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*")}


def test_the_guard_outlives_a_session(hub_guard):
    close_session()
    with socket.create_server(("127.0.0.1", 0)) as other:
        url = f"http://127.0.0.1:{other.getsockname()[1]}/"
        with pytest.raises(AssertionError, match="about to go"):
            get_session().get(url, timeout=1)
    assert hub_guard.stopped.pop() == url


def test_only_configs_and_the_indexed_weights_are_downloaded(hub, hub_folder):
    assert names(opened("acme/tiny").folder) == names(hub_folder)


def test_the_download_command_leaves_a_worker_nothing_to_fetch(hub, hub_folder, monkeypatch):
    monkeypatch.setattr(logs, "configure", lambda *_: None)  # it would replace pytest's handlers
    flags = ["--spec-model", "acme/tiny-draft", "--device=cuda", "-tp", "8", "--step-timeout=9"]
    ran = CliRunner().invoke(build_app(), ["download", "acme/tiny", *flags])
    assert ran.exit_code == 0, ran.output

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.files = {}
    folders = [opened(name).folder for name in ("acme/tiny", "acme/tiny-draft")]
    assert ran.stdout.splitlines() == [str(each) for each in folders]
    assert all(names(each) >= names(hub_folder) for each in folders)


def test_a_download_draws_no_bar_into_a_log(hub, capfd):
    enable_progress_bar()  # which writing a checkpoint has turned off
    opened("acme/tiny")
    assert "\r" not in capfd.readouterr().err


def test_dummy_weights_download_none(hub):
    assert not list(opened("acme/tiny", load_format="dummy").folder.glob("*.safetensors"))


def test_a_model_is_refused_before_its_weights_are_downloaded(hub, tmp_path):
    config = json.loads(hub.files["config.json"]) | {"quantization_config": {"bits": 4}}
    hub.files["config.json"] = json.dumps(config).encode()
    with pytest.raises(StartupError, match="quantised"):
        opened("acme/tiny")
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_download_has_its_folders_fingerprint_without_being_hashed(hub, hub_folder, monkeypatch):
    expected = opened(hub_folder).fingerprint
    monkeypatch.delattr(fingerprint, "hash_file")
    assert opened("acme/tiny").fingerprint == expected


def test_a_download_in_the_store_that_repositories_share_is_not_hashed(hub, tmp_path, monkeypatch):
    downloaded = opened("acme/tiny")
    (store := tmp_path / "blobs" / "ab").mkdir(parents=True)
    for number, file in enumerate(downloaded.weight_files):
        blob = file.resolve()
        blob.symlink_to(blob.rename(store / f"ab{number:062x}"))  # named by another kind of hash
    monkeypatch.delattr(fingerprint, "hash_file")
    assert opened(downloaded.folder).fingerprint == downloaded.fingerprint


def test_without_a_network_a_cached_model_opens_and_another_is_explained(hub, hub_guard):
    cached = opened("acme/tiny")
    with socket.socket() as deaf:  # holds a port that refuses every connection
        deaf.bind(("127.0.0.1", 0))
        hub_guard.point_at(deaf.getsockname()[1])
        assert opened("acme/tiny") == cached
        with pytest.raises(StartupError, match="acme/other is not fully cached and the hub cannot"):
            opened("acme/other")


@pytest.mark.parametrize(
    ("model", "revision", "sentence"),
    [
        ("acme/tyni", None, "no model of that name"),
        ("acme/gated", None, "is gated.*HF_TOKEN"),
        ("acme/tiny", "nightly", "no revision 'nightly'"),
        ("acme/down", None, "answered 500"),
    ],
)
def test_what_the_hub_refuses_is_explained(hub, model, revision, sentence):
    with pytest.raises(StartupError, match=sentence):
        opened(model, revision=revision)


def test_a_repository_with_only_pickled_weights_is_refused(hub):
    hub.files = {name: data for name, data in hub.files.items() if "safetensors" not in name}
    with pytest.raises(StartupError, match="only safetensors"):
        opened("acme/tiny")


def test_a_cached_model_opens_when_the_hub_is_silent(hub, hub_guard, monkeypatch, caplog):
    cached = opened("acme/tiny")
    monkeypatch.setattr(hub_module, "ANSWER_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:  # it accepts, and never answers
        hub_guard.point_at(silent.getsockname()[1])
        assert opened("acme/tiny") == cached
    assert f"its cached commit {COMMIT} is used" in caplog.text


def test_a_cached_model_opens_behind_a_proxy_that_answers_with_a_page(hub):
    cached = opened("acme/tiny")
    hub.page = b"<html>Please sign in.</html>"
    assert opened("acme/tiny") == cached


def test_a_cache_that_another_program_filled_opens_offline(hub, hub_folder, monkeypatch):
    for file in hub_folder.iterdir():
        hf_hub_download("acme/tiny", file.name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened("acme/tiny").fingerprint == opened(hub_folder).fingerprint


def publish_again(hub):
    """A new commit, of which one shard has changed and cannot be had."""
    shard = max(name for name in hub.files if name.startswith("model-"))
    hub.files[shard] += b" "
    hub.commit, hub.withheld = NEXT_COMMIT, {shard}


def test_a_failed_update_leaves_the_cache_working_for_every_program(hub, monkeypatch):
    cached = opened("acme/tiny")
    publish_again(hub)
    assert opened("acme/tiny") == cached
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened("acme/tiny") == cached
    assert COMMIT in hf_hub_download("acme/tiny", "config.json")


def test_an_update_that_another_program_left_half_done_is_passed_over(hub, monkeypatch):
    cached = opened("acme/tiny")
    publish_again(hub)
    assert NEXT_COMMIT in hf_hub_download("acme/tiny", "config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened("acme/tiny") == cached


def test_an_update_that_works_is_taken_and_kept(hub, monkeypatch):
    opened("acme/tiny")
    hub.commit = NEXT_COMMIT
    assert opened("acme/tiny").folder.name == NEXT_COMMIT
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened("acme/tiny").folder.name == NEXT_COMMIT
    assert opened("acme/tiny", revision=COMMIT).folder.name == COMMIT


@pytest.mark.parametrize(("cached", "wanted"), [("early", None), (None, "early")])
def test_one_branch_never_stands_in_for_another(hub, monkeypatch, cached, wanted):
    opened("acme/tiny", revision=cached)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match="not fully cached"):
        opened("acme/tiny", revision=wanted)


def test_named_templates_are_downloaded(hub):
    name = "additional_chat_templates/tool_use.jinja"
    hub.files[name] = b"{{ tools }}"
    assert (opened("acme/tiny").tokenizer_folder / name).read_bytes() == hub.files[name]


def test_a_tokenizer_may_come_from_elsewhere_into_a_chosen_cache(hub, hub_folder, tmp_path):
    hub.files = {"tokenizer.json": b"{}", "model.safetensors": b"unwanted"}
    checkpoint = opened(hub_folder, tokenizer="acme/tiny", download_dir=str(tmp_path / "other"))
    assert checkpoint.folder == hub_folder
    assert checkpoint.tokenizer_folder.is_relative_to(tmp_path / "other")
    assert names(checkpoint.tokenizer_folder) == {"tokenizer.json"}


@pytest.mark.parametrize("name", ["acme/tiny:q8_0", "acme/tiny/small/tiny-Q8_0.gguf"])
def test_of_a_gguf_repository_only_the_chosen_file_is_downloaded(hub, tmp_path, monkeypatch, name):
    folder = write_checkpoint(tmp_path / "floats", intermediate_size=64)
    chosen = convert(folder, tmp_path / "m.gguf", "Q8_0").read_bytes()
    hub.files = {"config.json": b"{}", "small/tiny-Q8_0.gguf": chosen, "tiny-Q4_0.gguf": b"other"}
    with pytest.raises(StartupError, match=r"small/tiny-Q8_0.gguf, tiny-Q4_0.gguf"):
        opened("acme/tiny")
    [file] = opened(name).weight_files
    assert names(file.parents[1]) == {"small", "small/tiny-Q8_0.gguf"}
    assert opened(name).fingerprint == opened(tmp_path / "m.gguf").fingerprint
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened(name).weight_files == (file,)
    with pytest.raises(StartupError, match="not fully cached"):
        opened("acme/tiny:Q4_0")


@pytest.mark.parametrize(
    ("name", "sentence"), [("adapter_config.json", "is a LoRA adapter"), ("tiny.gguf", "GGUF")]
)
def test_a_repository_in_another_format_is_explained(hub, name, sentence):
    hub.files = {name: b"{}"}
    with pytest.raises(StartupError, match=sentence):
        opened("acme/tiny")


@pytest.mark.slow
def test_judging_a_config_in_a_folder_asks_the_hub_nothing(hub, tmp_path):
    """gpt_neo's module looks for a kernel on the hub as it is imported, so this needs a process."""
    (tmp_path / "config.json").write_text('{"model_type": "gpt_neo"}')
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    ran = subprocess.run(
        [sys.executable, "-c", JUDGE, tmp_path],
        env=os.environ | {"HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": "0"},
        capture_output=True,
        text=True,
    )
    assert "does not let attention be replaced" in ran.stderr
    assert hub.paths == []


def test_an_embedders_modules_are_downloaded_with_it(hub, tmp_path_factory):
    source = write_embedder(tmp_path_factory.mktemp("embedder"), dense=[{"out_features": 8}])
    files = (file for file in source.rglob("*") if file.is_file())
    hub.files = {str(file.relative_to(source)): file.read_bytes() for file in files}
    hub.files |= {"2_Dense/pytorch_model.bin": b"a pickle", "onnx/config.json": b"{}"}
    fetched = opened("acme/tiny")
    assert names(fetched.folder) == names(source)
    assert fetched.fingerprint == opened(source).fingerprint
