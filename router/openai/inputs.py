"""What chats and completions share in becoming a `GenerateInput`."""

import uuid
from dataclasses import fields
from typing import Any

from octavo_core.api import checks, limits
from octavo_core.api.call import GenerateInput, Prompt
from octavo_core.api.sampling_params import GRAMMAR_NAMES, SamplingParams
from octavo_core.errors import InvalidRequest
from router.api.endpoint import Caller
from router.openai.constraints import Constraint
from router.openai.requests import GenerationRequest

# A request has each of these under the same name. Grammars come by way of `constraint_of`.
_SAMPLING_NAMES = tuple(
    field.name for field in fields(SamplingParams) if field.name not in GRAMMAR_NAMES
)


def request_id_of(prefix: str, request: GenerationRequest, caller: Caller) -> str:
    label = caller.request_id or request.request_id or uuid.uuid4().hex
    return prefix + checks.text("request_id", label, limits.MAX_LABEL_CHARS - len(prefix))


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


def input_of(
    prompt: Prompt,
    params: SamplingParams,
    request: GenerationRequest,
    caller: Caller,
    request_id: str,
    **options: Any,
) -> GenerateInput:
    return GenerateInput(
        prompt=prompt,
        params=params,
        model=request.model,
        priority=request.priority,
        cache_salt=request.cache_salt,
        request_id=request_id,
        tenant=caller.tenant,
        truncate_prompt_tokens=request.truncate_prompt_tokens,
        **options,
    )
