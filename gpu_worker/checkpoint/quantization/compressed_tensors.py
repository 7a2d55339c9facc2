"""The config of compressed-tensors, which llmcompressor writes.

Each of its groups gives one scheme to its targets, which are names, "re:" patterns or classes.
"""

import re
from collections import defaultdict
from dataclasses import replace
from typing import cast

from gpu_worker.checkpoint.config import Json
from gpu_worker.checkpoint.quantization.scheme import (
    EMBEDDINGS,
    MXFP4,
    MXFP8,
    NVFP4,
    ROUTERS,
    QuantizationConfig,
    Rule,
    ScaleType,
    Scheme,
    Unsupported,
    block_shape,
    group_size,
    integers,
    matching,
    require,
    strings,
)

TOOL = "compressed-tensors"
_PACKINGS = ("int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")
_FORMATS = ("mixed-precision", *(f"{packing}-quantized" for packing in _PACKINGS))
# In any other config, these keys are refused outright.
CHECKED_HERE = ("sparsity_config", "transform_config")
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
# The library refuses any other key too, since each may change what a stored number means.
_WEIGHT_KEYS = {"num_bits", "type", "symmetric", "strategy", "group_size", "block_structure"}
_WEIGHT_KEYS |= {"dynamic", "actorder", "scale_dtype", "zp_dtype", "observer", "observer_kwargs"}


def read_compressed_tensors(said: Json, dtype: str) -> QuantizationConfig:
    """A group's scales have the model's `dtype`."""
    _refuse_more_than_rounding(said)
    if not any(map(said.get, ("config_groups", "kv_cache_scheme", *CHECKED_HERE))):
        raise ValueError("it has no config_groups")
    targets: dict[str, Scheme | None] = {}
    for group in (said.get("config_groups") or {}).values():
        scheme = None
        if group.get("weights"):
            require({"format": group.get("format") or said.get("format")}, TOOL, format=_FORMATS)
            rounds = (group.get("input_activations") or {}).get("num_bits", 16) <= 8
            scheme = replace(_scheme(group["weights"], dtype), rounds_inputs=rounds)
        targets |= dict.fromkeys(strings(group, "targets"), scheme)
    rules = (*_rules(dict.fromkeys(strings(said, "ignore"))), *_rules(targets))
    classes = (replace(EMBEDDINGS, scheme=targets.get("Embedding")), ROUTERS)
    return QuantizationConfig(
        name=TOOL, rules=(*rules, *classes, matching(targets.get("Linear"), ""))
    )


def _refuse_more_than_rounding(said: Json) -> None:
    # Zeros that are stored like any other weight, and rotations folded into them, need no help.
    if (sparse := (said.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise Unsupported(f"{TOOL} with sparsity ({sparse})")
    for transform in ((said.get("transform_config") or {}).get("config_groups") or {}).values():
        for place in transform.get("apply") or ():
            if place.get("location") not in ("weight_input", "weight_output"):
                raise Unsupported(f"{TOOL} with an online {transform.get('type')} transform")


def _rules(targets: dict[str, Scheme | None]) -> list[Rule]:
    """In the library's order: names, then patterns by the alphabet."""
    names = defaultdict(set)
    patterns = []
    for target, scheme in sorted(targets.items(), key=lambda item: item[0]):
        if target.startswith("re:"):
            patterns.append(matching(scheme, target.removeprefix("re:")))
        elif not re.fullmatch(r"[A-Z]\w*", target):  # which is a class
            names[scheme].add(target)
    return [*(Rule(scheme, frozenset(some)) for scheme, some in names.items()), *patterns]


def _scheme(weights: Json, dtype: str) -> Scheme:
    if unknown := sorted(key for key in weights.keys() - _WEIGHT_KEYS if weights[key]):
        raise Unsupported(f"{TOOL} whose weights have {unknown[0]}")
    require(weights, TOOL, type=("int", "float"), strategy=_STRATEGIES, dynamic=(False,))
    bits, symmetric = weights.get("num_bits", 8), weights.get("symmetric", True)
    rows, group = 1, group_size(weights.get("group_size") or -1)
    if weights.get("strategy") == "block":
        rows, group = block_shape(weights.get("block_structure"))
    scale_type = cast(ScaleType, dtype)
    if weights.get("type", "int").lower() == "int":
        return Scheme(
            element=integers(bits, TOOL),
            group=group,
            block_rows=rows,
            scale_type=scale_type,
            zeros=not symmetric,
            act_order=weights.get("actorder") in (True, "group", "dynamic"),
        )
    if not symmetric:
        raise Unsupported(f"{TOOL} whose floats have zero points")
    if bits == 8:
        if group == MXFP8.group and weights.get("scale_dtype") == "torch.uint8":
            return MXFP8
        return Scheme(element="fp8", group=group, block_rows=rows, scale_type=scale_type)
    if bits == 4 and rows == 1 and group in (NVFP4.group, MXFP4.group):
        return NVFP4 if group == NVFP4.group else MXFP4
    raise Unsupported(f"{TOOL} in floats of {bits!r} bits{f' by groups of {group}' * bool(group)}")
