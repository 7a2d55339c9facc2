"""Where a load at run time may come from."""

import os

import pytest
from typer.testing import CliRunner

from gpu_worker.lora.sources import CONFIG_FILE, WEIGHT_FILES, SourceError, locate
from octavo.cli.main import build_app
from octavo_core.protocol.adapters import AdapterFault
from octavo_core.runtime import logs
from octavo_core.settings.worker import WorkerSettings
from tests.support.fake_adapters import write_adapter
from tests.support.fake_hub import COMMIT

pytestmark = pytest.mark.usefixtures("hub_guard")


def allowing(*places):
    return WorkerSettings(enable_lora=True, allowed_lora_sources=tuple(map(str, places)))


def fault_of(path, settings):
    with pytest.raises(SourceError) as caught:
        locate(str(path), settings, trusted=False)
    return caught.value.fault


@pytest.fixture
def allowed(tmp_path):
    for name in ("allowed/inside", "allowed-too", "outside"):
        write_adapter(tmp_path / name, name)
    return tmp_path / "allowed"


def test_nothing_is_allowed_by_default_but_the_operators_own(allowed):
    assert fault_of(allowed / "inside", allowing()) is AdapterFault.NOT_ALLOWED
    assert locate(str(allowed / "inside"), allowing(), trusted=True).folder == allowed / "inside"


@pytest.mark.parametrize(
    "path", ["../outside", "inside/../../outside", "../allowed-too", "../absent", "link", "leaky"]
)
def test_no_path_or_link_leaves_an_allowed_folder(allowed, path):
    (allowed / "link").symlink_to(allowed.parent / "outside")
    write_adapter(allowed / "leaky", "")
    (weights := allowed / "leaky" / WEIGHT_FILES[0]).unlink()
    weights.symlink_to(allowed.parent / "outside" / WEIGHT_FILES[0])
    assert fault_of(allowed / path, allowing(allowed)) is AdapterFault.NOT_ALLOWED


def test_links_that_stay_inside_are_followed(allowed, tmp_path):
    (allowed / "latest").symlink_to("inside")
    (mount := tmp_path / "mount").symlink_to(allowed)
    found = locate(str(mount / "latest"), allowing(mount), trusted=False)
    assert found == (allowed / "inside", str(mount / "latest"))


def test_what_is_no_folder_of_plain_files_is_refused_unopened(allowed):
    (allowed / "pipe").mkdir()
    os.mkfifo(allowed / "pipe" / CONFIG_FILE)
    assert fault_of(allowed / "pipe", allowing(allowed)) is AdapterFault.INVALID
    for name in ("absent", "x" * 900):
        assert fault_of(allowed / name, allowing(allowed)) is AdapterFault.NOT_FOUND


@pytest.mark.parametrize("weights", WEIGHT_FILES)
@pytest.mark.parametrize("place", ["hub:acme", "hub:ACME/tiny"])
def test_an_allowed_repository_is_fetched_and_pinned_to_its_commit(hub, place, weights):
    hub.files = {CONFIG_FILE: b"{}", weights: b"weights", "optimizer.pt": b"large"}
    folder, path = locate("acme/tiny", allowing(place), trusted=False)
    assert {file.name for file in folder.iterdir()} == {CONFIG_FILE, weights}
    assert path == f"acme/tiny@{COMMIT}"
    assert locate(path, allowing(place), trusted=False) == (folder, path)
    assert fault_of("acme/tiny@nightly", allowing(place)) is AdapterFault.NOT_FOUND


@pytest.mark.parametrize("place", ["hub:acm", "hub:acme/tin", "hub:tiny", "/acme"])
def test_the_hub_is_not_asked_for_another_repository(hub, place):
    assert fault_of("acme/tiny", allowing(place)) is AdapterFault.NOT_ALLOWED
    assert not hub.paths


def test_a_folder_cannot_pass_for_an_allowed_repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_adapter("acme/tiny", "local")
    assert fault_of("acme/tiny", allowing("hub:acme")) is AdapterFault.NOT_ALLOWED


def test_download_fetches_the_adapters_too(hub, hub_folder, monkeypatch):
    monkeypatch.setattr(logs, "configure", lambda *_: None)
    hub.files = {CONFIG_FILE: b"{}", WEIGHT_FILES[0]: b"weights"}
    line = ["download", str(hub_folder), "--enable-lora", "--lora-modules", "tune=acme/tiny"]
    model, adapter = CliRunner().invoke(build_app(), line).stdout.split()
    assert model == str(hub_folder) and WEIGHT_FILES[0] in os.listdir(adapter)  # noqa: PTH208
