"""A scripted scheduler whose fake replicas answer for each image what a test tells them to."""

import asyncio

from octavo_core.protocol import codec
from octavo_core.protocol.images import ImageReply
from tests.router.scripted import PATIENCE, ScriptedScheduler

BUSY = ImageReply(error="found no room", unavailable=True)


class ImageScheduler(ScriptedScheduler):
    def __init__(self, *replicas):
        super().__init__(*replicas)
        self.asked = []  # replica ids
        self._pending = asyncio.Queue()

    async def ExpandImage(self, query, context):
        self.asked.append(query.replica_id)
        self._pending.put_nowait(reply := asyncio.Future())
        return codec.encode_image_reply(await reply)

    async def query(self):
        """The future of the next one's reply."""
        return await asyncio.wait_for(self._pending.get(), PATIENCE)

    async def answer(self, *replies):
        for reply in replies:
            (await self.query()).set_result(reply)
