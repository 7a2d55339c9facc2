"""Grouped-query attention with rope, over the paged KV cache.

One product gives a rank's queries, keys and values, and after them its output gates if there are
any. One kernel norms, rotates and stores them, and another attends.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gpu_worker.checkpoint.config import AttentionConfig
from gpu_worker.distributed.sharding import Heads, share_heads
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.ops import AttentionSpec, HeadNorm, KVCache, Parts
from gpu_worker.kv_cache.spec import CacheSpec, KVCacheSpec, SharedCacheSpec
from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.layers.linear import ColumnParallelLinear, RowParallelLinear
from gpu_worker.layers.norm import NormedInput
from gpu_worker.layers.rope import mrope_table
from gpu_worker.quantization.method import Projection


class Attention:
    def __init__(
        self, build: LayerBuilder, name: str, layer: AttentionConfig, inputs: int | None = None
    ) -> None:
        """`inputs` is the width of what it reads, if that is not the hidden size."""
        group, dim = build.group, layer.head_dim
        heads = share_heads(layer.heads, layer.kv_heads, group.tp_size, group.tp_rank)
        self.parts: Parts = "qk" if layer.keys_as_values else "qkv"
        self.cache_spec: CacheSpec
        if layer.kv_source is None:
            plain = KVCacheSpec(len(heads.kv), dim, build.weights.dtype, layer.window)
            self.cache_spec = build.storage.of_heads(
                plain, build.weights, name, layer.kv_heads, heads.kv
            )
            if layer.qkv_bias and group.tp_rank == 0:
                build.storage.check_key_bias(build.weights, name)
        else:
            self.parts = "q"
            self.cache_spec = SharedCacheSpec(build.stage_layers.index(layer.kv_source))
            # Gemma 4 was published with these, though nothing reads them.
            build.weights.skip(f"{name}.{module}" for module in ("k_proj", "v_proj", "k_norm"))
        projections = _projections(name, layer, heads, self.parts)
        self.qkv_proj = ColumnParallelLinear(
            build, f"{name}.qkv_proj", projections, layer.qkv_bias, inputs
        )
        self.o_proj = RowParallelLinear(
            build, f"{name}.o_proj", layer.heads * dim, _rows(heads.query, dim), layer.output_bias
        )
        self.gate_width = len(heads.query) * dim if layer.output_gate else 0
        self.norm = QKNorm(build, name, layer, heads) if layer.qk_norm else None
        sinks = None
        if layer.sinks:
            sinks = build.weights.read(f"{name}.sinks", (layer.heads,), heads.query).float()
        self.spec = AttentionSpec(layer.scale, layer.window, layer.softcap, sinks)
        self.ops, self.cos_sin = build.ops, build.cos_sin(layer.rope)
        self.spread, self.two_way = layer.rope.still > 0, layer.two_way
        axes = layer.rope.axes
        self.axes = torch.tensor(2 * axes, device=build.weights.device) if axes else None
        self.query_scales = build.query_scales(layer.query_scale) if layer.query_scale else None

    def __call__(self, x: NormedInput, cache: KVCache, batch: ForwardBatch) -> Tensor:
        queries, gates = self.store(x, cache, batch)
        attended = self.ops.attention(queries, cache, batch, self.spec)
        if self.two_way and batch.images:
            self.ops.attend_two_way(queries, cache, batch, self.spec, attended)
        attended = attended.flatten(1)
        if gates is not None:
            attended = self.ops.act_and_mul(gates, attended, "sigmoid")
        return self.o_proj(attended, batch)

    def store(
        self, x: NormedInput, cache: KVCache, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor | None]:
        """Write the keys and values. Returns the queries, and any gates."""
        qkv, gates = self.qkv_proj.after_norm(x, batch), None
        if self.gate_width:
            qkv, gates = qkv[:, : -self.gate_width], qkv[:, -self.gate_width :]
        norm, cos_sin = self.norm(qkv) if self.norm else None, self.cos_sin
        if batch.images and self.axes is not None:
            cos_sin, batch = batch.once("M-RoPE", partial(mrope_table, cos_sin, self.axes, batch))
        queries = self.ops.rope_and_store(
            qkv, cos_sin, cache, batch, norm, self.parts, self.query_scales, self.spread
        )
        return queries, gates


class QKNorm:
    """What the rope kernel needs to norm queries and keys.

    A norm over a whole projection spans heads on other ranks, so its mean square is all-reduced.
    """

    def __init__(
        self, build: LayerBuilder, name: str, layer: AttentionConfig, heads: Heads
    ) -> None:
        self._ops, self._group, dim = build.ops, build.group, layer.head_dim
        self._whole = layer.qk_norm == "projection"

        def weight(module: str, count: int, own: range) -> Tensor:
            if not self._whole:
                return build.norm(f"{name}.{module}", dim)
            return build.norm(f"{name}.{module}", count * dim)[own.start * dim : own.stop * dim]

        queries = weight("q_norm", layer.heads, heads.query)
        keys = weight("k_norm", layer.kv_heads, heads.kv) if layer.kv_source is None else None
        self._norm = HeadNorm(queries, keys, build.config.norm_eps, layer.value_norm)
        ranks = build.group.tp_size
        shares = [share_heads(layer.heads, layer.kv_heads, ranks, rank) for rank in range(ranks)]
        copies = sum(other.kv == heads.kv for other in shares)  # each adds the same squares
        self._widths = (len(heads.query) * dim, len(heads.kv) * dim)
        self._factors = (1 / (layer.heads * dim), 1 / (layer.kv_heads * dim * copies))

    def __call__(self, qkv: Tensor) -> HeadNorm:
        if not self._whole:
            return self._norm
        own = self._ops.sum_squares(qkv, self._widths, self._factors)
        return replace(self._norm, mean_squares=self._group.all_reduce(own))


def _projections(name: str, layer: AttentionConfig, heads: Heads, parts: Parts) -> list[Projection]:
    dim, q_proj = layer.head_dim, f"{name}.q_proj"
    keys_and_values = [
        Projection(f"{name}.{part}_proj", layer.kv_heads * dim, _rows(heads.kv, dim))
        for part in parts[1:]
    ]
    if not layer.output_gate:
        return [Projection(q_proj, layer.heads * dim, _rows(heads.query, dim)), *keys_and_values]
    halves = [
        Projection(q_proj, 2 * layer.heads * dim, range(half * dim, (half + 1) * dim))
        for half in _rows(heads.query, 2)
    ]
    return [*halves[::2], *keys_and_values, *halves[1::2]]


def _rows(heads: range, dim: int) -> range:
    return range(heads.start * dim, heads.stop * dim)
