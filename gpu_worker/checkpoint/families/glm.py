"""GLM-4.5 to 4.7: DeepSeek V3's experts, under plain attention whose rope turns half a head."""

from dataclasses import replace

from gpu_worker.checkpoint.config import DecoderConfig, Json
from gpu_worker.checkpoint.families.common import attention_of, decoder
from gpu_worker.checkpoint.families.experts import deepseek_experts, mtp_layers

_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
}


def glm4_moe(raw: Json) -> DecoderConfig:
    raw = {**_DEFAULTS, **raw}
    attention = replace(
        attention_of(raw, partial_rope=True),
        qkv_bias=bool(raw.get("attention_bias")),
        qk_norm="head" if raw.get("use_qk_norm") else None,
    )
    return replace(
        decoder(raw, attention), experts=deepseek_experts(raw), mtp_layers=mtp_layers(raw)
    )
