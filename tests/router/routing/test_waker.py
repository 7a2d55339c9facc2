import asyncio

from router.routing.waker import STREAMS_A_PASS, Waker


async def test_a_crowd_is_woken_in_order_with_other_work_in_between():
    waker, events = Waker(), [asyncio.Event() for _ in range(10 * STREAMS_A_PASS)]
    for event in events * 2:
        waker.wake(event)
    for passes in range(1, 11):
        await asyncio.sleep(0)
        woken = [index for index, event in enumerate(events) if event.is_set()]
        assert woken == list(range(passes * STREAMS_A_PASS))

    events[0].clear()
    await asyncio.sleep(0)
    assert not events[0].is_set()  # asked for twice, woken once
    waker.wake(events[0])
    await asyncio.sleep(0)
    assert events[0].is_set()
