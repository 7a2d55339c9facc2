import asyncio

from router.api.response import Reply
from router.openai.completions import completion_job
from router.openai.job import Context
from router.openai.requests import CompletionRequest
from tests.support.texts import MODEL_SPEC


class BusyDispatcher:
    """Its one text thread finishes only what the test tells it to."""

    def __init__(self):
        self.queue = []
        self.started = 0

    async def offload(self, *_):
        self.queue.append(asyncio.Event())
        await self.queue[-1].wait()

    async def generate(self, _call):
        self.started += 1
        await self.offload()
        await asyncio.Event().wait()
        yield


async def test_prompts_of_a_batch_do_not_queue_ahead_of_other_requests():
    dispatcher, prompts, closed = BusyDispatcher(), 20, asyncio.Event()
    job = completion_job(CompletionRequest(prompt=[[5]] * prompts), Context(MODEL_SPEC, None))
    replying = asyncio.create_task(Reply(dispatcher, job)({}, closed.wait, None))
    while dispatcher.started < prompts:
        await asyncio.sleep(0)
        assert len(dispatcher.queue) <= 2
        if len(dispatcher.queue) == 2:
            dispatcher.queue.pop(0).set()
    closed.set()
    await replying
