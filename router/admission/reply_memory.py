"""A bound on the memory that the replies of all open calls hold together.

Most replies end long before their `max_tokens`, so nothing is reserved. What they really hold is
added up a few times a second, which costs nothing per token. Past the bound, the API key that holds
most loses its largest reply: one key may use what is free, but cannot keep it from another.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import TypeVar

from octavo_core.api.call import Delta
from octavo_core.errors import OctavoError, Overloaded, TooLarge
from octavo_core.frontend.input_processor import Prepared
from octavo_core.text.logprobs import count_logprobs
from router.admission.usage import CallUsage

T = TypeVar("T")

AUDIT_SECONDS = 0.25
LIKELY_TOKENS = 256  # that a choice which can stop is taken to reach, before it has run
# Estimates, on the high side.
TOKEN_BYTES = 48  # in its choice's log
KEPT_TOKEN_BYTES = 80  # more for its text and what the parser made of it, until they are sent
LOGPROB_BYTES = 8  # in arrays
# As JSON, with the objects that it is made from and the copy that is made of it.
ENCODED_TOKEN_BYTES = 64
ENCODED_LOGPROB_BYTES = 240
POOLED_INPUT_BYTES = 2048  # its request and its logs
POOLED_VALUE_BYTES = 12  # as it came, in the matrix of all, and once that is normalised
ENCODED_VALUE_BYTES = 48  # as a number in JSON
PACKED_VALUE_BYTES = 12  # in base64 or protobuf
# Less than this is no more than a socket's buffers hold anyway, and is not counted.
SMALL_BYTES = 64 << 10
LARGE_BYTES = 1 << 20  # this much is taken only if it fits, and a key encodes one such at a time
_SMALLER_REPLY = "Stream it, or ask for fewer choices or tokens"


class ReplyMemory:
    def __init__(self, mebibytes: int) -> None:
        self.replies: set[HeldReply] = set()
        # By tenant: what threads and sockets still hold of replies that have ended.
        self.left_behind = Counter[str]()
        self.turns = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._most = mebibytes << 20
        self._limit = f"{mebibytes} MiB (--max-reply-memory)"
        self._timer: asyncio.TimerHandle | None = None

    def check(self, field: str, size: int, advice: str = _SMALLER_REPLY) -> None:
        """Refuse a reply that would not fit even if it were the only one."""
        if size > self._most:
            reason = f"the reply would take {(size >> 20) + 1} MiB; the limit is {self._limit}"
            raise TooLarge(field, f"{reason}. {advice}")

    def add(self, reply: "HeldReply") -> None:
        self.replies.add(reply)
        self._audit_later()

    def audit(self) -> None:
        """End replies until the rest fit."""
        sizes = {reply: reply.size() for reply in self.replies}
        if sum(sizes.values()) + self.left_behind.total() <= self._most:
            return
        held, smallest_first = self.left_behind.copy(), defaultdict[str, list[HeldReply]](list)
        for reply in sorted(sizes, key=sizes.__getitem__):
            held[reply.tenant] += sizes[reply]
            smallest_first[reply.tenant].append(reply)
        while held.total() > self._most:
            if not (own := smallest_first[max(held, key=held.__getitem__)]):
                return  # the others are not to pay for what that key has left behind
            reply = own.pop()
            held[reply.tenant] -= sizes[reply]
            self.replies.remove(reply)
            reply.end(self._error(sizes[reply]))

    def _error(self, size: int) -> OctavoError:
        if size > self._most:
            reason = f"the reply outgrew the {self._limit} that the router has for all replies"
            return TooLarge("max_tokens", f"{reason}; ask for fewer tokens or logprobs")
        return Overloaded(
            f"The router holds its limit of {self._limit} of replies, and this one was the largest "
            "of the API key that holds most; try again later."
        )

    def _audit_later(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(AUDIT_SECONDS, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self.audit()
        if self.replies:
            self._audit_later()


class HeldReply:
    """`async with` it while a reply is generated, encoded and sent.

    If the reply has to go, the block is interrupted wherever it waits, as for a client that has
    stopped reading, and raises the reason.
    """

    def __init__(self, memory: ReplyMemory, tenant: str) -> None:
        self.tenant = tenant
        self.calls: list[CallUsage] = []  # whose choices it counts
        self.encoded_bytes = 0  # what encoding the deltas that it keeps will take
        self._memory = memory
        self._more_bytes = 0
        self._error: OctavoError | None = None
        self._interrupt = asyncio.timeout(None)

    async def __aenter__(self) -> "HeldReply":
        await self._interrupt.__aenter__()
        self._memory.add(self)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._memory.replies.discard(self)
        if error:  # whose traceback would keep all this until the collector's next full pass
            for call in self.calls:
                for choice in call.choices:
                    choice.discard()
        try:
            await self._interrupt.__aexit__(kind, error, traceback)
        except TimeoutError:
            assert self._error
            raise self._error from None
        finally:
            self._error = None  # its traceback leads back here

    def size(self) -> int:
        tokens = logprobs = 0
        for call in self.calls:
            for choice in call.choices:
                tokens += len(choice.output)
                logprobs += choice.unread_logprobs
        return TOKEN_BYTES * tokens + LOGPROB_BYTES * logprobs + self._more_bytes

    def keep(self, delta: Delta) -> None:
        """Count a delta that is held until the whole reply is sent."""
        self._more_bytes += KEPT_TOKEN_BYTES * len(delta.token_ids)
        if delta.logprobs or delta.prompt_logprobs:
            self._more_bytes += LOGPROB_BYTES * _logprobs_in(delta)
        self.encoded_bytes += encoded_size(delta)

    def end(self, error: OctavoError) -> None:
        self._error = error
        self._interrupt.reschedule(0)

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Count so many more bytes within the block. Raises if they are many and do not fit."""
        self._more_bytes += size
        try:
            if size >= LARGE_BYTES:
                self._memory.audit()
            if self._error:
                raise self._error
            yield
        finally:
            self._more_bytes -= size

    async def encode(self, size: int, start: Callable[[], Awaitable[T]]) -> T:
        """Wait for a thread's work on the reply, which takes so many bytes meanwhile."""
        if size < LARGE_BYTES:
            return await start()
        async with self._memory.turns[self.tenant]:
            return await self.hand_over(size, start)

    async def hand_over(self, size: int, start: Callable[[], Awaitable[T]]) -> T:
        """Wait for what cannot be stopped. Its bytes count until it ends, even past the reply."""
        with self.holding(size):
            work = asyncio.ensure_future(start())
            try:
                return await asyncio.shield(work)
            finally:
                if not work.done():
                    left_behind, tenant = self._memory.left_behind, self.tenant
                    left_behind[tenant] += size
                    work.add_done_callback(lambda _: left_behind.subtract({tenant: size}))


