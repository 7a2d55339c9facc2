"""Reads how a checkpoint was quantised from its config, before any weight is downloaded."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gpu_worker.checkpoint.config import MALFORMED, Json, published_dtype, read_json
from gpu_worker.checkpoint.quantization.compressed_tensors import (
    CHECKED_HERE,
    read_compressed_tensors,
)
from gpu_worker.checkpoint.quantization.floats import read_fp8, read_mxfp4
from gpu_worker.checkpoint.quantization.integers import read_auto_round, read_awq, read_gptq
from gpu_worker.checkpoint.quantization.modelopt import read_modelopt
from gpu_worker.checkpoint.quantization.scheme import QuantizationConfig, Unsupported
from octavo_core.errors import StartupError

# MLX writes the first, and may leave the second as its source had it.
_KEYS = ("quantization", "quantization_config", "compression_config")
# These tools may say in a file of their own, and only there, what they did.
_SIDE_FILES = {
    "modelopt": "hf_quant_config.json",
    "gptq": "quantize_config.json",
    "awq": "quant_config.json",
}
_ALIASES = {
    "compressed_tensors": "compressed-tensors",
    "sparseml": "compressed-tensors",
    "intel/auto-round": "auto-round",
    "modelopt_fp4": "modelopt",
    "modelopt_fp8": "modelopt",
    "modelopt_mixed": "modelopt",
}
_READERS: dict[str, Callable[[Json], QuantizationConfig]] = {
    "auto-round": read_auto_round,
    "awq": read_awq,
    "fbgemm_fp8": read_fp8,
    "fp8": read_fp8,
    "gptq": read_gptq,
    "modelopt": read_modelopt,
    "mxfp4": read_mxfp4,
    "mxfp8": read_fp8,
}
# Configs are full of notes on calibration, so an unknown key passes. But a key with one of these
# words asks for work at run time that the shapes of the tensors would not betray.
_MORE_THAN_ROUNDING = re.compile(
    r"(.*_)?(rotat(e|ion)s?|hadamard|spinquant|quarot|transforms?|permutations?|sparsity|adapter"
    r"|lora|pre_quant)(_.*)?"
)


def read_quantization(model: str, folder: Path, raw: Json) -> QuantizationConfig | None:
    """None if all weights are floats."""
    where = "config.json"
    side_file: Json = {}
    try:
        said = _in_config(raw)
        method = _method(said) if said else None
        for tool, name in _SIDE_FILES.items():
            if method in (None, tool) and (side_file := _in_file(folder / name)):
                where = f"config.json with {name}" if said else name
                said = {**side_file, **said}
                method = _method(said) or tool
                break
        config = _read(method, said, raw) if said else None
    except Unsupported as what:
        raise StartupError(
            f"{model} is quantised with {what}, says its {where}. That is not supported; serve a "
            f"build in FP8, int8, AWQ, GPTQ, MXFP4, NVFP4 or GGUF, or one that is not quantised."
        ) from None
    except (*MALFORMED, re.error) as error:
        raise StartupError(
            f"What the {where} of {model} says of quantisation is malformed ({error})."
        ) from error
    return replace(config, side_file=side_file) if config and config.schemes else None


def foreign_kv_scales(folder: Path, raw: Json) -> bool:
    """Whether the config says that its scales are for a KV cache in another type than FP8."""
    said = {**_in_file(folder / _SIDE_FILES["modelopt"]), **_in_config(raw)}
    scheme = said.get("kv_cache_scheme") or said.get("kv_cache_quant_algo")
    if isinstance(scheme, dict):
        return (scheme.get("type"), scheme.get("num_bits", 8)) != ("float", 8)
    return str(scheme or "FP8").upper() not in ("FP8", "STATIC")  # the second is AutoFP8's


def _in_config(raw: Json) -> Json:
    for part in (raw, raw.get("text_config") or {}):
        for key in filter(part.get, _KEYS):
            said = _unwrapped(part[key])
            return {"quant_method": "MLX", **said} if key == _KEYS[0] and "bits" in said else said
    return {}


def _in_file(path: Path) -> Json:
    return _unwrapped(read_json(path)) if path.is_file() else {}


def _unwrapped(said: object) -> Json:
    """ModelOpt nests what it says one level down."""
    if not isinstance(said, dict):
        raise TypeError(f"it must be an object, not {said!r}")
    inner = said.get("quantization")
    return inner if isinstance(inner, dict) else said


def _method(said: Json) -> str | None:
    if name := said.get("quant_method"):
        return _ALIASES.get(name.lower(), name.lower() if name.lower() in _READERS else str(name))
    if "quant_algo" in said:
        return "modelopt"
    if "load_in_4bit" in said or "load_in_8bit" in said:
        return "bitsandbytes"
    return "compressed-tensors" if "config_groups" in said or "sparsity_config" in said else None


def _read(method: str | None, said: Json, raw: Json) -> QuantizationConfig:
    keys = [key for key in said if said[key] and _MORE_THAN_ROUNDING.fullmatch(key)]
    if method in _READERS:
        config = _READERS[method](said)
    elif method == "compressed-tensors":
        dtype = published_dtype({**(raw.get("text_config") or {}), **raw})
        config = read_compressed_tensors(said, dtype)
        keys = [key for key in keys if key not in CHECKED_HERE]
    else:
        raise Unsupported(method or "a method that it does not name (quant_method)")
    if keys:
        raise Unsupported(f"{method} and {keys[0]}")
    return config
