"""What plans say of a pool, against the pool itself and against what the fake engine has written.

A mirror knows only the plans, as a rank does. Schedulers come and go, and adopt the mirror.
"""

import random
from collections import Counter
from dataclasses import replace
from itertools import accumulate, islice

import numpy as np
import pytest

from octavo_core.protocol.kv_transfer import (
    STATE,
    KVEntries,
    KVHoldings,
    KVLoaded,
    KVReport,
    KVSpec,
)
from octavo_core.protocol.request import End
from octavo_core.settings.scheduler import PlannerSettings
from scheduler_svc.core.planner import Planner
from scheduler_svc.core.request_state import RequestState
from tests.support.fake_engine import extend, initial_state
from tests.support.planning import VOCAB_SIZE, Rig

POISON = VOCAB_SIZE - 1
STEMS = [[], [1] * 9, [1] * 4 + [2] * 8, list(range(10, 30))]
NO_TIERS = KVSpec(layout="fake", block_bytes=1)
TIERS = replace(NO_TIERS, host_blocks=100)


class MirroredRig(Rig):
    """Its tiers keep nothing, so every load comes back empty."""

    def __init__(self, settings=None, engine=None, kv=TIERS, **limits):
        super().__init__(settings, {"fail_on": POISON} | (engine or {}), kv=kv, **limits)
        self.engines = getattr(self.engine, "engines", [self.engine])
        self.mirrors = [{} for _ in self.engines]  # by first block: (group, name, depth, blocks)
        self.seen, self.spoiled = Counter(), set()
        self._loads = []
        self._truth = {}  # by name: its depth, and the states after each token of the request
        self._launch, self.engine.launch = self.engine.launch, self._launch_mirrored
        self._settings = settings or {}

    def request(self, *args, **kwargs):
        request = super().request(*args, **kwargs)
        whole = RequestState(replace(request, output=self.expected(request.id)))
        initial = initial_state(request.adapter)
        states = list(accumulate(whole.tokens().tolist(), extend, initial=initial))[1:]
        names = whole.hashes_with_next if self.spec.draft_head else whole.hashes
        for depth, name in enumerate(names(self.spec.model.block_size), 1):
            self._truth[name] = depth, states
        return request

    def plan(self):
        while (plan := super().plan()) is None and self._answer():
            pass
        return plan

    def _answer(self):
        kinds = len(self.spec.kv_groups) + 1
        answers = [
            KVHoldings(id=query.id, tiers=np.zeros(kinds * len(query.names), np.uint8))
            for query in self.planner.take_kv_queries()
        ]
        loaded = [
            KVLoaded(id=load.id, sources=np.zeros(len(load.entries), np.uint8), seconds=0.0)
            for load in self._loads
        ]
        self._loads = []
        self.planner.take_kv_report(KVReport(holdings=answers, loaded=loaded))
        return answers or loaded

    def restart(self, parts=None, **settings):
        """The scheduler dies with a plan that never arrives. Returns what the next one objects."""
        self.planner.plan()
        for request_id in self.requests:
            self.ends.setdefault(request_id, End.LOST)
        self.results.clear()
        self._loads.clear()
        self._loading.clear()
        self.fetches.clear()
        self.planner = Planner(self.spec, PlannerSettings(**self._settings | settings))
        parts = parts or self.inventory()
        for part in parts:
            if fault := self.planner.adopt(part, more=part is not parts[-1]):
                return fault
            assert self.planner.load().free_blocks == self.spec.num_blocks
        return ""

    def inventory(self, size=5):
        """In parts, each by attention rank."""
        by_depth = [sorted(each.values(), key=lambda entry: -entry[2]) for each in self.mirrors]
        starts = range(0, 1 + max(map(len, by_depth)), size)
        return [[columns(each[at : at + size]) for each in by_depth] for at in starts]

    def check(self):
        for rank in self.planner.batch.attention_ranks:
            own = [each.blocks for each in self.planner.batch.running if each.row in rank.rows]
            rank.kv_cache.check_integrity(own)

    def _launch_mirrored(self, plan):
        for changes in plan.kv_changes:
            self._leave(changes)
        step = self._launch(plan)
        self.seen["several steps"] += plan.steps > 1
        self.seen["drafts"] += bool(plan.drafts.any())
        self.seen["steps in flight"] += bool(self.results)
        for changes in plan.kv_changes:
            for entry in self._entries(changes.cached):
                assert entry[3][0] not in self.mirrors[changes.attention_rank]
                self.mirrors[changes.attention_rank][entry[3][0]] = entry
                self.seen["snapshot cached" if entry[0] == STATE else "cached"] += 1
        for rank, mirror in enumerate(self.mirrors):
            assert sorted(mirror.values()) == self._in_pool(rank)
            for entry in mirror.values():
                self._check_written(rank, *entry)
        return step

    def _leave(self, changes):
        mirror = self.mirrors[changes.attention_rank]
        for block in changes.dropped.tolist():
            self.seen["dropped"] += mirror.pop(block, None) is not None
        assert changes.evicted.depths.tolist() == sorted(changes.evicted.depths, reverse=True)
        for entry in self._entries(changes.evicted):
            self._check_written(changes.attention_rank, *entry)
            known = mirror.pop(entry[3][0], None)
            assert known in (entry, None)
            self.seen["snapshot evicted" if entry[0] == STATE else "evicted"] += 1
            self.seen["evicted before it was named"] += known is None
        self._loads += changes.loads
        self.spoiled.update(changes.spoiled)
        self.seen["spoiled"] += len(changes.spoiled)

    def _entries(self, entries):
        blocks = iter(entries.block_ids.tolist())
        rows = zip(entries.groups.tolist(), entries.names, entries.depths.tolist(), strict=True)
        for group, name, depth in rows:
            size = self.spec.snapshot_blocks if group == STATE else 1
            yield group, name, depth, list(islice(blocks, size))
        assert not list(blocks)

    def _in_pool(self, rank):
        pool = self.planner.batch.attention_ranks[rank].kv_cache.pool
        blocks = [each for group in pool.entries for each in group.values()]
        found = [(each.group, each.hash, each.depth, [each.block]) for each in blocks]
        return sorted(found + [(STATE, e.hash, e.depth, e.blocks) for e in pool.snapshots.values()])

    def _check_written(self, rank, group, name, depth, blocks):
        engine, size = self.engines[rank], self.spec.model.block_size
        true_depth, states = self._truth[name]
        assert depth == true_depth
        if group == STATE:
            engine.check_snapshot(blocks, states[depth * size - 1])
            return
        start = (depth - 1) * size + self.spec.draft_head
        held = [engine.pool.slots.get((blocks[0], offset)) for offset in range(size)]
        assert held == [(group, state) for state in states[start : start + size]]


