from dataclasses import replace

import numpy as np

from gpu_worker.distributed.plan_parts import ResultJoiner
from octavo_core.protocol.plan import MatcherTask, Plan, StepResult

NONE = np.zeros(0, np.int32)
ARRAYS = "released_rows block_groups block_rows block_columns block_ids rows counts drafts"
EMPTY = Plan(number=0, new_requests=(), **dict.fromkeys(ARRAYS.split(), NONE))
NOTHING = StepResult(number=0, counts=NONE, token_ids=NONE, drafted=NONE)
COMPILES = replace(EMPTY, matcher_tasks=[MatcherTask(matcher=1, tenant="", token_ids=NONE)])


def ready(partial, *by_rank):
    partial.parts[:] = [replace(NOTHING, ready_matchers=each) for each in by_rank]
    return partial.joined().ready_matchers


def test_a_matcher_is_ready_once_the_last_rank_has_it():
    joiner = ResultJoiner(3)
    assert ready(joiner.expect(COMPILES), [1], [], [1]) == []
    assert ready(joiner.expect(replace(EMPTY, number=1)), [], [1], []) == [1]


def test_a_matcher_of_the_scheduler_before_does_not_count_for_the_next_ones():
    joiner = ResultJoiner(2)
    old, new = joiner.expect(COMPILES), joiner.expect(COMPILES)
    ready(old, [1], [])
    assert ready(new, [], [1]) == []


def test_a_rank_that_only_waited_does_not_set_the_steps_time():
    one = np.ones(1, np.int32)
    partial = ResultJoiner(2).expect(replace(EMPTY, rows=one, counts=one))
    partial.parts[0] = replace(NOTHING, device_seconds=9.0)
    assert partial.joined() is None
    partial.parts[1] = replace(NOTHING, counts=one, token_ids=one, drafted=one, device_seconds=2.0)
    assert partial.joined().device_seconds == 2.0
