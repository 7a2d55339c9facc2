"""Complete results, put together from deltas, in the shape that vLLM's users know."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from octavo.lora_request import LoRARequest
from octavo_core.api.call import Delta, Receipt, TokenLogprob, Usage
from octavo_core.api.deltas import DeltaJoiner, with_ranks
from octavo_core.api.events import ToolCall
from octavo_core.api.sampling_params import SamplingParams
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
    parent: str = ""  # for a LoRA adapter, its base model
    max_images: int = 0  # in one prompt
    task: str = "generate"  # or "embed", or "score"


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None  # 1 is the likeliest; None outside the likeliest that were asked for
    decoded_token: str


# One position: by token id, the token that stands there and then the likeliest ones.
Position = dict[int, Logprob]


@dataclass(slots=True)
class CompletionOutput:
    """One choice. Only `LLM` reports "error", so that one failure does not cost a whole batch."""

    index: int
    text: str = ""  # the model's own, with any think tags and tool markers
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[Position] | None = None
    finish_reason: Literal["stop", "length", "error"] | None = None
    stop_reason: str | int | None = None
    error: str | None = None
    usage: Usage | None = None
    receipt: Receipt | None = None
    # The text of a chat reply, parsed. For any other, `content` is all of it.
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    """All the choices of one prompt."""

    request_id: str
    prompt: str | None  # if it was given as text; from `LLM.chat`, as the template wrote it
    prompt_token_ids: list[int] | None  # a client knows them only if it sent them
    outputs: list[CompletionOutput]
    # One for each prompt token. Nothing predicts the first, so that one is None.
    prompt_logprobs: list[Position | None] | None = None
    num_cached_tokens: int = 0
    finished: bool = True
    # vLLM's scripts read this, which its `LLM` also leaves None. The timings are in `receipt`.
    metrics: None = None
    lora_request: LoRARequest | None = None  # as given to `LLM`


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int] | None = None  # only `LLM` knows them
    finished: bool = True


@dataclass(slots=True)
class ScoringRequestOutput:
    request_id: str
    outputs: ScoringOutput
    prompt_token_ids: list[int] | None = None
    finished: bool = True


@dataclass(frozen=True, slots=True)
class RerankResult:
    index: int  # among the documents
    relevance_score: float


def join_choice(index: int, deltas: Sequence[Delta], ranked: bool = True) -> CompletionOutput:
    if not deltas:
        return CompletionOutput(index)
    joiner = DeltaJoiner(deltas[0])
    for each in deltas[1:]:
        joiner.add(each)
    delta = joiner.joined()
    return CompletionOutput(
        index,
        text=delta.text,
        token_ids=list(delta.token_ids),
        cumulative_logprob=sum(each.logprob for each in delta.logprobs) if delta.logprobs else None,
        logprobs=[_position(each, ranked) for each in delta.logprobs] or None,
        finish_reason=delta.finish_reason,
        stop_reason=delta.stop_reason,
        usage=delta.usage,
        receipt=delta.receipt,
        reasoning=delta.reasoning,
        content=delta.content,
        tool_calls=delta.tool_calls,
    )


def join_request(
    choices: Sequence[Sequence[Delta]],
    *,
    request_id: str,
    prompt: object,
    prompt_token_ids: list[int] | None,
    params: SamplingParams,
) -> RequestOutput:
    """`choices` holds the deltas of each choice, in order."""
    # Tokens that were asked for by id are not the likeliest, so their order tells no rank.
    ranked = params.logprob_token_ids is None or not len(params.logprob_token_ids)
    outputs = [join_choice(index, deltas, ranked) for index, deltas in enumerate(choices)]
    text = prompt if isinstance(prompt, str) else None
    result = RequestOutput(request_id, text, prompt_token_ids, outputs)
    if usage := outputs[0].usage:
        result.num_cached_tokens = usage.cached_tokens
    if params.prompt_logprobs is not None and choices[0]:
        result.prompt_logprobs = [None, *map(_position, choices[0][0].prompt_logprobs)]
    return result


def _position(entry: TokenLogprob, ranked: bool = True) -> Position:
    return {
        each.token_id: Logprob(each.logprob, rank if ranked else None, each.text)
        for each, rank in with_ranks(entry)
    }
