import asyncio

import pytest

from octavo import AsyncClient, SamplingParams


@pytest.fixture
def send():
    """Sends token prompts, `at_once` at a time, and returns the results."""

    def send(router, prompts, max_tokens, *, at_once=1000, api_key=None, **options):
        async def run():
            params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
            turns = asyncio.Semaphore(at_once)
            async with AsyncClient(router.grpc_address, api_key=api_key) as client:

                async def one(prompt):
                    async with turns:
                        return await client.generate(prompt, params, **options)

                return await asyncio.gather(*map(one, prompts))

        return asyncio.run(run())

    return send
