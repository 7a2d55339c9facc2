"""What a generating route hands to `Reply`: the calls to make, and how to write what they yield.

Building a job may tokenise and render templates, so it is done off the event loop.
"""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol

from octavo_core.api import checks, limits
from octavo_core.api.call import Delta, GenerateInput, Prompt
from octavo_core.api.sampling_params import GRAMMAR_NAMES, SamplingParams
from octavo_core.errors import InvalidRequest
from octavo_core.frontend.input_processor import prepare
from octavo_core.protocol.replica import ModelSpec
from octavo_core.text.tokenizer import Tokenizer
from router.openai.constraints import Constraint
from router.openai.requests import GenerationRequest
from router.openai.schemas import ChoiceFields, PromptFields, ResponseFields

# A request has each of these under the same name. Grammars come by way of `constraint_of`.
_SAMPLING_NAMES = tuple(
    field.name for field in fields(SamplingParams) if field.name not in GRAMMAR_NAMES
)


@dataclass(frozen=True, slots=True)
class Context:
    """What is known of a request besides its body."""

    model_spec: ModelSpec
    tokenizer: Tokenizer | None
    tenant: str = ""
    request_id: str = ""  # from the X-Request-Id header

    def need_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequest(field, "this model has no tokenizer, so it serves token ids only")
        return self.tokenizer


class ChoiceWriter(Protocol):
    def opening(self) -> ChoiceFields | None:
        """What a stream says of the choice before its first delta, if anything."""

    def write(self, delta: Delta) -> ChoiceFields | None:
        """The choice as a chunk shows it, or None if this delta adds nothing to show."""

    def whole(self, delta: Delta) -> ChoiceFields:
        """The choice as an unstreamed reply shows it, given all its deltas as one."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    request: GenerationRequest
    head: ResponseFields
    calls: Sequence[GenerateInput]  # one for each prompt
    prompt_tokens: Sequence[int]  # of each call; needed only for continuous usage
    new_writer: Callable[[int, int], ChoiceWriter]  # from a call's number and a choice's index
    # Fields of the reply itself, from its first choice. In a stream they go with the opening.
    preamble: Callable[[Delta], PromptFields] | None = None
    # From the name of a field in an error to the name under which the client sent it.
    aliases: Mapping[str, str]
    prompt_only: bool = False  # the one token that a request must generate is not wanted


def new_head(
    prefix: str, kind: str, request: GenerationRequest, context: Context
) -> ResponseFields:
    label = context.request_id or request.request_id or uuid.uuid4().hex
    checks.text("request_id", label, limits.MAX_LABEL_CHARS - len(prefix))
    created = int(time.time())
    return {
        "id": prefix + label,
        "object": kind,
        "created": created,
        "model": context.model_spec.name,
    }


def max_tokens_of(request: GenerationRequest) -> int | None:
    newer = request.max_completion_tokens
    return request.max_tokens if newer is None else newer


def sampling_of(
    request: GenerationRequest, constraint: Constraint | None, **overrides: Any
) -> SamplingParams:
    if request.best_of not in (None, request.n):
        raise InvalidRequest("best_of", "is supported only when it equals n")
    given = {name: getattr(request, name) for name in _SAMPLING_NAMES}
    given["max_tokens"] = max_tokens_of(request)
    given["seed"] = None if request.seed == -1 else request.seed  # vLLM's "no seed"
    if constraint:
        given[constraint.kind] = constraint.value
    return SamplingParams(**given | overrides)


def aliases_of(request: GenerationRequest, constraint: Constraint | None) -> dict[str, str]:
    aliases = {constraint.kind: constraint.field} if constraint else {}
    if request.max_completion_tokens is not None:
        aliases["max_tokens"] = "max_completion_tokens"
    return aliases


def prompt_ids(call: GenerateInput, request: GenerationRequest, context: Context) -> list[int]:
    """The ids that a call will run, if the reply has to tell anything about them."""
    counted = request.stream and request.stream_options.continuous_usage_stats
    shown = request.echo or request.return_token_ids or request.prompt_logprobs is not None
    if not (counted or shown):
        return []
    plain = replace(call, params=SamplingParams(max_tokens=call.params.max_tokens))
    ids: list[int] = (
        prepare(plain, context.model_spec, context.tokenizer).requests[0].prompt.tolist()
    )
    return ids


def call_of(
    prompt: Prompt,
    params: SamplingParams,
    request: GenerationRequest,
    context: Context,
    head: ResponseFields,
    **options: Any,
) -> GenerateInput:
    return GenerateInput(
        prompt=prompt,
        params=params,
        model=context.model_spec.name,
        priority=request.priority,
        cache_salt=request.cache_salt,
        request_id=head["id"],
        tenant=context.tenant,
        truncate_prompt_tokens=request.truncate_prompt_tokens,
        **options,
    )


def add_extras(choice: ChoiceFields, delta: Delta, request: GenerationRequest) -> None:
    if request.return_token_ids:
        choice["token_ids"] = list(delta.token_ids)
    if delta.receipt:
        choice["stop_reason"] = delta.stop_reason
        choice["receipt"] = delta.receipt
