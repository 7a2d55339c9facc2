"""The operations that are the same few PyTorch calls on a GPU and on a CPU."""

from functools import partial
from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.kernels.dense_table import DenseTable
from gpu_worker.kernels.ops import HeadLinear, KVCache, Linear, Ops, Table
from gpu_worker.kernels.pytorch.encoder import TorchEncoderOps
from gpu_worker.kernels.pytorch.quantized import TorchQuantizedOps
from gpu_worker.kernels.pytorch.two_way import attend_two_way


class CommonOps(TorchQuantizedOps, TorchEncoderOps):
    """The part of `Ops` that every backend but the native one shares."""

    launcher: None = None
    attend_two_way = staticmethod(attend_two_way)

    def rounding_weights(self) -> Self:
        return self

    def view_cache(self, memory: Tensor, block_size: int, kv_heads: int, head_dim: int) -> KVCache:
        # Keys, then values, each by head: what one head reads from a block is one run of memory.
        halves = memory.view(len(memory), 2, kv_heads, block_size, head_dim)
        return KVCache(halves[:, 0], halves[:, 1])

    def prepare_head_linear(self, weight: Tensor) -> HeadLinear:
        return partial(_multiply_heads, weight.contiguous().mT)

    def prepare_table(self, table: Tensor, dtype: torch.dtype) -> Table:
        return DenseTable(cast(Ops, self), table, dtype)

    def embed(self, table: Tensor, token_ids: Tensor, first: int | None = None) -> Tensor:
        if first is None:
            return F.embedding(token_ids, table)
        rows = token_ids - first
        nearest = rows.clamp(0, len(table) - 1)
        return F.embedding(nearest, table).masked_fill_((rows != nearest)[:, None], 0)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x.mul_(factor)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return x.div_(cap).tanh_().mul_(cap)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y


def _multiply_heads(weight: Tensor, x: Tensor) -> Tensor:
    """A batched product goes head by head, and can write its rows token by token."""
    out = x.new_empty(*x.shape[:2], weight.shape[2])
    torch.bmm(x.transpose(0, 1), weight, out=out.transpose(0, 1))
    return out


def widened(linear: Linear, weight: Tensor) -> Linear:
    """As a `wide` product: it takes any float type, and returns float32."""
    dtype = weight.dtype
    return lambda x: linear(x.to(dtype)).float()
