"""Where a rank stands in its replica, and the collectives that join it to the others.

Ranks are numbered stage by stage. Those that share a layer talk the most, and this makes them
neighbours, so they land on one machine:

    stage 0:  0 1 2 3      a row is a tensor group: it sums partial results in every layer
    stage 1:  4 5 6 7      a column hands hidden states down, once a step
"""

import functools
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gpu_worker.kernels.host_call import on_host

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Group:
    """One rank's view of the replica. Alone, every collective is the identity."""

    rank: int = 0
    tp_size: int = 1
    pp_size: int = 1
    expert_parallel: bool = False  # the tensor group holds whole experts, not slices of each
    local_size: int = 1  # ranks on this machine
    tp_group: "dist.ProcessGroup | None" = None

    @staticmethod
    def single() -> "Group":
        return Group()

    @property
    def size(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp_size

    @property
    def pp_rank(self) -> int:
        return self.rank // self.tp_size

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite the tensor with that of the tensor group's first rank."""
        if self.tp_size > 1:
            dist.broadcast(tensor, self.rank - self.tp_rank, group=self.tp_group)

    def all_reduce(self, partial: Tensor) -> Tensor:
        """Add up the tensor group's partial results, in place."""
        return partial if self.tp_size == 1 else on_host(self._sum, partial)

    def all_gather(self, columns: Tensor) -> Tensor:
        """Put the tensor group's [rows, n] side by side, as [rows, tp_size * n]."""
        if self.tp_size == 1:
            return columns
        width = self.tp_size * columns.shape[1]
        return on_host(lambda own: torch.cat(self._gather(own), dim=1), columns, width)

    def _sum(self, partial: Tensor) -> Tensor:
        if partial.is_cpu and self.tp_size > 2:
            # A ring starts each element's sum at a rank that depends on the size of the batch.
            # Adding in rank order keeps a row's bits the same in any batch.
            return partial.copy_(functools.reduce(torch.add, self._gather(partial)))
        dist.all_reduce(partial, group=self.tp_group)
        return partial

    def _gather(self, own: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(own) for _ in range(self.tp_size)]
        dist.all_gather(parts, own.contiguous(), group=self.tp_group)
        return parts

    def send(self, tensor: Tensor) -> "dist.Work":
        """Start passing a tensor to the next stage. It must not change until the work is done."""
        work = dist.isend(tensor.contiguous(), self.rank + self.tp_size)
        assert work is not None
        return work

    def receive(self, tensor: Tensor) -> None:
        """Fill a tensor with the next one that the stage before sends."""
        dist.recv(tensor, self.rank - self.tp_size)

    def gather(self, value: T) -> list[T]:
        """The values of all ranks of all stages. It waits for them: use it at start-up."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def min(self, value: int) -> int:
        """The least value over all ranks of all stages. It waits for them: use it at start-up."""
        if self.size == 1:
            return value
        least = torch.tensor([value], dtype=torch.int64)
        dist.all_reduce(least, dist.ReduceOp.MIN)
        return int(least)
