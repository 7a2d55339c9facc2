"""/v1/completions: one prompt or a batch of them, as text or as token ids."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json

from octavo_core.api.call import Delta, Prompt
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.errors import InvalidRequest
from router.openai import job
from router.openai.constraints import Constraint, constraint_of
from router.openai.errors import aliased
from router.openai.job import Context, Job
from router.openai.logprobs import LogprobColumns, TokenFormatter, ranked_logprobs
from router.openai.requests import CompletionRequest
from router.openai.schemas import CompletionChoice

MAX_BATCH_CHOICES = 2048  # prompts x n
MAX_BATCH_LOGPROBS = 4_000_000  # choices x prompt tokens x (1 + alternatives)
MAX_BATCH_GRAMMAR_BYTES = 32_000_000  # choices x the constraint as it was sent


def completion_job(request: CompletionRequest, context: Context) -> Job:
    constraint = constraint_of(request)
    aliases = job.aliases_of(request, constraint)
    overrides: dict[str, Any] = {"logprobs": request.logprobs}
    if request.echo and request.logprobs is not None:
        overrides["prompt_logprobs"] = max(request.logprobs, request.prompt_logprobs or 0)
    if request.prompt_logprobs is None:
        aliases["prompt_logprobs"] = "logprobs"
    if prompt_only := request.echo and job.max_tokens_of(request) == 0:
        overrides["max_tokens"] = 1
    params = job.sampling_of(request, constraint, **overrides)

    head = job.new_head("cmpl-", "text_completion", request, context)
    special = request.add_special_tokens
    calls = [
        job.call_of(prompt, params, request, context, head, add_special_tokens=special)
        for prompt in _prompts(request)
    ]
    _check_grammar_copies(constraint, len(calls), request.n)
    with aliased(aliases):
        ids = [job.prompt_ids(call, request, context) for call in calls]
    _check_reply_size(ids, params, request.n)
    return Job(
        request=request,
        head=head,
        calls=calls,
        prompt_tokens=list(map(len, ids)),
        new_writer=lambda number, index: CompletionWriter(
            number * request.n + index, calls[number].prompt, ids[number], request, context
        ),
        aliases=aliases,
        prompt_only=prompt_only,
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


def _check_reply_size(prompts: Sequence[list[int]], params: SamplingParams, n: int) -> None:
    """`prepare` bounds one prompt's logprobs. This bounds those of a batch."""
    if params.prompt_logprobs is None or len(prompts) == 1:
        return
    tokens = sum(map(len, prompts))
    if tokens * n * (1 + params.prompt_logprobs) > MAX_BATCH_LOGPROBS:
        reason = f"the reply would hold more than {MAX_BATCH_LOGPROBS} logprobs; send fewer prompts"
        raise InvalidRequest("prompt", reason)


class CompletionWriter:
    def __init__(
        self,
        index: int,
        prompt: Prompt,
        ids: list[int],
        request: CompletionRequest,
        context: Context,
    ) -> None:
        self._index = index
        self._prompt = prompt
        self._ids = ids
        self._request = request
        self._tokenizer = context.tokenizer
        self._started = False
        self._columns = None
        if request.logprobs is not None:
            formatter = TokenFormatter(context.tokenizer, request.return_tokens_as_token_ids)
            self._columns = LogprobColumns(request.logprobs, formatter)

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
        job.add_extras(choice, delta, self._request)
        return choice

    whole = write

    def _add_prompt(self, choice: CompletionChoice, delta: Delta) -> None:
        request, ids = self._request, self._ids
        if request.echo:
            text = self._prompt
            if not isinstance(text, str) or request.truncate_prompt_tokens is not None:
                text = self._tokenizer.decode(ids) if self._tokenizer else ""
            choice["text"] = text + delta.text
            if self._columns:
                self._columns.add_prompt(ids, delta.prompt_logprobs, text)
        if request.return_token_ids:
            choice["prompt_token_ids"] = ids
        if (top := request.prompt_logprobs) is not None:
            choice["prompt_logprobs"] = ranked_logprobs(delta.prompt_logprobs, top)
