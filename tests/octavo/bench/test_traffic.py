import asyncio
import time
from dataclasses import replace
from itertools import pairwise

import pytest
from scipy import stats

from octavo.bench.target import Piece
from octavo.bench.traffic import EARLIER_TURN_FAILED, Level, Traffic, arrivals
from octavo.bench.workload import Span, Workload
from octavo_core.api.call import Usage
from octavo_core.errors import Overloaded

WORKLOAD = Workload(count=6, inputs=Span(4, 4), outputs=Span(2, 2))


class FakeTarget:
    """Awaits `before(number of the call)`, then answers with two tokens."""

    def __init__(self, before=None):
        self.before = before or (lambda number: asyncio.sleep(0))
        self.calls, self.open_streams, self.peak = [], 0, 0

    async def stream(self, call):
        self.calls.append(call)
        self.open_streams += 1
        self.peak = max(self.peak, self.open_streams)
        try:
            await self.before(number := len(self.calls))
            yield Piece(True, "reply ")
            yield Piece(True, str(number), Usage(4, 2, 0))
        finally:
            self.open_streams -= 1


async def run(target, level, workload=WORKLOAD, **options):
    return await Traffic(target, workload, **options).run(workload.draw(), level)


def test_arrivals_are_poisson_and_follow_the_seed():
    times = arrivals(5000, 20.0, seed=0)
    gaps = [after - before for before, after in pairwise(times)]
    assert stats.kstest(gaps, stats.expon(scale=1 / 20).cdf).pvalue > 0.01
    assert times[:5] == arrivals(5, 20.0, seed=0) != arrivals(5, 20.0, seed=1)


async def test_a_closed_loop_keeps_its_limit_and_is_due_when_a_place_frees():
    target = FakeTarget(lambda number: asyncio.sleep(0.01))
    samples = await run(target, Level(concurrency=2))
    assert (target.peak, len(samples)) == (2, 6)
    dues, ends = sorted(s.due for s in samples), sorted(s.ended for s in samples)
    assert all(due >= end for due, end in zip(dues[2:], ends, strict=False))


async def test_arrivals_do_not_wait_for_replies():
    everyone = asyncio.Barrier(6)
    samples = await run(FakeTarget(lambda _: everyone.wait()), Level(None, 500), timeout=60)
    assert [sample.error for sample in samples] == [None] * 6


@pytest.mark.parametrize("stalled", ["server", "client"])
async def test_a_stall_is_charged_to_the_requests_that_were_due_during_it(stalled):
    async def stall(number):
        if number == 1 and stalled == "server":
            await asyncio.sleep(0.2)
        elif number == 1:
            time.sleep(0.2)  # noqa: ASYNC251

    level = Level(1 if stalled == "server" else None, request_rate=1000)
    samples = sorted(await run(FakeTarget(stall), level), key=lambda sample: sample.due)
    timetable = arrivals(6, 1000, seed=0)
    assert [s.due - samples[0].due for s in samples] == pytest.approx(timetable, abs=1e-6)
    assert all(sample.first - sample.due > 0.19 - timetable[-1] for sample in samples)


async def test_each_turn_holds_the_replies_before_it_and_waits_out_the_think_time():
    target = FakeTarget()
    samples = await run(target, Level(), replace(WORKLOAD, count=1, turns=3), think_time=0.02)
    first, _, third = (call.prompt.messages for call in target.calls)
    assert [message["role"] for message in third] == ["user", "assistant"] * 2 + ["user"]
    assert [message["content"] for message in third[1::2]] == ["reply 1", "reply 2"]
    assert first == third[:1]
    assert all(b.sent >= b.due == a.ended + 0.02 for a, b in pairwise(samples))


async def test_turns_after_a_failure_are_counted_as_failed():
    async def refuse_the_second(number):
        if number == 2:
            raise Overloaded("full")

    samples = await run(FakeTarget(refuse_the_second), Level(), replace(WORKLOAD, count=1, turns=4))
    assert [s.error for s in samples] == [None, "full", EARLIER_TURN_FAILED, EARLIER_TURN_FAILED]


async def test_a_request_that_hangs_fails_and_is_closed():
    target = FakeTarget(lambda number: asyncio.Event().wait())
    samples = await run(target, Level(3), timeout=0.01)
    assert [sample.error for sample in samples] == ["not done in 0.01 s (--request-timeout)"] * 6
    assert target.open_streams == 0
