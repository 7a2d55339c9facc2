"""Qwen2 has biases on queries, keys and values. Qwen3 has norms on queries and keys."""

from dataclasses import replace

from gpu_worker.checkpoint.config import DecoderConfig, Json, size
from gpu_worker.checkpoint.families.common import decoder, windowed, with_attention
from gpu_worker.checkpoint.families.experts import qwen_experts

_QWEN2_MOE = {
    "num_key_value_heads": 16,
    "qkv_bias": True,
    "max_window_layers": 28,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
}


def qwen2(raw: Json) -> DecoderConfig:
    config = _qwen(raw, first_sliding=raw.get("max_window_layers", 28))
    return with_attention(config, qkv_bias=True)


def qwen2_moe(raw: Json) -> DecoderConfig:
    raw = {**_QWEN2_MOE, **raw}
    early = range(0, raw["max_window_layers"], 2)  # unlike in Qwen2, it is these that slide
    kinds = [
        "sliding_attention" if layer in early else "full_attention"
        for layer in range(size(raw, "num_hidden_layers"))
    ]
    config = _qwen({**raw, "layer_types": raw.get("layer_types") or kinds}, first_sliding=0)
    config = with_attention(config, qkv_bias=bool(raw["qkv_bias"]))
    return replace(config, experts=qwen_experts(raw, shared=True))


def qwen3(raw: Json) -> DecoderConfig:
    config = _qwen({"head_dim": 128, **raw}, first_sliding=raw.get("max_window_layers", 28))
    bias = bool(raw.get("attention_bias"))
    return with_attention(config, qk_norm="head", qkv_bias=bias, output_bias=bias)


def qwen3_moe(raw: Json) -> DecoderConfig:
    raw = {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, **raw}
    config = qwen3({"head_dim": None, **raw, "max_window_layers": 0, "layer_types": None})
    return replace(config, experts=qwen_experts(raw))


def _qwen(raw: Json, first_sliding: int) -> DecoderConfig:
    raw = {"sliding_window": 4096, "max_position_embeddings": 32768, **raw}
    config = decoder(raw)
    if not raw.get("use_sliding_window"):
        return config
    return windowed(config, raw, first_sliding)
