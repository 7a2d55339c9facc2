import subprocess
import sys
from dataclasses import replace

import pytest

from octavo_core.protocol.request import End
from tests.support.planning import Rig


def tokens(count, first=0):
    return [(first + i) % 40 for i in range(count)]


def test_a_long_prompt_is_computed_in_chunks_of_the_budget():
    rig = Rig(max_num_batched_tokens=8)
    request = rig.submit(tokens(20), 2)
    assert [rig.step().counts.tolist() for _ in range(4)] == [[8], [8], [4], [1]]
    assert rig.outputs[request] == rig.expected(request)


def test_running_streams_get_a_token_in_every_step_of_a_32000_token_prefill():
    rig = Rig(
        {"scheduling_policy": "priority"},
        {"check_kv": False},
        block_size=16,
        num_blocks=4096,
        max_model_len=40_000,
    )
    streams = [rig.submit(tokens(3, i), 100, priority=1) for i in range(8)]
    rig.step()
    long = rig.submit(tokens(32_000), 1, priority=0)
    steps = 1
    while long not in rig.ends:
        rig.step()
        steps += 1
        assert [len(rig.outputs[stream]) for stream in streams] == [steps] * 8
    assert steps == 1 + 16


def test_a_short_prompt_does_not_wait_for_a_long_one():
    rig = Rig(max_num_batched_tokens=16)
    rig.submit(tokens(100), 1)
    short = rig.submit(tokens(3, 7), 1)
    assert rig.step().counts.tolist() == [13, 3]
    assert rig.ends[short] is End.LENGTH


@pytest.mark.parametrize("window", [1, 2, 3])
def test_the_window_fills_without_any_result(window):
    rig = Rig({"plan_window": window})
    rig.submit(tokens(5), 10)
    plans = list(iter(rig.plan, None))
    assert [plan.counts.tolist() for plan in plans] == [[5], [1], [1]][:window]
    assert all(not plan.new_requests for plan in plans[1:])


def test_nothing_is_planned_past_max_tokens():
    rig = Rig({"plan_window": 3})
    rig.submit(tokens(5), 2)
    rig.finish()
    assert rig.engine.computed_tokens == 6


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [0, 1, 2]), ("priority", [1, 2, 0])])
def test_policy_orders_the_queue(policy, order):
    rig = Rig({"scheduling_policy": policy}, max_num_seqs=1)
    for priority in (5, -1, 0):
        rig.submit(tokens(3), priority=priority)
    rig.finish()
    assert list(rig.ends) == order


def test_an_urgent_request_takes_the_row_of_a_lesser_one():
    rig = Rig({"scheduling_policy": "priority"}, max_num_seqs=1)
    lesser = rig.submit(tokens(3), 20, priority=1)
    rig.step()
    urgent = rig.submit(tokens(3, 9), 2, priority=0)
    rig.finish()
    assert list(rig.ends) == [urgent, lesser]
    assert rig.outputs[lesser] == rig.expected(lesser)


def test_a_fully_cached_prompt_still_computes_its_last_block_in_a_block_of_its_own():
    rig = Rig()
    rig.submit(tokens(8), 1)
    first = rig.step()
    again = rig.submit(tokens(8), 1)
    second = rig.step()
    assert rig.cached(again) == [4]
    assert second.block_ids[0] == first.block_ids[0]
    assert second.block_ids[1] not in first.block_ids


def test_generated_blocks_serve_the_next_turn():
    rig = Rig()
    first = rig.submit(tokens(5), 12)
    rig.finish()
    second = rig.submit([*tokens(5), *rig.outputs[first], 1, 2])
    rig.finish()
    assert rig.cached(second) == [16]


@pytest.mark.parametrize("budget", [8, 30, 512])
def test_requests_that_arrive_together_compute_a_cold_prefix_once(budget):
    rig = Rig(max_num_batched_tokens=budget)
    for i in range(6):
        rig.submit([*tokens(40), 40 + i], 1)
    rig.finish()
    assert rig.engine.computed_tokens == 40 + 6


