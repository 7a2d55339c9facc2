"""The waker is told the time, and its timers are run by hand."""

import asyncio

import pytest

from router.routing.waker import STREAMS_A_PASS, Stream, Waker


@pytest.fixture
async def timers(monkeypatch):
    """Each timer that has been set, as its delay and a function that ends it."""
    found = []

    def call_later(delay, function, *arguments):
        found.append((delay, lambda: function(*arguments)))

    monkeypatch.setattr(asyncio.get_running_loop(), "call_later", call_later)
    return found


def running(waker, count):
    """Streams that have sent a token at time 0."""
    streams = [Stream() for _ in range(count)]
    for stream in streams:
        waker.start(stream)
        stream.last_token_at = 0.0
    return streams


async def test_a_crowd_is_woken_in_order_with_other_work_in_between():
    waker, streams = Waker(), [Stream() for _ in range(10 * STREAMS_A_PASS)]
    waits = [stream.wait() for stream in streams]
    for stream in streams * 2:
        waker.release(stream)
    for passes in range(1, 11):
        await asyncio.sleep(0)
        woken = [index for index, wait in enumerate(waits) if wait.done()]
        assert woken == list(range(passes * STREAMS_A_PASS))

    again = streams[0].wait()
    await asyncio.sleep(0)
    assert not again.done()  # asked for twice, woken once
    waker.release(streams[0])
    await asyncio.sleep(0)
    assert again.done()


async def test_first_token_passes_the_crowd():
    waker, new = Waker(), Stream()
    for stream in running(waker, 100):
        waker.release(stream)
    wait = new.wait()
    waker.start(new)
    assert wait.done()


@pytest.mark.parametrize(
    ("streams", "step", "hold"),
    [
        (1, 0.004, 0.005),
        (1, 0.006, None),
        (32, 0.025, None),
        (60, 0.025, 0.04),
        (128, 0.025, 0.08),
        (5000, 0.025, 0.08),
        (5000, 0.1, None),
    ],
)
async def test_token_is_held_only_if_the_next_can_join_it(timers, streams, step, hold):
    waker = Waker()
    stream = running(waker, streams)[0]
    wait = stream.wait()
    waker.merge(stream, step)
    await asyncio.sleep(0)
    assert [delay for delay, _ in timers] == ([hold] if hold else [])
    assert wait.done() != stream.held == bool(hold)
    for _, end in timers:
        end()
    await asyncio.sleep(0)
    assert wait.done() and not stream.held


async def test_window_shrinks_as_streams_leave():
    waker = Waker()
    for stream in running(waker, 500)[1:]:
        waker.remove(stream)
    assert waker.window == 0.005


async def test_window_counts_each_choice_of_a_call_once():
    waker, call = Waker(), Stream(choices=60)
    for _ in range(call.choices):  # each has a first token
        waker.start(call)
    assert waker.window == 0.040
    for _ in range(2):
        waker.remove(call)
    waker.start(Stream(choices=30))
    assert waker.window == 0.020


async def test_holds_that_begin_close_together_share_a_timer_and_none_is_left_without(timers):
    waker = Waker()
    first, close, later, after_the_end = running(waker, 200)[:4]
    for stream, now in ((first, 0.010), (close, 0.015), (later, 0.040)):
        waker.merge(stream, now)
    timers[0][1]()
    await asyncio.sleep(0)
    assert [each.held for each in (first, close, later)] == [False, False, True]
    timers[1][1]()
    waker.merge(after_the_end, 0.041)
    assert len(timers) == 3
