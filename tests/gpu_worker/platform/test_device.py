"""Which device a worker takes, and how many threads."""

from unittest.mock import Mock

import pytest
import torch

from gpu_worker.platform import device
from octavo_core.errors import StartupError
from octavo_core.settings.worker import WorkerSettings
from tests.support.driving import load


@pytest.fixture
def gpu_machine(tmp_path, monkeypatch):
    """Two mock cards, an Ampere and a Turing, and a folder that holds gcc and Python.h."""
    cuda = Mock(device_count=lambda: 2, get_device_capability=[(8, 0), (7, 5)].__getitem__)
    cuda.get_device_name.return_value = "Tesla T4"
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(device, "sysconfig", Mock(get_path=lambda *_: str(tmp_path)))
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("CC", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    for name in ("gcc", "Python.h"):
        (tmp_path / name).touch(0o755)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "missing", "compiler", "message"),
    [
        ("cuda:1", None, None, r"GPU 1 \(Tesla T4\).*7\.5.*Ampere.*--device"),
        ("auto", "gcc", None, "C compiler.*none is on PATH.*install gcc"),
        ("cuda", None, "icc", "C compiler.*CC names 'icc'"),
        ("cuda", "Python.h", None, "no Python.h.*python3-dev"),
    ],
)
def test_a_gpu_that_triton_cannot_use_gets_one_sentence(
    gpu_machine, monkeypatch, name, missing, compiler, message
):
    if missing:
        (gpu_machine / missing).unlink()
    if compiler:
        monkeypatch.setenv("CC", compiler)
    with pytest.raises(StartupError, match=message) as raised:
        load(gpu_machine, device=name)  # before any model is looked for
    assert ". " not in str(raised.value)
    assert device.choose_device(WorkerSettings(device="cpu")).type == "cpu"


@pytest.mark.parametrize("compiler", ["gcc", "clang", "named"])
def test_any_compiler_that_triton_would_find_will_do(gpu_machine, monkeypatch, compiler):
    path = (gpu_machine / "gcc").rename(gpu_machine / compiler)
    if compiler == "named":
        monkeypatch.setenv("CC", str(path))
    assert device.choose_device(WorkerSettings()) == torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("quota", "ranks", "variable", "threads"),
    [(3.5, 1, None, [3]), (0.5, 1, None, [1]), (99, 2, None, [8]), (2, 1, "5", [])],
)
def test_threads_keep_to_the_quota_unless_told_otherwise(
    monkeypatch, quota, ranks, variable, threads
):
    chosen = []
    monkeypatch.setattr(device.os, "environ", {"OMP_NUM_THREADS": variable} if variable else {})
    monkeypatch.setattr("octavo_core.runtime.cgroup.cpu_quota", lambda *_: quota)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    device.limit_threads(ranks)
    assert chosen == threads
