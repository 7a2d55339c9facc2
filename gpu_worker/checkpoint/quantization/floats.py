"""The configs of models that their makers publish in FP8 or MXFP4."""

from dataclasses import replace

from gpu_worker.checkpoint.config import Json
from gpu_worker.checkpoint.quantization.scheme import (
    EMBEDDINGS,
    HEAD,
    MXFP4,
    MXFP8,
    ROUTERS,
    QuantizationConfig,
    Scheme,
    Unsupported,
    block_shape,
    matching,
    require,
    strings,
    within,
)

_SKIPPED = ("modules_to_not_convert", "ignored_layers")
_E4M3 = ("e4m3", "float8_e4m3fn", "fp8")


def read_fp8(said: Json) -> QuantizationConfig:
    """DeepSeek's blocks, or else one scale to a tensor (Mistral's) or to an output (FBGEMM's)."""
    if "weight_scale_semantics" in said:  # its weight_scale_inv divides, where all others multiply
        raise Unsupported("GPTQModel's FP8 (weight_scale_semantics)")
    require(said, "FP8", fmt=_E4M3, format=_E4M3, expert_dtype=_E4M3, store_dtype=_E4M3)
    require(said, "FP8", activation_scheme=("dynamic", "static"), scale_fmt=("float", "ue8m0"))
    is_mx = said["quant_method"].lower() == "mxfp8"
    scheme = MXFP8 if is_mx else Scheme(element="fp8", rounds_inputs=True)
    if said.get("weight_block_size") is not None:
        rows, columns = block_shape(said["weight_block_size"])
        scheme = replace(scheme, block_rows=rows, group=columns)
    skipped = within(None, strings(said, *_SKIPPED))
    added = within(scheme, strings(said, "modules_to_convert"))
    rules = (skipped, added, EMBEDDINGS, HEAD, ROUTERS, matching(scheme, ""))
    return QuantizationConfig(name="MXFP8" if is_mx else "FP8", rules=rules)


def read_mxfp4(said: Json) -> QuantizationConfig:
    """gpt-oss's, which covers only experts."""
    rules = (within(None, strings(said, *_SKIPPED)), within(MXFP4, ["experts"]))
    return QuantizationConfig(name="MXFP4", rules=rules)
