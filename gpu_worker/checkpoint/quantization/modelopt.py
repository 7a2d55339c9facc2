"""The config of NVIDIA's ModelOpt: one algorithm by name, or one for each module that it lists."""

from collections import defaultdict
from dataclasses import replace

from gpu_worker.checkpoint.config import Json, size
from gpu_worker.checkpoint.quantization.scheme import (
    EMBEDDINGS,
    MXFP4,
    MXFP8,
    NVFP4,
    ROUTERS,
    QuantizationConfig,
    Rule,
    Scheme,
    Unsupported,
    matching,
    strings,
    within,
)

_FP8 = Scheme(element="fp8", rounds_inputs=True)
_FP8_BLOCKS = Scheme(element="fp8", group=128, block_rows=128)
# Not among them are AWQ, SmoothQuant and SVDQuant, which scale or add to a layer's input.
_ALGORITHMS = {
    "FP8": _FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8,
    "FP8_PB_WO": _FP8_BLOCKS,
    "FP8_BLOCK_SCALES": replace(_FP8_BLOCKS, rounds_inputs=True),
    "W8A16": Scheme(element="int8"),
    "MXFP8": MXFP8,
    "MXFP4": replace(MXFP4, rounds_inputs=True),
    "W4A8_MXFP4_FP8": replace(MXFP4, rounds_inputs=True),
    "W4A16_MXFP4": MXFP4,
    "NVFP4": replace(NVFP4, rounds_inputs=True),
    "W4A8_NVFP4_FP8": replace(NVFP4, rounds_inputs=True),
    "W4A16_NVFP4": NVFP4,
}


def read_modelopt(said: Json) -> QuantizationConfig:
    rules = [within(None, strings(said, "ignore", "exclude_modules"))]
    # With no algorithm, it has only added scales for a KV cache.
    if (algorithm := said.get("quant_algo")) == "MIXED_PRECISION":
        rules += _listed(said.get("quantized_layers"))
    elif algorithm:
        rules += [EMBEDDINGS, ROUTERS, matching(_scheme(said), "")]
    elif said.get("config_groups"):
        raise ValueError("ModelOpt needs quant_algo")
    return QuantizationConfig(name=f"ModelOpt {algorithm}", rules=tuple(rules))


def _listed(layers: Json | None) -> list[Rule]:
    if not layers:
        raise ValueError("MIXED_PRECISION needs quantized_layers")
    names = defaultdict(set)
    for name, said in layers.items():
        names[_scheme(said)].add(name)
    return [
        replace(within(scheme, (n for n in some if n.endswith(".experts"))), names=frozenset(some))
        for scheme, some in names.items()
    ]


def _scheme(said: Json) -> Scheme:
    algorithm = str(said.get("quant_algo")).upper()
    if not (scheme := _ALGORITHMS.get(algorithm)):
        raise Unsupported(f"ModelOpt's {algorithm}")
    if not scheme.group or not said.get("group_size"):
        return scheme
    side = size(said, "group_size")
    return replace(scheme, group=side, block_rows=side if scheme.block_rows > 1 else 1)
