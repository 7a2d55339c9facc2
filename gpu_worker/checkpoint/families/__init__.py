"""The model families that run on Octavo's own layers, each told by how it differs from Llama.

To add one, write a function from its config.json to a `DecoderConfig` and list it in `FAMILIES`.
A key that a config leaves out takes the value that transformers gives it.
"""

from collections.abc import Callable

from gpu_worker.checkpoint.config import DecoderConfig, Json
from gpu_worker.checkpoint.families import llama, mistral, qwen

FAMILIES: dict[str, Callable[[Json], DecoderConfig]] = {
    "granite": llama.granite,
    "granitemoe": llama.granite_moe,
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
}
