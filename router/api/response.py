"""Runs a job and sends its reply, streamed or whole.

Both kinds go through the same writers: an unstreamed choice is a stream of one delta. No status is
sent until every call has been admitted, so a refusal is a real 4xx and never an event after a 200.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from urllib.parse import quote

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from octavo_core.api.call import Delta, TokenLogprob, Usage
from octavo_core.errors import OctavoError
from router.dispatch import Dispatcher
from router.openai.errors import aliased, error_body
from router.openai.job import ChoiceWriter, Job
from router.openai.schemas import ChoiceFields, PromptFields, TokenUsage

logger = logging.getLogger(__name__)

ChoiceKey = tuple[int, int]  # the number of the call, and the index within it

DONE = b"data: [DONE]\n\n"
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the tokens back
)


class Reply(Response):
    """A response that does its work while it is being sent, and stops if the socket closes."""

    def __init__(self, dispatcher: Dispatcher, job: Job) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._job = job

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        kind = _Stream if self._job.request.stream else _Whole
        working = asyncio.create_task(kind(self._dispatcher, self._job, send).run())
        # The body has been read, so the only message left to receive is the disconnect.
        watching = asyncio.ensure_future(receive())
        watching.add_done_callback(lambda _: working.cancel())
        try:
            await working
        except asyncio.CancelledError:
            if not watching.done():
                raise
        finally:
            watching.cancel()


class _Run:
    def __init__(self, dispatcher: Dispatcher, job: Job, send: Send) -> None:
        self._dispatcher = dispatcher
        self._job = job
        self._send = send
        self._prompt_tokens = self._completion_tokens = self._cached_tokens = 0

    async def _generate(self, consume: Callable[[int, Delta], Awaitable[None]]) -> None:
        """Runs every call. The first to fail aborts the others."""
        with aliased(self._job.aliases):
            try:
                async with asyncio.TaskGroup() as group:
                    for number in range(len(self._job.calls)):
                        if number:
                            await self._wait_for_a_turn()
                        group.create_task(self._follow(number, consume))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

    async def _wait_for_a_turn(self) -> None:
        """Waits until a text thread is free.

        Started all at once, a batch's prompts would be prepared ahead of everyone else's: the long
        ones in those threads, and the short ones in a single turn of the event loop.
        """
        await self._dispatcher.offload(lambda: None)

    async def _follow(self, number: int, consume: Callable[[int, Delta], Awaitable[None]]) -> None:
        job = self._job
        async with aclosing(self._dispatcher.generate(job.calls[number])) as deltas:
            async for delta in deltas:
                if job.prompt_only:
                    delta = _without_output(delta)
                if usage := delta.usage:
                    self._completion_tokens += usage.completion_tokens
                    if delta.index == 0:  # the other choices share its prompt
                        self._prompt_tokens += usage.prompt_tokens
                        self._cached_tokens += usage.cached_tokens
                await consume(number, delta)

    def _total_usage(self) -> TokenUsage:
        usage = _usage(self._prompt_tokens, self._completion_tokens)
        usage["prompt_tokens_details"] = {"cached_tokens": self._cached_tokens}
        return usage

    async def _start(self, headers: Sequence[tuple[bytes, bytes]]) -> None:
        request_id = (b"x-request-id", quote(self._job.head["id"]).encode())
        start = {"type": "http.response.start", "status": 200, "headers": [*headers, request_id]}
        await self._send(start)


class _Whole(_Run):
    def __init__(self, dispatcher: Dispatcher, job: Job, send: Send) -> None:
        super().__init__(dispatcher, job, send)
        self._choices: dict[ChoiceKey, _Merger] = {}

    async def run(self) -> None:
        await self._generate(self._collect)
        body = await self._dispatcher.offload(self._encode)
        await self._start(
            [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        )
        await self._send({"type": "http.response.body", "body": body})

    async def _collect(self, number: int, delta: Delta) -> None:
        if (key := (number, delta.index)) not in self._choices:
            self._choices[key] = _Merger(delta)
        self._choices[key].add(delta)

    def _encode(self) -> bytes:
        job = self._job
        deltas = {key: self._choices[key].merged() for key in sorted(self._choices)}
        choices = [job.new_writer(*key).whole(delta) for key, delta in deltas.items()]
        preamble = job.preamble(deltas[0, 0]) if job.preamble else {}
        return to_json({**job.head, "choices": choices, "usage": self._total_usage(), **preamble})


class _Merger:
    def __init__(self, first: Delta) -> None:
        self._first = self._last = first
        self._texts: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[TokenLogprob] = []

    def add(self, delta: Delta) -> None:
        self._last = delta
        self._texts.append(delta.text)
        self._token_ids += delta.token_ids
        self._logprobs += delta.logprobs

    def merged(self) -> Delta:
        return replace(
            self._last,
            text="".join(self._texts),
            token_ids=self._token_ids,
            logprobs=self._logprobs,
            prompt_logprobs=self._first.prompt_logprobs,
        )


class _Stream(_Run):
    def __init__(self, dispatcher: Dispatcher, job: Job, send: Send) -> None:
        super().__init__(dispatcher, job, send)
        self._writers: dict[ChoiceKey, ChoiceWriter] = {}
        self._generated: dict[ChoiceKey, int] = {}
        self._unadmitted = set(range(len(job.calls)))
        self._started = asyncio.Event()

    async def run(self) -> None:
        ending = b""
        try:
            await self._generate(self._relay)
            if self._job.request.stream_options.include_usage:
                ending = _event({**self._job.head, "choices": [], "usage": self._total_usage()})
        except Exception as error:
            if not self._started.is_set():
                raise
            if not isinstance(error, OctavoError):
                logger.exception("Request %r failed mid-stream.", self._job.head["id"])
            ending = _event(error_body(error))
        await self._send({"type": "http.response.body", "body": ending + DONE})

    async def _relay(self, number: int, delta: Delta) -> None:
        if not self._started.is_set():
            await self._wait_for_the_other_calls(number)
        if delta.prompt_logprobs:  # a long prompt has too many for the event loop
            event = await self._dispatcher.offload(self._encode, number, delta)
        else:
            event = self._encode(number, delta)
        if event:
            await self._send({"type": "http.response.body", "body": event, "more_body": True})

    async def _wait_for_the_other_calls(self, number: int) -> None:
        self._unadmitted.discard(number)
        if not self._unadmitted:
            await self._start(_STREAM_HEADERS)
            self._started.set()
        await self._started.wait()

    def _encode(self, number: int, delta: Delta) -> bytes:
        job, key = self._job, (number, delta.index)
        events = b""
        if key not in self._writers:
            self._writers[key], self._generated[key] = job.new_writer(*key), 0
            preamble = job.preamble(delta) if job.preamble and key == (0, 0) else {}
            events = self._chunk(key, self._writers[key].opening(), preamble)
        self._generated[key] += len(delta.token_ids)
        return events + self._chunk(key, self._writers[key].write(delta), {})

    def _chunk(self, key: ChoiceKey, choice: ChoiceFields | None, extra: PromptFields) -> bytes:
        if choice is None:
            return b""
        chunk = {**self._job.head, "choices": [choice], **extra}
        if self._job.request.stream_options.continuous_usage_stats:
            chunk["usage"] = _usage(self._job.prompt_tokens[key[0]], self._generated[key])
        return _event(chunk)


def _event(data: object) -> bytes:
    # Some clients split lines as Python does, which is also at U+2028 and U+0085.
    return b"data: " + to_json(data, ensure_ascii=True) + b"\n\n"


def _usage(prompt_tokens: int, completion_tokens: int) -> TokenUsage:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def _without_output(delta: Delta) -> Delta:
    usage = delta.usage and Usage(delta.usage.prompt_tokens, 0, delta.usage.cached_tokens)
    return replace(
        delta,
        text="",
        token_ids=(),
        logprobs=(),
        finish_reason="length",
        stop_reason=None,
        usage=usage,
    )
