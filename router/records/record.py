"""The record of one request: times, counts and the server's own words, and no text of a prompt."""

import time
from dataclasses import dataclass, field
from heapq import nlargest
from typing import Literal

from pydantic import TypeAdapter

from octavo_core.api.limits import MAX_LABEL_CHARS
from octavo_core.frontend.phases import Phase, PhaseLog
from router.admission.exchange import Exchange
from router.keys import NO_KEY
from router.timing import CallTiming, Output, Stage

MAX_CHOICES = 4  # the slowest are kept


@dataclass(slots=True, kw_only=True)
class ChoiceRecord:
    prompt: int  # its place among the request's prompts
    index: int
    prompt_tokens: int
    cached_tokens: int
    restored_tokens: int = 0  # of the cached ones, as in the receipt
    transferred_tokens: int = 0
    completion_tokens: int
    unread_tokens: int  # generated, and not yet taken for the client
    finish_reason: str | None
    prepare_seconds: float
    queue_seconds: float
    prefill_seconds: float
    decode_seconds: float
    first_token_seconds: float | None
    preemptions: int
    migrations: int
    phases: list[Phase]
    omitted_phases: int  # from the middle

    @property
    def seconds(self) -> float:
        """From the request's arrival to this choice's last token."""
        placed = self.queue_seconds + self.prefill_seconds + self.decode_seconds
        return self.prepare_seconds + placed


@dataclass(slots=True, kw_only=True)
class RequestRecord:
    request_id: str
    route: str
    key: str | None  # its name; None if the caller showed no valid one
    arrived: float  # in seconds since 1970
    seconds: float  # until the reply's end, or until now
    state: Literal["open", "finished", "failed"]
    failure: str  # the `reason` of octavo:request_failure_total
    detail: str
    model: str
    stages: dict[Stage, float]  # before it could queue, of its slowest prompt
    adapter: str = ""
    system_fingerprint: str = ""
    trace_id: str = ""
    has_grammar: bool = False
    is_pooled: bool = False  # its choices are then the inputs of a pooling model
    # Over all its prompts and choices.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    restored_tokens: int = 0
    transferred_tokens: int = 0
    completion_tokens: int = 0
    choice_count: int = 0
    choices: list[ChoiceRecord] = field(default_factory=list)  # slowest first


RECORD = TypeAdapter(RequestRecord)
RECORDS = TypeAdapter(list[RequestRecord])


def record_of(exchange: Exchange, *, is_open: bool) -> RequestRecord:
    now, arrived = time.monotonic(), exchange.stages.arrived
    failure, detail = exchange.failure or ("", "")
    record = RequestRecord(
        request_id=exchange.request_id[:MAX_LABEL_CHARS],
        route=exchange.route,
        key=None if exchange.key is NO_KEY else exchange.key.name,
        arrived=time.time() - (now - arrived),
        seconds=now - arrived,
        state="failed" if failure else "open" if is_open else "finished",
        failure=failure,
        detail=detail[:MAX_LABEL_CHARS],
        model=exchange.model,
        adapter=exchange.adapter,
        stages={},
    )
    _add_choices(record, exchange.calls, now)
    if record.choices:
        slowest = record.choices[0]
        stages, until = exchange.calls[slowest.prompt].stages, arrived + slowest.prepare_seconds
    else:
        stages, until = exchange.calls[-1].stages if exchange.calls else exchange.stages, now
    record.stages = stages.seconds(until)
    return record


def _add_choices(record: RequestRecord, calls: list[CallTiming], now: float) -> None:
    found: list[tuple[int, int, int, PhaseLog, Output]] = []
    for number, call in enumerate(calls):
        if (prepared := call.prepared) is None:
            continue
        record.system_fingerprint = prepared.identity
        record.has_grammar = bool(prepared.requests[0].sampling.grammar)
        record.is_pooled = prepared.model_spec.pooling is not None
        for log, length in zip(call.logs, prepared.prompt_lengths, strict=False):
            hit = log.hit(length)
            record.prompt_tokens += length
            record.cached_tokens += hit.cached
            record.restored_tokens += hit.restored
            record.transferred_tokens += hit.transferred
        for index, (log, output) in enumerate(zip(call.logs, call.outputs(), strict=False)):
            record.completion_tokens += output.tokens
            found.append((number, index, len(prepared.requests[index].prompt), log, output))
    record.choice_count = len(found)
    if len(found) > 1:
        found = nlargest(MAX_CHOICES, found, lambda each: each[3].stopped_at or now)
    record.choices = [_choice_record(*each, now) for each in found]


def _choice_record(
    prompt: int, index: int, prompt_tokens: int, log: PhaseLog, output: Output, now: float
) -> ChoiceRecord:
    queue, prefill, decode = log.totals(now)
    hit = log.hit(prompt_tokens)
    return ChoiceRecord(
        prompt=prompt,
        index=index,
        prompt_tokens=prompt_tokens,
        cached_tokens=hit.cached,
        restored_tokens=hit.restored,
        transferred_tokens=hit.transferred,
        completion_tokens=output.tokens,
        unread_tokens=output.unread,
        finish_reason=output.finish_reason,
        prepare_seconds=log.prepare_seconds,
        queue_seconds=queue,
        prefill_seconds=prefill,
        decode_seconds=decode,
        first_token_seconds=log.first_token_seconds,
        preemptions=log.preemptions,
        migrations=log.migrations,
        phases=log.phases(now),
        omitted_phases=log.omitted,
    )
