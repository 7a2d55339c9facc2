"""Sends a large body in pieces, so that what a slow client has not read is counted as its own.

Written at once, all of it would lie in the connection's buffer, for as long as the client likes.
"""

import asyncio

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from octavo_core.errors import OctavoError
from router.admission.exchange import Exchange
from router.admission.reply_memory import SMALL_BYTES
from router.dispatch import Dispatcher


async def send_in_pieces(send: Send, body: bytes, *, more: bool = False) -> None:
    for start in range(0, len(body), SMALL_BYTES):
        end = start + SMALL_BYTES
        piece = {"body": body[start:end], "more_body": more or end < len(body)}
        await send({"type": "http.response.body", **piece})
        if end < len(body):
            await asyncio.sleep(0)  # a quick reader would otherwise keep the event loop


class HeldResponse(Response):
    """A JSON body that is ready. If the router runs short of memory, it may be cut off."""

    def __init__(
        self, body: bytes, headers: dict[str, str], dispatcher: Dispatcher, exchange: Exchange
    ) -> None:
        super().__init__(body, headers=headers, media_type="application/json")
        self._dispatcher = dispatcher
        self._exchange = exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            async with self._dispatcher.hold_reply(self._exchange) as reply:
                with reply.holding(len(self.body)):
                    await send_in_pieces(send, bytes(self.body))
        except OctavoError as error:
            self.body = b""
            self._dispatcher.admission.failures.record(self._exchange, error)
