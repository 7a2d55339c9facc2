"""One layer of a decoder: a mixer and an MLP, each of which adds to the residual stream.

The addition is left to the norm that follows, which does both in one pass over memory, or has the
next product do both. So a layer takes and returns the stream in two parts, `x` and `residual`.
"""

from collections.abc import Callable

from torch import Tensor

from gpu_worker.checkpoint.config import LayerConfig, MoEConfig
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kv_cache.spec import LayerCache
from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.layers.mixer import MIXERS
from gpu_worker.layers.mlp import MLP
from gpu_worker.layers.moe import MoE
from gpu_worker.layers.norm import NormedInput
from gpu_worker.layers.per_layer_embedding import PerLayerBlock
from gpu_worker.quantization.expert_layout import as_stored

FeedForward = Callable[[NormedInput, ForwardBatch], Tensor]


class DecoderLayer:
    def __init__(self, build: LayerBuilder, name: str, layer: LayerConfig) -> None:
        """`name` begins the names of its tensors, as `model.layers.0` does."""
        self.config, self.ops = build.config, build.ops
        self.mixer_norm = build.norm(f"{name}.input_layernorm")
        self.mixer = MIXERS[type(layer.mixer)](build, f"{name}.{layer.mixer.module}", layer.mixer)
        self.mlp_norm = build.norm(f"{name}.post_attention_layernorm")
        self.after_mixer = self.after_mlp = None
        if self.config.post_norms:  # and there `post_attention_layernorm` means what it says
            self.after_mixer = self.mlp_norm
            self.mlp_norm = build.norm(f"{name}.pre_feedforward_layernorm")
            self.after_mlp = build.norm(f"{name}.post_feedforward_layernorm")
        self.mlp: FeedForward
        if isinstance(layer.mlp, MoEConfig):
            moe = as_stored(layer.mlp, name, build.weights)
            self.mlp = MoE(build, f"{name}.{moe.module}", moe)
        else:
            self.mlp = MLP(build, f"{name}.{layer.mlp.module}", layer.mlp)
        if layer.experts_beside:
            self.mlp = MLPAndExperts(build, name, self.mlp, layer.experts_beside)
        self.per_layer_block = None
        if self.config.per_layer_embedding_size:
            self.per_layer_block = PerLayerBlock(build, name)
        self.stream_scale = 1.0
        if self.config.layer_scalars:
            self.stream_scale = float(build.weights.read_raw(f"{name}.layer_scalar", (1,)))

    def __call__(
        self,
        x: Tensor,
        residual: Tensor | None,
        cache: LayerCache,
        batch: ForwardBatch,
        per_layer_embedding: Tensor | None = None,
        kept: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """With `kept`, only those tokens go on from the mixer, once all have left their KV."""
        ops, eps = self.ops, self.config.norm_eps
        normed = NormedInput(ops, x, residual, self.mixer_norm, eps)
        mixed = self.mixer(normed, cache, batch.for_group(cache.group))
        mixed = self._finished(mixed, self.after_mixer)
        stream = normed.stream()
        if kept is not None:
            mixed, stream = ops.embed(mixed, kept), ops.embed(stream, kept)
        normed = NormedInput(ops, mixed, stream, self.mlp_norm, eps)
        del mixed, stream  # a recording can give their memory to the MLP
        x, residual = self._finished(self.mlp(normed, batch), self.after_mlp), normed.stream()
        if self.per_layer_block and per_layer_embedding is not None:
            residual = ops.add(x, residual)
            x = self.per_layer_block(residual, per_layer_embedding, batch)
        if self.config.layer_scalars:
            return ops.scale(ops.add(x, residual), self.stream_scale), None
        return x, residual

    def _finished(self, output: Tensor, norm: Tensor | None) -> Tensor:
        """A mixer's or an MLP's output as it joins the stream."""
        if norm is not None:
            output, _ = self.ops.rms_norm(output, norm, self.config.norm_eps)
        scale = self.config.residual_scale
        return output if scale == 1 else self.ops.scale(output, scale)


class MLPAndExperts:
    """Gemma 4's experts work beside the MLP, and each branch has its own norms."""

    def __init__(self, build: LayerBuilder, name: str, mlp: FeedForward, moe: MoEConfig) -> None:
        self.mlp, self.experts = mlp, MoE(build, name, moe)
        self.after_mlp = build.norm(f"{name}.post_feedforward_layernorm_1")
        self.experts_norm = build.norm(f"{name}.pre_feedforward_layernorm_2")
        self.after_experts = build.norm(f"{name}.post_feedforward_layernorm_2")
        self.ops, self.eps = build.ops, build.config.norm_eps

    def __call__(self, x: NormedInput, batch: ForwardBatch) -> Tensor:
        ops, eps = self.ops, self.eps
        dense, _ = ops.rms_norm(self.mlp(x, batch), self.after_mlp, eps)
        routed = self.experts(NormedInput(ops, x.stream(), None, self.experts_norm, eps), batch)
        return ops.add(dense, ops.rms_norm(routed, self.after_experts, eps)[0])
