"""The fake engine checks every plan against the contract of `EncoderChanges`."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from octavo_core.protocol.images import ImageReply
from octavo_core.protocol.kv_transfer import Tier
from octavo_core.protocol.request import IMAGE_ERROR, End
from scheduler_svc.core.images import encoder, encoder_cache
from scheduler_svc.core.images.gate import MAX_PREPARED
from scheduler_svc.core.kv_loads.rates import MIN_SAMPLES
from tests.support.fake_images import BROKEN, ENCODER_ERROR, UNENCODABLE, fake_image, image_limits
from tests.support.planning import Rig
from tests.support.tiered_planning import KINDS, TieredRig, assert_all_right


def image_rig(settings=None, kind=Rig, *, step=64, cache=256, two_way=False, **limits):
    images = image_limits(step_tokens=step, cache_tokens=cache, bidirectional=two_way)
    return kind(settings, **{"num_blocks": 512, **images, **limits})


def image(name, *lengths):
    return fake_image(name if isinstance(name, bytes) else str(name).encode(), lengths or (16,))


def text(seed, length):
    return random.Random(seed).choices(range(20, 50), k=length)


def advance(rig):
    """One step, with every image that it asks for prepared first. Returns its plan."""
    while (plan := rig.plan()) is None:
        rig.prepare()
    while rig.image_tasks:
        rig.prepare()
    rig.complete()
    return plan


def encoded(plan):
    return [piece.index for changes in plan.encoder_changes for piece in changes.encoded]


def is_right(rig, *request_ids):
    return all(rig.outputs[each] == rig.expected(each) for each in request_ids)


def answered(rig, *prompts):
    """Each after the one before. Returns the last one's id."""
    for prompt in prompts:
        request_id = rig.submit(prompt)
        rig.finish()
        assert is_right(rig, request_id)
    return request_id


# ---- The gate ----


def test_a_request_that_waits_for_its_image_delays_no_other():
    rig = image_rig()
    first, second = rig.submit([*text(0, 6), image("a"), 7]), rig.submit(text(1, 9), 2)
    rig.step()
    assert rig.planner.load().blocked_by == "image"
    rig.step()
    assert second in rig.ends and not rig.updates[first]
    rig.finish()
    assert is_right(rig, first, second)


def test_an_image_in_the_cached_prefix_is_neither_prepared_nor_encoded():
    rig = image_rig(cache=16)
    start = [*text(0, 6), image("a"), *text(1, 6)]
    answered(rig, start, [image("b"), 7])  # which takes its place in the encoder cache
    second = answered(rig, [*start, *text(2, 5)])
    assert rig.cached(second) == [28]
    assert set(rig.image_store.prepared.values()) == set(rig.engine.encoder.encoded.values()) == {1}


def test_choices_and_other_prompts_share_an_encoded_image():
    rig = image_rig({"enable_prefix_caching": False})
    ids = rig.submit_choices(3, [5, image("a", 8, 8), 7], temperature=1.0)
    rig.finish()
    answered(rig, [6, image("a", 8, 8), 7])
    assert is_right(rig, *ids) and rig.image_store.prepared.total() == 1
    assert rig.engine.encoder.encoded.total() == 2
    assert (rig.planner.encoder.images_encoded, rig.planner.encoder.cache_hits) == (1, 3)


def test_a_broken_image_fails_only_its_requests():
    rig = image_rig()
    broken = rig.submit_choices(2, [image("a"), 5, image(BROKEN), 7])
    sound = rig.submit([image("a"), 6])
    rig.finish()
    for each in broken:
        last = rig.updates[each][-1]
        assert last.end is End.FAILED and last.error.startswith(IMAGE_ERROR)
        assert "number 2" in last.error
    assert is_right(rig, sound)


def test_a_replica_that_cannot_prepare_an_image_leaves_it_to_others_and_is_asked_again():
    rig = image_rig()
    first = rig.submit([image("a"), 7])
    rig.plan()
    reply = ImageReply(error="took too long", unavailable=True)
    rig.planner.image_prepared(rig.image_tasks.pop().digest, reply)
    answered(rig, [image("a"), 7])
    last = rig.updates[first][-1]
    assert (last.end, last.error) == (End.FAILED, "image 1 took too long")


