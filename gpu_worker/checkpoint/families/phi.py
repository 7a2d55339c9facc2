"""Phi-3 and Phi-4 store their projections fused, and stretch the context with LongRoPE."""

from dataclasses import replace

from gpu_worker.checkpoint.config import DecoderConfig, Json, size
from gpu_worker.checkpoint.families.common import attention_of, decoder, windowed
from gpu_worker.checkpoint.families.rope import rope_section, with_rope

_DEFAULTS = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "sliding_window": None}


def phi3(raw: Json) -> DecoderConfig:
    raw = {**_DEFAULTS, **raw, "layer_types": None}
    if "long_factor" in rope_section(raw):  # the first checkpoints call it "su" or "yarn"
        trained = size(raw, "original_max_position_embeddings", 4096)
        raw = with_rope(raw, rope_type="longrope", original_max_position_embeddings=trained)
    config = windowed(decoder(raw, attention_of(raw, partial_rope=True)), raw)
    return replace(config, fused_projections=True)
