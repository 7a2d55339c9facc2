"""Lets a list of prompts that is longer than the replicas' queues go through them in turns."""

import asyncio

from router.dispatch import OpenCall

POLL_SECONDS = 0.05


class PromptWindow:
    """A prompt that finds the queues full waits for another of its own request to finish.

    Refused instead, the request would be refused on every retry, even by an idle server.
    """

    def __init__(self) -> None:
        self._sent: dict[int, OpenCall] = {}  # by number; some may have finished
        self._room = 0  # how many were still sent at the last refusal
        self._turn = asyncio.Lock()

    def enter(self, number: int, call: OpenCall) -> None:
        self._sent[number] = call

    async def wait_after_refusal(self, number: int, call: OpenCall) -> bool:
        """Whether to send it again. If not, other requests are what fills the queues."""
        self._sent.pop(number, None)
        if call.has_output or not self._sent:
            return False
        self._room = len(self._sent)
        async with self._turn:
            while len(self._sent) >= self._room:
                await asyncio.sleep(POLL_SECONDS)
                self._sent = {n: each for n, each in self._sent.items() if not each.finished}
        return True
