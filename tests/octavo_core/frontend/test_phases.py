import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo_core.frontend.phases import MAX_PHASES, PhaseLog, WaitClock
from octavo_core.protocol.request import Update

ADMITTED, PREEMPTED = Update(0, 0, cached_tokens=0), Update(0, 0, preempted=True)


def test_a_wait_is_split_by_what_held_the_queue_meanwhile():
    clock, log = WaitClock(), PhaseLog(0.0, 10.0)
    clock.report("token_budget", "theirs", 1.0)
    clock.report("sequence_cap", "theirs", 5.0)
    log.attempt("replica", "only", "ours", clock, 10.0)
    clock.report("free_blocks", "ours", 12.0)
    assert log.phases(13.0)[-1].waits == {"sequence_cap": 2, "free_blocks": 1, "other_key": 2}
    clock.report("", "", 16.0)
    log.record(ADMITTED, 17.0)
    clock.report("free_blocks", "ours", 18.0)
    log.record(PREEMPTED, 20.0)
    log.stop(28.0)
    first, second = (phase.waits for phase in log.phases(99.0) if phase.name == "queue")
    assert first == {"sequence_cap": 2, "free_blocks": 4, "other_key": 2}
    assert second == {"free_blocks": 8}


def test_the_rest_of_a_wait_that_ends_with_loaded_kv_is_the_load_and_no_other_keys_turn():
    clock, log = WaitClock(), PhaseLog(0.0, 0.0)
    clock.report("sequence_cap", "ours", 0.0)
    log.attempt("replica", "only", "ours", clock, 0.0)
    clock.report("kv_load", "theirs", 2.0)
    clock.report("", "", 3.0)
    log.record(Update(0, 0, cached_tokens=16, restored_tokens=16), 5.0)
    assert log.phases(6.0)[-2].waits == {"sequence_cap": 2, "kv_load": 3}


EVENTS = [
    lambda log, now: log.attempt("replica", "only", "", None, now),
    lambda log, now: log.record(ADMITTED, now),
    lambda log, now: log.record(Update(0, 0, [1]), now),
    lambda log, now: log.record(PREEMPTED, now),
    lambda log, now: log.take_back("lost", now),
]


@given(st.lists(st.tuples(st.sampled_from(EVENTS), st.floats(0, 100)), max_size=80))
def test_whatever_happens_the_phases_are_bounded_and_the_totals_add_up(events):
    log, now = PhaseLog(3.0, 5.0), 5.0
    for event, seconds in events:
        event(log, now := now + seconds)
        assert log.prepare_seconds + sum(log.totals(now + 1)) == pytest.approx(now + 1 - 3.0)
    log.stop(now)
    phases = log.phases(now)
    assert len(phases) == min(MAX_PHASES, len(phases) + log.omitted)
    assert phases[0].start == 2.0
    assert phases[-1].start + phases[-1].seconds == pytest.approx(now - 3.0)


def test_endless_preemption_keeps_the_first_phases_and_the_last():
    log = PhaseLog(0.0, 0.0)
    log.attempt("replica", "only", "", None, 0.0)
    for second in range(1, 2001):
        log.record(ADMITTED if second % 2 else PREEMPTED, float(second))
    log.stop(2001.0)
    starts = [phase.start for phase in log.phases(0.0)]
    assert starts == [0, *range(MAX_PHASES // 2 - 1), *range(2001 - MAX_PHASES // 2, 2001)]
    assert (log.preemptions, log.omitted) == (1000, 2002 - MAX_PHASES)
