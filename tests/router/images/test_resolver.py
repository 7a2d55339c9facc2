"""A call with an image through a router in-process, over a scheduler that the test answers for."""

import asyncio
import contextlib
import gc
import sys
from dataclasses import replace

import pytest

from octavo_core.api.call import Chat, GenerateInput
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.errors import Overloaded, RequestFailed
from octavo_core.protocol.images import ImageReply
from octavo_core.protocol.request import IMAGE_ERROR, End
from octavo_core.runtime.shared_limit import SharedLimit
from router.admission.bodies import OpenBody
from router.admission.exchange import Exchange
from router.keys import ANONYMOUS
from tests.router.images.scripted_images import BUSY, ImageScheduler
from tests.router.scripted import running_router, spec
from tests.support.fake_engine import smollm_bundle
from tests.support.fake_images import fake_expansion, fake_image, image_limits, with_image_template
from tests.support.image_host import ImageHost

EXPANDED = ImageReply(expansion=fake_expansion(b""))


def replica(replica_id, identity="one"):
    plain = spec(replica_id, identity=identity, bundle=with_image_template(smollm_bundle()))
    limits = image_limits()
    model = replace(plain.model, images=limits["images"])
    return replace(plain, model=model, encoder=limits["encoder"])


@contextlib.asynccontextmanager
async def serving(count, **flags):
    async with ImageScheduler(*(replica(f"r{number}") for number in range(count))) as scheduler:
        scheduler.bundle = with_image_template(smollm_bundle())
        async with running_router(scheduler, **flags) as router:
            yield scheduler, router


async def generate(router, image, body=None):
    chat = Chat(messages=[{"role": "user", "content": [{"type": "image", "image": image}]}])
    given = GenerateInput(prompt=chat, params=SamplingParams(max_tokens=1))
    exchange, dispatcher = Exchange(key=ANONYMOUS, request_id="id", body=body), router.dispatcher
    with dispatcher.recorder.recording(exchange, lambda _: None):
        async with dispatcher.prepare(given, exchange) as call:
            return [delta async for delta in dispatcher.generate(call)]


async def test_a_request_goes_to_the_replica_that_expanded_its_image_and_is_not_kept():
    async with serving(8) as (scheduler, router):
        files = [fake_image(bytes([number])) for number in range(6)]
        before = [sys.getrefcount(file) for file in files]
        for number in range(len(files)):
            call = asyncio.create_task(generate(router, files[number]))
            await scheduler.answer(EXPANDED)
            replica_id, [request] = await scheduler.submission()
            assert (replica_id, request.image_files[0].data) == (scheduler.asked[-1], files[number])
            scheduler.send(request, [5], end=End.LENGTH)
            await call
        gc.collect()
        assert [sys.getrefcount(file) for file in files] == before


async def test_a_call_starts_afresh_if_its_model_is_replaced_while_its_image_is_expanded():
    async with serving(1) as (scheduler, router):
        call = asyncio.create_task(generate(router, fake_image()))
        await scheduler.answer(BUSY)
        scheduler.announce(replica("newer", "two"))
        await scheduler.answer(EXPANDED)
        replica_id, [request] = await scheduler.submission()
        scheduler.send(request, [5], end=End.LENGTH)
        assert (await call)[-1].finish_reason == "length"
        assert scheduler.asked == ["r0", replica_id] == ["r0", "newer"]


async def test_an_image_that_breaks_only_as_it_runs_is_not_held_against_its_replica():
    async with serving(2) as (scheduler, router):
        call = asyncio.create_task(generate(router, fake_image()))
        await scheduler.answer(EXPANDED)
        _, [request] = await scheduler.submission()
        scheduler.send(request, end=End.FAILED, error=f"{IMAGE_ERROR}is cut short")
        with pytest.raises(RequestFailed, match="an image is cut short"):
            await asyncio.wait_for(call, 10)
        assert not router.dispatcher.routing.fleet.failures and not scheduler.probes


async def test_fetched_bytes_count_against_the_memory_for_bodies():
    with ImageHost() as host, OpenBody(SharedLimit(100_000), ANONYMOUS) as body:
        async with serving(1, allowed_media_domains=(host.address,)) as (_, router):
            with pytest.raises(Overloaded, match="100000 bytes of request bodies"):
                await asyncio.wait_for(generate(router, host.offer(bytes(100_001)), body), 10)
