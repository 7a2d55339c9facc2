"""Mistral, whose layers may have a window, and Mixtral, its mixture of experts."""

from dataclasses import replace

from gpu_worker.checkpoint.config import DecoderConfig, Json
from gpu_worker.checkpoint.families.common import decoder, experts_of, windowed


def mistral(raw: Json) -> DecoderConfig:
    defaults = {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    raw = {**defaults, **raw}
    return windowed(decoder(raw), raw)


def mixtral(raw: Json) -> DecoderConfig:
    raw = {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6, **raw}
    config = mistral({**raw, "layer_types": None})  # which transformers does not read here
    experts = experts_of(
        {**raw, "num_local_experts": raw.get("num_experts") or raw.get("num_local_experts")}
    )
    return replace(
        config, experts=replace(experts, module="block_sparse_moe", names=("w1", "w3", "w2"))
    )