def test_a_long_queue_has_only_its_first_images_prepared():
    rig = image_rig({"scheduling_policy": "priority"})
    for name in range(40):
        rig.submit([image(name), 7], priority=1)
    rig.plan()
    assert len(rig.image_tasks) == MAX_PREPARED
    rig.submit([image("urgent"), 7], priority=0)
    rig.submit([image("another key's"), 7], priority=1, tenant="other")
    rig.plan()
    assert len(rig.image_tasks) == MAX_PREPARED + 2


@pytest.mark.parametrize(
    ("limits", "cause"),
    [({"cache": 15}, "encoder cache"), ({"max_num_batched_tokens": 15}, "--max-num-batched")],
)
def test_an_image_that_can_never_be_read_is_refused(limits, cause):
    rig = image_rig(two_way=True, **limits)
    request_id = rig.submit([image("a"), 7])
    assert rig.ends[request_id] is End.FAILED and cause in rig.updates[request_id][0].error


# ---- The budget ----


def test_a_chunk_stops_before_a_piece_that_the_step_cannot_encode():
    rig = image_rig(step=20)
    rig.submit([5, image("a", 10, 10, 10, 30), 7])
    plans = [advance(rig) for _ in range(3)]
    assert [encoded(plan) for plan in plans] == [[0, 1], [2], [3]]
    assert [plan.counts.item() for plan in plans] == [23, 11, 31]


def test_only_the_pieces_that_a_chunk_reads_are_encoded():
    rig = image_rig(cache=40, max_num_batched_tokens=12)
    prompt = [5, 6, image("a", 10, 10, 10), 7]
    first = rig.submit(prompt)
    assert [encoded(advance(rig)) for _ in range(2)] == [[0], [1]]
    rig.abort(first)
    answered(rig, [image("b", 40)])
    rig.engine.encoder.encoded.clear()
    assert rig.cached(answered(rig, prompt)) == [24]
    assert [index for _, index in rig.engine.encoder.encoded] == [2]


def test_a_backlog_of_images_takes_few_rows_and_text_overtakes_it():
    rig = image_rig(step=16, max_num_seqs=8)
    for name in range(20):
        rig.submit([*text(name, 3), image(name, 16, 16, 16), 7], 1)
    last = rig.submit(text(0, 9), 1)
    for _ in range(3):
        advance(rig)
    load = rig.planner.load()
    assert last in rig.ends and load.running <= 3 and load.blocked_by == "encoder"
    assert_all_right(rig)


def test_encoding_counts_towards_a_share():
    rig = image_rig(step=512, max_num_batched_tokens=34)
    for name in range(100):
        rig.submit([name % 50, image(name)], 1, tenant="images")
        rig.submit(text(name, 17), 1, tenant="text")
    for _ in range(45):
        advance(rig)
    ended = Counter(rig.requests[each].tenant for each in rig.ends)
    assert ended["text"] / ended["images"] == pytest.approx(2, rel=0.2)


def test_a_plan_carries_a_limited_number_of_bytes(monkeypatch):
    monkeypatch.setattr(encoder, "MAX_PLAN_BYTES", 2500)
    rig = image_rig(step=512)
    sizes = [1000, 1001, 1002, 5000, 1003]
    rig.submit([*(image(b"x" * size) for size in sizes), 7])
    plans = [advance(rig) for _ in range(4)]
    assert [len(plan.encoder_changes[0].added) for plan in plans] == [2, 1, 1, 1]


def test_the_time_of_a_step_that_encodes_is_no_estimate_for_others():
    rig = image_rig(kind=TieredRig, tiers=False)
    rig.token_seconds = {Tier.DEVICE: 1.0}
    rig.submit([5, image("a"), 7], 1)
    rig.finish()
    assert not rig.planner.load().kv_rates.compute
    rig.submit(text(0, 18), 1)
    rig.plan()
    assert not rig.planner.pacing.slack()
    rig.finish()
    rig.submit(text(1, 18), 1)
    rig.plan()
    assert rig.planner.pacing.slack() and rig.planner.load().kv_rates.compute


