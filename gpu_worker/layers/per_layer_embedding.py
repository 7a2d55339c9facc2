"""Per-layer embeddings, as Gemma 4's small models have.

Besides its usual embedding, a token has a short vector for every layer. The table is as large as
the rest of the model, but a step reads only one row of it for each token. A third block in each
layer gates that vector by the residual stream and adds the result to the stream.

A pipeline stage holds only its own layers' columns of the table.
"""

from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.layers.embedding import VocabParallelEmbedding, rounded
from gpu_worker.layers.linear import ColumnParallelLinear, RowParallelLinear
from gpu_worker.quantization.method import Projection


class PerLayerEmbedding:
    def __init__(self, build: LayerBuilder) -> None:
        config, layers = build.config, build.stage_layers
        self.size = size = config.per_layer_embedding_size
        width, own = config.layers * size, range(layers.start * size, layers.stop * size)
        self.table = VocabParallelEmbedding(build, "model.embed_tokens_per_layer", (width, own))
        name = "model.per_layer_model_projection"
        self.projection = ColumnParallelLinear(build, name, [Projection(name, width, own)], False)
        # The vectors are (norm(projection / sqrt(hidden)) + row * sqrt(size)) / sqrt(2). The first
        # two roots move into the norm's settings, so that a row is added as it is stored.
        root = rounded(size**0.5, build.weights.dtype)
        self.norm = build.norm("model.per_layer_projection_norm", size).float() / root
        self.eps, self.scale = config.norm_eps * config.hidden_size, root / 2**0.5
        self.ops, self.pad_token_id = build.ops, config.pad_token_id

    def __call__(self, embeddings: Tensor, batch: ForwardBatch) -> tuple[Tensor, ...]:
        """[tokens, size] for each of this stage's layers, from the tokens' usual embeddings."""
        normed, _ = self.ops.rms_norm(self.projection(embeddings, batch), self.norm, self.eps)
        token_ids = batch.token_ids
        if batch.images:
            token_ids = token_ids.index_fill(0, batch.images.indices, self.pad_token_id)
        vectors = self.ops.scale(self.ops.add(normed, self.table(token_ids)), self.scale)
        return vectors.chunk(vectors.shape[1] // self.size, dim=1)


class PerLayerBlock:
    """It is split over ranks as an MLP is, with the token's vector in the place of `up`."""

    def __init__(self, build: LayerBuilder, name: str) -> None:
        size = build.config.per_layer_embedding_size
        self.shard = shard = build.share(size)
        gate = Projection(f"{name}.per_layer_input_gate", size, shard)
        self.gate = ColumnParallelLinear(build, gate.name, [gate], bias=False)
        self.down = RowParallelLinear(build, f"{name}.per_layer_projection", size, shard, False)
        self.norm = build.norm(f"{name}.post_per_layer_input_norm")
        self.ops, self.eps = build.ops, build.config.norm_eps

    def __call__(self, stream: Tensor, vectors: Tensor, batch: ForwardBatch) -> Tensor:
        own = vectors[:, self.shard.start : self.shard.stop]
        gated = self.ops.act_and_mul(self.gate(stream, batch), own, "gelu_tanh")
        return self.ops.rms_norm(self.down(gated, batch), self.norm, self.eps)[0]