def columns(entries):
    return KVEntries(
        groups=np.int32([group for group, *_ in entries]),
        names=[name for _, name, *_ in entries],
        depths=np.int32([depth for *_, depth, _ in entries]),
        block_ids=np.int32([block for *_, blocks in entries for block in blocks]),
    )


def random_rig(chance):
    windows = chance.choice([(None,), (None,), (3, 3, None), (5,), (None, 8)])
    block_size, drafts = chance.choice([1, 2, 4]), chance.choice([0, 0, 3])
    return MirroredRig(
        {"plan_window": chance.randint(1, 3), "max_plan_steps": 9, "scheduling_policy": "priority"},
        {"accept": lambda most: chance.randint(0, most), "step_seconds": 1e-9},
        chance.choice([TIERS, TIERS, NO_TIERS]),
        block_size=block_size,
        num_blocks=chance.choice([32, 48, 96]) // block_size * len(windows),
        max_num_seqs=chance.choice([2, 8]),
        max_num_batched_tokens=chance.choice([5, 16, 64]),
        windows=windows,
        spec_tokens=drafts,
        draft_head=drafts > 0 and chance.random() < 0.5,
        snapshot_blocks=chance.choice([0, 0, 1, 3]),
        attention_ranks=chance.choice([1, 1, 2]),
        max_loras=1,
    )


def arrive(rig, chance):
    prompt = chance.choice(STEMS) + chance.choices([1, 2, 3, 4, 5, 6, 7, POISON], k=2)
    if rig.requests and chance.random() < 0.4:
        earlier = chance.choice(list(rig.requests))
        prompt = [*rig.requests[earlier].prompt, *rig.outputs[earlier], 3]
    longest = rig.spec.model.max_model_len
    prompt = prompt[: longest - 2]
    rig.submit(
        prompt,
        min(chance.choice([1, 6, 20]), longest - len(prompt)),
        priority=chance.randint(0, 2),
        adapter=chance.choice(["", "", "", "", "old weights", "new weights"]),
        prompt_logprobs=chance.choice([None, None, None, 1]),  # it computes a second copy
    )


