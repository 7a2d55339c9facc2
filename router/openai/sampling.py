"""What chats and completions share in becoming `SamplingParams`."""

from typing import Any

from octavo_core.api.sampling_params import SamplingParams
from octavo_core.errors import InvalidRequest
from router.api.generation import sampling_of
from router.openai.constraints import Constraint
from router.openai.requests import GenerationRequest


def max_tokens_of(request: GenerationRequest) -> int | None:
    newer = request.max_completion_tokens
    return request.max_tokens if newer is None else newer


def params_of(
    request: GenerationRequest, constraint: Constraint | None, **overrides: Any
) -> SamplingParams:
    if request.best_of not in (None, request.n):
        raise InvalidRequest("best_of", "is supported only when it equals n")
    given: dict[str, Any] = {"max_tokens": max_tokens_of(request)}
    if constraint:
        given[constraint.kind] = constraint.value
    return sampling_of(request, **given | overrides)


def is_strict(request: GenerationRequest) -> bool:
    """Whether a keyword of the reply's schema that cannot be enforced is refused, or dropped."""
    wanted = request.response_format
    return bool(wanted and wanted.json_schema and wanted.json_schema.strict)


def aliases_of(request: GenerationRequest, constraint: Constraint | None) -> dict[str, str]:
    aliases = {constraint.kind: constraint.field} if constraint else {}
    if request.max_completion_tokens is not None:
        aliases["max_tokens"] = "max_completion_tokens"
    return aliases
