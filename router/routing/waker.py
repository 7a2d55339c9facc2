"""Decides when a stream that has tokens is woken to send them.

A message costs the router, and its client, some fifty times what one more token in it does. So a
token is held for the length of the merge window if it followed the one before more closely than
that, and what the stream has gathered by then leaves in one message. First and last tokens are
never held. The window grows with the number of choices, so that they send `MESSAGE_RATE` together.

One step can bring tokens for thousands of streams. Woken together, they would make one pass of the
event loop last for a second, and gRPC accepts only one new call every few passes: new calls and
health checks would starve. So a few are woken in each pass.
"""

import asyncio
import math
from collections import deque

MESSAGE_RATE = 1500  # a second
# With a plan of several steps, a timer's rounding and the wait for its turn, a token is held for at
# most 10 ms at light load and 100 ms on a busy router.
SHORTEST_WINDOW = 0.005
MAX_WINDOW = 0.080
# Holds that begin within this share of the window end together, on one timer.
TIMER_SHARE = 0.25
STREAMS_A_PASS = 4


class Stream:
    """The task that sends one call's messages, as the waker sees it."""

    __slots__ = ("_waiter", "choices", "held", "last_token_at", "queued")

    def __init__(self, choices: int = 1) -> None:
        self.choices = choices  # each has messages of its own
        self.held = False  # it must not send its tokens yet
        self.queued = False  # it is about to be woken
        self.last_token_at = -math.inf
        self._waiter: asyncio.Future[None] | None = None

    def wait(self) -> asyncio.Future[None]:
        """Done at the next `wake`."""
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def wake(self) -> None:
        """End any hold, and wake it now."""
        self.held = False
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Waker:
    def __init__(self) -> None:
        self.window = SHORTEST_WINDOW  # seconds
        self._streams: set[Stream] = set()  # those that have had their first token
        self._choices = 0  # of those streams
        self._holding: list[Stream] = []  # on the latest timer
        self._holding_until = -math.inf  # when that takes no more
        self._queue: deque[Stream] = deque()

    def start(self, stream: Stream) -> None:
        """Wake a stream for a first token, ahead of all that wait their turn."""
        if stream not in self._streams:
            self._streams.add(stream)
            self._fit_window(stream.choices)
        stream.wake()

    def remove(self, stream: Stream) -> None:
        if stream in self._streams:
            self._streams.remove(stream)
            self._fit_window(-stream.choices)

    def merge(self, stream: Stream, now: float) -> None:
        """For the oldest token of a message. It is held only if another is likely to join it."""
        if now - stream.last_token_at >= self.window:
            self.release(stream)
            return
        if now >= self._holding_until:
            self._holding, self._holding_until = [], now + TIMER_SHARE * self.window
            asyncio.get_running_loop().call_later(self.window, self._end_holds, self._holding)
        stream.held = True
        self._holding.append(stream)

    def release(self, stream: Stream) -> None:
        """Wake a stream when its turn comes."""
        if not stream.queued:
            if not self._queue:
                asyncio.get_running_loop().call_soon(self._wake_some)
            stream.queued = True
            self._queue.append(stream)

    def _fit_window(self, more_choices: int) -> None:
        self._choices += more_choices
        self.window = min(max(self._choices / MESSAGE_RATE, SHORTEST_WINDOW), MAX_WINDOW)

    def _end_holds(self, streams: list[Stream]) -> None:
        if streams is self._holding:
            self._holding_until = -math.inf
        for stream in streams:
            if stream.held:
                self.release(stream)

    def _wake_some(self) -> None:
        for _ in range(min(STREAMS_A_PASS, len(self._queue))):
            stream = self._queue.popleft()
            stream.queued = False
            stream.wake()
        if self._queue:
            asyncio.get_running_loop().call_soon(self._wake_some)