def test_a_crowd_of_cached_prompts_is_spread_over_plans_of_bounded_size(monkeypatch):
    monkeypatch.setattr("scheduler_svc.core.plan_builder.MAX_ADMITTED_BYTES", 3 * 41 * 4)
    rig = Rig()
    requests = [rig.submit(tokens(41), 1) for _ in range(8)]
    assert [len(rig.step().new_requests) for _ in range(3)] == [3, 3, 2]
    assert [rig.outputs[r] for r in requests] == [rig.expected(r) for r in requests]


def test_an_abort_leaves_hits_only_on_blocks_that_plans_in_flight_will_write():
    rig = Rig(max_num_batched_tokens=8)
    aborted = rig.submit(tokens(30))
    rig.plan()
    rig.abort(aborted)
    again = rig.submit(tokens(30))
    rig.finish()
    assert rig.cached(again) == [8]
    assert rig.outputs[again] == rig.expected(again)


def test_a_block_is_published_only_after_its_step_is_confirmed():
    rig = Rig()
    request = rig.submit(tokens(9))
    rig.plan()
    published = rig.planner.kv_cache.published
    assert published.take_changes() == published.snapshot() == []
    rig.complete()
    first, second = rig.requests[request].prompt_hashes
    assert published.take_changes() == [(first, 1, True), (second, 2, True)]


def test_no_hit_across_salts():
    rig = Rig()
    requests = []
    for salt in ("a", "b", "a"):
        requests.append(rig.submit(tokens(13), salt=salt))
        rig.finish()
    assert [rig.cached(request) for request in requests] == [[0], [0], [12]]


def test_prompt_logprobs_read_no_cache():
    rig = Rig()
    rig.submit(tokens(13))
    rig.finish()
    scored = rig.submit(tokens(13), prompt_logprobs=0)
    rig.finish()
    assert rig.cached(scored) == [0]


def test_eviction_takes_the_least_recently_used_prefix_tail_first():
    rig = Rig(num_blocks=7)
    for prompt in (tokens(13), tokens(13, 20), tokens(5, 7)):  # the third evicts one block
        rig.submit(prompt, 1)
        rig.finish()
    older, newer = rig.state(tokens(13)), rig.state(tokens(13, 20))
    assert [rig.planner.kv_cache.lookup(state).depth for state in (older, newer)] == [2, 3]


@pytest.mark.parametrize("window", [1, 2, 3])
def test_in_a_tight_pool_the_oldest_request_advances_in_every_step(window):
    rig = Rig({"plan_window": window}, num_blocks=10)
    requests = [rig.submit(tokens(4, 5 * i), 30, temperature=1.0, seed=i) for i in range(4)]
    for step in range(30):
        list(iter(rig.plan, None))
        rig.complete()
        assert len(rig.outputs[requests[0]]) == step + 1
    rig.finish()
    assert sum(map(rig.preemptions, requests)) > 0
    assert [rig.outputs[r] for r in requests] == [rig.expected(r) for r in requests]


def test_hundreds_of_cancellations_leave_every_block_free():
    rig = Rig(max_num_batched_tokens=16)
    for i in range(300):
        rig.submit(tokens(5 + i % 30, i), 50)
        rig.plan()
        if i >= 3:
            rig.abort(i - 3)
        if i % 2 and rig.results:
            rig.complete()
    for request in range(297, 300):
        rig.abort(request)
    rig.finish()
    assert rig.planner.load().free_blocks == 64


def test_a_request_that_fits_exactly_is_served_and_one_token_more_is_refused():
    rig = Rig(num_blocks=4)
    exact, over = rig.submit(tokens(10), 7), rig.submit(tokens(10), 8)
    rig.finish()
    assert (rig.ends[exact], rig.ends[over]) == (End.LENGTH, End.FAILED)
    assert rig.updates[over][0].error == "the request needs 18 tokens; this replica holds 17"


