"""Octavo's own decoder: one pipeline stage's layers over a flat batch of tokens.

Every activation is [tokens, hidden]. Only the mixers know where one request ends and the next
begins. All arithmetic goes through `Ops`, so a backend can record it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from gpu_worker.distributed.sharding import share
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kv_cache.spec import CacheSpec, LayerCache
from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.layers.decoder_layer import DecoderLayer
from gpu_worker.layers.embedding import LMHead, VocabParallelEmbedding
from gpu_worker.models.model import ForwardOutput

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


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
        self.layer_indices = indices = share(config.layers, group.pp_size, group.pp_rank)
        quiet = None if group.rank == 0 else True  # None shows the bar on a terminal only
        progress = tqdm(indices, "Loading weights", unit="layer", leave=False, disable=quiet)
        self.layers = [self._load_layer(build, index) for index in progress]
        self.cache_specs: Sequence[CacheSpec] = [layer.mixer.cache_spec for layer in self.layers]
        build.refuse_unread(f"model.layers.{config.layers + config.mtp_layers}.")

    def embed(self, token_ids: Tensor) -> Tensor:
        x, scale = self.embedding(token_ids), self.config.embedding_scale
        return x if scale == 1 else self.ops.scale(x, scale)

    def forward(
        self,
        batch: ForwardBatch,
        caches: Sequence[LayerCache],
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

    def _load_layer(self, build: LayerBuilder, index: int) -> DecoderLayer:
        name = f"model.layers.{index}"
        layer = DecoderLayer(build, name, self.config.layer(index))
        build.refuse_unread(f"{name}.")
        return layer

    def _head_source(self, build: LayerBuilder) -> str | VocabParallelEmbedding:
        """As in transformers, a head that is stored counts even if the config calls it tied."""
        if not self.config.tied_embeddings:
            return HEAD
        if f"{HEAD}.weight" not in build.weights.names:
            return self.embedding if self.first_stage else VocabParallelEmbedding(build, EMBEDDING)
        stored = VocabParallelEmbedding(build, HEAD)
        same = self.first_stage and torch.equal(stored.table, self.embedding.table)
        return self.embedding if same else stored
