"""Runs a job and sends what its encoder writes, streamed or in one piece.

No status is sent until every input has been admitted and has its first token, so a refusal is a
real 4xx and never an event after a 200.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from octavo_core.api.call import Delta, Usage
from octavo_core.api.checks import alias_of, aliased
from octavo_core.errors import OctavoError, Overloaded
from octavo_core.frontend.input_processor import Prepared
from router.admission.exchange import Exchange
from router.admission.reply_memory import (
    ENCODED_TOKEN_BYTES,
    SMALL_BYTES,
    encoded_size,
    logprobs_size,
    repeated_prompt_size,
)
from router.api.body_sender import send_in_pieces
from router.api.compact_joiner import CompactJoiner
from router.api.endpoint import Job, request_id_headers
from router.api.notices import Notices
from router.api.prompt_window import PromptWindow
from router.dispatch import Dispatcher, OpenCall
from router.threads import TOKEN_BYTES, output_size

Consumer = Callable[[int, Delta], Awaitable[None]]

SHORT_REPLY_TOKENS = 512  # such a stream is closed on the event loop
FEW_TOKENS = 32  # an event with the logprobs of no more than so many is written there too

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the tokens back
}


class WorkingResponse(Response):
    """A response that does its work while it is being sent, and stops if the socket closes."""

    def __init__(self, dispatcher: Dispatcher, exchange: Exchange) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._exchange = exchange

    async def run(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        working = asyncio.create_task(self.run(scope, receive, send))
        # The body has been read, so the only message left to receive is the disconnect.
        watching = asyncio.ensure_future(receive())
        watching.add_done_callback(lambda _: working.cancel())
        try:
            await working
        except asyncio.CancelledError as cancelled:
            if not watching.done():
                raise
            self._dispatcher.admission.failures.record(self._exchange, cancelled)
        finally:
            watching.cancel()


class JobResponse(WorkingResponse):
    def __init__(
        self, dispatcher: Dispatcher, job: Job, notices: Notices, exchange: Exchange
    ) -> None:
        super().__init__(dispatcher, exchange)
        self._notices = notices
        self._job = job
        exchange.prompts = len(job.inputs)

    async def run(self, scope: Scope, receive: Receive, send: Send) -> None:
        kind = _Streamed if self._job.stream else _Unstreamed
        await kind(self._dispatcher, self._job, self._notices, self._exchange, send).run()


class _Run:
    def __init__(
        self, dispatcher: Dispatcher, job: Job, notices: Notices, exchange: Exchange, send: Send
    ) -> None:
        self._dispatcher = dispatcher
        self._job = job
        self._notices = notices
        self._exchange = exchange
        self._send = send
        self._tenant = exchange.key.tenant
        self._reply = dispatcher.hold_reply(exchange)
        self._window = PromptWindow()
        self._calls: dict[int, OpenCall] = {}
        self._checked = asyncio.Semaphore(0)  # lets one input on in each turn of the event loop
        self._prompt_tokens = self._completion_tokens = self._cached_tokens = 0

    async def _generate(self, consume: Consumer) -> None:
        """Runs every input. The first to fail aborts the others."""
        with aliased(self._job.aliases):
            try:
                async with asyncio.TaskGroup() as group:
                    for number in range(len(self._job.inputs)):
                        if number:
                            await self._wait_for_a_turn(number)
                        group.create_task(self._follow(number, consume))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

    async def _wait_for_a_turn(self, number: int) -> None:
        """Waits until a thread is free for the input before this one.

        Started all at once, a batch's prompts would be prepared ahead of everyone else's: the long
        ones in those threads, and the short ones in a single turn of the event loop.
        """
        await self._dispatcher.wait_for_a_thread(self._job.inputs[number - 1], self._tenant)

    async def _follow(self, number: int, consume: Consumer) -> None:
        async with self._dispatcher.prepare(self._job.inputs[number], self._exchange) as call:
            self._calls[number] = call
            self._hold(call)
            self._note_what_has_no_effect(call.prepared)
            await self._pass_check()
            while True:
                self._window.enter(number, call)
                try:
                    return await self._read(number, call, consume)
                except Overloaded:
                    if not await self._window.wait_after_refusal(number, call):
                        raise

    async def _read(self, number: int, call: OpenCall, consume: Consumer) -> None:
        async with aclosing(self._dispatcher.generate(call)) as deltas:
            async for delta in deltas:
                if usage := delta.usage:
                    self._completion_tokens += usage.completion_tokens
                    if delta.index == 0:  # the other choices share its prompt
                        self._prompt_tokens += usage.prompt_tokens
                        self._cached_tokens += usage.cached_tokens
                await consume(number, delta)

    def _hold(self, call: OpenCall) -> None:
        self._reply.calls.append(call.usage)

    def _note_what_has_no_effect(self, prepared: Prepared) -> None:
        aliases = self._job.aliases
        self._notices.ignore(alias_of(name, aliases) for name in prepared.ignored_fields)
        self._notices.drop(alias_of(path, aliases) for path in prepared.dropped_keywords)

    async def _pass_check(self) -> None:
        """A token rate too is a limit on all the inputs together."""
        if self._job.check is None and not self._exchange.key.rates.tokens_per_minute:
            return
        if len(self._calls) < len(self._job.inputs):
            await self._checked.acquire()
        else:
            if self._job.check:
                self._job.check(self._prepared())
            self._dispatcher.admission.usage.charge_prompts(self._exchange)
        self._checked.release()

    def _prepared(self) -> list[Prepared]:
        return [self._calls[number].prepared for number in range(len(self._job.inputs))]

    def _usage(self) -> Usage:
        return Usage(self._prompt_tokens, self._completion_tokens, self._cached_tokens)

    async def _start(self, headers: Mapping[str, str]) -> None:
        headers = {**headers, **request_id_headers(self._job.request_id), **self._notices.report()}
        headers |= self._exchange.rate_headers
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})


class _Unstreamed(_Run):
    def __init__(
        self, dispatcher: Dispatcher, job: Job, notices: Notices, exchange: Exchange, send: Send
    ) -> None:
        super().__init__(dispatcher, job, notices, exchange, send)
        self._choices: dict[tuple[int, int], CompactJoiner] = {}  # by number, then index
        self._size = 0
        self._has_status = False

    async def run(self) -> None:
        try:
            async with self._reply:
                await self._generate(self._collect)
                await self._send_body(await self._encode())
        except OctavoError as error:
            if not self._has_status:
                raise
            self._dispatcher.admission.failures.record(self._exchange, error)  # it is cut off
        finally:
            self._choices = {}

    def _hold(self, call: OpenCall) -> None:
        super()._hold(call)
        memory, prepared = self._dispatcher.reply_memory, call.prepared
        # With no `max_tokens` a reply could fill the context, but hardly ever does.
        if self._job.inputs[0].params.max_tokens is not None:
            memory.check("logprobs", len(self._job.inputs) * logprobs_size(prepared))
        if self._job.repeats_prompt:
            self._reply.encoded_bytes += len(prepared.requests) * repeated_prompt_size(prepared)
            memory.check("n", self._reply.encoded_bytes)

    async def _collect(self, number: int, delta: Delta) -> None:
        self._size += output_size(delta)
        self._reply.keep(delta)
        if delta.logprobs:
            self._dispatcher.reply_memory.check("logprobs", self._reply.encoded_bytes)
        if joiner := self._choices.get((number, delta.index)):
            joiner.add(delta)
        else:
            self._choices[number, delta.index] = CompactJoiner(delta)

    async def _encode(self) -> bytes:
        joiners, reply = self._choices, self._reply

        def encode() -> bytes:
            choices = [(key[0], joiners[key].joined()) for key in sorted(joiners)]
            return self._job.encoder.body(self._prepared(), choices, self._usage())

        size = max(self._size, reply.encoded_bytes // ENCODED_TOKEN_BYTES)
        offload = partial(self._dispatcher.offload, encode, size=size, tenant=self._tenant)
        return await reply.encode(reply.encoded_bytes, offload)

    async def _send_body(self, body: bytes) -> None:
        self._has_status = True
        await self._start({"content-type": "application/json", "content-length": str(len(body))})
        with self._reply.holding(len(body)):
            await send_in_pieces(self._send, body)


class _Streamed(_Run):
    def __init__(
        self, dispatcher: Dispatcher, job: Job, notices: Notices, exchange: Exchange, send: Send
    ) -> None:
        super().__init__(dispatcher, job, notices, exchange, send)
        self._encoder = job.encoder
        self._without_output = set(range(len(job.inputs)))
        self._started = asyncio.Event()
        self._is_batch = len(job.inputs) > 1
        self._writing = asyncio.Lock()
        self._mid_event = False

    async def run(self) -> None:
        try:
            async with self._reply:
                await self._generate(self._relay)
                ending = await self._close()
                if len(ending) > SMALL_BYTES:
                    await self._send_in_turn(ending)
                    ending = b""
        except Exception as error:
            if not self._started.is_set():
                raise
            self._dispatcher.admission.failures.record(self._exchange, error)
            if self._mid_event:
                return  # which closes the connection: nothing could follow half an event
            ending = self._encoder.error(error)
        await self._send({"type": "http.response.body", "body": ending})

    async def _close(self) -> bytes:
        """An encoder may go over the whole reply again, as when it counts its reasoning tokens."""
        usage = self._usage()
        if usage.completion_tokens <= SHORT_REPLY_TOKENS:
            return self._encoder.close(usage)
        size = TOKEN_BYTES * usage.completion_tokens
        return await self._dispatcher.offload(
            self._encoder.close, usage, size=size, tenant=self._tenant
        )

    async def _relay(self, number: int, delta: Delta) -> None:
        if not self._started.is_set():
            await self._wait_for_the_other_inputs(number)
        if delta.prompt_logprobs or len(delta.logprobs) > FEW_TOKENS:
            size = output_size(delta)
            offload = partial(self._dispatcher.offload, size=size, tenant=self._tenant)
            encode = partial(offload, self._encoder.event, number, delta)
            event = await self._reply.encode(encoded_size(delta), encode)
        else:
            event = self._encoder.event(number, delta)
        if len(event) > SMALL_BYTES or self._is_batch:
            await self._send_in_turn(event)
        elif event:
            await self._send({"type": "http.response.body", "body": event, "more_body": True})

    async def _send_in_turn(self, event: bytes) -> None:
        """No other input's event may come between its pieces."""
        with self._reply.holding(len(event)):
            async with self._writing:
                self._mid_event = len(event) > SMALL_BYTES
                await send_in_pieces(self._send, event, more=True)
                self._mid_event = False

    async def _wait_for_the_other_inputs(self, number: int) -> None:
        self._without_output.discard(number)
        if not self._without_output:
            opening = self._encoder.open(self._prepared())
            await self._start(_STREAM_HEADERS)
            if opening:
                await self._send({"type": "http.response.body", "body": opening, "more_body": True})
            self._started.set()
        await self._started.wait()
