"""Hy3: Qwen3's attention, with sigmoid routing and a shared expert under names of its own."""

from dataclasses import replace

from gpu_worker.checkpoint.config import DecoderConfig, Json, RouterConfig, count, number, size
from gpu_worker.checkpoint.families.common import decoder, experts_of, require, with_attention
from gpu_worker.checkpoint.families.experts import mtp_layers, shared_experts, sparse_layers
from gpu_worker.checkpoint.families.refusals import NotNative

_DEFAULTS = {
    "head_dim": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 11158840.0,
    "num_experts": 192,
    "num_experts_per_tok": 8,
    "num_shared_experts": 1,
    "first_k_dense_replace": 1,
}


def hy_v3(raw: Json) -> DecoderConfig:
    require(raw, qk_norm=True, route_norm=True, moe_router_use_sigmoid=True)
    if raw.get("mlp_bias"):
        raise NotNative("Octavo's own hy_v3 has no mlp_bias.")
    raw = {**_DEFAULTS, **raw}
    config, bias = decoder(raw), bool(raw.get("attention_bias"))
    width = size(raw, "moe_intermediate_size", 1536)
    experts = replace(
        experts_of({"num_local_experts": raw["num_experts"], **raw}),
        intermediate_size=width,
        layers=_expert_layers(raw, config.layers),
        router=RouterConfig(
            module="router.gate",
            float32=True,
            sigmoid=True,
            choice_bias="expert_bias",
            scale=number(raw, "router_scaling_factor", 2.826),
        ),
        shared=shared_experts("shared_mlp", count(raw, "num_shared_experts") * width),
    )
    config = with_attention(config, qk_norm="head", qkv_bias=bias, output_bias=bias)
    return replace(config, experts=experts, mtp_layers=mtp_layers(raw))


def _expert_layers(raw: Json, layers: int) -> frozenset[int]:
    if not raw.get("mlp_layer_types"):
        return frozenset(range(count(raw, "first_k_dense_replace"), layers))
    return sparse_layers(raw, layers)
