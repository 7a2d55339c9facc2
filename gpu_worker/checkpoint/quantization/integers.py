"""The configs of AWQ and GPTQ, and of AutoRound, which stores its weights as one or the other."""

import re
from collections import defaultdict
from dataclasses import replace

from gpu_worker.checkpoint.config import Json
from gpu_worker.checkpoint.quantization.scheme import (
    EMBEDDINGS,
    HEAD,
    ROUTERS,
    Layout,
    QuantizationConfig,
    Rule,
    Scheme,
    Unsupported,
    group_size,
    integers,
    matching,
    require,
    strings,
    within,
)

# Each tool has renamed some keys over the years.
_SYNONYMS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}
_PLAIN_NAME = re.compile(r"[\w.]+")


def read_awq(said: Json) -> QuantizationConfig:
    require(said, "AWQ", version=("gemm",), format=("gemm",), checkpoint_format=("gemm",))
    if said.get("backend") == "llm-awq":
        raise Unsupported("AWQ whose backend is 'llm-awq'")
    base = {"bits": 4, "sym": not said.get("zero_point", True)} | _renamed(said)
    skipped = [f".*{re.escape(part)}" for part in strings(said, "modules_to_not_convert")]
    rules = (matching(None, *skipped), *_rules(base, "awq", "AWQ"))
    return QuantizationConfig(name="AWQ", rules=rules)


def read_gptq(said: Json) -> QuantizationConfig:
    versions = ("gptq", "gptq_v2")
    require(said, "GPTQ", format=versions, checkpoint_format=versions)
    if said.get("is_marlin_format"):
        raise Unsupported("GPTQ packed for Marlin")
    version = said.get("checkpoint_format") or said.get("format") or "gptq"
    layout: Layout = "gptq_v2" if version.lower() == "gptq_v2" else "gptq"
    skipped = within(None, strings(said, "modules_to_not_convert"))
    return QuantizationConfig(name="GPTQ", rules=(skipped, *_rules(_renamed(said), layout, "GPTQ")))


def read_auto_round(said: Json) -> QuantizationConfig:
    packing = said.get("packing_format") or said.get("backend") or "auto"
    layout: Layout
    if "awq" in packing:
        layout = "awq"
    elif "gptqmodel" in packing or packing in ("auto_round", "auto_round:exllamav2"):
        layout = "gptq_v2"
    elif "gptq" in packing or packing == "auto":
        layout = "gptq"
    else:
        raise Unsupported(f"AutoRound packed as {packing!r}")
    names: dict[Scheme | None, set[str]] = defaultdict(set)
    patterns = []
    for key, changes in (said.get("extra_config") or {}).items():
        scheme = _scheme({**said, **changes}, layout, "AutoRound")
        if _PLAIN_NAME.fullmatch(key):
            names[scheme].add(key)
        else:
            patterns.append(matching(scheme, f".*(?:{key})"))
    named = [Rule(scheme, frozenset(some)) for scheme, some in names.items()]
    rules = (*named, *patterns, *_rules(said, layout, "AutoRound"))
    return QuantizationConfig(name="AutoRound", rules=rules)


def _renamed(said: Json) -> dict[str, object]:
    return {_SYNONYMS.get(key, key): value for key, value in said.items()}


def _rules(said: Json, layout: Layout, tool: str) -> list[Rule]:
    """`dynamic` maps a pattern to changes of the config, or after "-:" to floats."""
    require(said, tool, pack_dtype=("int32", "torch.int32"))
    rules = [EMBEDDINGS] if said.get("lm_head") else [EMBEDDINGS, HEAD]
    for key, changes in (said.get("dynamic") or {}).items():
        scheme = None if key.startswith("-:") else _scheme({**said, **changes}, layout, tool)
        rules.append(matching(scheme, re.sub("^[-+]:", "", key)))
    general = _scheme(said, layout, tool)
    only = strings(said, "modules_in_block_to_quantize")
    return [*rules, ROUTERS, within(general, [*only, "lm_head"] if only else ["*"])]


def _scheme(said: Json, layout: Layout, tool: str) -> Scheme | None:
    if "bits" not in said:
        raise ValueError(f"{tool} needs bits")
    if said["bits"] in (16, 32):
        return None
    require(said, tool, data_type=("int", "int_sym", "int_asym"), act_bits=(16, 32))
    scheme = Scheme(
        element=integers(said["bits"], tool),
        layout=layout,
        group=group_size(said.get("group_size", 128)),
        scale_type="float16",
        zeros=not said.get("sym", True),
    )
    if layout == "awq":
        if scheme.element != "int4":
            raise Unsupported(f"{tool} at 8 bits in AWQ's packing")
        return scheme
    return replace(scheme, act_order=bool(said.get("desc_act") and scheme.group))
