"""The scheduler with a replica that takes images. Time and answers are fed by hand."""

import asyncio
from dataclasses import replace

import pytest

from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.images import PREPARE_SECONDS, ImageReply
from octavo_core.protocol.request import End
from scheduler_svc.image_memory import ImageMemory
from tests.scheduler_svc.bench import Bench, heard
from tests.support.fake_images import fake_expansion, fake_image, image_limits

MEBIBYTE = 1 << 20


def image(size=100, content=b""):
    return fake_image(content, lengths=(6,)).ljust(size)


class ImageBench(Bench):
    def __init__(self):
        super().__init__(**image_limits())
        self.scheduler.image_memory = self.memory = ImageMemory(1)
        self.router = self.scheduler.connect()
        self.tasks = self.replica.images.tasks.messages()

    async def expand(self, size=100, tenant=""):
        file = pb.ImageFile(digest=b"digest", data=image(size))
        query = pb.ImageQuery(replica_id=self.replica.id, file=file, tenant=tenant)
        call = asyncio.create_task(self.scheduler.expand_image(query))
        await asyncio.sleep(0)
        return call

    def answer(self, task, reply=None):
        reply = reply or ImageReply(expansion=fake_expansion(task.file.data))
        answer = pb.ImageAnswer(id=task.id, reply=codec.encode_image_reply(reply))
        self.scheduler.answer_image_task(self.replica, answer)

    def send(self, ids, size=100, requeued=False, **fields):
        request = self.rig.request([1, image(size, bytes(ids)), 2], **fields)
        choices = [replace(request, id=each) for each in ids]
        submission = codec.encode_submission(self.replica.id, choices, requeued)
        message = pb.FromRouter(submissions=[submission])
        self.scheduler.receive(self.router, self.router.decode_submissions(message))
        return self.rig.expected(request.id)


async def test_a_request_runs_once_the_replica_has_prepared_its_image():
    bench = ImageBench()
    expected = bench.send([1], tenant="blue")
    assert not bench.replica.planner.in_flight and bench.memory.held_bytes == 100
    bench.answer(task := await anext(bench.tasks))
    await bench.run()
    assert await heard(bench.router) == ({1: expected}, {1: End.LENGTH})
    assert (task.tenant, bench.memory.held_bytes) == ("blue", 0)


async def test_an_image_that_gets_no_answer_is_given_up_and_a_late_answer_is_dropped():
    bench = ImageBench()
    call = await bench.expand()
    bench.send([1])
    tasks = [await anext(bench.tasks) for _ in range(2)]
    bench.wait(PREPARE_SECONDS + 1)
    assert (await call).suspect and (await heard(bench.router))[1] == {1: End.FAILED}
    for task in tasks:
        bench.answer(task)
    assert bench.scheduler.replicas and bench.memory.held_bytes == 0


async def test_a_replica_that_is_busy_decoding_refuses_a_request_and_is_not_blamed_for_it():
    bench = ImageBench()
    bench.send([1, 2])
    bench.answer(await anext(bench.tasks), ImageReply(error="waited", unavailable=True, busy=True))
    assert (await heard(bench.router))[1] == {1: End.REFUSED, 2: End.REFUSED}
    assert bench.memory.held_bytes == 0


@pytest.mark.parametrize("end", [End.LOST, End.MOVED])
async def test_only_an_image_that_a_lost_replica_had_been_sent_is_a_suspect(end):
    bench = ImageBench()
    calls = [await bench.expand(), await bench.expand()]
    bench.send([1])
    await anext(bench.tasks)
    bench.scheduler.detach(bench.replica, end, "the test says so")
    replies = [await call for call in (*calls, await bench.expand())]
    assert all(reply.unavailable for reply in replies)
    assert [reply.suspect for reply in replies] == [end is End.LOST, False, False]
    assert [task async for task in bench.tasks] == [] and bench.memory.held_bytes == 0


async def test_a_file_counts_until_its_answer_though_its_router_has_stopped_waiting():
    bench = ImageBench()
    (await bench.expand(MEBIBYTE)).cancel()
    await asyncio.sleep(0.01)
    assert "--max-image-memory" in (await (await bench.expand())).error
    bench.answer(await anext(bench.tasks))
    await asyncio.sleep(0)
    assert bench.memory.held_bytes == 0


async def test_when_images_fill_the_memory_only_new_requests_of_the_key_that_fills_it_are_refused():
    bench = ImageBench()
    bench.send([1, 2], 3 * MEBIBYTE // 2)
    bench.send([3])
    bench.send([4], tenant="other")
    bench.send([5], requeued=True)
    bench.send([6], output=[7])
    assert (await heard(bench.router))[1] == {3: End.REFUSED}
    bench.scheduler.receive(bench.router, (), aborts=[1, 4], withdrawals=[5])
    assert bench.memory.held_bytes == 3 * MEBIBYTE // 2 + 100
    bench.scheduler.disconnect(bench.router)
    assert bench.memory.held_bytes == 0
