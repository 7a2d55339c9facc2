"""The text side of a multimodal model is an ordinary decoder, with a config inside the model's."""

from typing import NamedTuple

from gpu_worker.checkpoint.config import Json

# Whatever a multimodal config says of these counts for its text side.
_OUTER_KEYS = ("dtype", "torch_dtype")


class TextSide(NamedTuple):
    model_type: str  # of the text side
    tied: bool = False  # whether the embeddings are tied where the config does not say
    any_type: bool = False  # `text_config` may name another `model_type`


MULTIMODAL = {
    "gemma3": TextSide("gemma3_text", tied=True),
    "gemma4": TextSide("gemma4_text", tied=True),
    "gemma4_unified": TextSide("gemma4_unified_text", tied=True),
    "idefics3": TextSide("llama", any_type=True),
    "kimi_k25": TextSide("deepseek_v3", tied=True, any_type=True),
    "mistral3": TextSide("mistral", tied=True, any_type=True),
    "qwen2_5_vl": TextSide("qwen2_5_vl_text"),
    "qwen3_5": TextSide("qwen3_5_text"),
    "qwen3_5_moe": TextSide("qwen3_5_moe_text"),
    "qwen3_vl": TextSide("qwen3_vl_text"),
    "qwen3_vl_moe": TextSide("qwen3_vl_moe_text"),
    "smolvlm": TextSide("llama", any_type=True),
}


def text_side(raw: Json) -> Json:
    """A config as a text model would have it. Qwen2.5-VL was published with the two in one."""
    if not (side := MULTIMODAL.get(raw["model_type"])):
        return raw
    inner = raw.get("text_config") or {}
    text = {**(inner or raw), **{key: raw[key] for key in _OUTER_KEYS if raw.get(key)}}
    text["model_type"] = (side.any_type and inner.get("model_type")) or side.model_type
    if raw.get("tie_word_embeddings", side.tied):
        text["tie_word_embeddings"] = True
    return text
