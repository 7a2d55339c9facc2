"""How a pooling call's inputs reach the replicas, under a scheduler that is told what to say."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from octavo_core.api.pooling import PoolingInput
from octavo_core.errors import InvalidRequest, Overloaded, RateLimited, TooLarge, Unavailable
from octavo_core.protocol.pooling import Task
from octavo_core.protocol.request import End, Update
from router.admission.exchange import Exchange
from router.keys import ANONYMOUS, Key, Rates
from router.routing.pooling_placement import STEPS_OUT
from tests.router.routing import calls
from tests.router.scripted import ScriptedScheduler, running_router, spec, until
from tests.support.fake_pooling import DIMENSIONS, pooling_spec

ROWS = 4
OUT = STEPS_OUT * ROWS


def encoder(replica_id, task=Task.EMBED, **more):
    return pooling_spec(replace(spec(replica_id, **more), max_num_seqs=ROWS), task, normalize=False)


def embed(router, count, key=ANONYMOUS, length=1, **fields):
    """Input n is the token n. The task gives the first value of each vector."""
    given = PoolingInput(texts=[[number] * length for number in range(count)], **fields)
    call = router.dispatcher.pool(given, Exchange(key=key), lambda r: r.values[:, 0].tolist())
    return asyncio.create_task(call)


async def take(scheduler, count):
    """The next submissions' replicas and requests."""
    return [(at, only) for at, [only] in [await scheduler.submission() for _ in range(count)]]


def answer(scheduler, taken, offset=0):
    for _, request in taken:
        vector = np.full(DIMENSIONS, request.prompt[0] + offset, np.float32)
        scheduler.admit(request)
        scheduler.send_all([Update(request.id, 0, pooled=vector, end=End.STOP)])


def end(scheduler, taken, why):
    scheduler.send_all([Update(request.id, 0, end=why) for _, request in taken])


async def answer_all(scheduler, count, offset=0):
    for _ in range(count):
        answer(scheduler, await take(scheduler, 1), offset)


async def test_a_large_call_spreads_and_lets_a_later_one_in():
    async with (
        ScriptedScheduler(encoder("a"), encoder("b")) as scheduler,
        running_router(scheduler) as router,
    ):
        large = embed(router, 100)
        first = await take(scheduler, 2 * OUT)
        assert [at for at, _ in first].count("a") == OUT
        small = embed(router, 1, request_id="small")
        [(_, request)] = taken = await take(scheduler, 1)
        assert request.label == "small"
        answer(scheduler, [*taken, *reversed(first)])
        await answer_all(scheduler, 100 - 2 * OUT)
        assert (await large, await small) == (list(range(100)), [0])
        assert not any(
            each.requests or each.backlog for each in router.dispatcher.routing.fleet.replicas()
        )


async def test_long_inputs_are_held_back_by_their_tokens_and_may_fill_the_context():
    async with ScriptedScheduler(encoder("a")) as scheduler, running_router(scheduler) as router:
        call = embed(router, 6, length=512)
        first = await take(scheduler, STEPS_OUT)
        await asyncio.sleep(0.05)
        assert scheduler.submissions.empty()
        answer(scheduler, first)
        await answer_all(scheduler, 6 - STEPS_OUT)
        assert await call == list(range(6))


async def test_only_the_unanswered_inputs_of_a_lost_replica_go_again():
    async with ScriptedScheduler(encoder("a")) as scheduler, running_router(scheduler) as router:
        call = embed(router, 4)
        first = await take(scheduler, 4)
        answer(scheduler, first[:2])
        end(scheduler, first[2:], End.LOST)
        scheduler.announce(encoder("b"))
        again = await take(scheduler, 2)
        assert [(at, each.prompt[0]) for at, each in again] == [("b", 2), ("b", 3)]
        answer(scheduler, again)
        assert await call == [0, 1, 2, 3]


async def test_no_reply_mixes_the_vectors_of_two_identities():
    async with ScriptedScheduler(encoder("a")) as scheduler, running_router(scheduler) as router:
        call = embed(router, 4)
        first = await take(scheduler, 4)
        answer(scheduler, first[:2])
        scheduler.announce(encoder("b", identity="two"))
        end(scheduler, first[2:], End.MOVED)
        await answer_all(scheduler, 4, offset=10)
        assert await call == [10, 11, 12, 13]


