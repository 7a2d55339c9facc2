"""Whole results, put together from deltas, in the shape that vLLM's users know."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from octavo_core.api.call import Delta, Receipt, TokenLogprob, Usage
from octavo_core.errors import OctavoError


class TimedOut(OctavoError, TimeoutError):
    """A client's `timeout` passed before the call was over. The server has stopped the work."""


@dataclass(frozen=True, slots=True)
class ModelInfo:
    name: str
    identity: str  # during a rolling update, one name has two
    max_model_len: int
    vocab_size: int
    replicas: int


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None  # 1 is the likeliest; None if it is not among the alternatives asked for
    decoded_token: str


# One position: by token id, the token that stands there and then the likeliest ones.
Position = dict[int, Logprob]


@dataclass(slots=True)
class CompletionOutput:
    """One choice. Only `LLM` reports "error", so that one failure does not cost a whole batch."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[Position] | None = None
    finish_reason: Literal["stop", "length", "error"] | None = None
    stop_reason: str | int | None = None
    error: str | None = None
    usage: Usage | None = None
    receipt: Receipt | None = None


@dataclass(slots=True)
class RequestOutput:
    """All the choices of one prompt."""

    request_id: str
    prompt: str | None  # if it was given as text
    prompt_token_ids: list[int] | None  # a client knows them only if it sent them
    outputs: list[CompletionOutput]
    # One for each prompt token. Nothing predicts the first, so that one is None.
    prompt_logprobs: list[Position | None] | None = None
    num_cached_tokens: int = 0
    finished: bool = True


def join_choice(index: int, deltas: Sequence[Delta]) -> CompletionOutput:
    output = CompletionOutput(
        index,
        text="".join(delta.text for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
    )
    if entries := [entry for delta in deltas for entry in delta.logprobs]:
        output.logprobs = [_position(entry) for entry in entries]
        output.cumulative_logprob = sum(entry.logprob for entry in entries)
    if deltas:
        last = deltas[-1]
        output.finish_reason, output.stop_reason = last.finish_reason, last.stop_reason
        output.usage, output.receipt = last.usage, last.receipt
    return output


def join_request(
    choices: Sequence[Sequence[Delta]],
    *,
    request_id: str,
    prompt: object,
    prompt_token_ids: list[int] | None,
    with_prompt_logprobs: bool,
) -> RequestOutput:
    """`choices` holds the deltas of each choice, in order."""
    outputs = [join_choice(index, deltas) for index, deltas in enumerate(choices)]
    text = prompt if isinstance(prompt, str) else None
    result = RequestOutput(request_id, text, prompt_token_ids, outputs)
    if usage := outputs[0].usage:
        result.num_cached_tokens = usage.cached_tokens
    if with_prompt_logprobs and choices[0]:
        result.prompt_logprobs = [None, *map(_position, choices[0][0].prompt_logprobs)]
    return result


def _position(entry: TokenLogprob) -> Position:
    position = {entry.token_id: Logprob(entry.logprob, None, entry.text)}
    for rank, each in enumerate(entry.top, 1):
        position[each.token_id] = Logprob(each.logprob, rank, each.text)
    return position
