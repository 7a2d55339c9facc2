"""A bound on the bodies of all open requests together, since each alone may be large."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo_core.errors import Overloaded

MAX_OPEN_BODY_BYTES = 512 * 2**20
SMALL_BODY_BYTES = 16_384  # never refused, so that large uploads cannot shut out everyone else


class BodyBudget:
    """Counts a body as it arrives, and until its request has been answered."""

    def __init__(self, app: ASGIApp, most: int = MAX_OPEN_BODY_BYTES) -> None:
        self._app = app
        self._most = most
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        own = 0

        async def counted() -> Message:
            nonlocal own
            message = await receive()
            size = len(message.get("body", b""))
            own += size
            self._held += size
            if size and own > SMALL_BODY_BYTES and self._held > self._most:
                raise Overloaded(
                    f"The router holds its limit of {self._most} bytes of request bodies; "
                    "try again later."
                )
            return message

        try:
            await self._app(scope, counted, send)
        finally:
            self._held -= own
