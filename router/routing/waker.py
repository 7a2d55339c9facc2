"""Wakes the streams that have tokens to send, a few in each pass of the event loop.

One step can bring tokens for thousands of streams. Woken together, they would make one pass last
for a second, and gRPC accepts only one new call every few passes: new calls and health checks
would starve. Tokens that reach a stream while it waits its turn leave in one message, so a router
that falls behind also has less to do.
"""

import asyncio
from collections import OrderedDict

STREAMS_A_PASS = 4


class Waker:
    def __init__(self) -> None:
        self._due: OrderedDict[asyncio.Event, None] = OrderedDict()  # oldest first

    def wake(self, event: asyncio.Event) -> None:
        if not self._due:
            asyncio.get_running_loop().call_soon(self._wake_some)
        self._due[event] = None

    def _wake_some(self) -> None:
        for _ in range(min(STREAMS_A_PASS, len(self._due))):
            self._due.popitem(last=False)[0].set()
        if self._due:
            asyncio.get_running_loop().call_soon(self._wake_some)
