"""The gated delta net, a mixer with recurrent state. `kernels/delta_net.py` has the idea.

Ranks split its heads as they do attention's: each takes some value heads and the key heads that
those read, so only the output projection needs an all-reduce.
"""

import torch
from torch import Tensor

from gpu_worker.checkpoint.config import DeltaNetConfig
from gpu_worker.distributed.group import Group
from gpu_worker.distributed.sharding import Heads, share_heads
from gpu_worker.kernels.delta_net import DeltaNetShape, DeltaNetWeights
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.state_cache import StateCache
from gpu_worker.kv_cache.spec import StateCacheSpec
from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.layers.linear import ColumnParallelLinear, RowParallelLinear
from gpu_worker.layers.norm import NormedInput
from gpu_worker.quantization.method import Projection


class DeltaNet:
    def __init__(self, build: LayerBuilder, name: str, layer: DeltaNetConfig) -> None:
        heads = _heads_of(layer, build.group)
        parts = (_interleaved if layer.interleaved else _separate)(name, layer, heads)
        self.in_proj = ColumnParallelLinear(build, f"{name}.in_proj", parts, bias=False)
        values = _columns(heads.query, layer.value_dim)
        self.out_proj = RowParallelLinear(
            build, f"{name}.out_proj", layer.value_heads * layer.value_dim, values, bias=False
        )

        def read(part: str, shape: tuple[int, ...], *rows: range) -> Tensor:
            """Some are published in float32, so none is rounded to the model's type."""
            own = (*map(len, rows), *shape[len(rows) :])
            out = torch.empty(own, dtype=torch.float32, device=build.weights.device)
            build.weights.read_into(out, f"{name}.{part}", shape, *rows)
            return out

        stored = (_channels(layer), 1, layer.taps)
        filters = [read("conv1d.weight", stored, rows) for rows in _own_channels(layer, heads)]
        self.net = DeltaNetWeights(
            shape=shape_of(layer, build.group, build.max_drafts),
            conv=torch.cat(filters)[:, 0].T.contiguous(),
            rates=read("A_log", (layer.value_heads,), heads.query).exp(),
            step_bias=read("dt_bias", (layer.value_heads,), heads.query),
            norm=read("norm.weight", (layer.value_dim,)),
            eps=build.config.norm_eps,
        )
        self.cache_spec = StateCacheSpec(self.net.shape.slot_bytes)
        self.ops = build.ops

    def __call__(self, x: NormedInput, cache: StateCache, batch: ForwardBatch) -> Tensor:
        projected = self.in_proj.after_norm(x, batch)
        return self.out_proj(self.ops.delta_net(projected, self.net, cache, batch), batch)


def shape_of(layer: DeltaNetConfig, group: Group, max_drafts: int) -> DeltaNetShape:
    heads = _heads_of(layer, group)
    return DeltaNetShape(
        key_heads=len(heads.kv),
        value_heads=len(heads.query),
        key_dim=layer.key_dim,
        value_dim=layer.value_dim,
        taps=layer.taps,
        lag=max_drafts,
    )


def _heads_of(layer: DeltaNetConfig, group: Group) -> Heads:
    """Value heads take the place of attention's query heads, and key heads that of its KV heads."""
    return share_heads(layer.value_heads, layer.key_heads, group.tp_size, group.tp_rank)


def _columns(heads: range, width: int, first: int = 0) -> range:
    return range(first + heads.start * width, first + heads.stop * width)


def _channels(layer: DeltaNetConfig) -> int:
    return 2 * layer.key_heads * layer.key_dim + layer.value_heads * layer.value_dim


def _own_channels(layer: DeltaNetConfig, heads: Heads) -> list[range]:
    """This rank's queries, keys and values among all of them."""
    keys = layer.key_heads * layer.key_dim
    return [
        _columns(heads.kv, layer.key_dim),
        _columns(heads.kv, layer.key_dim, keys),
        _columns(heads.query, layer.value_dim, 2 * keys),
    ]


def _separate(name: str, layer: DeltaNetConfig, heads: Heads) -> list[Projection]:
    """In the order of `DeltaNetShape.projections`."""
    qkv, count, width = f"{name}.in_proj_qkv", layer.value_heads, layer.value_dim
    return [
        *(Projection(qkv, _channels(layer), rows) for rows in _own_channels(layer, heads)),
        Projection(f"{name}.in_proj_z", count * width, _columns(heads.query, width)),
        Projection(f"{name}.in_proj_b", count, heads.query),
        Projection(f"{name}.in_proj_a", count, heads.query),
    ]


def _interleaved(name: str, layer: DeltaNetConfig, heads: Heads) -> list[Projection]:
    """The same, from two matrices that are each stored by key head."""
    readers = layer.value_heads // layer.key_heads
    # The readers of each of this rank's key heads that the rank holds.
    first = heads.query.start % readers
    own, one = range(first, first + len(heads.query) // len(heads.kv)), range(1)

    def pick(matrix: str, *runs: tuple[int, range, int]) -> list[Projection]:
        """A key head's rows are runs of heads: how many, which to take, and each one's width."""
        stride, offset, parts = sum(count * width for count, _, width in runs), 0, []
        for count, taken, width in runs:
            for key_head in heads.kv:
                rows = _columns(taken, width, key_head * stride + offset)
                parts.append(Projection(f"{name}.{matrix}", layer.key_heads * stride, rows))
            offset += count * width
        return parts

    key, value, logit = (1, one, layer.key_dim), (readers, own, layer.value_dim), (readers, own, 1)
    return [*pick("in_proj_qkvz", key, key, value, value), *pick("in_proj_ba", logit, logit)]
