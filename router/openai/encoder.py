"""The `Encoder` of both of OpenAI's routes: a list of choices, or a stream of chunks of them.

Both kinds go through the same writers: an unstreamed choice is a stream of one delta.
"""

import time
from collections.abc import Callable, Sequence
from typing import Protocol

from pydantic_core import to_json

from octavo_core.api.call import Delta, Usage
from octavo_core.frontend.input_processor import Prepared
from router.api.endpoint import sse_event
from router.api.usage import reasoning_tokens
from router.openai.errors import error_body
from router.openai.requests import GenerationRequest
from router.openai.schemas import ChoiceFields, PromptFields, ResponseFields, TokenUsage

DONE = b"data: [DONE]\n\n"

_NULL_FIELDS = dict.fromkeys(("service_tier", "kv_transfer_params"))

ChoiceKey = tuple[int, int]  # the number of the input, and the index within it


class ChoiceWriter(Protocol):
    def opening(self) -> ChoiceFields | None:
        """What a stream says of the choice before its first delta, if anything."""

    def write(self, delta: Delta) -> ChoiceFields | None:
        """The choice as a chunk shows it, or None if this delta adds nothing to show."""

    def complete(self, delta: Delta) -> ChoiceFields:
        """The choice as an unstreamed response shows it, given all its deltas as one."""


class ChoicesEncoder:
    """`preamble` gives fields of the response itself from its first choice's first delta."""

    def __init__(
        self,
        request: GenerationRequest,
        request_id: str,
        kind: str,
        new_writer: Callable[[int, int, Prepared], ChoiceWriter],  # from a `ChoiceKey`
        preamble: Callable[[Prepared, Delta], PromptFields] = lambda *_: PromptFields(),
    ) -> None:
        self._options = request.stream_options
        self._new_writer = new_writer
        self._preamble = preamble
        self._fields = ResponseFields(
            id=request_id, object=kind, created=int(time.time()), model=""
        )
        self._prepared: Sequence[Prepared] = ()
        self._writers: dict[ChoiceKey, ChoiceWriter] = {}
        self._generated: dict[ChoiceKey, int] = {}
        self._reasoning: dict[ChoiceKey, list[str]] = {}

    def open(self, prepared: Sequence[Prepared]) -> bytes:
        self._prepared = prepared
        self._fields["model"] = prepared[0].model_name
        self._fields["system_fingerprint"] = prepared[0].identity
        return b""

    def event(self, number: int, delta: Delta) -> bytes:
        key, events = (number, delta.index), b""
        if key not in self._writers:
            prepared = self._prepared[number]
            self._writers[key], self._generated[key] = self._new_writer(*key, prepared), 0
            preamble = self._preamble(prepared, delta) if key == (0, 0) else {}
            events = self._chunk(key, self._writers[key].opening(), preamble)
        self._generated[key] += len(delta.token_ids)
        if delta.events and self._options.include_usage:
            self._note_reasoning(key, delta)
        return events + self._chunk(key, self._writers[key].write(delta), {})

    def close(self, usage: Usage) -> bytes:
        if not self._options.include_usage:
            return DONE
        return sse_event({**self._fields, "choices": [], "usage": self._total(usage)}) + DONE

    def error(self, error: Exception) -> bytes:
        return sse_event(error_body(error)) + DONE

    def body(
        self, prepared: Sequence[Prepared], choices: Sequence[tuple[int, Delta]], usage: Usage
    ) -> bytes:
        self.open(prepared)
        # Choice by choice, since `to_json` keeps the GIL, and so stops every stream, until it ends.
        pieces = [to_json(self._fields).removesuffix(b"}"), b',"choices":[']
        for number, delta in choices:
            writer = self._new_writer(number, delta.index, prepared[number])
            pieces += to_json(writer.complete(delta)), b","
            self._note_reasoning((number, delta.index), delta)
        preamble = self._preamble(prepared[0], choices[0][1])
        rest = to_json({"usage": self._total(usage), **_NULL_FIELDS, **preamble})
        # A long join gives up the GIL, but only if every piece is `bytes`.
        return b"".join([*pieces[:-1], b"],", rest[1:]])

    def _note_reasoning(self, key: ChoiceKey, delta: Delta) -> None:
        if reasoning := delta.reasoning:
            self._reasoning.setdefault(key, []).append(reasoning)

    def _chunk(self, key: ChoiceKey, choice: ChoiceFields | None, extra: PromptFields) -> bytes:
        if choice is None:
            return b""
        chunk = {**self._fields, "choices": [choice], **extra}
        if self._options.continuous_usage_stats:
            chunk["usage"] = _usage(len(self._prepared[key[0]].prompt), self._generated[key])
        return sse_event(chunk)

    def _total(self, usage: Usage) -> TokenUsage:
        total = _usage(usage.prompt_tokens, usage.completion_tokens)
        total["prompt_tokens_details"] = {"cached_tokens": usage.cached_tokens}
        reasoned = sum(
            reasoning_tokens(pieces, self._prepared[number], usage.completion_tokens)
            for (number, _), pieces in self._reasoning.items()
        )
        total["completion_tokens_details"] = {"reasoning_tokens": reasoned}
        return total


def add_extras(choice: ChoiceFields, delta: Delta, request: GenerationRequest) -> None:
    if request.return_token_ids:
        choice["token_ids"] = list(delta.token_ids)
    if delta.receipt:
        choice["stop_reason"] = delta.stop_reason
        choice["receipt"] = delta.receipt


def _usage(prompt_tokens: int, completion_tokens: int) -> TokenUsage:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
