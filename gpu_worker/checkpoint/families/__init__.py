"""The model families that run on Octavo's own layers, each told by how it differs from Llama.

To add one, write a function from its config.json to a `DecoderConfig` and list it in `FAMILIES`.
A key that a config leaves out takes the value that transformers gives it.
"""

from collections.abc import Callable

from gpu_worker.checkpoint.config import DecoderConfig, Json
from gpu_worker.checkpoint.families import (
    deepseek,
    gemma,
    glm,
    gpt_oss,
    hunyuan,
    llama,
    minimax,
    mistral,
    phi,
    qwen,
    qwen_hybrid,
    qwen_vl,
)

FAMILIES: dict[str, Callable[[Json], DecoderConfig]] = {
    "deepseek_v3": deepseek.deepseek_v3,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "gemma4_unified_text": gemma.gemma4_unified,
    "glm4_moe": glm.glm4_moe,
    "glm4_moe_lite": deepseek.glm4_moe_lite,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": llama.granite,
    "granitemoe": llama.granite_moe,
    "hy_v3": hunyuan.hy_v3,
    "kimi_k2": deepseek.deepseek_v3,
    "llama": llama.llama,
    "minimax_m2": minimax.minimax_m2,
    "ministral3": mistral.ministral3,
    "mistral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "phi3": phi.phi3,
    "qwen2": qwen.qwen2,
    "qwen2_5_vl_text": qwen_vl.qwen2_5_vl,
    "qwen2_moe": qwen.qwen2_moe,
    "qwen3": qwen.qwen3,
    "qwen3_5_moe_text": qwen_hybrid.qwen3_5_moe,
    "qwen3_5_text": qwen_hybrid.qwen3_5,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen_hybrid.qwen3_next,
    "qwen3_vl_moe_text": qwen_vl.qwen3_vl_moe,
    "qwen3_vl_text": qwen_vl.qwen3_vl,
}
