"""The memory and CPU time that this process really has.

Inside a container the machine's totals are misleading: the limits that count are those of the
process's control group and of every group above it, in either version of the cgroup interface.
"""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

MOUNT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")

# Limit, usage, and the lines of memory.stat for file cache, in the order that it is given up.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file", "active_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file", "total_active_file"),
)


def available_memory(
    mount: Path = MOUNT, membership: Path = MEMBERSHIP, *, all_file_cache: bool = False
) -> int:
    """Bytes that can still be taken without swapping or meeting a limit.

    With `all_file_cache`, that includes the cache of files that have been used of late.
    """
    available = psutil.virtual_memory().available
    for group in _groups("memory", mount, membership):
        for limit_file, usage_file, inactive, active in _MEMORY_FILES:
            # A missing file is the other version's; "max" is no limit.
            with contextlib.suppress(OSError, ValueError):
                limit = int((group / limit_file).read_text())
                usage = int((group / usage_file).read_text())
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cache = int(stat.get(inactive, 0)) + all_file_cache * int(stat.get(active, 0))
                available = min(available, limit - usage + cache)
    return max(available, 0)


def available_cores(
    allowed: int | None = None, mount: Path = MOUNT, membership: Path = MEMBERSHIP
) -> int:
    """How many of the `allowed` cores, by default those of its affinity, the quota keeps busy."""
    if allowed is None:
        linux = hasattr(os, "sched_getaffinity")
        allowed = len(os.sched_getaffinity(0)) if linux else os.cpu_count() or 1
    return max(1, int(min(allowed, cpu_quota(mount, membership))))


def cpu_quota(mount: Path = MOUNT, membership: Path = MEMBERSHIP) -> float:
    """How many cores' worth of time the process may use; infinite if there is no quota."""
    cores = math.inf
    for group in _groups("cpu", mount, membership):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                words = " ".join((group / name).read_text() for name in files).split()
                quota, period = map(int, words)
                if quota > 0:
                    cores = min(cores, quota / period)
    return cores


def _groups(controller: str, mount: Path, membership: Path) -> Iterator[Path]:
    """The folders of the process's groups and their ancestors. Some may not be mounted."""
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root = mount / controller if controllers else mount
        group = Path(path.lstrip("/"))
        yield from (root / folder for folder in (group, *group.parents))
