"""What a caller may set of an embedding or a score."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingParams:
    dimensions: int | None = None  # keep only the first so many values of an embedding
    # Whether an embedding is normalised, or a score squashed. None is as the model's files say.
    use_activation: bool | None = None
    instruction: str | None = None  # in place of the model's default prompt
    truncate_prompt_tokens: int | None = None  # -1 keeps as many as fit
