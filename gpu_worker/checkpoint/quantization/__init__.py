"""Reads how a checkpoint was quantised from its config, before any weight is downloaded."""

from collections.abc import Iterator
from pathlib import Path

from gpu_worker.checkpoint.config import Json, read_json
from gpu_worker.checkpoint.quantization.scheme import QuantizationConfig
from octavo_core.errors import StartupError

# ModelOpt, AutoGPTQ and AutoAWQ may say in a file of their own, and only there, what they did.
FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
KEYS = ("quantization_config", "quantization", "compression_config")


def read_quantization(model: str, folder: Path, raw: Json) -> QuantizationConfig | None:
    """None if all weights are floats."""
    for name, said in _claims(folder, raw):
        # With no algorithm, ModelOpt has only added scales for a KV cache of 8 bits.
        if said.get("quant_algo", True):
            method = said.get("quant_method") or said.get("quant_algo")
            raise StartupError(
                f"{model} is quantised{f' with {method}' if method else ''}, says its {name}, and "
                f"only float32, bfloat16 and float16 weights are supported."
            )
    return None


def calibrated_for_fp8_cache(folder: Path, raw: Json) -> bool:
    """Whether the config says that the weights come with scales for a KV cache in FP8."""
    for _, said in _claims(folder, raw):
        scheme = said.get("kv_cache_scheme") or said.get("kv_cache_quant_algo")
        if isinstance(scheme, dict):
            return (scheme.get("type"), scheme.get("num_bits", 8)) == ("float", 8)
        if scheme:
            return str(scheme).upper() == "FP8"
    return False


def _claims(folder: Path, raw: Json) -> Iterator[tuple[str, Json]]:
    parts = (raw, raw.get("text_config") or {})
    claims = [("config.json", part.get(key)) for part in parts for key in KEYS]
    for name in FILES:
        if (folder / name).is_file():
            content = read_json(folder / name)
            claims.append((name, content.get("quantization", content)))
    for name, claim in claims:
        if claim:
            yield name, claim if isinstance(claim, dict) else {}
