"""DeepSeek V3 and R1: latent attention, and many small experts after a few dense layers.

Kimi K2 and Moonlight are the same model at other sizes. So is GLM-4.7-Flash, which may list its
dense layers.
"""

import math
from dataclasses import replace

from gpu_worker.checkpoint.config import (
    DecoderConfig,
    Json,
    LatentAttentionConfig,
    Rope,
    number,
    size,
)
from gpu_worker.checkpoint.families.common import attention_of, decoder
from gpu_worker.checkpoint.families.experts import deepseek_experts, mtp_layers, sparse_layers
from gpu_worker.checkpoint.families.rope import rope_section
from octavo_core.errors import StartupError

_V3 = {
    "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
    "num_hidden_layers": 61, "max_position_embeddings": 4096, "num_attention_heads": 128,
    "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "v_head_dim": 128, "rope_interleave": True, "first_k_dense_replace": 3,
    "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048, "n_group": 8, "topk_group": 4, "norm_topk_prob": True,
    "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1,
}  # fmt: skip
_GLM_LITE = _V3 | {
    "vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240,
    "num_hidden_layers": 47, "max_position_embeddings": 202752, "num_attention_heads": 20,
    "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "rms_norm_eps": 1e-5,
    "n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536,
    "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8,
}  # fmt: skip


def deepseek_v3(raw: Json) -> DecoderConfig:
    raw = {**_V3, **raw}
    if (rope_dim := size(raw, "qk_rope_head_dim")) % 2:
        raise StartupError(f"Rope needs an even qk_rope_head_dim; config.json gives {rope_dim}.")
    plain = attention_of({**raw, "head_dim": rope_dim, "num_key_value_heads": 1})
    nope_dim = size(raw, "qk_nope_head_dim")
    mixer = LatentAttentionConfig(
        heads=plain.heads,
        query_rank=None if raw["q_lora_rank"] is None else size(raw, "q_lora_rank"),
        latent_dim=size(raw, "kv_lora_rank"),
        nope_dim=nope_dim,
        value_dim=size(raw, "v_head_dim"),
        rope=plain.rope,
        interleaved=bool(raw["rope_interleave"]),
        scale=(nope_dim + rope_dim) ** -0.5 * _lengthening(raw, plain.rope) ** 2,
        bias=bool(raw.get("attention_bias")),
    )
    config = decoder(raw, plain)
    return replace(
        config,
        head_dim=mixer.latent_dim + rope_dim,
        mixers=(mixer,) * config.layers,
        experts=deepseek_experts(raw),
        mtp_layers=mtp_layers(raw),
    )


def glm4_moe_lite(raw: Json) -> DecoderConfig:
    raw = {**_GLM_LITE, **raw, "first_k_dense_replace": 1}  # transformers does not read that key
    config = deepseek_v3(raw)
    if raw.get("mlp_layer_types") is None:
        return config
    sparse = sparse_layers(raw, config.layers)
    return replace(config, experts=replace(deepseek_experts(raw), layers=sparse))


def _lengthening(raw: Json, rope: Rope) -> float:
    """YaRN makes queries and keys longer. Rope's table can do so only to the part that turns."""
    section = rope_section(raw)
    if not section.get("mscale_all_dim"):
        return 1.0
    return 1 + 0.1 * number(section, "mscale_all_dim") * math.log(max(rope.factor, 1.0))
