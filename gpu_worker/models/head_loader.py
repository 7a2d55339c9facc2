"""Builds one rank's part of a draft head, beside the last stage of its model."""

from dataclasses import replace

import torch

from gpu_worker.checkpoint.checkpoint import Checkpoint
from gpu_worker.checkpoint.draft_heads import HeadCheckpoint, MTPConfig
from gpu_worker.distributed.group import Group
from gpu_worker.kernels.ops import Ops
from gpu_worker.kv_cache.float8 import CacheStorage
from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.layers.embedding import VocabParallelEmbedding
from gpu_worker.models.decoder import Decoder
from gpu_worker.models.draft_head import DraftHead
from gpu_worker.models.eagle3 import Eagle3Head
from gpu_worker.models.loader import decoder_weights, explaining_lack_of_memory, open_weights
from gpu_worker.models.model import Model
from gpu_worker.models.mtp import MTPHead
from gpu_worker.quantization.choose import choose_format, method_of

EAGLE3_EMBEDDING = "embed_tokens"


def load_head(
    head: HeadCheckpoint,
    target: Checkpoint,
    model: Model,
    ops: Ops,
    device: torch.device,
    dtype: torch.dtype,
    group: Group,
    max_context: int,
    kv_dtype: torch.dtype | None = None,
) -> DraftHead:
    """It takes all of the model's context, whatever it was trained on: every draft is verified."""
    assert isinstance(model, Decoder)
    build = LayerBuilder(
        config=head.config.decoder,
        weights=open_weights(head.weight_files, device, dtype),
        method=method_of(choose_format(head.source) if head.source else None),
        ops=ops,
        group=group,
        max_context=max_context,
        storage=CacheStorage.of(head.source, kv_dtype),
    )
    with explaining_lack_of_memory(device):
        if isinstance(head.config, MTPConfig):
            return MTPHead(build, head.config, _embedding(build, target, model), model.logits)
        if f"{EAGLE3_EMBEDDING}.weight" not in build.weights.names:
            return Eagle3Head(build, head.config, _embedding(build, target, model), model.logits)
        embedding = VocabParallelEmbedding(replace(build, ops=model.ops), EAGLE3_EMBEDDING)
        if model.first_stage and embedding.same_as(model.embedding):
            embedding = model.embedding  # as it mostly is, and the copy goes
        return Eagle3Head(build, head.config, embedding, model.logits)


def _embedding(build: LayerBuilder, target: Checkpoint, model: Decoder) -> VocabParallelEmbedding:
    """The model's, which the last stage of a pipeline must load for itself."""
    if model.first_stage:
        return model.embedding
    weights = decoder_weights(target, build.weights.device, build.weights.dtype)
    build = replace(build, weights=weights, method=method_of(choose_format(target)), ops=model.ops)
    return VocabParallelEmbedding(build, model.embedding_name)
