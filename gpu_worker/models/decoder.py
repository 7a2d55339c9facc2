"""Octavo's own decoder: one pipeline stage's layers over a flat batch of tokens.

Every activation is [tokens, hidden]. Only the mixers know where one request ends and the next
begins. Adding a layer's output to the residual stream is left to the norm that follows it, which
does both in one pass over memory, or has the next product do both. All arithmetic goes through
`Ops`, so a backend can record it.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from gpu_worker.checkpoint.weights import is_harmless
from gpu_worker.distributed.sharding import share
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.ops import KVCache, Ops
from gpu_worker.kv_cache.spec import KVCacheSpec
from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.layers.embedding import LMHead, VocabParallelEmbedding
from gpu_worker.layers.mixer import MIXERS
from gpu_worker.layers.mlp import MLP
from gpu_worker.layers.moe import MoE
from gpu_worker.layers.norm import NormedInput
from gpu_worker.models.model import ForwardOutput
from octavo_core.errors import StartupError

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


class DecoderLayer:
    def __init__(self, build: LayerBuilder, index: int) -> None:
        name, config, mixer = f"model.layers.{index}", build.config, build.config.mixers[index]
        self.mixer_norm = build.norm(f"{name}.input_layernorm")
        self.mixer = MIXERS[type(mixer)](build, f"{name}.{mixer.module}", mixer)
        self.mlp_norm = build.norm(f"{name}.post_attention_layernorm")
        self.mlp: Callable[[NormedInput, ForwardBatch], Tensor]
        if config.experts and index in config.experts.layers:
            self.mlp = MoE(build, f"{name}.{config.experts.module}", config.experts)
        else:
            self.mlp = MLP(build, f"{name}.mlp")
        self.config, self.ops = config, build.ops
        _refuse_unread(build, f"{name}.")

    def __call__(
        self, x: Tensor, residual: Tensor | None, cache: KVCache, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        ops, eps, scale = self.ops, self.config.norm_eps, self.config.residual_scale
        normed = NormedInput(ops, x, residual, self.mixer_norm, eps)
        mixed = _scaled(ops, self.mixer(normed, cache, batch.for_group(cache.group)), scale)
        normed = NormedInput(ops, mixed, normed.stream(), self.mlp_norm, eps)
        del mixed  # a recording can give its memory to the MLP
        return _scaled(ops, self.mlp(normed, batch), scale), normed.stream()


class Decoder:
    """A `Model` for the families in `checkpoint/families`."""

    def __init__(self, build: LayerBuilder) -> None:
        config, group = build.config, build.group
        self.config, self.ops = config, build.ops
        self.hidden_size = config.hidden_size
        self.capturable = True
        self.first_stage = group.pp_rank == 0
        self.last_stage = group.pp_rank == group.pp_size - 1
        # The largest tensors come first, so that their passing copies do not add to the peak.
        if self.first_stage:
            self.embedding = VocabParallelEmbedding(build, EMBEDDING)
        if self.last_stage:
            self.lm_head = LMHead(build, self._head_source(build))
            self.norm = build.norm("model.norm")
        self.windows: Sequence[int | None] = [mixer.window for mixer in config.mixers]
        self.layer_indices = indices = share(config.layers, group.pp_size, group.pp_rank)
        quiet = None if group.rank == 0 else True  # None shows the bar on a terminal only
        progress = tqdm(indices, "Loading weights", unit="layer", leave=False, disable=quiet)
        self.layers = [DecoderLayer(build, index) for index in progress]
        self.cache_specs: Sequence[KVCacheSpec] = [layer.mixer.cache_spec for layer in self.layers]
        _refuse_unread(build, f"model.layers.{config.layers}.")

    def embed(self, token_ids: Tensor) -> Tensor:
        return _scaled(self.ops, self.embedding(token_ids), self.config.embedding_scale)

    def forward(
        self,
        batch: ForwardBatch,
        caches: Sequence[KVCache],
        hidden: Tensor | None = None,
        aux_layers: Sequence[int] = (),
    ) -> ForwardOutput:
        x = self.embed(batch.token_ids) if hidden is None else hidden
        residual, aux = None, []
        for index, layer, cache in zip(self.layer_indices, self.layers, caches, strict=True):
            if index in aux_layers:
                aux.append(self._stream(x, residual))
            x, residual = layer(x, residual, cache, batch)
        if self.last_stage:
            x, _ = self.ops.rms_norm(x, self.norm, self.config.norm_eps, residual)
            return ForwardOutput(x, tuple(aux))
        return ForwardOutput(self._stream(x, residual), tuple(aux))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)

    def _stream(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return x if residual is None else self.ops.add(x, residual)

    def _head_source(self, build: LayerBuilder) -> str | VocabParallelEmbedding:
        """As in transformers, a head that is stored counts even if the config calls it tied."""
        if not self.config.tied_embeddings:
            return HEAD
        if f"{HEAD}.weight" not in build.weights.names:
            return self.embedding if self.first_stage else VocabParallelEmbedding(build, EMBEDDING)
        stored = VocabParallelEmbedding(build, HEAD)
        same = self.first_stage and torch.equal(stored.table, self.embedding.table)
        return self.embedding if same else stored


def _scaled(ops: Ops, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else ops.scale(x, factor)


def _refuse_unread(build: LayerBuilder, prefix: str) -> None:
    """A stored tensor that no layer asked for, such as a bias, means the output would be wrong."""
    for name in build.weights.names:
        if not name.startswith(prefix) or name in build.weights.used:
            continue
        # Other ranks may hold an expert.
        if is_harmless(name) or (build.group.expert_parallel and ".experts." in name):
            continue
        raise StartupError(
            f"The checkpoint holds {name}, which has no place in the "
            f"{build.config.model_type} model that its config.json describes."
        )
