"""Grouped-query attention with rope, over the paged KV cache."""

from torch import Tensor

from gpu_worker.checkpoint.config import AttentionConfig
from gpu_worker.distributed.sharding import share_heads
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.ops import AttentionSpec, HeadNorm, KVCache
from gpu_worker.kv_cache.spec import KVCacheSpec
from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.layers.linear import ColumnParallelLinear, RowParallelLinear
from gpu_worker.layers.norm import NormedInput
from gpu_worker.quantization.method import Projection


class Attention:
    def __init__(self, build: LayerBuilder, name: str, layer: AttentionConfig) -> None:
        config, group, dim = build.config, build.group, layer.head_dim
        heads = share_heads(layer.heads, layer.kv_heads, group.tp_size, group.tp_rank)
        query = range(heads.query.start * dim, heads.query.stop * dim)
        kv = range(heads.kv.start * dim, heads.kv.stop * dim)
        parts = [
            Projection(f"{name}.q_proj", layer.heads * dim, query),
            Projection(f"{name}.k_proj", layer.kv_heads * dim, kv),
            Projection(f"{name}.v_proj", layer.kv_heads * dim, kv),
        ]
        self.qkv_proj = ColumnParallelLinear(build, f"{name}.qkv_proj", parts, layer.qkv_bias)
        self.o_proj = RowParallelLinear(
            build, f"{name}.o_proj", layer.heads * dim, query, layer.output_bias
        )
        self.norm = None
        if layer.qk_norm:
            norms = build.norm(f"{name}.q_norm", dim), build.norm(f"{name}.k_norm", dim)
            self.norm = HeadNorm(*norms, config.norm_eps)
        self.cache_spec = KVCacheSpec(len(heads.kv), dim, build.weights.dtype, layer.window)
        self.spec = AttentionSpec(layer.scale, layer.window, layer.softcap)
        self.ops, self.cos_sin = build.ops, build.cos_sin(layer.rope)

    def __call__(self, x: NormedInput, cache: KVCache, batch: ForwardBatch) -> Tensor:
        qkv = self.qkv_proj.after_norm(x, batch)
        queries = self.ops.rope_and_store(qkv, self.cos_sin, cache, batch, self.norm)
        attended = self.ops.attention(queries, cache, batch, self.spec)
        return self.o_proj(attended.flatten(1), batch)
