"""The rope settings of config.json."""

import math
from dataclasses import replace
from typing import Any

from gpu_worker.checkpoint.config import (
    Json,
    Rope,
    number,
    size,
)
from gpu_worker.checkpoint.families.refusals import NotNative
from octavo_core.errors import StartupError


def rope_section(raw: Json) -> Json:
    """In either layout: `rope_parameters`, or `rope_scaling` with `rope_theta` beside it."""
    return raw.get("rope_scaling") or raw.get("rope_parameters") or {}


def with_rope(raw: Json, **changes: Any) -> Json:
    return {**raw, "rope_scaling": None, "rope_parameters": {**rope_section(raw), **changes}}


def read_rope(raw: Json, context: int, head_dim: int, partial: bool = False) -> Rope:
    section = rope_section(raw)
    if any(isinstance(value, dict) for value in section.values()):
        raise StartupError(f"{raw['model_type']} takes no rope settings by layer type.")
    given = {**raw, **section}
    kind: Any = given.get("rope_type") or given.get("type") or "default"
    if kind in ("dynamic", "proportional"):
        raise NotNative(f"Octavo's own {raw['model_type']} has no {kind} rope scaling.")
    if kind not in ("default", "linear", "llama3", "yarn", "longrope"):
        raise StartupError(
            f"Rope scaling of type {kind!r} is not supported; linear, llama3, yarn and "
            f"longrope are."
        )
    share = number(given, "partial_rotary_factor", 1.0)
    if share != 1 and not partial:
        raise StartupError(f"partial_rotary_factor is not supported for {raw['model_type']}.")
    dim = int(head_dim * share)
    if dim % 2 or not 0 < dim <= head_dim:
        raise StartupError(
            f"Rope turns an even number of a head's {head_dim} elements, and config.json's "
            f"partial_rotary_factor of {share} gives {dim}."
        )
    rope = Rope(kind=kind, theta=number(given, "rope_theta", 10000.0), dim=dim)
    if kind == "default":
        return rope
    if kind == "linear":
        return replace(rope, factor=number(given, "factor"))
    rope = replace(rope, trained_context=size(given, "original_max_position_embeddings", context))
    if kind == "llama3":
        turns = number(given, "low_freq_factor"), number(given, "high_freq_factor")
        return replace(rope, factor=number(given, "factor"), turns=turns)
    factor = number(given, "factor", context / rope.trained_context)
    if kind == "longrope":
        return _longrope(rope, given, factor, context)
    return replace(
        rope,
        factor=factor,
        turns=(number(given, "beta_slow", 1.0), number(given, "beta_fast", 32.0)),
        truncate=bool(given.get("truncate", True)),
        attention_factor=number(given, "attention_factor", _yarn_attention_factor(given, factor)),
    )


def _longrope(rope: Rope, given: Json, factor: float, context: int) -> Rope:
    """The short set serves the trained context. `checkpoint/longrope.py` may have replaced it."""
    factors = given.get("short_factor")
    if not isinstance(factors, list) or len(factors) != rope.dim // 2:
        raise StartupError(f"config.json needs a short_factor of {rope.dim // 2} numbers.")
    growth = math.log(max(factor, 1.0), max(rope.trained_context, 2))
    return replace(
        rope,
        factors=tuple(number({"short_factor": each}, "short_factor") for each in factors),
        trained_context=context if factors == given.get("long_factor") else rope.trained_context,
        attention_factor=number(given, "attention_factor", math.sqrt(1 + growth)),
    )


def _yarn_attention_factor(given: Json, factor: float) -> float:
    """A longer context flattens the softmax, so YaRN makes queries and keys a little longer."""
    growth = 0.1 * math.log(max(factor, 1.0))
    if given.get("mscale") and given.get("mscale_all_dim"):
        above, below = number(given, "mscale"), number(given, "mscale_all_dim")
        return (1 + growth * above) / (1 + growth * below)
    return 1 + growth
