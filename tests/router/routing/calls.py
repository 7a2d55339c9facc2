"""Calls that a test follows through an in-process router."""

import asyncio
import contextlib

from octavo_core.api.call import GenerateInput
from octavo_core.api.sampling_params import SamplingParams
from router.admission.exchange import Exchange
from router.keys import Key
from tests.router.scripted import ScriptedScheduler, spec


def start(router, model="", tenant="", prompt=(1,) * 40, priority=0, weight=1.0, **params):
    """A task that reads a call to its end. Its `deltas` fill as they come."""
    params = SamplingParams(**{"max_tokens": 6} | params)
    call = GenerateInput(prompt=list(prompt), model=model, params=params, priority=priority)
    exchange = Exchange(key=Key(name=tenant, tenant=tenant, weight=weight)) if tenant else None
    deltas = []

    async def read():
        async with (
            router.dispatcher.prepare(call, exchange) as prepared,
            contextlib.aclosing(router.dispatcher.generate(prepared)) as stream,
        ):
            async for delta in stream:
                deltas.append(delta)
        return tokens(deltas)

    task = asyncio.create_task(read())
    task.deltas = deltas
    return task


def tokens(deltas, index=0):
    return [token for delta in deltas if delta.index == index for token in delta.token_ids]


def scheduler_of(count):
    return ScriptedScheduler(*(spec(f"r{i}") for i in range(count)))
