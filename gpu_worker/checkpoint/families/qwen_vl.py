"""The text sides of Qwen's vision models.

Their rope gives some frequencies to time, some to height and some to width. A text token has one
position for all three, which makes it the ordinary rope.
"""

from gpu_worker.checkpoint.config import DecoderConfig, Json
from gpu_worker.checkpoint.families.qwen import qwen2, qwen3, qwen3_moe
from gpu_worker.checkpoint.families.rope import rope_section, with_rope

_QWEN2_5 = {
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "max_window_layers": 80,
}
_QWEN3 = {"rope_theta": 5e5, "max_position_embeddings": 128000}
_NO_WINDOW = {"use_sliding_window": False}


def qwen2_5_vl(raw: Json) -> DecoderConfig:
    raw = {**_QWEN2_5, **raw}
    section = rope_section(raw)
    if section.get("rope_type", section.get("type")) == "mrope":
        raw = with_rope(raw, rope_type="default")
    return qwen2(raw)


def qwen3_vl(raw: Json) -> DecoderConfig:
    return qwen3({**_QWEN3, **raw, **_NO_WINDOW})


def qwen3_vl_moe(raw: Json) -> DecoderConfig:
    defaults = {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
    return qwen3_moe({**_QWEN3, **defaults, **raw, **_NO_WINDOW, "norm_topk_prob": True})
