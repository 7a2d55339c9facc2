import math

import psutil
import pytest

from octavo_core.runtime.cgroup import available_cores, available_memory, cpu_quota

MB = 2**20
VERSION_2 = {
    "membership": "0::/pod/app\n",
    "pod/memory.max": f"{100 * MB}\n",
    "pod/memory.current": f"{70 * MB}\n",
    "pod/memory.stat": f"anon 1\ninactive_file {20 * MB}\nactive_file {5 * MB}\n",
    "pod/cpu.max": "150000 100000\n",
    "pod/app/memory.max": "max\n",
    "pod/app/memory.current": "1\n",
    "pod/app/memory.stat": "inactive_file 0\n",
    "pod/app/cpu.max": "max 100000\n",
}
# Inside a container the path names the host's hierarchy, and only its own group is mounted.
VERSION_1 = {
    "membership": "5:pids:/docker/1\n4:memory:/docker/1\n1:cpu,cpuacct:/docker/1\n",
    "memory/memory.limit_in_bytes": f"{100 * MB}\n",
    "memory/memory.usage_in_bytes": f"{70 * MB}\n",
    "memory/memory.stat": (
        f"inactive_file 1\ntotal_inactive_file {20 * MB}\ntotal_active_file {5 * MB}\n"
    ),
    "cpu/cpu.cfs_quota_us": "150000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
}
UNLIMITED = VERSION_1 | {
    "memory/memory.limit_in_bytes": "9223372036854771712\n",
    "cpu/cpu.cfs_quota_us": "-1\n",
}


def mounted(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder, folder / "membership"


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_the_tightest_limit_counts_and_file_cache_does_not(tmp_path, files):
    assert available_memory(*mounted(tmp_path, files)) == 50 * MB
    assert available_memory(*mounted(tmp_path, files), all_file_cache=True) == 55 * MB
    assert cpu_quota(*mounted(tmp_path, files)) == 1.5


@pytest.mark.parametrize("files", [UNLIMITED, {}], ids=["no limit", "no cgroups"])
def test_without_a_limit_the_machine_counts(tmp_path, files):
    assert 50 * MB < available_memory(*mounted(tmp_path, files)) <= psutil.virtual_memory().total
    assert cpu_quota(*mounted(tmp_path, files)) == math.inf


@pytest.mark.parametrize(
    ("allowed", "quota", "cores"), [(64, 450000, 4), (2, 450000, 2), (64, 50000, 1), (64, -1, 64)]
)
def test_cores_are_the_fewer_of_affinity_and_quota(tmp_path, monkeypatch, allowed, quota, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(allowed))
    files = VERSION_1 | {"cpu/cpu.cfs_quota_us": f"{quota}\n"}
    assert available_cores(None, *mounted(tmp_path, files)) == cores
