"""A router in-process, over a scheduler that answers for each image what the test tells it to."""

import asyncio
import contextlib
from dataclasses import replace

import pytest

from octavo_core.errors import InvalidRequest, Overloaded, RequestFailed, Unavailable
from octavo_core.protocol.images import Expansion, ImageFile, ImageReply
from router.images import cache, expander
from router.images.cache import ENTRY_BYTES, ExpansionCache
from router.images.expander import Expander, IdentityGone, Question
from router.routing.policy import RouteInput
from tests.router.images.scripted_images import BUSY, ImageScheduler
from tests.router.scripted import PATIENCE, running_router, spec, until

EXPANSION = Expansion(text="<image>", lengths=(1,))
EXPANDED = ImageReply(expansion=EXPANSION)
DIED = replace(BUSY, suspect=True)


@contextlib.asynccontextmanager
async def asking(*schedulers, timeout=PATIENCE):
    """Gives a function that starts to expand an image, named by a letter."""
    async with contextlib.AsyncExitStack() as stack:
        for scheduler in schedulers:
            await stack.enter_async_context(scheduler)
        router = await stack.enter_async_context(running_router(*schedulers))
        under_test = Expander(router.dispatcher.routing.fleet, router.dispatcher.metrics, timeout)

        def ask(letter=b"a", model=schedulers[0].replicas[0].model, tenant=""):
            file = ImageFile(digest=letter * 16, data=letter)
            sizes = {"prefill_tokens": 0, "context_tokens": 0}
            route_input = RouteInput(prefix_keys=(), image=file.digest, **sizes)
            question = Question(
                model=model, route_input=route_input, tenant=tenant, name="x", file=file
            )
            return asyncio.create_task(under_test.expand(question))

        ask.router = router
        yield ask


def fleet(count):
    return ImageScheduler(*(spec(f"r{number}") for number in range(count)))


async def test_callers_share_a_call_that_outlasts_the_first_and_later_ones_find_it_cached():
    async with asking(scheduler := fleet(3)) as ask:
        first, second = ask(), ask()
        reply = await scheduler.query()
        first.cancel()
        third = ask()
        reply.set_result(EXPANDED)
        assert [await second, await third, await ask()] == [EXPANSION] * 3
        assert len(scheduler.asked) == ask.router.metric("image_calls_total", "m") == 1
        assert ask.router.metric("prompt_images_total", "m") == 4


async def test_a_key_that_has_abandoned_too_many_is_refused_new_ones_until_they_end(monkeypatch):
    monkeypatch.setattr(expander, "MAX_ABANDONED_BYTES", 2 * expander.MIN_BYTES)
    async with asking(scheduler := fleet(1)) as ask:
        callers = [ask(letter) for letter in (b"a", b"b", b"c")]
        replies = [await scheduler.query() for _ in callers]
        for caller in callers[:2]:
            caller.cancel()
        await asyncio.wait(callers[:2])
        with pytest.raises(Overloaded, match=f"cancelled requests .* {2 << 20} bytes"):
            await ask(b"d")
        await asyncio.gather(ask(b"d", tenant="another"), scheduler.answer(EXPANDED))
        back = ask(b"a")
        for reply in replies:
            reply.set_result(EXPANDED)
        assert [await back, await callers[2]] == [EXPANSION] * 2
        await asyncio.gather(ask(b"e"), scheduler.answer(EXPANDED))
        assert len(scheduler.asked) == 5


async def test_another_identity_is_asked_for_itself():
    scheduler = ImageScheduler(spec("old"), new := spec("new", identity="two"))
    async with asking(scheduler) as ask:
        await asyncio.gather(ask(), scheduler.answer(EXPANDED))
        other = Expansion(text="<image><image>", lengths=(2,))
        answers = await asyncio.gather(
            ask(model=new.model), scheduler.answer(ImageReply(expansion=other))
        )
        assert answers[0] == other and scheduler.asked == ["old", "new"]


