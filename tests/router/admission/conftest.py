import asyncio
import contextlib
import json

import httpx2
import pytest

from octavo_core.protocol.request import End, Update
from tests.router.scripted import PATIENCE, ScriptedScheduler, http_port, running_router, spec


class Served:
    """A real router on both its ports, over a fake scheduler. A key's secret is `sk-NAME`."""

    def __init__(self, path):
        self.path = path

    def write_keys(self, keys):
        entries = [{"name": name, "key": f"sk-{name}"} | more for name, more in keys.items()]
        self.path.write_text(json.dumps({"keys": entries}))

    def post(self, name, path="/v1/completions", headers=None, **body):
        headers = {"authorization": f"Bearer sk-{name}"} | (headers or {})
        body = {"prompt": [1, 2, 3], "max_tokens": 2} | body
        return asyncio.create_task(self.http.post(path, json=body, headers=headers))

    async def answer(self, cached_tokens=0):
        """Give the next submission all its tokens, and return its first request."""
        _, requests = await self.scheduler.submission()
        for request in requests:
            self.finish(request, cached_tokens)
        return requests[0]

    def finish(self, request, cached_tokens=0):
        tokens = [7] * request.sampling.max_tokens
        update = Update(request.id, 0, tokens, cached_tokens=cached_tokens, end=End.LENGTH)
        self.scheduler.send_all([update])

    async def complete(self, name, **body):
        reply = self.post(name, **body)
        request = await self.answer()
        return (await reply).raise_for_status(), request

    def metric(self, name, **labels):
        return self.router.dispatcher.metrics.registry.get_sample_value(f"octavo:{name}", labels)

    def failures(self):
        [family] = self.router.dispatcher.metrics.failed.collect()
        return {each.labels["reason"]: each.value for each in family.samples if each.value}


@pytest.fixture
async def serve(tmp_path):
    async with contextlib.AsyncExitStack() as stack:

        async def start(keys, **flags):
            served = Served(tmp_path / "keys.json")
            served.write_keys(keys)
            flags["api_keys_file"] = str(served.path)
            served.scheduler = await stack.enter_async_context(ScriptedScheduler(spec("r0")))
            served.router = await stack.enter_async_context(
                running_router(served.scheduler, **flags)
            )
            served.port = await stack.enter_async_context(http_port(served.router))
            served.url = f"http://127.0.0.1:{served.port}"
            client = httpx2.AsyncClient(
                base_url=served.url, timeout=PATIENCE, trust_env=False, verify=False
            )
            served.http = await stack.enter_async_context(client)
            return served

        yield start