@pytest.mark.parametrize(
    ("encoding", "cache", "restores"), [(10.0, 32, True), (0.1, 32, False), (10.0, 64, False)]
)
def test_a_slow_tier_is_read_if_that_spares_a_slower_encoding(encoding, cache, restores):
    """The prompt's 32 cached tokens take 0.32 s to compute, and 3.2 s to restore."""
    rig = image_rig(kind=TieredRig, cache=cache)
    rig.token_seconds = {Tier.DEVICE: 0.01, Tier.HOST: 0.1}
    launch = rig.engine.launch

    def launch_and_encode(plan):
        step = launch(plan)
        seconds = step.output.device_seconds + encoding * len(encoded(plan))
        step.output = replace(step.output, device_seconds=seconds)
        return step

    rig.engine.launch, prompt = launch_and_encode, [*text(0, 8), image("a"), *text(1, 9)]
    answered(rig, prompt, [image("b", 16, 16), 7])
    for _ in range(1 + MIN_SAMPLES):
        answered(rig, text(2, 33))
        rig.evict_all()
    assert rig.loaded(answered(rig, prompt))[0][1] == 32 * restores
    assert not restores or rig.all_loads[-1].seconds > 2 * encoding


# ---- The cache ----


def test_the_least_recently_used_image_is_released():
    rig = image_rig(cache=32)
    answered(rig, *([seed, image(name), 7] for seed, name in enumerate("abacab")))
    assert sorted(rig.engine.encoder.encoded.values()) == [1, 1, 2]
    assert rig.planner.encoder.cache_hits == 2


def test_an_image_that_a_running_request_has_yet_to_reach_is_kept():
    rig = image_rig(cache=32)
    answered(rig, [1, image("a"), 7], [2, image("b"), 7], [3, image("c"), image("a"), 7])
    assert set(rig.engine.encoder.encoded.values()) == {1}


def test_the_files_that_a_rank_keeps_are_limited(monkeypatch):
    monkeypatch.setattr(encoder_cache, "MAX_FILE_BYTES", 2500)
    rig = image_rig()
    answered(rig, [*(image(b"x" * size) for size in range(1000, 1005)), 7])
    assert len(rig.engine.encoder.files) == 2


def test_prompts_whose_images_exceed_the_cache_all_end():
    rig = image_rig(step=8, cache=24, max_num_batched_tokens=10)
    images = [image(name, 8, 8, 8) for name in "abc"]
    for seed, tenant in enumerate("xyz"):
        rig.submit([seed, *images[seed:], *images[:seed], 7], tenant=tenant)
    assert_all_right(rig)


def test_small_images_do_not_starve_one_that_needs_the_whole_cache():
    rig = image_rig(step=8, cache=32, max_num_batched_tokens=12)
    for name in range(120):
        rig.submit([*text(name, 2), image(name, 4, 4, 4), 7], 1, tenant="ab"[name % 2])
    for _ in range(3):
        advance(rig)
    large = rig.submit([5, image("large", 32), 7], 1, tenant="c")
    for _ in range(20):
        advance(rig)
    assert large in rig.ends


def test_a_piece_that_failed_is_encoded_again():
    rig = image_rig()
    for _ in range(2):
        request_id = rig.submit([5, image(UNENCODABLE), 7])
        rig.finish()
        assert rig.ends[request_id] is End.FAILED and rig.cached(request_id) == [0]
    assert rig.engine.encoder.encoded.total() == 2


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_requests_that_read_a_failed_chunks_blocks_start_again_without_them(kind):
    rig = image_rig({"plan_window": 3}, TieredRig, max_num_batched_tokens=128, **kind)
    start = [*text(0, 40), image(UNENCODABLE), *text(1, 24)]
    failing = rig.submit(start)
    rig.answer_all()
    rig.plan()
    rig.prepare()
    rig.plan()
    others = [rig.submit([*start, 7]), rig.submit([*start[:40], *text(2, 9)])]
    rig.answer_all()
    assert_all_right(rig, may_fail=True)
    assert rig.ends[failing] is rig.ends[others[0]] is End.FAILED
    assert rig.updates[others[0]][-1].error == ENCODER_ERROR
    assert rig.ends[others[1]] is End.LENGTH
    assert rig.planner.kv_cache.lookup(rig.state(start)).depth <= 10


