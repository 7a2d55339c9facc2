"""Defaults of grpcio that would hurt: a back-off of two minutes, and no safety across a fork."""

import ast
import tomllib

import grpc
import pytest

from octavo import Client
from octavo_core.runtime import rpc
from octavo_core.settings.service import ServiceSettings
from tests.support.programs import ROOT

# `subprocess` starts a fresh program, and runs Python between fork and exec only for preexec_fn.
FORKING = {"fork", "forkpty", "multiprocessing", "ProcessPoolExecutor", "preexec_fn"}


class Dialled(Exception):
    """Carries a channel's options, in place of a connection."""


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("caller", ["service", "client"])
def test_every_channel_caps_its_reconnect_backoff(monkeypatch, tmp_path, caller, tls):
    def dial(*arguments):
        raise Dialled(dict(arguments[-1]))

    for module in (grpc, grpc.aio):
        monkeypatch.setattr(module, "insecure_channel", dial)
        monkeypatch.setattr(module, "secure_channel", dial)
    (authority := tmp_path / "ca.pem").write_text("never parsed")
    ca = str(authority) if tls else None
    connect = {
        "service": lambda: rpc.dial_scheduler("127.0.0.1:1", ServiceSettings(internal_tls_ca=ca)),
        "client": lambda: Client("127.0.0.1:1", ca_file=ca).models(),
    }
    with pytest.raises(Dialled) as dialled:
        connect[caller]()
    [options] = dialled.value.args
    assert options["grpc.max_reconnect_backoff_ms"] <= 1000


def forks_in(source):
    names = {
        part
        for node in ast.walk(ast.parse(source))
        for field in ("id", "attr", "arg", "name", "module")
        for part in str(getattr(node, field, "")).split(".")
    }
    return names & FORKING


@pytest.mark.parametrize(
    "source",
    [
        "os.fork()",
        "import torch.multiprocessing as mp",
        "from multiprocessing.pool import Pool",
        "from concurrent.futures import ProcessPoolExecutor",
        "Popen(command, preexec_fn=os.setsid)",
    ],
)
def test_a_fork_would_be_noticed(source):
    assert forks_in(source)


def test_children_are_spawned_and_never_forked():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["importlinter"]["root_packages"]
    paths = [path for package in packages for path in (ROOT / package).rglob("*.py")]
    assert ROOT / "octavo/supervisor/child.py" in paths
    assert {path: found for path in paths if (found := forks_in(path.read_text()))} == {}