def simulate(seed):
    chance = random.Random(seed)
    rig, adopted = random_rig(chance), set()
    for _ in range(60):
        action = chance.random()
        if action < 0.3:
            arrive(rig, chance)
        elif action < 0.35 and (running := sorted(rig.requests.keys() - rig.ends)):
            rig.abort(chance.choice(running))
        elif action < 0.39:
            assert not rig.restart()
            if any(rig.mirrors):
                adopted.add(len(rig.requests))  # the id of the next request
        for _ in range(chance.randint(0, 3)):
            rig.plan()
        if rig.fetches:
            rig.fetch()
        for _ in range(chance.randint(0, len(rig.results))):
            rig.complete()
        rig.check()
    rig.finish()
    assert [sorted(each.values()) for each in rig.mirrors] == [
        rig._in_pool(rank) for rank in range(len(rig.mirrors))
    ]
    for request_id, output in rig.outputs.items():
        assert output == rig.expected(request_id)[: len(output)]
        rig.seen["adapter"] += bool(output and rig.requests[request_id].adapter)
        rig.seen["aborted"] += rig.ends[request_id] == "aborted"
        rig.seen["preempted"] += rig.preemptions(request_id)
        rig.seen["hit after a restart"] += request_id in adopted and any(rig.cached(request_id))
    return rig.seen


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 600), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_a_mirror_built_from_plans_equals_the_pool_and_names_only_written_blocks(seeds):
    seen = sum(map(simulate, seeds), Counter())
    wanted = ["cached", "evicted", "dropped", "snapshot cached", "snapshot evicted", "spoiled"]
    wanted += ["evicted before it was named", "preempted", "hit after a restart"]
    wanted += ["several steps", "drafts", "steps in flight", "adapter", "aborted"]
    assert [case for case in wanted if seen[case] < 3] == [], seen


def test_a_replica_without_a_kv_spec_is_told_nothing():
    rig = Rig()
    rig.submit([1] * 20, 1)
    assert not rig.step().kv_changes


def test_without_tiers_an_eviction_is_only_a_drop():
    rig = MirroredRig(kv=NO_TIERS, num_blocks=8)
    for token in (1, 2):
        rig.submit([token] * 30, 1)
        rig.finish()
    assert (rig.seen["dropped"], rig.seen["evicted"]) == (7, 0)


def test_a_plan_that_only_decodes_within_a_block_has_no_changes():
    rig = MirroredRig({"max_plan_steps": 1}, block_size=16)
    rig.submit([1] * 17, 10)
    assert [len(rig.plan().kv_changes) for _ in range(2)] == [1, 0]


# ---- Failures ----


@pytest.mark.parametrize("aborted", [False, True])
@pytest.mark.parametrize("limits", [{}, {"windows": (None, 6)}, {"snapshot_blocks": 2}])
def test_the_kv_of_a_prompt_that_gives_no_token_is_forgotten_in_every_tier(limits, aborted):
    rig = MirroredRig(**limits)
    request_id = rig.submit([1] * 30 + [POISON], 4)
    while rig.plan():
        pass
    assert rig.mirrors[0]
    if aborted:
        rig.abort(request_id)
    rig.finish()
    assert rig.mirrors == [{}] and not rig.planner.kv_cache.published.snapshot()
    assert rig.spoiled == set(rig.requests[request_id].prompt_hashes)


def test_a_failed_prompt_leaves_the_blocks_that_another_request_runs_on():
    rig = MirroredRig()
    rig.submit([1] * 13, 20)
    rig.step()
    failed = rig.submit([1] * 12 + [2] * 8 + [POISON], 4)
    rig.finish()
    assert rig.spoiled == set(rig.requests[failed].prompt_hashes[3:])
    assert rig.planner.kv_cache.lookup(rig.state([1] * 12 + [2] * 9)).depth == 3


# ---- Inventories ----

KINDS = {
    "full": {},
    "windows": {"windows": (None, 6)},
    "recurrent": {"snapshot_blocks": 2},
    "draft head": {"spec_tokens": 2, "draft_head": True},
    "attention ranks": {"attention_ranks": 2},
}
PROMPTS = [[1] * 37, [2] * 37]


def warm_rig(**limits):
    rig = MirroredRig(**limits)
    for prompt in PROMPTS:
        rig.submit(prompt, 3)
    rig.finish()
    return rig


def cached_tokens(rig):
    ids = [rig.submit(prompt, 3) for prompt in PROMPTS]
    rig.finish()
    assert [rig.outputs[each] for each in ids] == list(map(rig.expected, ids))
    return [tokens for each in ids for tokens in rig.cached(each)]


@pytest.mark.parametrize("limits", KINDS.values(), ids=KINDS)
def test_an_adopted_cache_gives_the_same_hits_and_is_published(limits):
    undisturbed, rig = warm_rig(**limits), warm_rig(**limits)
    published = set(rig.planner.kv_cache.published.snapshot())
    assert not rig.restart()
    changes = rig.planner.kv_cache.published.take_changes()
    assert sorted(changes) == sorted((*each, True) for each in published) != []
    hits = cached_tokens(rig)
    assert hits == cached_tokens(undisturbed) and min(hits) >= 32


