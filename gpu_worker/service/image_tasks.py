"""Prepares images for the replica's schedulers, in threads beside its steps."""

import asyncio
import logging
from contextlib import suppress

import grpc

from gpu_worker.engine import ImageStore
from gpu_worker.service.attachment import Attachment
from gpu_worker.service.discovery import RETRY_SECONDS
from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.images import PREPARE_SECONDS, ImageFile, ImageReply
from octavo_core.runtime.cgroup import available_cores
from octavo_core.runtime.fair_pool import FairPool

logger = logging.getLogger(__name__)

MAX_THREADS = 4  # each may hold the pixels of the largest image
# One that has no thread by then is handed back, so that only a decoder that hangs gives no answer.
QUEUE_SECONDS = PREPARE_SECONDS / 2

_BUSY = ImageReply(error=f"waited {QUEUE_SECONDS:g} s to be decoded", unavailable=True, busy=True)
_FAILED = ImageReply(error="met a fault in its replica", unavailable=True)


class ImageTasks:
    def __init__(self, store: ImageStore) -> None:
        self._store = store
        threads = min(MAX_THREADS, max(3, available_cores() // 2))
        self._pool = FairPool("image", threads=threads, share=threads - 1)

    async def serve(self, attachment: Attachment) -> None:
        """For as long as the attachment lasts. Images that have not started by then are dropped."""
        async with asyncio.TaskGroup() as answering:
            while True:
                # Its connection is not that of the plans, so it may break alone.
                with suppress(grpc.aio.AioRpcError):
                    async for task in attachment.image_tasks():
                        file = codec.decode_image_file(task.file)
                        answering.create_task(self._answer(attachment, task.id, file, task.tenant))
                await asyncio.sleep(RETRY_SECONDS)

    def close(self) -> None:
        self._pool.close()

    async def _answer(
        self, attachment: Attachment, task_id: int, file: ImageFile, tenant: str
    ) -> None:
        reply = codec.encode_image_reply(await self._prepare(file, tenant))
        attachment.send(pb.FromWorker(image_answer=pb.ImageAnswer(id=task_id, reply=reply)))

    async def _prepare(self, file: ImageFile, tenant: str) -> ImageReply:
        job = self._pool.submit(tenant, self._store.prepare, file)
        reply = asyncio.wrap_future(job)
        try:
            await asyncio.wait([reply], timeout=QUEUE_SECONDS)
            return _BUSY if job.cancel() else await reply
        except Exception:
            logger.exception("Cannot prepare an image")
            return _FAILED
        finally:
            reply.cancel()