def test_a_sharer_that_leaves_in_mid_prompt_leaves_no_block_of_a_failed_image():
    rig = image_rig({"plan_window": 2}, max_num_batched_tokens=32)
    start = [5, image(UNENCODABLE), *text(1, 7)]
    rig.submit(start)
    sharer = rig.submit([*start, *text(2, 100)])
    rig.plan()
    rig.prepare()
    while not rig.cached(sharer):
        rig.plan()
    rig.complete()
    rig.abort(sharer)
    rig.finish()
    assert rig.cached(sharer)[0] and not rig.planner.kv_cache.lookup(rig.state(start)).depth


def test_choices_fail_together_when_their_image_does():
    rig = image_rig()
    ids = rig.submit_choices(5, [5, image(UNENCODABLE), *text(0, 9)], temperature=1.0)
    rig.finish()
    assert [rig.updates[each][-1].error for each in ids] == [ENCODER_ERROR] * 5
    assert rig.engine.encoder.encoded.total() == 1


def test_the_error_that_a_sharer_had_from_anothers_image_ends_none_of_its_choices():
    rig = image_rig({"plan_window": 2})
    answered(rig, [5, image("a"), 7])
    rig.submit([*text(0, 8), image(UNENCODABLE), 7])
    rig.plan()
    rig.prepare()
    rig.plan()
    ids = rig.submit_choices(2, [*text(0, 8), image("a"), 7], temperature=1.0)
    rig.plan()
    rig.results[1] = replace(rig.results[1], errors={1: "NaN", 2: "NaN"})
    assert_all_right(rig, may_fail=True)
    assert [rig.ends[each] for each in ids] == [End.LENGTH] * 2 and rig.cached(ids[0])[0] == 8


# ---- Two-way pieces ----


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("source", ["device", "host", "peer"])
def test_no_hit_ends_inside_a_two_way_piece(kind, source):
    peer = image_rig(kind=TieredRig, two_way=True, **kind)
    rig = image_rig(kind=TieredRig, two_way=True, peer=peer, **kind)
    start = [*text(0, 33), image("a"), 9, image("b"), 9]  # the blocks end inside both
    answered(peer if source == "peer" else rig, [*start, *text(1, 20)])
    if source == "host":
        rig.evict_all()
    second = rig.submit([*start, *text(2, 20)], handover="prefix" if source == "peer" else None)
    assert_all_right(rig)
    assert rig.cached(second) == [0 if "snapshot_blocks" in kind else 32]
    assert all(max(load.entries.depths) == 8 for load in rig.all_loads)


def test_the_rest_of_a_two_way_piece_is_restored_when_the_device_has_its_start():
    rig = image_rig(kind=TieredRig, two_way=True, num_blocks=32)
    rig.report_tiers()
    prompt = [*text(0, 8), image("a", 40), *text(1, 9)]
    answered(rig, prompt, text(2, 100))
    assert rig.planner.kv_cache.lookup(rig.state(prompt)).seen_depth in range(3, 12)
    assert rig.cached(answered(rig, prompt)) == [56]


@pytest.mark.parametrize("lead", [0, 3])
@pytest.mark.parametrize("tenant", ["", "other"])
def test_a_two_way_piece_and_decoding_take_turns_at_a_small_budget(lead, tenant):
    rig = image_rig(two_way=True, max_num_batched_tokens=16)
    streams = [rig.submit([seed], 200) for seed in range(4)]
    advance(rig)
    request_id = rig.submit([*text(0, lead), *map(image, range(5))], 1, tenant=tenant)
    for _ in range(12):
        advance(rig)
    assert request_id in rig.ends
    assert all(len(rig.outputs[each]) >= 7 for each in streams)


