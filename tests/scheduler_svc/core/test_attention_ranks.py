"""The planner of a replica with data-parallel attention. Each rank's blocks hold 4 tokens."""

from dataclasses import fields

import numpy as np

from octavo_core.protocol.plan import Plan, StepResult
from octavo_core.protocol.request import End
from octavo_core.protocol.room import Room
from tests.support.planning import Rig


def text(first, length):
    return [first] + [1 + place % 40 for place in range(length - 1)]


def ranks_of(rig, request_ids):
    running = {each.state.request.id: each.attention_rank for each in rig.planner.batch.running}
    return [running.get(request_id) for request_id in request_ids]


def finish_right(rig):
    rig.finish()
    assert all(output == rig.expected(request_id) for request_id, output in rig.outputs.items())


def test_the_ranks_pools_add_up_but_no_request_spans_two():
    rig = Rig(attention_ranks=4, num_blocks=10)
    requests = [rig.submit(text(first, 30), 11) for first in range(4)]
    rig.step()
    assert sorted(ranks_of(rig, requests)) == [0, 1, 2, 3]
    finish_right(rig)
    assert not any(map(rig.preemptions, requests))
    too_long = rig.submit(text(9, 30), 12)
    assert rig.ends[too_long] is End.FAILED
    assert "this replica holds 41" in rig.updates[too_long][0].error


def test_each_rank_has_a_budget_of_its_own():
    rig = Rig(attention_ranks=3, max_num_batched_tokens=8)
    rig.submit(text(0, 40))
    assert rig.step().counts.tolist() == [8]
    rig.submit(text(1, 40))
    rig.submit(text(2, 40))
    assert rig.step().counts.tolist() == [8, 8, 8]
    finish_right(rig)


def test_a_conversation_returns_to_the_rank_that_has_its_prefix():
    rig = Rig(attention_ranks=4)
    prompts = [text(first, 21) for first in range(4)]
    firsts = [rig.submit(prompt) for prompt in prompts]
    rig.step()
    homes = ranks_of(rig, firsts)
    rig.finish()
    seconds = [rig.submit([*prompt, 7, 7, 7]) for prompt in reversed(prompts)]
    rig.step()
    assert ranks_of(rig, seconds) == homes[::-1]
    assert [rig.cached(each) for each in seconds] == [[20]] * 4
    finish_right(rig)


def test_lone_prompts_fill_every_rank_before_any_evicts():
    rig = Rig(attention_ranks=3, num_blocks=8)
    for _ in range(2):
        requests = []
        for first in range(3):
            requests.append(rig.submit(text(first, 25), 2))
            rig.finish()
    assert [rig.cached(each) for each in requests] == [[24]] * 3


def test_a_popular_prefix_spreads_and_is_computed_once_on_each_rank():
    rig = Rig(attention_ranks=4, num_blocks=256)
    requests = [rig.submit([*text(0, 400), last], 20) for last in range(48)]
    for _ in range(8):
        rig.step()
    assert all(8 <= count <= 16 for count in np.bincount(ranks_of(rig, requests), minlength=4))
    assert sum(rig.cached(each) == [0] for each in requests) == 4
    finish_right(rig)


def test_a_request_starts_elsewhere_if_the_rank_with_its_prefix_is_full():
    rig = Rig(attention_ranks=2, max_num_seqs=1)
    requests = [rig.submit(text(0, 21), 20) for _ in range(2)]
    rig.step()
    rig.step()
    assert sorted(ranks_of(rig, requests)) == [0, 1]
    finish_right(rig)


def test_an_output_preempts_on_its_own_rank_alone():
    rig = Rig(attention_ranks=2, num_blocks=12)
    old, young = (rig.submit([*text(0, 17), last], 20) for last in range(2))
    rig.step()
    other = rig.submit(text(1, 9), 30)
    rig.step()
    assert ranks_of(rig, [old, young, other]) == [0, 0, 1]
    finish_right(rig)
    assert [bool(rig.preemptions(each)) for each in (old, young, other)] == [False, True, False]


def test_an_urgent_request_clears_one_rank_and_leaves_the_others():
    rig = Rig({"scheduling_policy": "priority"}, attention_ranks=3, num_blocks=16)
    idle = [rig.submit(text(first, 13), 4, priority=5) for first in range(9)]
    rig.step()
    homes = dict(zip(idle, ranks_of(rig, idle), strict=True))
    urgent = rig.submit(text(20, 50), 4, priority=0)
    rig.step()
    victims = [each for each in idle if rig.preemptions(each)]
    assert len(victims) == 3
    assert {homes[each] for each in victims} == set(ranks_of(rig, [urgent]))
    finish_right(rig)


def test_keys_share_the_whole_replica_by_weight():
    rig = Rig(attention_ranks=4, max_num_seqs=4, num_blocks=128)
    for first in range(120):
        rig.submit(text(first % 50, 3), 20, tenant="heavy", weight=3.0)
        rig.submit(text(first % 50, 3), 20, tenant="light")
    for _ in range(150):
        rig.step()
    served = {"heavy": 0, "light": 0}
    for request_id, output in rig.outputs.items():
        served[rig.requests[request_id].tenant] += len(output)
    assert 2.6 < served["heavy"] / served["light"] < 3.4


def test_two_keys_prompts_on_one_rank_share_its_budget():
    rig = Rig(attention_ranks=2, max_num_batched_tokens=16, num_blocks=256)
    prompts = [("a", 200), ("c", 600), ("b", 200)]
    requests = [rig.submit(text(n, size), tenant=key) for n, (key, size) in enumerate(prompts)]
    for _ in range(4):
        plan = rig.step()
    homes = ranks_of(rig, requests)
    assert homes[0] == homes[2] != homes[1]
    assert sorted(plan.counts.tolist()) == [8, 8, 16]


def test_a_prefix_stays_published_until_the_last_rank_loses_it():
    rig = Rig(attention_ranks=2, max_num_seqs=1, num_blocks=8)
    published = rig.planner.kv_cache.published
    for _ in range(2):
        rig.submit(text(0, 5), 3)
    rig.finish()
    [(block_hash, _, stored)] = published.take_changes()
    assert stored and len(published.snapshot()) == 1
    for first, withdrawn in ((1, False), (2, True)):
        rig.submit(text(first, 30), 2)
        rig.finish()
        assert ((block_hash, 1, False) in published.take_changes()) == withdrawn


def test_the_load_offers_no_room_that_is_scattered_over_ranks():
    rig = Rig(attention_ranks=4, num_blocks=10)
    for first in range(4):
        rig.submit(text(first, 18))
    rig.step()
    load = rig.planner.load()
    assert (load.free_blocks, load.most_free_blocks) == (20, 5)
    assert Room(rig.spec, load).holds(12) and not Room(rig.spec, load).holds(24)


def test_every_field_of_a_plan_and_a_result_is_known_to_plan_parts():
    """One that names a row or an entry must be split or joined there."""
    assert {each.name for each in fields(Plan)} == {
        *("released_rows", "new_requests", "rows", "counts", "drafts", "restores", "saves"),
        *("block_groups", "block_rows", "block_columns", "block_ids", "kv_changes"),
        *("number", "steps", "matcher_tasks", "released_matchers", "adapter_loads"),
        "encoder_changes",
    }
    assert {each.name for each in fields(StepResult)} == {
        *("counts", "token_ids", "drafted", "logprobs", "prompt_logprobs", "errors", "deferred"),
        *("number", "ready_matchers", "empty_draft_slots", "pooled"),
        *("device_seconds", "draft_seconds", "idle_seconds"),
    }
