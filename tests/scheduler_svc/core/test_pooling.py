import random
from collections import Counter

import pytest

from octavo_core.protocol.request import End
from octavo_core.protocol.room import Room
from tests.support.pooled_planning import PoolingRig

KINDS = ["encoder", "last", "mean"]
every_kind = pytest.mark.parametrize("kind", KINDS)


def text(seed, length):
    return random.Random(seed).choices(range(10, 50), k=length)


@every_kind
def test_a_prompt_may_fill_the_context_and_no_more(kind):
    rig = PoolingRig(kind, max_num_batched_tokens=16, max_model_len=41)
    most = rig.spec.model.max_model_len
    fits, too_long = rig.submit(text(0, most)), rig.submit(text(1, most + 1))
    rig.finish()
    assert rig.is_right(fits) and rig.ends[too_long] is End.FAILED


@every_kind
def test_each_plan_in_flight_has_all_the_rows(kind):
    rig = PoolingRig(kind, {"plan_window": 3}, max_num_seqs=4, num_blocks=8)
    ids = [rig.submit(text(seed, 8)) for seed in range(14)]
    assert [len(rig.plan().rows) for _ in range(3)] == [4, 4, 4]
    load = rig.planner.load()
    assert (load.running, load.waiting, load.blocked_by) == (12, 2, "sequence_cap")
    rig.finish()
    assert all(map(rig.is_right, ids))


@every_kind
def test_a_planned_request_is_not_given_back_but_can_be_aborted_or_lost(kind):
    rig = PoolingRig(kind, max_num_seqs=2)
    kept, aborted, waiting = (rig.submit(text(seed, 8)) for seed in range(3))
    rig.plan()
    rig.planner.withdraw(kept)
    rig.planner.evict_all(end_running=None)
    rig.abort(aborted)
    rig.finish()
    assert rig.is_right(kept) and rig.ends[waiting] is End.MOVED
    lost = rig.submit(text(4, 8))
    rig.plan()
    rig.planner.evict_all(end_running=End.LOST)
    rig.finish()
    assert rig.ends[lost] is End.LOST


def test_an_encoder_fills_the_room_that_a_long_text_leaves():
    rig = PoolingRig("encoder", max_num_batched_tokens=100)
    for seed, length in enumerate([60, 70, 30, 20, 10]):
        rig.submit(text(seed, length))
    assert [rig.step().counts.tolist() for _ in range(2)] == [[60, 30, 10], [70, 20]]


def test_short_texts_do_not_starve_a_long_one():
    rig = PoolingRig("encoder", max_num_batched_tokens=100)
    for tenant in "ab":
        rig.submit(text(0, 10), tenant=tenant)
    long = rig.submit(text(1, 100), tenant="a")
    for seed in range(400):
        rig.submit(text(seed, 10), tenant="ab"[seed % 2])
    for _ in range(2):
        rig.step()
    assert rig.is_right(long)


@every_kind
def test_keys_share_by_weight_whatever_their_lengths(kind):
    rig = PoolingRig(kind, max_num_batched_tokens=64, num_blocks=256)
    for seed in range(300):
        rig.submit(text(seed, 9), tenant="short", weight=3.0)
        rig.submit(text(seed, 40), tenant="long")
    for _ in range(40):
        rig.step()
    served = Counter()
    for request_id in rig.ends:
        served[rig.requests[request_id].tenant] += len(rig.requests[request_id].prompt)
    assert served["short"] / served["long"] == pytest.approx(3, rel=0.25)


@pytest.mark.parametrize(("kind", "cached"), [("encoder", 0), ("last", 20), ("mean", 0)])
def test_only_a_last_token_model_reads_a_cached_prefix(kind, cached):
    rig = PoolingRig(kind)
    rig.submit(text(0, 20) + text(1, 5))
    rig.finish()
    second = rig.submit(text(0, 20) + text(2, 5))
    rig.finish()
    assert rig.is_right(second) and rig.cached(second) == [cached]


def test_a_mean_starts_again_after_a_preemption():
    settings = {"scheduling_policy": "priority"}
    rig = PoolingRig("mean", settings, max_num_seqs=1, max_num_batched_tokens=8)
    slow = rig.submit(text(0, 40), priority=5)
    rig.step()
    rig.step()
    urgent = rig.submit(text(1, 5))
    rig.finish()
    assert rig.cached(slow) == [0, 0] and rig.is_right(slow) and rig.is_right(urgent)


def test_an_error_in_one_chunk_fails_a_prompt_whose_last_is_in_flight():
    rig = PoolingRig("last", engine={"fail_on": 3}, max_num_batched_tokens=8)
    broken, sound = rig.submit([3, *text(0, 10)]), rig.submit(text(1, 3))
    rig.finish()
    assert rig.ends[broken] is End.FAILED and rig.is_right(sound)


def test_an_encoder_has_room_without_blocks():
    rig = PoolingRig("encoder", max_num_batched_tokens=100)
    rig.submit(text(0, 50))
    room = Room(rig.spec, rig.planner.load())
    assert not room.is_short
    assert [room.take(100) for _ in range(3)] == [True, True, False]


@every_kind
@pytest.mark.parametrize("seed", range(12))
def test_random_traffic_gets_its_own_vectors(kind, seed):
    rng = random.Random(seed)
    rig = PoolingRig(
        kind,
        {"scheduling_policy": rng.choice(["fcfs", "priority"]), "plan_window": rng.randint(1, 4)},
        max_num_batched_tokens=rng.choice([3, 16, 40]),
        max_num_seqs=rng.choice([1, 3, 8]),
        num_blocks=rng.choice([12, 64]),
        windows=rng.choice([(None,), (None, 6)]),
        attention_ranks=1 if kind == "encoder" else rng.choice([1, 2]),
    )
    for _ in range(150):
        if (action := rng.random()) < 0.35:
            prompt = text(rng.randrange(3), rng.randint(1, min(50, rig.spec.model.max_model_len)))
            rig.submit(prompt, tenant=rng.choice("abc"), priority=rng.randrange(3))
        elif action < 0.4 and rig.requests:
            rig.abort(rng.choice(list(rig.requests)))
        elif action < 0.75:
            rig.plan()
        elif rig.results:
            rig.complete()
    rig.finish()
    assert all(rig.ends[each] == "aborted" or rig.is_right(each) for each in rig.requests)
    load = rig.planner.load()
    assert (load.running, load.waiting, load.free_blocks) == (0, 0, rig.spec.num_blocks)
