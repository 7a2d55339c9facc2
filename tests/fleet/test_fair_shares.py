"""API keys share a replica, through a real router and scheduler. The worker is a fake."""

import asyncio
import signal
from collections import Counter
from contextlib import contextmanager

import httpx2
import pytest

from octavo import AsyncClient, SamplingParams
from octavo_core.errors import Overloaded
from tests.support.scraping import metric
from tests.support.services import PATIENCE, wait_for

KEYS = "keys: [{name: a, key: sk-a, weight: 3}, {name: b, key: sk-b}]\n"


class Fleet:
    def __init__(self, cluster, **planning):
        (keys := cluster.folder / "keys.yaml").write_text(KEYS)
        self.scheduler = cluster.scheduler(heartbeat_timeout=PATIENCE, **planning)
        self.worker = cluster.fake_worker(
            self.scheduler, b"", max_num_seqs=8, step_seconds=0.001, heartbeat_timeout=PATIENCE
        )
        self.router = cluster.router(self.scheduler, api_keys_file=keys).ready()

    @contextmanager
    def paused(self):
        """So that requests queue up, however slowly they are sent."""
        self.worker.signal(signal.SIGSTOP)
        yield
        self.worker.signal(signal.SIGCONT)

    async def holds(self, requests):
        def count():
            names = "num_requests_running", "num_requests_waiting"
            return sum(metric(self.scheduler, name) or 0 for name in names)

        await asyncio.to_thread(wait_for, lambda: count() == requests)

    def client(self, key):
        return AsyncClient(self.router.grpc_address, api_key=f"sk-{key}")

    def post(self, key, **body):
        url, headers = f"{self.router.http_url}/v1/completions", {"x-api-key": f"sk-{key}"}
        return httpx2.post(url, json=body, headers=headers, timeout=PATIENCE, verify=False)


def params(tokens, **more):
    return SamplingParams(max_tokens=tokens, ignore_eos=True, **more)


@pytest.mark.slow
async def test_two_busy_keys_weighted_3_to_1_get_tokens_within_a_tenth_of_that(cluster):
    fleet, ended = Fleet(cluster, enable_prefix_caching=False), []

    async def call(client, key, prompt, tokens):
        result = await client.generate([1] * prompt, params(tokens))
        ended.append((key, len(result.prompt_token_ids) + len(result.outputs[0].token_ids)))

    async with fleet.client("a") as a, fleet.client("b") as b, asyncio.TaskGroup() as group:
        with fleet.paused():
            for i in range(500):
                group.create_task(call(a, "a", 10 + i % 20, 15 + i % 11))
                group.create_task(call(b, "b", 40 + i % 30, 5 + i % 7))
            await fleet.holds(1000)
    tokens = Counter()
    for key, count in ended[50:550]:  # both keys still have a backlog
        tokens[key] += count
    assert tokens["a"] / tokens["b"] == pytest.approx(3, rel=0.1)


@pytest.mark.slow
async def test_a_flood_is_shed_with_the_error_of_a_refusal_and_the_other_key_is_served(cluster):
    fleet = Fleet(cluster, max_queued_requests=12, plan_window=1)
    async with fleet.client("a") as flood, fleet.client("b") as quiet:
        with fleet.paused():
            calls = [asyncio.create_task(flood.generate([1], params(50)))]
            await fleet.holds(1)
            calls += [asyncio.create_task(flood.generate([2], params(50))) for _ in range(11)]
            await fleet.holds(12)
            body = {"prompt": [3], "stream": True}
            last = asyncio.create_task(asyncio.to_thread(fleet.post, "a", **body))
            await fleet.holds(13)
            refused = await asyncio.to_thread(fleet.post, "a", **body)
            served = [asyncio.create_task(quiet.generate([4], params(5))) for _ in range(2)]
            shed = await last
            [shed_call], _ = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        assert (shed.status_code, shed.json()) == (429, refused.json())
        assert isinstance(shed_call.exception(), Overloaded)
        assert "--max-queued-requests" in str(shed_call.exception())
        results = await asyncio.gather(*served, *(each for each in calls if each is not shed_call))
    assert [len(each.outputs[0].token_ids) for each in results] == [5] * 2 + [50] * 11
    for reason, count in ("queue_full", 1), ("shed", 2):
        assert metric(fleet.scheduler, "queue_refusals_total", reason=reason) == count


def test_an_empty_queue_takes_a_prompt_that_alone_passes_its_limits(cluster):
    fleet = Fleet(cluster, max_queued_requests=4, max_queued_tokens=20)
    for prompt, n in [([1], 12), ([1] * 21, 1)]:
        reply = fleet.post("a", prompt=prompt, n=n, max_tokens=1)
        assert reply.status_code == 200 and len(reply.json()["choices"]) == n