def test_decoding_goes_on_if_a_turn_cannot_be_taken():
    rig = image_rig(two_way=True, max_num_batched_tokens=16)
    answered(rig, [5, image("a"), 7])
    rig.submit([6], 200)
    rig.step()
    held = rig.submit([image("a"), 7])
    rig.step()
    assert rig.planner.load().blocked_by == "token_budget"
    # As after another request's failure. It must now wait for the image to be prepared.
    rig.planner.encoder.caches[0].release(rig.requests[held].images[0].digest)
    assert rig.step().counts.tolist() == [1]
    assert_all_right(rig)


# ---- All together ----


def random_rig(rng):
    two_way = rng.random() < 0.5
    return image_rig(
        {
            "scheduling_policy": rng.choice(["fcfs", "priority"]),
            "plan_window": rng.randint(1, 3),
            "enable_prefix_caching": rng.random() < 0.8,
        },
        TieredRig,
        step=rng.choice([1, 12, 64]),
        cache=rng.choice([24, 40, 200]),
        two_way=two_way,
        tiers=rng.random() < 0.5,
        num_blocks=rng.choice([40, 60, 300]),
        max_num_seqs=rng.choice([2, 5, 16]),
        max_num_batched_tokens=rng.choice([12, 13, 40] if two_way else [1, 5, 40]),
        max_loras=rng.choice([0, 0, 1]),
        **{"attention_ranks": rng.choice([1, 1, 2]), **rng.choice(list(KINDS.values()))},
    )


def submit_random(rig, rng):
    shapes = [(12,), (3,), (8, 8, 8), (1, 12), (5, 5)]
    images = [image(name, *shapes[name % 5]) for name in range(8)]
    prompt = []
    for _ in range(rng.randint(1, 3)):
        prompt += text(rng.randrange(2), rng.choice([0, 1, 4, 17]))
        prompt += [rng.choice([*images * 4, 7, 7, 7, image(BROKEN), image(UNENCODABLE, 4)])]
    rig.submit_choices(
        rng.choice([1, 1, 3]),
        prompt + text(rng.randrange(3), rng.choice([0, 2, 9])),
        rng.choice([1, 5, 20]),
        tenant=rng.choice("aabc"),
        priority=rng.randrange(3),
        adapter=rng.choice(["", "x", "y"]) if rig.spec.max_loras else "",
    )


def run_random_traffic(seed):
    rig = random_rig(rng := random.Random(seed))
    for _ in range(250):
        answers = [rig.results, rig.image_tasks, rig.fetches, rig.queries, rig.loads]
        actions = [rig.complete, rig.prepare, rig.fetch, rig.answer, rig.end_load]
        if (chance := rng.random()) < 0.1:
            submit_random(rig, rng)
        elif chance < 0.13 and rig.requests:
            rig.abort(rng.choice(list(rig.requests)))
        elif chance < 0.132:
            rig.planner.evict_all(end_running=rng.choice([None, End.MOVED]))
            rig.plan()
        elif chance < 0.55:
            rig.plan()
        elif due := [action for action, each in zip(actions, answers, strict=True) if each]:
            rng.choice(due)()
    assert_all_right(rig, may_fail=True)
    for request_id, end in rig.ends.items():
        files = b"".join(file.data for file in rig.requests[request_id].image_files)
        assert (
            end is not End.FAILED
            or BROKEN in files
            or UNENCODABLE in files
            or ("this replica holds" in rig.updates[request_id][-1].error)
        )
    # Nothing is left pinned or in line.
    gate, scheduler = rig.planner.images, rig.planner.encoder
    assert not (gate._tasks or gate._askers or scheduler._unread or scheduler._held)
    assert not any(cache._open or cache._line for cache in scheduler.caches)


@pytest.mark.parametrize("seed", range(24))
def test_random_traffic_keeps_the_contract_and_ends(seed):
    run_random_traffic(seed)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 400, 100))
def test_much_random_traffic_keeps_the_contract_and_ends(first):
    for seed in range(first, first + 100):
        run_random_traffic(seed)
