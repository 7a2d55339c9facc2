"""Where a rank stands in its replica, and the collectives that join it to the others.

Ranks are numbered stage by stage. Those that share a layer talk the most, and this makes them
neighbours, so they land on one machine:

    stage 0:  0 1 2 3      a row is a tensor group: it sums partial results in every layer
    stage 1:  4 5 6 7      a column hands hidden states down, once a step

Under data-parallel attention a stage is several tensor groups, one for each attention rank:

    stage 0:  0 1 | 2 3    0 exchanges tokens with 2 in every layer of experts, and 1 with 3
    stage 1:  4 5 | 6 7
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gpu_worker.distributed.sharding import share
from gpu_worker.kernels.host_call import on_host

T = TypeVar("T")
# Fills a tensor with the next one that the stage before has sent.
Receive = Callable[[Tensor], None]


@dataclass(frozen=True, kw_only=True)
class Group:
    """One rank's view of the replica. Alone, every collective is the identity."""

    rank: int = 0
    tp_size: int = 1
    pp_size: int = 1
    dp_size: int = 1  # attention ranks
    expert_parallel: bool = False  # the tensor group holds whole experts, not slices of each
    local_size: int = 1  # ranks on this machine
    pads_exchange: bool = False  # tokens go to their experts in sizes that the host knows
    tp_group: "dist.ProcessGroup | None" = None
    dp_group: "dist.ProcessGroup | None" = None

    @staticmethod
    def single() -> "Group":
        return Group()

    @property
    def size(self) -> int:
        return self.stage_size * self.pp_size

    @property
    def stage_size(self) -> int:
        return self.tp_size * self.dp_size

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp_size

    @property
    def dp_rank(self) -> int:
        return self.rank // self.tp_size % self.dp_size

    @property
    def pp_rank(self) -> int:
        return self.rank // self.stage_size

    @property
    def leads(self) -> bool:
        """Whether it is the first of the ranks that serve its requests."""
        return self.tp_rank == 0 and self.pp_rank == 0

    def experts_of(self, count: int, dp_rank: int) -> range:
        """Those that the rank at this one's place in that attention rank holds, or slices of."""
        experts = share(count, self.dp_size, dp_rank)
        if not self.expert_parallel:
            return experts
        own = share(len(experts), self.tp_size, self.tp_rank)
        return experts[own.start : own.stop]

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

    def all_gather_rows(self, rows: Tensor) -> Tensor:
        """Those of every attention rank, in rank order. Each must give as many."""
        gathered = rows.new_empty(self.dp_size * len(rows), *rows.shape[1:])
        # Its older name, which is all that the oldest torch that we allow has, now warns.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        gather(gathered, rows, group=self.dp_group)
        return gathered

    def all_to_all(
        self, rows: Tensor, sent: list[int] | None = None, received: list[int] | None = None
    ) -> Tensor:
        """Deal runs of rows out to the attention ranks, of these lengths or else equal ones."""
        arrived = rows.new_empty(sum(received) if received else len(rows), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows, received, sent, group=self.dp_group)
        return arrived

    def send(self, tensor: Tensor) -> "dist.Work":
        """Start passing a tensor to the next stage. It must not change until the work is done."""
        work = dist.isend(tensor.contiguous(), self.rank + self.stage_size)
        assert work is not None
        return work

    def receive(self, tensor: Tensor) -> None:
        """Fill a tensor with the next one that the stage before sends."""
        dist.recv(tensor, self.rank - self.stage_size)

    def send_back(self, tensor: Tensor) -> None:
        """Overwrite the first stage's tensor with the last stage's. Other stages take no part."""
        distance = (self.pp_size - 1) * self.stage_size
        if distance and self.pp_rank == 0:
            dist.recv(tensor, self.rank + distance)
        elif distance and self.pp_rank == self.pp_size - 1:
            dist.send(tensor, self.rank - distance)

    def gather(self, value: T) -> list[T]:
        """The values of all ranks of all stages. It waits for them: use it at start-up."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def min(self, value: int, patience: timedelta = timedelta(0)) -> int:
        """The least value over all ranks of all stages. It waits for them: use it at start-up.

        Given a `patience`, it raises a RuntimeError if they take longer.
        """
        if self.size == 1:
            return value
        least = torch.tensor([value], dtype=torch.int64)
        work = dist.all_reduce(least, dist.ReduceOp.MIN, async_op=True)
        assert work is not None
        work.wait(patience)
        return int(least)