@pytest.mark.parametrize("limit", [{"max_queued_requests": 2}, {"max_queued_tokens": 20}])
def test_a_full_queue_refuses_new_requests_but_not_resumed_ones(limit):
    rig = Rig(limit)
    first, second, refused = (rig.submit(tokens(10, i)) for i in range(3))
    resumed = rig.submit(tokens(10), output=rig.expected(first)[:2])
    rig.finish()
    assert [rig.ends[r] for r in (first, second, resumed)] == [End.LENGTH] * 3
    assert rig.outputs[resumed] == rig.outputs[first]
    assert rig.ends[refused] is End.REFUSED
    assert "--" + next(iter(limit)).replace("_", "-") in rig.updates[refused][0].error


def test_a_stop_among_accepted_drafts_ends_tokens_and_logprobs_there():
    rig = Rig(engine={"accept": lambda drafts: drafts}, spec_tokens=4)
    rig.planner._drafting.choose = lambda ids, *_: [4] * len(ids)
    free = rig.expected(rig.request(tokens(5), 6).id)
    request = rig.submit(tokens(5), 20, stop_ids=frozenset({free[3]}), logprobs=0)
    rig.finish()
    last = rig.updates[request][-1]
    assert (last.token_ids, last.end, last.drafted) == (free[1:4], End.STOP, 4)
    assert len(last.logprobs.chosen) == 3


def several_steps(steps, **limits):
    """A rig whose steps are so short that only --max-plan-steps limits a plan."""
    return Rig({"max_plan_steps": steps}, {"step_seconds": 1e-5}, **limits)


def test_a_plan_covers_several_steps_once_one_is_measured_and_none_past_max_tokens():
    rig = several_steps(8)
    request = rig.submit(tokens(5), 21)
    assert [rig.step().steps for _ in range(5)] == [1, 1, 8, 8, 3]
    assert (rig.outputs[request], rig.ends[request]) == (rig.expected(request), End.LENGTH)


def test_tokens_past_a_stop_are_dropped_and_not_cached():
    rig = several_steps(16)
    free = rig.expected(rig.request(tokens(5), 18).id)
    request = rig.submit(tokens(5), 40, stop_ids=frozenset({free[5]}), logprobs=0)
    rig.finish()
    assert (rig.outputs[request], rig.ends[request]) == (free[:6], End.STOP)
    assert sum(len(u.logprobs.chosen) for u in rig.updates[request] if u.logprobs) == 6
    assert rig.engine.computed_tokens > 20
    assert rig.planner.kv_cache.lookup(rig.state([*tokens(5), *free])).depth == 2


@pytest.mark.parametrize("windows", [(None,), (5, None)])
@pytest.mark.parametrize(("window", "steps"), [(1, 9), (2, 2), (3, 5), (None, 32)])
def test_plans_of_several_steps_change_no_output_in_a_tight_pool(window, steps, windows):
    settings = {"plan_window": window, "max_plan_steps": steps}
    engine = {"step_seconds": 1e-5, "fail_after_stop": True}
    limits = {"num_blocks": 16 * len(windows), "max_num_batched_tokens": 8, "windows": windows}
    rig, stops = Rig(settings, engine, **limits), frozenset({0, 1, 2})
    requests = [rig.submit(tokens(2 + i % 5, i), 40, stop_ids=stops) for i in range(40)]
    rig.finish()
    assert [rig.outputs[r] for r in requests] == [rig.expected(r) for r in requests]
    assert {*rig.ends.values()} == {End.STOP, End.LENGTH} and any(map(rig.preemptions, requests))
    assert any(len(u.token_ids) > 1 for r in requests for u in rig.updates[r])
    rig.planner.kv_cache.check_integrity([])


