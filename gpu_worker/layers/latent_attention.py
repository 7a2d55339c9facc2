"""Multi-head latent attention (MLA; DeepSeek-V2, arXiv 2405.04434).

Every head's key and value is a linear function, `kv_b_proj`, of one short vector: the token's
*latent*. Position enters through a further part of the key, which rope turns and all heads share.
Only those two are cached.

Keys and values are never formed. Since q . (W c) = (W^T q) . c, each head's query *absorbs* its key
matrix and is compared with the latents themselves. The head then averages latents, and its value
matrix is applied once, to that average.
"""

from torch import Tensor

from gpu_worker.checkpoint.config import LatentAttentionConfig
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.ops import KVCache, LatentRope
from gpu_worker.kv_cache.spec import LatentCacheSpec
from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.layers.linear import ColumnParallelLinear, RowParallelLinear
from gpu_worker.layers.norm import NormedInput
from gpu_worker.quantization.method import LinearSpec, Projection


class LatentAttention:
    """The ranks of a tensor group split the heads, and each keeps the whole cache."""

    def __init__(self, build: LayerBuilder, name: str, layer: LatentAttentionConfig) -> None:
        self.config, self.ops = layer, build.ops
        self.heads = build.share(layer.heads)
        self._load_inputs(build, name)
        self._load_absorbed(build, f"{name}.kv_b_proj")
        values = self._by_head(f"{name}.o_proj", layer.value_dim)
        self.o_proj = RowParallelLinear(build, values.name, values.outputs, values.rows, layer.bias)
        norm = build.norm(f"{name}.kv_a_layernorm", layer.latent_dim)
        self.rope = LatentRope(norm, layer.norm_eps, build.cos_sin(layer.rope), layer.interleaved)
        plain = LatentCacheSpec(layer.latent_dim, layer.rope.dim, build.weights.dtype)
        self.cache_spec = build.storage.of_latents(plain, build.weights, name)

    def __call__(self, x: NormedInput, cache: KVCache, batch: ForwardBatch) -> Tensor:
        plain, turned = self.store(x, cache, batch)
        absorbed, scale = self.absorb_keys(plain), self.config.scale
        latents = self.ops.latent_attention(absorbed, turned, cache, batch, scale)
        return self.o_proj(self.to_values(latents).flatten(1), batch)

    def store(self, x: NormedInput, cache: KVCache, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        """Write the cache. Returns the queries' two parts: without rope, and with it."""
        layer = self.config
        queries, compressed = self._project(x, batch)
        queries = queries.view(len(queries), len(self.heads), -1)
        plain, turning = queries.split_with_sizes([layer.nope_dim, layer.rope.dim], dim=2)
        return plain, self.ops.latent_rope_and_store(turning, compressed, self.rope, cache, batch)

    def _project(self, x: NormedInput, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        """The queries, and each token's latent with its rope key."""
        if not (rank := self.config.query_rank):
            normed = x.tensor()
            return self.q_proj(normed, batch), self.down_proj(normed, batch)
        down = self.down_proj.after_norm(x, batch)
        short = NormedInput(self.ops, down[:, :rank], None, self.query_norm, self.config.norm_eps)
        return self.q_proj.after_norm(short, batch), down[:, rank:]

    def _load_inputs(self, build: LayerBuilder, name: str) -> None:
        layer, rank = self.config, self.config.query_rank
        width = layer.latent_dim + layer.rope.dim
        parts = [Projection(f"{name}.kv_a_proj_with_mqa", width, range(width))]
        if rank:
            parts.insert(0, Projection(f"{name}.q_a_proj", rank, range(rank)))
            self.query_norm = build.norm(f"{name}.q_a_layernorm", rank)
        fused = f"{name}.fused_qkv_a_proj" if rank else parts[0].name
        self.down_proj = ColumnParallelLinear(build, fused, parts, layer.bias)
        module = "q_b_proj" if rank else "q_proj"
        queries = self._by_head(f"{name}.{module}", layer.nope_dim + layer.rope.dim)
        self.q_proj = ColumnParallelLinear(build, queries.name, [queries], False, inputs=rank)

    def _load_absorbed(self, build: LayerBuilder, name: str) -> None:
        """Half of the matrix is used transposed, so it is asked for unpacked."""
        layer, dim = self.config, self.config.latent_dim
        part = self._by_head(name, layer.nope_dim + layer.value_dim)
        spec = LinearSpec(name=name, parts=(part,), inputs=dim, columns=range(dim), exact=True)
        matrix = build.method.load_matrix(spec, build.weights)
        by_head = matrix.view(len(self.heads), -1, dim)
        self.absorb_keys = build.ops.prepare_head_linear(by_head[:, : layer.nope_dim].mT)
        self.to_values = build.ops.prepare_head_linear(by_head[:, layer.nope_dim :])

    def _by_head(self, name: str, dim: int) -> Projection:
        rows = range(self.heads.start * dim, self.heads.stop * dim)
        return Projection(name, self.config.heads * dim, rows)
