"""The text sides of Qwen's vision models.

Their rope gives some frequencies to time, some to height and some to width. A text token has one
position for all three, which makes it the ordinary rope.
"""

from dataclasses import replace

from gpu_worker.checkpoint.config import AttentionConfig, DecoderConfig, Json
from gpu_worker.checkpoint.families.common import with_attention
from gpu_worker.checkpoint.families.qwen import qwen2, qwen3, qwen3_moe
from gpu_worker.checkpoint.families.rope import rope_section, with_rope

_QWEN2_5 = {
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "max_window_layers": 80,
}
_QWEN3 = {"rope_theta": 5e5, "max_position_embeddings": 128000}
_QWEN3_SECTIONS = [24, 20, 20]
_NO_WINDOW = {"use_sliding_window": False}


def qwen2_5_vl(raw: Json) -> DecoderConfig:
    raw = {**_QWEN2_5, **raw}
    section = rope_section(raw)
    if section.get("rope_type", section.get("type")) == "mrope":
        raw = with_rope(raw, rope_type="default")
    return with_mrope(qwen2(raw), raw, [16, 24, 24], interleaved=False)


def qwen3_vl(raw: Json) -> DecoderConfig:
    return with_mrope(qwen3({**_QWEN3, **raw, **_NO_WINDOW}), raw, _QWEN3_SECTIONS)


def qwen3_vl_moe(raw: Json) -> DecoderConfig:
    defaults = {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
    config = qwen3_moe({**_QWEN3, **defaults, **raw, **_NO_WINDOW, "norm_topk_prob": True})
    return with_mrope(config, raw, _QWEN3_SECTIONS)


def with_mrope(
    config: DecoderConfig, raw: Json, default: list[int], interleaved: bool = True
) -> DecoderConfig:
    """The axes have a section of the frequencies each, or take turns until theirs are used up."""
    sections = rope_section(raw).get("mrope_section", default)
    rope = next((each.rope for each in config.mixers if isinstance(each, AttentionConfig)), None)
    if rope is None:
        return config
    count = rope.dim // 2
    listed = isinstance(sections, list | tuple) and len(sections) == 3
    if not (listed and all(type(each) is int and each >= 0 for each in sections)):
        return replace(config, no_images=f"its mrope_section {sections!r} is not 3 whole numbers")
    if interleaved:
        axes = [i % 3 if i < 3 * sections[i % 3] else 0 for i in range(count)]
    elif sum(sections) == count:
        axes = [axis for axis, length in enumerate(sections) for _ in range(length)]
    else:
        return replace(config, no_images=f"its mrope_section {sections} does not add up to {count}")
    return with_attention(config, rope=replace(rope, axes=tuple(axes)))
