"""--max-connections between keys, over real sockets."""

import contextlib

import httpx2
import pytest

from tests.router.scripted import PATIENCE


@pytest.fixture
async def hold():
    """Asks on connections that stay open, and returns how many of them were served."""
    async with contextlib.AsyncExitStack() as stack:

        async def connect(served, name, count):
            statuses = []
            for _ in range(count):
                client = httpx2.AsyncClient(timeout=PATIENCE, trust_env=False, verify=False)
                await stack.enter_async_context(client)
                url, headers = f"{served.url}/v1/models", {"x-api-key": f"sk-{name}"}
                statuses.append((await client.get(url, headers=headers)).status_code)
            return count - statuses.count(429)

        yield connect


async def test_idle_connections_come_to_be_held_by_weight(serve, hold):
    served = await serve({"flood": {}, "b": {"weight": 3}}, max_connections=8)
    assert await hold(served, "flood", 10) == 8
    assert await hold(served, "wrong", 1) == 0
    assert await hold(served, "b", 10) == 6
    assert await hold(served, "flood", 1) == 0


async def test_callers_with_no_valid_key_make_way(serve, hold):
    served = await serve({"a": {}}, max_connections=4)
    assert await hold(served, "wrong", 5) == 4
    assert await hold(served, "a", 1) == 1


async def test_replies_under_way_are_not_cut_and_their_number_is_bounded(serve, hold, monkeypatch):
    monkeypatch.setattr("router.http.connection_limit.MAX_OVERFLOW", 4)
    served = await serve({"flood": {}, "b": {}}, max_connections=8)
    replies = [served.post("flood") for _ in range(8)]
    held = [(await served.scheduler.submission())[1][0] for _ in replies]
    assert await hold(served, "b", 3) == 2
    assert await hold(served, "flood", 5) == 0
    for request in held:
        served.finish(request)
    assert [(await reply).status_code for reply in replies] == [200] * 8
    assert await hold(served, "b", 3) == 2
