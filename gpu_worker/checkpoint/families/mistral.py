"""Mistral, whose layers may have a window, and Mixtral, its mixture of experts."""

from dataclasses import replace

from gpu_worker.checkpoint.config import DecoderConfig, Json, QueryScale, number, size
from gpu_worker.checkpoint.families.common import decoder, experts_of, windowed, with_attention
from gpu_worker.checkpoint.families.rope import rope_section, with_rope

_MINISTRAL3 = {
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}
_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "attention_factor": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def mistral(raw: Json) -> DecoderConfig:
    defaults = {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    raw = {**defaults, **raw}
    return windowed(decoder(raw), raw)


def ministral3(raw: Json) -> DecoderConfig:
    """Its queries grow with the position, which keeps attention sharp in a long context."""
    raw = {**_MINISTRAL3, **raw, "layer_types": None}
    if not rope_section(raw):
        raw = with_rope(raw, **_MINISTRAL3_ROPE)
    config, rope = mistral(raw), rope_section(raw)
    if not rope.get("llama_4_scaling_beta"):
        return config
    period = size(rope, "original_max_position_embeddings", config.max_context)
    growth = QueryScale(number(rope, "llama_4_scaling_beta"), period)
    return with_attention(config, query_scale=growth)


def mixtral(raw: Json) -> DecoderConfig:
    raw = {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6, **raw}
    config = mistral({**raw, "layer_types": None})  # which transformers does not read here
    experts = experts_of(
        {**raw, "num_local_experts": raw.get("num_experts") or raw.get("num_local_experts")}
    )
    return replace(
        config, experts=replace(experts, module="block_sparse_moe", names=("w1", "w3", "w2"))
    )
