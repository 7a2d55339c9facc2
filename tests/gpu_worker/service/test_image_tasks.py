"""The worker's end of image tasks, between a fake attachment and a fake store."""

import asyncio

import grpc
import pytest

from gpu_worker.service import image_tasks
from gpu_worker.service.image_tasks import ImageTasks
from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from tests.router.scripted import until
from tests.support.fake_images import HANGS, FakeImageStore, fake_expansion


class FakeAttachment:
    def __init__(self, store):
        self.store, self.tasks, self.replies = store, asyncio.Queue(), {}

    def ask(self, number, data=b"image", tenant=""):
        file = pb.ImageFile(digest=bytes([number]), data=data)
        self.tasks.put_nowait(pb.ImageTask(id=number, file=file, tenant=tenant))

    async def reply(self, number):
        await until(lambda: number in self.replies)
        return self.replies[number]

    async def image_tasks(self):
        while not isinstance(task := await self.tasks.get(), Exception):
            yield task
        raise task

    def send(self, message):
        self.replies[message.image_answer.id] = codec.decode_image_reply(message.image_answer.reply)


@pytest.fixture
async def link():
    attachment = FakeAttachment(store := FakeImageStore())
    tasks = ImageTasks(store)
    attachment.serving = asyncio.create_task(tasks.serve(attachment))
    yield attachment
    attachment.serving.cancel()
    store.released.set()
    tasks.close()


async def test_one_keys_slow_images_leave_a_thread_for_another_keys(link):
    for number in range(10):
        link.ask(number, HANGS, "greedy")
    link.ask(10, tenant="other")
    assert (await link.reply(10)).expansion == fake_expansion(b"image")
    assert len(link.replies) == 1 and len(link.store.prepared) <= image_tasks.MAX_THREADS
    link.store.released.set()
    await until(lambda: len(link.replies) == 11)


async def test_an_image_that_gets_no_thread_is_handed_back_and_one_that_has_started_is_not(
    link, monkeypatch
):
    link.ask(0, HANGS)
    await until(lambda: link.store.prepared)
    monkeypatch.setattr(image_tasks, "QUEUE_SECONDS", 0.01)
    for number in range(1, 10):
        link.ask(number, HANGS)
    assert (await link.reply(9)).busy and link.replies[9].unavailable
    link.store.released.set()
    await until(lambda: len(link.replies) == 10)
    expanded = {bytes([number]) for number, reply in link.replies.items() if reply.expansion}
    assert expanded == link.store.prepared.keys()


async def test_images_that_wait_are_dropped_when_their_scheduler_goes(link):
    for number in range(10):
        link.ask(number, HANGS)
    await until(lambda: link.tasks.empty() and link.store.prepared)
    link.serving.cancel()
    await asyncio.wait([link.serving])
    await asyncio.sleep(0)
    link.store.released.set()
    await asyncio.sleep(0.05)
    assert len(link.store.prepared) < image_tasks.MAX_THREADS and not link.replies


async def test_it_outlives_a_store_that_raises_and_a_stream_that_breaks(link, monkeypatch):
    monkeypatch.setattr(image_tasks, "RETRY_SECONDS", 0)
    link.ask(0, b"<<pieces:,>>")
    assert (await link.reply(0)).unavailable and not link.replies[0].busy
    none = grpc.aio.Metadata()
    link.tasks.put_nowait(grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, none, none))
    link.ask(1)
    assert (await link.reply(1)).expansion