async def test_a_call_waits_for_its_own_inputs_and_is_refused_only_for_those_of_others():
    async with ScriptedScheduler(encoder("a")) as scheduler, running_router(scheduler) as router:
        call = embed(router, 4)
        first = await take(scheduler, 4)
        end(scheduler, first[1:], End.REFUSED)
        await asyncio.sleep(0.05)
        assert scheduler.submissions.empty() and not call.done()
        answer(scheduler, first[:1])
        await answer_all(scheduler, 3)
        assert await call == [0, 1, 2, 3]

        refused = embed(router, 100)
        end(scheduler, await take(scheduler, OUT), End.REFUSED)
        with pytest.raises(Overloaded, match="max-queued-requests"):
            await refused


async def test_a_cancelled_call_aborts_what_is_out_and_pays_for_what_has_started():
    key = Key(name="k", tenant="k", rates=Rates(tokens_per_minute=1000))
    async with ScriptedScheduler(encoder("a")) as scheduler, running_router(scheduler) as router:
        rates = router.dispatcher.admission.rates
        rates.configure([key])
        call = embed(router, 90, key, length=10)
        answer(scheduler, (await take(scheduler, OUT))[:2])
        await take(scheduler, 2)
        with pytest.raises(RateLimited):
            await embed(router, 90, key, length=10)
        call.cancel()
        await until(lambda: len(scheduler.aborts) == OUT)
        assert [each.spent for each in rates.report()] == [20]
        assert not router.dispatcher.open_requests and scheduler.submissions.empty()


async def test_a_call_that_its_keys_rate_can_never_hold_names_its_input():
    key = Key(name="k", tenant="k", rates=Rates(tokens_per_minute=10))
    async with ScriptedScheduler(encoder("a")) as scheduler, running_router(scheduler) as router:
        router.dispatcher.admission.rates.configure([key])
        with pytest.raises(TooLarge, match=r"^input: has 11 tokens"):
            await embed(router, 11, key)


async def test_a_drain_that_runs_out_of_time_fails_the_call():
    async with ScriptedScheduler(encoder("a")) as scheduler, running_router(scheduler) as router:
        call = embed(router, 100)
        await take(scheduler, OUT)
        await router.dispatcher.drain(0.01)
        with pytest.raises(Unavailable, match="drain-timeout"):
            await call


async def test_vectors_count_against_the_reply_memory():
    async with (
        ScriptedScheduler(encoder("a")) as scheduler,
        running_router(scheduler, max_reply_memory=1) as router,
    ):
        with pytest.raises(TooLarge, match=r"max-reply-memory.*fewer at a time"):
            await embed(router, 1000)


async def test_an_encoder_that_fails_is_probed_and_taken_out():
    async with (
        ScriptedScheduler(encoder("a"), encoder("b")) as scheduler,
        running_router(scheduler) as router,
    ):
        call = embed(router, 1)
        [(broken, _)] = taken = await take(scheduler, 1)
        scheduler.broken.add(broken)
        end(scheduler, taken, End.FAILED)
        await answer_all(scheduler, 1)
        assert await call == [0]
        await until(lambda: router.replicas() == 1)


async def test_a_call_with_no_name_waits_for_its_own_task_or_says_that_there_is_none():
    embedder, chat = encoder("a", name="embedder"), spec("b", name="chat")
    async with ScriptedScheduler(embedder) as scheduler, running_router(scheduler) as router:
        with pytest.raises(InvalidRequest, match="generates text, but embedder makes embeddings"):
            await calls.start(router)
        scheduler.announce(embedder, chat)
        await until(lambda: router.replicas() == 2)
        scheduler.announce(embedder)
        await until(lambda: router.replicas() == 1)
        call = calls.start(router, max_tokens=1)
        await until(lambda: router.dispatcher.routing.fleet.catalog.models["chat"].waiting)
        scheduler.announce(embedder, chat)
        [(_, request)] = await take(scheduler, 1)
        scheduler.send(request, [7], end=End.LENGTH)
        assert await call == [7]
