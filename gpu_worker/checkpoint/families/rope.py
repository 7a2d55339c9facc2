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
from octavo_core.errors import StartupError


def read_rope(raw: Json, context: int, head_dim: int, partial: bool = False) -> Rope:
    """Read either layout: `rope_parameters`, or `rope_theta` beside `rope_scaling`."""
    section = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if any(isinstance(value, dict) for value in section.values()):
        raise StartupError(f"{raw['model_type']} takes no rope settings by layer type.")
    given = {**raw, **section}
    kind: Any = given.get("rope_type") or given.get("type") or "default"
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise StartupError(
            f"Rope scaling of type {kind!r} is not supported; linear, llama3 and yarn are."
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
    return replace(
        rope,
        factor=factor,
        turns=(number(given, "beta_slow", 1.0), number(given, "beta_fast", 32.0)),
        truncate=bool(given.get("truncate", True)),
        attention_factor=number(given, "attention_factor", _yarn_attention_factor(given, factor)),
    )


def _yarn_attention_factor(given: Json, factor: float) -> float:
    """A longer context flattens the softmax, so YaRN makes queries and keys a little longer."""
    growth = 0.1 * math.log(max(factor, 1.0))
    if given.get("mscale") and given.get("mscale_all_dim"):
        above, below = number(given, "mscale"), number(given, "mscale_all_dim")
        return (1 + growth * above) / (1 + growth * below)
    return 1 + growth
