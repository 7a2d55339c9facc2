import asyncio

import pytest
import redis


@pytest.fixture
async def run():
    tasks = []

    def start(part):
        part.task = asyncio.create_task(part.run())
        tasks.append(part.task)
        return part

    yield start
    for task in tasks:
        task.cancel()
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert all(isinstance(outcome, asyncio.CancelledError) for outcome in outcomes), outcomes


@pytest.fixture
def store(cluster):
    started = cluster.redis().ready()
    with redis.Redis(port=started.port, host="127.0.0.1") as started.client:
        yield started
