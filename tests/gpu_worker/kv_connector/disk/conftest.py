import pytest

from gpu_worker.kv_connector.disk import DiskTier, threads
from tests.gpu_worker.kv_connector.disk.contents import SHAPE, room_for


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
def start(path, monkeypatch):
    monkeypatch.setattr(threads, "TICK_SECONDS", 0.02)
    started = []

    def start(blocks=16, shape=SHAPE, at=path, **more):
        heard = []
        started.append(DiskTier(str(at), room_for(blocks), shape, heard.extend, **more))
        started[-1].heard = heard
        return started[-1]

    yield start
    for each in started:
        each.close()