def test_an_adopted_prefix_is_evicted_in_the_inventorys_order_and_withdrawn():
    rig = warm_rig(num_blocks=20)
    rig.restart()
    rig.submit([3] * 39, 1)
    rig.finish()
    assert [rig.planner.kv_cache.lookup(rig.state(each)).depth for each in PROMPTS] == [5, 5]
    published = dict(rig.planner.kv_cache.published.snapshot())
    assert [published.get(each) for each in rig.requests[0].prompt_hashes[4:6]] == [5, None]


def test_without_prefix_caching_the_replica_is_told_to_forget_its_cache():
    rig = warm_rig()
    assert not rig.restart(enable_prefix_caching=False)
    assert cached_tokens(rig) == [0, 0] and rig.mirrors == [{}]


def with_first(column, value):
    def damage(entries):
        values = getattr(entries, column).copy()
        values[0] = values[1] if value is None else value
        return [replace(entries, **{column: values})]

    return damage


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda entries: [], "0 of 1 attention ranks"),
        (lambda entries: [entries] * 2, "2 of 1 attention ranks"),
        (lambda entries: [replace(entries, names=[])], "differ in length"),
        (lambda entries: [replace(entries, depths=entries.depths[1:])], "differ in length"),
        (lambda entries: [replace(entries, block_ids=entries.block_ids[:0])], "differ in length"),
        (with_first("groups", 1), "cache group"),
        (with_first("groups", -2), "cache group"),
        (with_first("groups", STATE), "differ in length"),
        (with_first("block_ids", 64), "outside the pool"),
        (with_first("block_ids", -1), "outside the pool"),
        (with_first("block_ids", None), "a block twice"),
        (with_first("depths", 0), "depth"),
        (with_first("names", b""), "wrong length"),
        (with_first("names", None), "a name twice"),
    ],
)
def test_an_inventory_that_cannot_be_true_costs_the_cache_and_nothing_else(damage, fault):
    rig = warm_rig()
    first, [entries], *rest = rig.inventory()
    assert fault in rig.restart([first, damage(entries), *rest])
    rig.check()
    assert not rig.planner.kv_cache.published.snapshot()
    assert cached_tokens(rig) == [0, 0]


@pytest.mark.parametrize(
    ("column", "fault"), [("block_ids", "block twice"), ("names", "name twice")]
)
def test_a_part_of_an_inventory_may_not_repeat_an_earlier_one(column, fault):
    rig = warm_rig()
    [first], [second], *_ = rig.inventory()
    assert fault in rig.restart([[first], [replace(second, **{column: getattr(first, column)})]])
    assert cached_tokens(rig) == [0, 0]


def test_the_adopted_kv_of_a_replaced_adapter_is_no_hit_for_its_successor():
    rig, ids = MirroredRig(max_loras=1), []
    for adapter in ("old weights", "new weights", "old weights"):
        ids.append(rig.submit(PROMPTS[0], 3, adapter=adapter))
        rig.finish()
        rig.restart()
    assert [rig.cached(each) for each in ids] == [[0], [0], [36]]
    assert [rig.outputs[each] for each in ids] == list(map(rig.expected, ids))


# ---- Handing over ----


@pytest.mark.parametrize("limits", KINDS.values(), ids=KINDS)
def test_after_a_handover_the_next_replica_could_start_near_the_end_of_each_output(limits):
    rig = MirroredRig({"plan_window": 3}, **limits)
    request_id = rig.submit([1] * 10, 100)
    while len(rig.outputs[request_id]) < 38:
        while rig.plan():
            pass
        rig.complete()
    rig.planner.hand_over()
    computed = sum(engine.computed_tokens for engine in rig.engines)
    while not rig.planner.has_handed_over:
        rig.plan()
        rig.complete()
    assert sum(engine.computed_tokens for engine in rig.engines) == computed
    tokens = [1] * 10 + rig.outputs[request_id]
    rig.restart()
    depth, full = rig.planner.kv_cache.lookup(rig.state(tokens)).depth, (len(tokens) - 1) // 4
    assert depth == (full - full % 4 if rig.spec.snapshot_blocks else full)


def test_a_handover_names_a_requests_own_copy_of_blocks_that_have_been_evicted():
    rig, prompt = MirroredRig({"max_plan_steps": 1}, kv=NO_TIERS, num_blocks=16), [1] * 13
    first = rig.submit(prompt, 20)
    rig.submit(prompt, 20, prompt_logprobs=1)  # it computes a second copy
    rig.step()
    rig.abort(first)
    rig.submit([2] * 44, 1)
    rig.step()
    assert rig.planner.kv_cache.lookup(rig.state(prompt)).depth < 3
    rig.planner.hand_over()
    rig.step()
    rig.restart()
    assert rig.planner.kv_cache.lookup(rig.state(prompt)).depth == 3
