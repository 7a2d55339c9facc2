"""The operations of latent attention, over `csrc/latent.c` and the ordinary attention kernel."""

import torch
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.native.cache import latent_cache_fields
from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.kernels.native.linear import as_rows, weight_table
from gpu_worker.kernels.native.structs import Fields
from gpu_worker.kernels.ops import KVCache, LatentRope


class PackedHeadLinear:
    def __init__(self, launcher: Launcher, weights: list[Fields], dtype: torch.dtype) -> None:
        self._launcher, self._dtype = launcher, dtype
        self._heads, self._outputs = len(weights), weights[0]["outputs"]
        self._inputs = weights[0]["inputs"]
        self._panels: list[Tensor] = []  # kept alive, for the table holds only their addresses
        self._table = weight_table(weights, self._panels)

    def __call__(self, x: Tensor, /) -> Tensor:
        if x.shape[1:] != (self._heads, self._inputs):
            wanted = f"[tokens, {self._heads}, {self._inputs}]"
            raise ValueError(f"This layer takes {wanted}, not {list(x.shape)}")
        out = self._launcher.empty(len(x), self._heads * self._outputs, self._dtype)
        self._launcher.launch("head_linear", len(x), x=_by_head(x), weights=self._table, out=out)
        return torch.unflatten(out, 1, (self._heads, self._outputs))


def rope_and_store(
    launcher: Launcher,
    queries: Tensor,
    compressed: Tensor,
    rope: LatentRope,
    cache: KVCache,
    batch: ForwardBatch,
) -> Tensor:
    tokens, heads, dim = queries.shape
    out = launcher.empty(tokens, heads * dim, queries.dtype)
    launcher.launch(
        "latent_rope_and_store",
        tokens,
        queries=_by_head(queries),
        compressed=as_rows(compressed),
        norm_weight=rope.norm_weight,
        eps=rope.eps,
        cos_sin=rope.cos_sin,
        interleaved=rope.interleaved,
        positions=batch.positions,
        cache=latent_cache_fields(cache, queries.dtype, heads),
        slot_mapping=batch.slot_mapping,
        out=out,
    )
    return torch.unflatten(out, 1, (heads, dim))


def _by_head(x: Tensor) -> Fields:
    return {"first": x[:, 0], "count": x.shape[1], "stride": x.stride(1)}
