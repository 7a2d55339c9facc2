"""A float embedding that is kept as it is stored."""

from functools import cached_property

import torch
from torch import Tensor

from gpu_worker.kernels.ops import Linear, Ops


class DenseTable:
    def __init__(self, ops: Ops, table: Tensor, dtype: torch.dtype) -> None:
        self.table, self._ops, self._dtype = table, ops, dtype

    def embed(self, token_ids: Tensor, first: int | None = None) -> Tensor:
        return self._ops.embed(self.table, token_ids, first).to(self._dtype)

    @cached_property
    def project(self) -> Linear:
        self.table = self.table.to(self._dtype)
        return self._ops.prepare_linear(self.table, None, True)
