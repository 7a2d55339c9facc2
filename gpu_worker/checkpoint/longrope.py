"""LongRoPE has one set of frequencies for short texts, and another for long ones.

transformers changes sets when a text grows past the short context, and computes its keys again. A
server shares keys between requests, so a replica keeps to one set.
"""

from gpu_worker.checkpoint.config import Json
from gpu_worker.checkpoint.families.rope import rope_section, with_rope


def for_context(raw: Json, max_model_len: int | None) -> Json:
    """Put the long set in the place of the short one, if the context that was asked for needs it.

    The config is part of a model's identity, so replicas with different sets never mix.
    """
    given = {**rope_section(raw), **raw}
    short_context = given.get("original_max_position_embeddings")
    if "long_factor" in given and short_context and (max_model_len or 0) > short_context:
        return with_rope(raw, short_factor=given["long_factor"])
    return raw
