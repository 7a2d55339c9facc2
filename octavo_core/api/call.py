"""What a caller asks for and what streams back, whichever API it came through."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from octavo_core.api.sampling_params import SamplingParams


@dataclass(frozen=True, slots=True)
class Chat:
    """A conversation, in the form that chat templates take (OpenAI's, with text content)."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True  # end with the header of the assistant's turn
    continue_final_message: bool = False  # instead, leave the last message open


Prompt = str | Sequence[int] | Chat


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerateInput:
    """One Generate call. It becomes one request for each of its `n` choices."""

    prompt: Prompt
    params: SamplingParams = field(default_factory=SamplingParams)
    model: str = ""
    priority: int = 0
    cache_salt: str = ""
    request_id: str = ""
    # Stands for the caller's API key. Each tenant has a prefix cache of its own.
    tenant: str = ""
    # Whether a text prompt gets what the tokenizer adds to one, such as BOS.
    add_special_tokens: bool = True
    # Keep only this many of the prompt's last tokens; -1 keeps as many as fit.
    truncate_prompt_tokens: int | None = None
    # Special tokens to write out rather than skip, such as the markers of a tool call.
    kept_special_tokens: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token's log-probability, and the likeliest tokens at its position, best first."""

    token_id: int
    text: str
    logprob: float
    top: tuple["TokenLogprob", ...] = ()


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Receipt:
    """Where a choice ran, why there, and where its time went."""

    seed: int
    replica: str
    route_reason: str
    queue_seconds: float
    prefill_seconds: float
    decode_seconds: float
    preemptions: int
    migrations: int
    drafted_tokens: int
    accepted_tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Delta:
    """What is new in one choice. The last one has a finish reason, usage and the receipt."""

    index: int
    text: str
    token_ids: Sequence[int]
    logprobs: Sequence[TokenLogprob] = ()
    # On a choice's first delta: one for each prompt token after the first.
    prompt_logprobs: Sequence[TokenLogprob] = ()
    finish_reason: Literal["stop", "length"] | None = None
    stop_reason: str | int | None = None  # the stop string or stop id that ended it; None for EOS
    usage: Usage | None = None
    receipt: Receipt | None = None
