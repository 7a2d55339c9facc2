"""The kernels that a test runs on."""

from gpu_worker.kernels.select import Backends, find_backends


def fastest_ops(device):
    """Unchecked, and on a GPU with every choice at its default."""
    return find_backends(device).by_speed[0]


def use_backends(monkeypatch, *by_speed):
    """Runners that are loaded from now on find only these `Ops`."""
    monkeypatch.setattr("gpu_worker.startup.parts.find_backends", lambda *_: Backends(by_speed))
