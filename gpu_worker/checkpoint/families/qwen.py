"""Qwen2 has biases on queries, keys and values. Qwen3 has norms on queries and keys."""

from dataclasses import replace

from gpu_worker.checkpoint.config import DecoderConfig, Json, size
from gpu_worker.checkpoint.families.common import decoder, experts_of, windowed, with_attention


def qwen2(raw: Json) -> DecoderConfig:
    config = _qwen(raw, first_sliding=raw.get("max_window_layers", 28))
    return with_attention(config, qkv_bias=True)


def qwen3(raw: Json) -> DecoderConfig:
    config = _qwen({"head_dim": 128, **raw}, first_sliding=raw.get("max_window_layers", 28))
    bias = bool(raw.get("attention_bias"))
    return with_attention(config, qk_norm="head", qkv_bias=bias, output_bias=bias)


def qwen3_moe(raw: Json) -> DecoderConfig:
    raw = {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, **raw}
    config = qwen3({"head_dim": None, **raw, "max_window_layers": 0, "layer_types": None})
    every, dense = size(raw, "decoder_sparse_step", 1), raw.get("mlp_only_layers") or ()
    experts = replace(
        experts_of({"num_local_experts": raw["num_experts"], **raw}),
        intermediate_size=size(raw, "moe_intermediate_size", 768),
        layers=frozenset(range(every - 1, config.layers, every)) - frozenset(dense),
        renormalize=bool(raw.get("norm_topk_prob")),
    )
    return replace(config, experts=experts)


def _qwen(raw: Json, first_sliding: int) -> DecoderConfig:
    raw = {"sliding_window": 4096, "max_position_embeddings": 32768, **raw}
    config = decoder(raw)
    if not raw.get("use_sliding_window"):
        return config
    return windowed(config, raw, first_sliding)