async def test_a_broken_image_is_refused_by_its_field_and_no_second_replica_is_asked():
    async with asking(scheduler := fleet(3)) as ask:
        with pytest.raises(InvalidRequest, match=r"^x: is cut short$"):
            await asyncio.gather(ask(), scheduler.answer(ImageReply(error="is cut short")))
        assert len(scheduler.asked) == 1


async def test_replicas_that_cannot_are_passed_over_and_when_all_say_so_it_is_overload(monkeypatch):
    monkeypatch.setattr(expander, "NEWS_SECONDS", 0.01)
    async with asking(scheduler := fleet(3)) as ask:
        assert (await asyncio.gather(ask(), scheduler.answer(BUSY, DIED, EXPANDED)))[0] == EXPANSION
        assert sorted(scheduler.asked) == ["r0", "r1", "r2"]
        with pytest.raises(Overloaded, match="x found no room"):
            await asyncio.gather(ask(b"b"), scheduler.answer(BUSY, BUSY, BUSY))


async def test_a_second_replica_but_no_third_is_asked_while_the_first_hangs(monkeypatch):
    monkeypatch.setattr(expander, "SLOW_SECONDS", 0.01)
    async with asking(scheduler := fleet(4)) as ask:
        answer = ask()
        _, second = await scheduler.query(), await scheduler.query()
        await asyncio.sleep(0.1)
        second.set_result(EXPANDED)
        assert await answer == EXPANSION
        assert len(scheduler.asked) == len(set(scheduler.asked)) == 2


async def test_an_image_that_has_killed_two_replicas_is_refused_for_a_while(monkeypatch):
    async with asking(scheduler := fleet(5)) as ask:
        impatient, reply = ask(), await scheduler.query()
        impatient.cancel()
        reply.set_result(DIED)
        await until(lambda: ask.router.metric("image_calls_total", "m"))
        for replies in ([DIED], []):
            with pytest.raises(RequestFailed, match="2 replicas died or hung while they decoded x"):
                await asyncio.gather(ask(), scheduler.answer(*replies))
        assert len(scheduler.asked) == 2
        monkeypatch.setattr(cache, "SUSPECT_SECONDS", 0)
        assert (await asyncio.gather(ask(), scheduler.answer(EXPANDED)))[0] == EXPANSION


async def test_lost_schedulers_are_not_held_against_an_image():
    schedulers = [ImageScheduler(spec(f"r{number}")) for number in range(3)]
    async with asking(*schedulers) as ask:
        answer, left = ask(), list(schedulers)
        while True:
            await until(lambda: any(each.asked for each in left))
            left.remove(asked := next(each for each in left if each.asked))
            if not left:
                break
            await asked.crash()
        await asked.answer(EXPANDED)
        assert await answer == EXPANSION


async def test_with_no_replica_left_it_waits_for_one_of_the_same_identity():
    async with asking(scheduler := fleet(1)) as ask:
        answer = ask()
        await scheduler.answer(DIED)
        scheduler.announce(spec("successor"))
        await scheduler.answer(EXPANDED)
        assert await answer == EXPANSION and scheduler.asked == ["r0", "successor"]
        answer = ask(b"b")
        await scheduler.answer(BUSY)
        scheduler.announce(spec("newer", identity="two"))
        with pytest.raises(IdentityGone):
            await answer


async def test_the_wait_for_a_replica_ends_at_the_timeout():
    async with asking(scheduler := fleet(1), timeout=0.05) as ask:
        scheduler.announce()
        await until(lambda: not ask.router.replicas())
        with pytest.raises(Unavailable, match="--replica-timeout"):
            await ask()


def test_the_cache_is_bounded_by_bytes_and_keeps_what_was_used_last():
    held, keys = ExpansionCache(3 * ENTRY_BYTES + 100), [("one", bytes([n])) for n in range(5)]
    for key in (*keys[:3], keys[0]):
        held.add(key, EXPANSION)
    held.get(keys[0])
    held.add(keys[3], EXPANSION)
    assert [bool(held.get(key)) for key in keys] == [True, False, True, True, False]
    held.add(keys[4], Expansion(text="x" * ENTRY_BYTES, lengths=(1,)))
    assert [bool(held.get(key)) for key in keys] == [False, False, False, True, True]
