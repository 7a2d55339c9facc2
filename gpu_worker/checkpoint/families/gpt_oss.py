"""gpt-oss: short windows in every other layer, attention sinks, and biases throughout.

Its experts clamp their activation. The checkpoints that OpenAI publishes hold them in MXFP4.
"""

from dataclasses import replace

from gpu_worker.checkpoint.config import (
    STACKED_EXPERTS,
    DecoderConfig,
    Json,
    RouterConfig,
    number,
)
from gpu_worker.checkpoint.families.common import (
    decoder,
    experts_of,
    windowed,
    with_attention,
)

_DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "sliding_window": 128,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}
_KINDS = ("sliding_attention", "full_attention")
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


def gpt_oss(raw: Json) -> DecoderConfig:
    raw = {**_DEFAULTS, **raw, "hidden_act": "silu"}  # which transformers does not read here
    raw["rope_parameters"] = raw.get("rope_parameters") or _YARN
    raw["num_local_experts"] = raw.get("num_experts") or raw["num_local_experts"]
    config, bias = decoder(raw), bool(raw["attention_bias"])
    alternating = [_KINDS[layer % 2] for layer in range(config.layers)]
    config = windowed(config, {**raw, "layer_types": raw.get("layer_types") or alternating})
    experts = replace(
        experts_of(raw),
        router=RouterConfig(module="router", bias=True),
        clamp=(number(raw, "swiglu_alpha", 1.702), number(raw, "swiglu_limit", 7.0)),
        names=STACKED_EXPERTS,
        bias=True,
        interleaved=True,
    )
    config = with_attention(config, sinks=True, qkv_bias=bias, output_bias=bias)
    return replace(config, experts=experts, overflows_float16=True)
