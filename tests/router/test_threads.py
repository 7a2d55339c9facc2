import asyncio
import threading

import pytest

from octavo_core.api.call import Chat, GenerateInput
from octavo_core.api.pooling import PoolingInput
from octavo_core.api.sampling_params import SamplingParams
from router.threads import THREADS, Threads, input_size, pooling_size
from tests.router.scripted import PATIENCE


def chat(text, count=1):
    return GenerateInput(prompt=Chat([{"role": "user", "content": [{"text": text}]}] * count))


@pytest.mark.parametrize(
    "slow",
    [
        GenerateInput(prompt="a" * 100_000),
        GenerateInput(prompt=[1] * 1_000_000),
        GenerateInput(prompt="a", params=SamplingParams(regex="a+")),
        chat("a" * 1_000_000),
        chat("a", count=5000),
    ],
    ids=["text", "ids", "grammar", "long message", "many messages"],
)
async def test_short_chat_does_not_wait_for_slow_jobs(slow):
    threads, finish = Threads(), threading.Event()
    try:
        stuck = [threads.for_input(slow).submit("a", finish.wait) for _ in range(2 * THREADS)]
        quick = threads.for_input(chat("Hello")).submit("a", lambda: "done")
        assert await asyncio.wait_for(asyncio.wrap_future(quick), PATIENCE) == "done"
        assert not any(job.done() for job in stuck)
    finally:
        finish.set()
        threads.close()


async def test_large_job_does_not_wait_for_those_of_another_key():
    threads, finish, large = Threads(), threading.Event(), chat("a" * 1_000_000)
    try:
        stuck = [threads.for_input(large).submit("a", finish.wait) for _ in range(2 * THREADS)]
        other = threads.for_input(large).submit("b", lambda: "done")
        assert await asyncio.wait_for(asyncio.wrap_future(other), PATIENCE) == "done"
        assert not any(job.done() for job in stuck)
    finally:
        finish.set()
        threads.close()


def test_chat_that_holds_itself_is_measured_in_bounded_time():
    messages = []
    messages.append(messages)
    assert input_size(GenerateInput(prompt=Chat(messages))) >= 100_000


@pytest.mark.parametrize("shared", [{"instruction": "a" * 1000}, {"queries": ["a" * 1000]}])
def test_what_is_read_with_each_input_counts_once_for_each(shared):
    assert pooling_size(PoolingInput(texts=["b"] * 100, **shared)) >= 100_000
