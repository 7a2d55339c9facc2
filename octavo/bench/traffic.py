"""When to send: a closed loop, or Poisson arrivals.

In a closed loop a request is due when an earlier one ends. Poisson arrivals are due on a timetable
made beforehand, and each is timed from when it was due. Were it timed from when it was sent, a
stalled server or client would hold back the very requests that would have shown the stall.
"""

import asyncio
import random
import secrets
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from time import perf_counter
from typing import Any

from octavo.bench.target import Sample, Target
from octavo.bench.workload import Conversation, Turn, Workload
from octavo_core.api.call import Chat, GenerateInput
from octavo_core.errors import OctavoError, RequestFailed

EARLIER_TURN_FAILED = "not sent, because an earlier turn failed"


@dataclass(frozen=True, slots=True)
class Level:
    """How hard to push. With neither set, every conversation starts at once."""

    concurrency: int | None = None
    request_rate: float | None = None

    def __str__(self) -> str:
        parts = [f"{self.request_rate:g}/s"] if self.request_rate else []
        parts += [f"{self.concurrency} at a time"] if self.concurrency else []
        return ", ".join(parts) or "all at once"


def arrivals(count: int, rate: float, seed: int) -> list[float]:
    """Seconds from the first arrival. One seed gives one pattern, stretched to fit the rate."""
    source = random.Random(f"arrivals {seed}")
    return list(accumulate((source.expovariate(rate) for _ in range(count - 1)), initial=0.0))


def cache_salt(workload: Workload) -> str:
    """A file's prompts are the same in every run, so each run gets a prefix cache of its own."""
    return secrets.token_hex(8) if workload.recorded else ""


class Traffic:
    """One run of a workload against a target."""

    def __init__(
        self,
        target: Target,
        workload: Workload,
        *,
        think_time: float = 0.0,
        timeout: float | None = None,
        on_sample: Callable[[Sample], object] = lambda sample: None,
    ) -> None:
        self._target, self._workload = target, workload
        self._think_time, self._timeout, self._on_sample = think_time, timeout, on_sample
        self._salt = cache_salt(workload)
        self._samples: list[Sample] = []

    async def run(self, conversations: Sequence[Conversation], level: Level) -> list[Sample]:
        """A sample for every turn of every conversation, in the order that they ended."""
        count, rate = len(conversations), level.request_rate
        offsets = arrivals(count, rate, self._workload.seed) if rate else [0.0] * count
        places = asyncio.Semaphore(level.concurrency or count)
        start = perf_counter()
        async with asyncio.TaskGroup() as group:
            for conversation, offset in zip(conversations, offsets, strict=True):
                await _sleep_until(start + offset)
                await places.acquire()
                due = start + offset if rate else perf_counter()
                task = group.create_task(self._converse(conversation, due))
                task.add_done_callback(lambda _: places.release())
        return self._samples

    async def _converse(self, conversation: Conversation, due: float) -> None:
        history: list[Any] = []
        for number, turn in enumerate(conversation):
            await _sleep_until(due)
            if isinstance(turn.prompt, Chat):
                history = [*history, *turn.prompt.messages]
                turn = replace(turn, prompt=replace(turn.prompt, messages=history))
            sample, reply = await self._ask(turn, due)
            self._record(sample)
            if sample.error:
                for later in conversation[number + 1 :]:
                    self._record(_never_sent(later, sample.ended))
                return
            history = [*history, {"role": "assistant", "content": reply}]
            due = sample.ended + self._think_time

    async def _ask(self, turn: Turn, due: float) -> tuple[Sample, str]:
        params = replace(self._workload.params, max_tokens=turn.max_tokens)
        call = GenerateInput(prompt=turn.prompt, params=params, cache_salt=self._salt)
        sample = Sample(max_tokens=turn.max_tokens, due=due, sent=perf_counter(), ended=due)
        times: list[float] = []
        reply, first_tokens = [], None
        try:
            async with (
                asyncio.timeout(self._timeout),
                aclosing(self._target.stream(call)) as stream,
            ):
                async for piece in stream:
                    if piece.has_tokens:
                        first_tokens = first_tokens if times else piece.generated
                        times.append(perf_counter())
                    reply.append(piece.text)
                    sample.usage = piece.usage or sample.usage
            if sample.usage is None:
                raise RequestFailed("the server reported no usage, so its tokens cannot be counted")
        except OctavoError as error:
            sample.error = str(error) or type(error).__name__
        except TimeoutError:
            sample.error = f"not done in {self._timeout:g} s (--request-timeout)"
        sample.ended = perf_counter()
        # Tokens with no text may all be reported by the closing message.
        sample.first = times[0] if times else None if sample.error else sample.ended
        sample.gaps = [after - before for before, after in pairwise(times)]
        if sample.usage:  # untold, a first message has one token and an only message has them all
            sample.first_tokens = first_tokens or (
                1 if sample.gaps else sample.usage.completion_tokens
            )
        return sample, "".join(reply)

    def _record(self, sample: Sample) -> None:
        self._samples.append(sample)
        self._on_sample(sample)


def _never_sent(turn: Turn, now: float) -> Sample:
    return Sample(
        max_tokens=turn.max_tokens, due=now, sent=now, ended=now, error=EARLIER_TURN_FAILED
    )


async def _sleep_until(moment: float) -> None:
    while (left := moment - perf_counter()) > 0:  # noqa: ASYNC110 (a timer may fire early)
        await asyncio.sleep(left)
