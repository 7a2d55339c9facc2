"""Fake groups of ranks, for tests of sharding and pipelines that start no process."""

import threading
from collections import deque
from dataclasses import dataclass, field

import torch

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


@dataclass(frozen=True, kw_only=True)
class Unconnected(Group):
    """Notes each collective in place of running it."""

    calls: list = field(default_factory=list)

    def min(self, value, patience=None):
        return value

    def gather(self, value):
        return [value] * self.size

    def broadcast(self, tensor):
        self.calls.append(("broadcast", tensor.shape, tensor.dtype))

    def all_reduce(self, partial):
        assert partial.is_contiguous()  # as NCCL needs
        self.calls.append(("sum", partial.shape, partial.dtype))
        return partial

    def all_gather(self, columns):
        self.calls.append(("join", columns.shape, columns.dtype))
        return torch.cat([columns] * self.tp_size, dim=1)


class Pipeline:
    """An engine that takes each plan through its stages in turn."""

    def __init__(self, stages):
        self.spec, self._stages = stages[0].spec, stages

    def launch(self, plan):
        sent, passes = deque(), []
        for stage in self._stages:
            receive = (lambda tensor: tensor.copy_(sent.popleft())) if passes else None
            passes.append(stage.forward(plan, receive))
            assert not sent
            sent.extend(passes[-1].outgoing)
        output = self._stages[-1].collect(passes.pop())
        return PipedStep(output, list(zip(self._stages[:-1], passes, strict=True)))


@dataclass
class PipedStep:
    output: object
    earlier: list

    def result(self):
        result = self.output.result()
        for stage, launched in self.earlier:
            stage.absorb(launched, result)
        return result
