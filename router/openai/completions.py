"""/v1/completions: one prompt or a batch of them, as text or as token ids."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import to_json

from octavo_core.api.call import Delta, Prompt, Usage
from octavo_core.errors import InvalidRequest
from octavo_core.frontend.input_processor import Prepared
from router.api.endpoint import Caller, Endpoint, Job
from router.api.generation import input_of, request_id_of
from router.openai.constraints import Constraint, constraint_of
from router.openai.encoder import ChoicesEncoder, add_extras
from router.openai.errors import error_body
from router.openai.logprobs import LogprobColumns, TokenFormatter, ranked_logprobs
from router.openai.requests import CompletionRequest
from router.openai.sampling import aliases_of, is_strict, max_tokens_of, params_of
from router.openai.schemas import Completion, CompletionChoice, ErrorResponse

MAX_BATCH_CHOICES = 2048  # prompts x n
MAX_BATCH_LOGPROBS = 4_000_000  # choices x prompt tokens x (1 + alternatives)
MAX_BATCH_GRAMMAR_BYTES = 32_000_000  # choices x the constraint as it was sent


def completion_job(request: CompletionRequest, caller: Caller) -> Job:
    if request.logprob_token_ids and (request.logprobs is None or request.echo):
        raise InvalidRequest("logprob_token_ids", "needs logprobs to be set, and echo to be false")
    constraint = constraint_of(request)
    aliases = aliases_of(request, constraint)
    overrides: dict[str, Any] = {"logprobs": request.logprobs}
    if request.echo and request.logprobs is not None:
        overrides["prompt_logprobs"] = max(request.logprobs, request.prompt_logprobs or 0)
    if request.prompt_logprobs is None:
        aliases["prompt_logprobs"] = "logprobs"
    if prompt_only := request.echo and max_tokens_of(request) == 0:
        overrides["max_tokens"] = 1
    params = params_of(request, constraint, **overrides)

    prompts = _prompts(request)
    _check_grammar_copies(constraint, len(prompts), request.n)

    def new_writer(number: int, index: int, prepared: Prepared) -> CompletionWriter:
        return CompletionWriter(number * request.n + index, prompts[number], request, prepared)

    request_id = request_id_of("cmpl-", request, caller)
    encoder = _PromptOnlyEncoder if prompt_only else ChoicesEncoder
    options = {
        "add_special_tokens": request.add_special_tokens,
        "strict_schema": is_strict(request),
    }
    return Job(
        request_id=request_id,
        inputs=[input_of(prompt, params, request, request_id, **options) for prompt in prompts],
        stream=request.stream,
        encoder=encoder(request, request_id, "text_completion", new_writer),
        aliases=aliases,
        repeats_prompt=request.echo or request.return_token_ids,
        check=_check_size if params.prompt_logprobs is not None and len(prompts) > 1 else None,
    )


def _prompts(request: CompletionRequest) -> Sequence[Prompt]:
    given: Any = request.prompt
    is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
    if is_batch and len(given) * max(1, request.n) > MAX_BATCH_CHOICES:
        asked = f"{len(given)} prompts with n = {request.n}"
        raise InvalidRequest("prompt", f"{asked} make more than {MAX_BATCH_CHOICES} choices")
    return list(given) if is_batch else [given]


def _check_grammar_copies(constraint: Constraint | None, prompts: int, n: int) -> None:
    """Each choice carries a copy. `prepare` bounds those of one prompt, and this a batch's."""
    if constraint is None or prompts == 1:
        return
    if (size := len(to_json(constraint.value)) * prompts * n) > MAX_BATCH_GRAMMAR_BYTES:
        reason = f"takes {size} bytes over all choices; the limit is {MAX_BATCH_GRAMMAR_BYTES}"
        raise InvalidRequest(constraint.field, f"{reason}, so send fewer prompts")


def _check_size(batch: Sequence[Prepared]) -> None:
    """`prepare` bounds one prompt's logprobs. This bounds those of a batch."""
    requests = batch[0].requests
    per_token = len(requests) * (1 + (requests[0].sampling.prompt_logprobs or 0))
    if per_token * sum(len(each.prompt) for each in batch) > MAX_BATCH_LOGPROBS:
        reason = f"the reply would hold more than {MAX_BATCH_LOGPROBS} logprobs; send fewer prompts"
        raise InvalidRequest("prompt", reason)


class _PromptOnlyEncoder(ChoicesEncoder):
    """For `echo` with a `max_tokens` of 0: hides the one token that a request must generate."""

    def event(self, number: int, delta: Delta) -> bytes:
        return super().event(number, _without_output(delta))

    def close(self, usage: Usage) -> bytes:
        return super().close(replace(usage, completion_tokens=0))

    def body(
        self, prepared: Sequence[Prepared], choices: Sequence[tuple[int, Delta]], usage: Usage
    ) -> bytes:
        choices = [(number, _without_output(delta)) for number, delta in choices]
        return super().body(prepared, choices, replace(usage, completion_tokens=0))


def _without_output(delta: Delta) -> Delta:
    return replace(
        delta, text="", token_ids=(), logprobs=(), finish_reason="length", stop_reason=None
    )


class CompletionWriter:
    def __init__(
        self, index: int, prompt: Prompt, request: CompletionRequest, prepared: Prepared
    ) -> None:
        self._index = index
        self._prompt = prompt
        self._ids = prepared.prompt
        self._request = request
        self._tokenizer = prepared.tokenizer
        self._started = False
        self._columns = None
        if request.logprobs is not None:
            formatter = TokenFormatter(prepared.tokenizer, request.return_tokens_as_token_ids)
            top = len(request.logprob_token_ids or ()) or request.logprobs
            self._columns = LogprobColumns(top, formatter)

    def opening(self) -> None:
        return None

    def write(self, delta: Delta) -> CompletionChoice:
        choice: CompletionChoice = {
            "index": self._index,
            "text": delta.text,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
        }
        if not self._started:
            self._started = True
            self._add_prompt(choice, delta)
        if self._columns:
            self._columns.add(delta.logprobs)
            choice["logprobs"] = self._columns.take()
        add_extras(choice, delta, self._request)
        return choice

    def complete(self, delta: Delta) -> CompletionChoice:
        choice = self.write(delta)
        choice.setdefault("token_ids", None)
        choice.setdefault("prompt_token_ids", None)
        choice.setdefault("prompt_logprobs", None)
        return choice

    def _add_prompt(self, choice: CompletionChoice, delta: Delta) -> None:
        request = self._request
        if request.echo:
            text = self._prompt
            if not isinstance(text, str) or request.truncate_prompt_tokens is not None:
                text = self._tokenizer.decode(self._ids.tolist()) if self._tokenizer else ""
            choice["text"] = text + delta.text
            if self._columns:
                self._columns.add_prompt(self._ids.tolist(), delta.prompt_logprobs, text)
        if request.return_token_ids:
            choice["prompt_token_ids"] = self._ids.tolist()
        if (top := request.prompt_logprobs) is not None:
            choice["prompt_logprobs"] = ranked_logprobs(delta.prompt_logprobs, top)


ENDPOINT = Endpoint(
    name="create_completion",
    path="/v1/completions",
    schema=CompletionRequest,
    example={"prompt": "Once upon a time"},
    response_schema=Completion,
    error_schema=ErrorResponse,
    translate=completion_job,
    error_body=error_body,
)