def encoded_size(delta: Delta) -> int:
    size = ENCODED_TOKEN_BYTES * len(delta.token_ids)
    if delta.logprobs or delta.prompt_logprobs:
        size += ENCODED_LOGPROB_BYTES * _logprobs_in(delta)
    return size


def repeated_prompt_size(prepared: Prepared) -> int:
    """Of one choice's copy of its prompt, as ids or as text."""
    return max(ENCODED_TOKEN_BYTES * len(prepared.prompt), 4 * len(prepared.prompt_text or ""))


def logprobs_size(prepared: Prepared) -> int:
    """What the logprobs of all choices take in one body, at the length that they will reach."""
    sampling = prepared.requests[0].sampling
    if sampling.logprobs is None:
        return 0
    tokens = sampling.max_tokens
    if sampling.stop_ids or prepared.stops:
        tokens = min(tokens, max(sampling.min_tokens, LIKELY_TOKENS))
    logprobs = len(prepared.requests) * tokens * (1 + sampling.logprobs)
    return (LOGPROB_BYTES + ENCODED_LOGPROB_BYTES) * logprobs


def pooled_size(prepared: Prepared, value_bytes: int) -> int:
    """What a pooling call holds, if each value of a vector takes so many bytes."""
    pooling = prepared.model_spec.pooling
    assert pooling
    return len(prepared.requests) * (POOLED_INPUT_BYTES + value_bytes * pooling.dimensions)


def _logprobs_in(delta: Delta) -> int:
    """With their alternatives, and those of its prompt."""
    return count_logprobs(delta.logprobs) + count_logprobs(delta.prompt_logprobs)
