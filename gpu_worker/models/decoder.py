"""Octavo's own decoder: one pipeline stage's layers over a flat batch of tokens.

Every activation is [tokens, hidden]. Only attention knows where one request ends and the next
begins. Adding a layer's output to the residual stream is left to the norm that follows it, which
does both in one pass over memory.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from gpu_worker.distributed.sharding import share
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.ops import KVCache
from gpu_worker.layers.linear import MLP, Attention, Builder, Embedding, LMHead
from gpu_worker.layers.moe import MoE
from gpu_worker.layers.rope import rope_table
from octavo_core.errors import StartupError

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Layer:
    def __init__(self, build: Builder, index: int) -> None:
        name, config = f"model.layers.{index}", build.config
        self.attention_norm = build.norm(f"{name}.input_layernorm")
        self.attention = Attention(build, f"{name}.self_attn", config.windows[index])
        self.mlp_norm = build.norm(f"{name}.post_attention_layernorm")
        self.mlp: Callable[[Tensor], Tensor]
        if config.experts and index in config.experts.layers:
            self.mlp = MoE(build, f"{name}.{config.experts.module}", config.experts)
        else:
            self.mlp = MLP(build, f"{name}.mlp")
        self.config, self.ops, self.group = config, build.ops, build.group
        _refuse_unread(build, f"{name}.")

    def __call__(
        self,
        x: Tensor,
        residual: Tensor | None,
        cos_sin: Tensor,
        cache: KVCache,
        batch: ForwardBatch,
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.ops.rms_norm(x, self.attention_norm, self.config.norm_eps, residual)
        x = self._complete(self.attention(x, cos_sin, cache, batch))
        x, residual = self.ops.rms_norm(x, self.mlp_norm, self.config.norm_eps, residual)
        return self._complete(self.mlp(x)), residual

    def _complete(self, partial: Tensor) -> Tensor:
        return _scaled(self.group.all_reduce(partial), self.config.residual_scale)


class Decoder:
    """A `Model` for the families in `families.py`."""

    def __init__(self, build: Builder, max_context: int) -> None:
        config, group, device = build.config, build.group, build.weights.device
        self.config, self.ops = config, build.ops
        self.hidden_size = config.hidden_size
        self.capturable = True
        self.first_stage = group.pp_rank == 0
        self.last_stage = group.pp_rank == group.pp_size - 1
        # The largest tensors come first, so that their passing copies do not add to the peak.
        if self.first_stage:
            self.embedding = Embedding(build, EMBEDDING)
        if self.last_stage:
            self.head = LMHead(build, self._output_embedding(build))
            self.norm = build.norm("model.norm")
        self.cos_sin = rope_table(config.rope, config.head_dim, max_context).to(device)
        indices = share(config.layers, group.pp_size, group.pp_rank)
        quiet = None if group.rank == 0 else True  # None shows the bar on a terminal only
        progress = tqdm(indices, "Loading weights", unit="layer", leave=False, disable=quiet)
        self.layers = [Layer(build, index) for index in progress]
        self.kv_shapes: Sequence[tuple[int, int]] = [
            layer.attention.kv_shape for layer in self.layers
        ]
        _refuse_unread(build, f"model.layers.{config.layers}.")

    def forward(
        self, batch: ForwardBatch, caches: Sequence[KVCache], hidden: Tensor | None = None
    ) -> Tensor:
        if self.first_stage:
            hidden = _scaled(self.embedding(batch.token_ids), self.config.embedding_scale)
        assert hidden is not None, "a later stage needs the hidden states of the one before"
        residual = None
        for layer, cache in zip(self.layers, caches, strict=True):
            hidden, residual = layer(hidden, residual, self.cos_sin, cache, batch)
        if self.last_stage:
            return self.ops.rms_norm(hidden, self.norm, self.config.norm_eps, residual)[0]
        return hidden if residual is None else hidden + residual

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)

    def _output_embedding(self, build: Builder) -> Embedding:
        """As in transformers, a head that is stored counts even if the config calls it tied."""
        tied = self.config.tied_embeddings
        if tied and HEAD not in build.weights.names:
            return self.embedding if self.first_stage else Embedding(build, EMBEDDING)
        head = Embedding(build, HEAD)
        if tied and self.first_stage and torch.equal(head.table, self.embedding.table):
            return self.embedding
        return head


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x.mul_(scale)


def _refuse_unread(build: Builder, prefix: str) -> None:
    """A stored tensor that no layer asked for, such as a bias, means the output would be wrong."""
    for name in build.weights.names:
        if not name.startswith(prefix) or name in build.weights.used:
            continue
        # Old checkpoints store rope's frequencies, and other ranks may hold an expert.
        if name.endswith("inv_freq") or (build.group.expert_parallel and ".experts." in name):
            continue
        raise StartupError(
            f"The checkpoint holds {name}, which has no place in the "
            f"{build.config.model_type} model that its config.json describes."
        )
