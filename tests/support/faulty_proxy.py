"""A test proxy on loopback: a fake network link that can be cut and slowed."""

import asyncio
import socket
import struct
from contextlib import suppress

DELAY_SECONDS, BYTES_A_SECOND = 0.1, 200_000  # of a slow link, each way
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class FaultyProxy:
    """Relays connections to `target`, a port of 127.0.0.1, once it has been started."""

    def __init__(self, target: int, host: str = "127.0.0.1", port: int = 0) -> None:
        self._target = target
        self._listener = socket.create_server((host, port))
        self.address = f"{host}:{self._listener.getsockname()[1]}"
        self.carried = 0  # reads, from either end
        self._ends: set[asyncio.StreamWriter] = set()
        self._forgotten: set[asyncio.StreamWriter] = set()
        self._passing = asyncio.Event()
        self._passing.set()
        self._is_slow = self._is_down = False

    async def start(self) -> None:
        self._server = await asyncio.start_server(self._relay, sock=self._listener)

    async def aclose(self) -> None:
        self._server.close()
        self._passing.set()
        while self._ends:
            await self.reset(0.01)

    async def reset(self, seconds: float) -> None:
        """Every connection is reset, and so is each new one for this long."""
        self._is_down = True
        for end in self._ends:
            _reset(end)
        await asyncio.sleep(seconds)
        self._is_down = False

    async def stall(self, seconds: float) -> None:
        """Nothing passes, not even a close. Afterwards it all arrives, as TCP would have it."""
        self._passing.clear()
        await asyncio.sleep(seconds)
        self._passing.set()

    async def blackhole(self, seconds: float) -> None:
        """The open connections never carry anything again, and neither end is told. New ones do."""
        self._forgotten |= self._ends
        await asyncio.sleep(seconds)

    async def slow(self, seconds: float) -> None:
        self._is_slow = True
        await asyncio.sleep(seconds)
        self._is_slow = False

    async def _relay(self, reader: asyncio.StreamReader, near: asyncio.StreamWriter) -> None:
        try:
            replies, far = await asyncio.open_connection("127.0.0.1", self._target)
        except OSError:
            _reset(near)
            return
        self._ends |= {near, far}
        for end in (near, far) if self._is_down else ():
            _reset(end)
        try:
            await asyncio.gather(self._pump(reader, far), self._pump(replies, near))
        finally:
            self._ends -= {near, far}
            self._forgotten -= {near, far}
            near.close()
            far.close()

    async def _pump(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while data := await source.read(1 << 16):
                self.carried += 1
                await self._passing.wait()
                if self._is_slow:
                    await asyncio.sleep(DELAY_SECONDS + len(data) / BYTES_A_SECOND)
                if sink not in self._forgotten and not sink.is_closing():
                    sink.write(data)
                    await sink.drain()
        await self._passing.wait()
        if sink not in self._forgotten:
            sink.close()


def _reset(end: asyncio.StreamWriter) -> None:
    if not end.is_closing():
        end.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE
        )
        end.transport.abort()
