"""Llama, and Granite, which adds four multipliers to it."""

from dataclasses import replace

from gpu_worker.checkpoint.config import DecoderConfig, Json, RouterConfig, number
from gpu_worker.checkpoint.families.common import decoder, experts_of, with_attention, with_mlps


def llama(raw: Json) -> DecoderConfig:
    bias = bool(raw.get("attention_bias"))
    config = with_attention(decoder(raw), qkv_bias=bias, output_bias=bias)
    return with_mlps(config, bias=bool(raw.get("mlp_bias")))


def granite(raw: Json) -> DecoderConfig:
    return replace(
        with_attention(llama(raw), scale=number(raw, "attention_multiplier", 1.0)),
        embedding_scale=number(raw, "embedding_multiplier", 1.0),
        residual_scale=number(raw, "residual_multiplier", 1.0),
        logit_scale=1 / number(raw, "logits_scaling", 1.0),
    )


def granite_moe(raw: Json) -> DecoderConfig:
    experts = replace(
        experts_of(raw),
        module="block_sparse_moe",
        router=RouterConfig(module="router.layer"),
        names=("input_linear.weight", "output_linear.weight"),
    )
    return replace(granite(raw), experts=experts)
