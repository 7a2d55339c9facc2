"""Fake ranks, for tests of sharding that start no process."""

import threading

from gpu_worker.distributed.group import Group


def fake_groups(size, expert_parallel):
    """Ranks that are threads."""
    barrier, parts = threading.Barrier(size, timeout=60), [None] * size

    class FakeGroup(Group):
        def _gather(self, own):
            parts[self.rank] = own
            barrier.wait()
            everyone = list(parts)
            barrier.wait()
            return everyone

        def _sum(self, partial):
            return sum(self._gather(partial))

    return [FakeGroup(rank=r, tp_size=size, expert_parallel=expert_parallel) for r in range(size)]
