import pytest

from octavo.supervisor.devices import share_devices
from octavo_core.errors import StartupError


@pytest.mark.parametrize(("quota", "ranks", "threads"), [(4, 1, "2"), (4, 4, "1"), (99, 2, "16")])
def test_cpu_replicas_share_the_containers_quota(monkeypatch, quota, ranks, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr("octavo_core.runtime.cgroup.cpu_quota", lambda *_: quota)
    assert share_devices("cpu", 2, ranks) == [{"OMP_NUM_THREADS": threads}] * 2


def test_each_replica_gets_its_own_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    shares = [share["CUDA_VISIBLE_DEVICES"] for share in share_devices("auto", 2, 2)]
    assert shares == ["4,5", "6,7"]
    with pytest.raises(StartupError, match="needs 6 GPUs, but 4 are visible"):
        share_devices("auto", 3, 2)