def test_nobody_is_preempted_to_lengthen_a_plan():
    rig = several_steps(16, num_blocks=6)
    requests = [rig.submit(tokens(4, i), 20) for i in range(2)]
    assert [rig.step().steps for _ in range(9)] == [1] * 9
    assert sum(map(rig.preemptions, requests)) == 0


def test_an_error_amid_a_plan_comes_after_the_tokens_of_the_steps_before():
    rig = several_steps(8)
    request = rig.submit(tokens(5), 40)
    rig.step(), rig.step(), rig.plan()
    whole = rig.results.pop()
    cut = {"counts": whole.counts - 5, "token_ids": whole.token_ids[:3], "errors": {0: "why"}}
    rig.results.append(replace(whole, **cut))
    rig.complete()
    assert (rig.outputs[request], rig.ends[request]) == (rig.expected(request)[:5], End.FAILED)


def test_a_stop_id_outside_the_vocabulary_or_of_another_request_ends_nothing():
    rig = Rig()
    free = rig.submit(tokens(5), 12, stop_ids=frozenset({-1, 10**6}))
    rig.submit(tokens(3, 9), 12, stop_ids=frozenset(rig.expected(free)[1:3]))
    rig.finish()
    assert (rig.outputs[free], rig.ends[free]) == (rig.expected(free), End.LENGTH)


def test_a_pipeline_has_a_plan_for_every_stage_and_one_more_over_disjoint_requests():
    rig = Rig(pp_size=3)
    for i in range(8):
        rig.submit(tokens(2, i), 10)
    rig.step()
    rows = [plan.rows.tolist() for plan in iter(rig.plan, None)]
    assert rows == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_evicting_all_blames_a_crash_only_on_requests_that_were_running():
    rig = Rig(max_num_seqs=1)
    running, waiting = rig.submit(tokens(3)), rig.submit(tokens(3))
    rig.step()
    rig.planner.evict_all(end_running=End.LOST)
    rig.finish()
    assert rig.ends == {running: End.LOST, waiting: End.MOVED}


def test_a_result_out_of_order_is_an_error():
    rig = Rig()
    rig.submit(tokens(3))
    rig.plan()
    with pytest.raises(ValueError, match="result 7"):
        rig.planner.complete(replace(rig.results[0], number=7))


def test_a_result_from_before_a_preemption_is_dropped_though_the_request_runs_again():
    rig = Rig({"scheduling_policy": "priority", "plan_window": 3}, max_num_seqs=1)
    request = rig.submit(tokens(3), 6, priority=1)
    rig.plan()
    urgent = rig.submit(tokens(3, 9), priority=0)
    rig.plan()
    rig.abort(urgent)
    assert rig.plan().new_requests[0].token_ids.tolist() == tokens(3)
    rig.complete()
    assert rig.outputs[request] == []
    rig.finish()
    assert rig.outputs[request] == rig.expected(request)


def test_a_row_is_released_in_the_plan_that_gives_it_to_the_next_request():
    rig = Rig(max_num_seqs=1)
    rig.submit(tokens(3), 1)
    rig.submit(tokens(3, 9), 1)
    assert rig.step().released_rows.tolist() == []
    plan = rig.step()
    assert (plan.released_rows.tolist(), plan.new_requests[0].row) == ([0], 0)


def test_the_last_row_is_released_by_an_empty_plan_that_takes_no_room_in_the_window():
    rig = Rig({"plan_window": 1})
    aborted = rig.submit(tokens(3))
    rig.step()
    rig.abort(aborted)
    assert not rig.planner.idle
    plan = rig.plan()
    assert (plan.released_rows.tolist(), plan.rows.tolist()) == ([0], [])
    assert rig.plan() is None
    rig.submit(tokens(3))
    assert rig.plan().rows.tolist() == [0]


def test_importing_the_planner_loads_no_protobuf():
    code = "import sys, scheduler_svc.core.planner; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "scheduler_svc.core.planner" in loaded
    assert not {"google.protobuf", "grpc", "redis", "torch"} & set(loaded)
