"""Octavo's own decoder: one pipeline stage's layers over a flat batch of tokens.

Every activation is [tokens, hidden]. Only the mixers know where one request ends and the next
begins. All arithmetic goes through `Ops`, so a backend can record it.
"""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from gpu_worker.checkpoint.tensor_names import EMBEDDING, HEAD
from gpu_worker.distributed.all_to_all import AllToAllExperts
from gpu_worker.kernels.forward_batch import ForwardBatch, SortedTokens
from gpu_worker.kv_cache.spec import CacheSpec, LayerCache
from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.layers.decoder_layer import DecoderLayer
from gpu_worker.layers.embedding import LMHead, VocabParallelEmbedding, adapt_embedding, rounded
from gpu_worker.layers.per_layer_embedding import PerLayerEmbedding
from gpu_worker.layers.score_head import Classifier, TokenScore
from gpu_worker.models.model import ForwardOutput

logger = logging.getLogger(__name__)


class Decoder:
    """A `Model` for the families in `checkpoint/families`."""

    def __init__(self, build: LayerBuilder) -> None:
        config, group = build.config, build.group
        self.config, self.ops = config, build.ops
        self.hidden_size = config.hidden_size
        self.capturable = True
        self.first_stage = group.pp_rank == 0
        self.last_stage = group.pp_rank == group.pp_size - 1
        if config.overflows_float16 and build.weights.dtype == torch.float16 and group.rank == 0:
            logger.warning(
                "A %s model can overflow float16, which fails the request; use --dtype bfloat16.",
                config.model_type,
            )
        # The largest tensors come first, so that their passing copies do not add to the peak.
        self.per_layer = PerLayerEmbedding(build) if config.per_layer_embedding_size else None
        # Every stage works its layers' embeddings out from the usual one, so that none is sent.
        self._embeds = self.first_stage or self.per_layer is not None
        # A tied table is stored under either of its names, or under both.
        stored = [name for name in (EMBEDDING, HEAD) if build.weights.has_matrix(name)]
        self.embedding_name = stored[0] if stored and config.tied_embeddings else EMBEDDING
        if self._embeds:
            self.embedding = VocabParallelEmbedding(build, self.embedding_name)
            self._add_lora = adapt_embedding(build)
        self._embedding_scale = config.embedding_scale
        if config.rounded_embedding_scale:
            self._embedding_scale = rounded(config.embedding_scale, build.weights.dtype)
        self.score_head: Classifier | TokenScore | None = None
        if self.last_stage:
            self._load_head(build)
            self.norm = build.norm("model.norm")
        self.layer_indices = indices = build.stage_layers
        quiet = None if group.rank == 0 else True  # None shows the bar on a terminal only
        progress = tqdm(indices, "Loading weights", unit="layer", leave=False, disable=quiet)
        self.layers = [self._load_layer(build, index) for index in progress]
        self.cache_specs: Sequence[CacheSpec] = [layer.mixer.cache_spec for layer in self.layers]
        self.exchanges: Sequence[AllToAllExperts] = tuple(build.exchanges)
        build.refuse_unread(f"model.layers.{config.layers + config.mtp_layers}.")

    def embed(self, token_ids: Tensor, adapters: SortedTokens | None = None) -> Tensor:
        x, scale = self.embedding(token_ids), self._embedding_scale
        if self._add_lora:
            x = self._add_lora(x, token_ids, adapters)
        return x if scale == 1 else self.ops.scale(x, scale)

    def forward(
        self,
        batch: ForwardBatch,
        caches: Sequence[LayerCache],
        hidden: Tensor | None = None,
        aux_layers: Sequence[int] = (),
    ) -> ForwardOutput:
        x = self._inputs(batch) if hidden is None else hidden
        residual, aux = None, []
        per_layer: Sequence[Tensor | None] = [None] * len(self.layers)
        if self.per_layer:
            per_layer = self.per_layer(x if self.first_stage else self._inputs(batch), batch)
        images = batch.images
        deepstack = torch.split(images.embeddings, self.hidden_size, dim=1)[1:] if images else ()
        layers = zip(self.layer_indices, self.layers, caches, per_layer, strict=True)
        for index, layer, cache, embedding in layers:
            if index in aux_layers:
                aux.append(self._stream(x, residual))
            kept = batch.sampled if index == self.config.layers - 1 and not self.per_layer else None
            x, residual = layer(x, residual, cache, batch, embedding, kept)
            if images and index < len(deepstack):
                x.index_add_(0, images.indices, deepstack[index])
        if self.last_stage:
            x, stream = self.ops.rms_norm(x, self.norm, self.config.norm_eps, residual)
            if self.config.layers in aux_layers:
                aux.append(stream)
            return ForwardOutput(x, tuple(aux))
        return ForwardOutput(self._stream(x, residual), tuple(aux))

    def logits(self, hidden: Tensor, adapters: SortedTokens | None = None) -> Tensor:
        return self.lm_head(hidden, adapters)

    def _inputs(self, batch: ForwardBatch) -> Tensor:
        """An image's embeddings take the place of its tokens' as they are, with no scale."""
        x = self.embed(batch.token_ids, batch.adapters)
        if images := batch.images:
            x.index_copy_(0, images.indices, images.embeddings[:, : self.hidden_size])
        return x

    def _stream(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return x if residual is None else self.ops.add(x, residual)

    def _load_layer(self, build: LayerBuilder, index: int) -> DecoderLayer:
        name = f"model.layers.{index}"
        layer = DecoderLayer(build, name, self.config.layer(index))
        build.refuse_unread(f"{name}.")
        return layer

    def _load_head(self, build: LayerBuilder) -> None:
        """An embedder has none."""
        if not build.pooling:
            self.lm_head = LMHead(build, self._head_source(build))
        elif build.pooling.classifier:
            self.score_head = Classifier(build)
        elif tokens := build.pooling.score_tokens:
            self.score_head = TokenScore(build, self._head_source(build), list(map(int, tokens)))

    def _head_source(self, build: LayerBuilder) -> str | VocabParallelEmbedding:
        """As in transformers, a head that is stored counts even if the config calls it tied."""
        if not self.config.tied_embeddings:
            return HEAD
        name = self.embedding_name
        if name == HEAD or not build.weights.has_matrix(HEAD):
            return self.embedding if self._embeds else VocabParallelEmbedding(build, name)
        if not self._embeds or f"{HEAD}.weight" not in build.weights.names:
            return HEAD
        stored = VocabParallelEmbedding(build, HEAD)
        return self.embedding if stored.same_as(self.embedding) else stored
