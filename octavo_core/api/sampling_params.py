"""Sampling settings as a caller gives them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from octavo_core.errors import InvalidRequest

_GRAMMAR_FIELDS = ("json_schema", "regex", "choice", "lark_grammar")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. A field left at None takes the model's default, then Octavo's."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    # At most one of these four.
    json_schema: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    lark_grammar: str | None = None


def grammar_field(params: SamplingParams) -> str | None:
    """Which kind of constraint is set, if any."""
    given = [name for name in _GRAMMAR_FIELDS if getattr(params, name) is not None]
    if len(given) > 1:
        raise InvalidRequest(given[1], f"cannot be combined with {given[0]}")
    return given[0] if given else None
