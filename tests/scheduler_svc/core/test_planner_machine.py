"""The real planner under any order of arrivals, aborts, plans and late results.

The fake engine fails if a plan reads a KV slot that holds anything but that request's prefix, or
restores recurrent state from anything but a whole snapshot of that prefix.
"""

import random
from collections import Counter
from dataclasses import replace
from itertools import accumulate

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from octavo_core.protocol.hashing import HASH_BYTES
from octavo_core.protocol.request import End
from scheduler_svc.core import adapter_slots
from scheduler_svc.core.request_state import RequestState
from tests.support.fake_engine import extend, initial_state
from tests.support.fake_matchers import FakeMatchers
from tests.support.planning import VOCAB_SIZE, Rig

POISON = VOCAB_SIZE - 1
STEMS = [[], [1] * 9, [1] * 4 + [2] * 8, list(range(10, 22))]
WINDOWS = [(None,), (3, 3, None), (None,), (5,), (1,), (None, 8), (2, 7)]
seen = Counter()


class Machine(RuleBasedStateMachine):
    rig = None
    attention_ranks = 1
    snapshot_sizes = (0,)
    adapters = ("",)
    fixed = ()  # limits that take the place of those drawn

    @initialize(
        block_size=st.sampled_from([1, 2, 4]),
        pool_tokens=st.sampled_from([24, 32, 24, 48, 160]),
        max_num_seqs=st.sampled_from([8, 4, 2, 1]),
        budget=st.sampled_from([16, 64, 5, 2, 1]),
        window=st.sampled_from([2, 3, 1]),
        steps=st.sampled_from([9, 4]),
        pp_size=st.sampled_from([1, 1, 2, 3]),
        spec_tokens=st.sampled_from([0, 0, 1, 5]),
        policy=st.sampled_from(["fcfs", "priority"]),
        caching=st.sampled_from([True, True, True, False]),
        windows=st.sampled_from(WINDOWS),
        seed=st.integers(0, 9),
    )
    def start(self, block_size, pool_tokens, budget, window, steps, policy, caching, **limits):
        limits.update(self.fixed)
        chance = random.Random(seed := limits.pop("seed"))
        # A windowed group gets a smaller share, so that a request fits only by freeing blocks.
        shares = [1 if each is None else 0.5 for each in limits["windows"]]
        self.rig = Rig(
            {
                "plan_window": window,
                "max_plan_steps": steps,
                "scheduling_policy": policy,
                "enable_prefix_caching": caching,
                "max_queued_requests": 8,
                "priority_aging_seconds": 5e-9,
            },
            {
                "accept": lambda drafts: chance.randint(0, drafts),
                "fail_on": POISON,
                "fail_after_stop": True,
                "step_seconds": 1e-9,
                "matchers": FakeMatchers(
                    ready=lambda: chance.random() < 0.5, slow=lambda: chance.random() < 0.2
                ),
            },
            block_size=block_size,
            num_blocks=round(pool_tokens // block_size * sum(shares)),
            max_num_batched_tokens=budget,
            attention_ranks=self.attention_ranks,
            draft_head=limits["spec_tokens"] > 0 and seed >= 5,
            snapshot_blocks=self.snapshot_sizes[seed % len(self.snapshot_sizes)],
            **limits,
        )
        # Any number of drafts must be safe, so the policy is replaced by chance.
        most = limits["spec_tokens"]
        self.rig.planner._drafting.choose = lambda ids, *_: [chance.randint(0, most) for _ in ids]
        pacing = self.rig.planner.pacing  # and so must any number of steps
        pacing.steps = lambda *_: chance.randint(1, pacing.most_steps)
        self.published = set()

    @rule(
        stem=st.sampled_from(STEMS),
        tail=st.lists(st.sampled_from([1, 2, 3, 4, 5, 6, POISON]), min_size=1, max_size=3),
        max_tokens=st.sampled_from([10, 6, 20, 2, 1]),
        priority=st.integers(0, 2),
        stops=st.sampled_from([0, 0, 8]),
        logprobs=st.sampled_from([None, None, 1]),  # with them, no token takes the columns' path
        prompt_logprobs=st.sampled_from([None, None, None, 1]),
        grammar=st.sampled_from(["", "", "", "", "g", "h"]),
        n=st.integers(1, 3),
        tenant=st.sampled_from(["a", "a", "b", "c"]),
        weight=st.sampled_from([1.0, 1.0, 3.0, 0.01]),
    )
    def arrive(self, stem, tail, max_tokens, priority, stops, n, tenant, **sampling):
        prompt = (stem + tail)[: self.rig.spec.model.max_model_len - 1]
        max_tokens = min(max_tokens, self.rig.spec.model.max_model_len - len(prompt))
        ended = len(self.rig.ends)
        choices = self.rig.submit_choices(
            n,
            prompt,
            max_tokens,
            priority=priority,
            tenant=tenant,
            adapter=self.adapters[len(self.rig.requests) * 7 // 3 % len(self.adapters)],
            temperature=1.0,
            stop_ids=frozenset(range(stops)),
            **sampling,
        )
        seen["displaced"] += len(self.rig.ends) > ended and choices[0] not in self.rig.ends

    @precondition(lambda self: self.rig.ends)
    @rule(data=st.data())
    def continue_a_conversation(self, data):
        earlier = data.draw(st.sampled_from(sorted(self.rig.ends)))
        prompt = [*self.rig.requests[earlier].prompt, *self.rig.outputs[earlier], 3]
        adapter = self.rig.requests[earlier].adapter
        self.rig.submit(prompt[: self.rig.spec.model.max_model_len - 2], 2, adapter=adapter)

    @precondition(lambda self: len(self.rig.ends) < len(self.rig.requests))
    @rule(data=st.data())
    def abort(self, data):
        self.rig.abort(data.draw(st.sampled_from(sorted(self.rig.requests.keys() - self.rig.ends))))
        seen["aborted with a plan in flight"] += bool(self.rig.results)

    @rule()
    def plan(self):
        self.rig.plan()

    @precondition(lambda self: self.rig.results)
    @rule()
    def complete(self):
        self.rig.complete()

    @rule(steps=st.sampled_from([12, 6, 3, 2, 1]))
    def run(self, steps):
        for _ in range(steps):
            while self.rig.plan() is not None:
                self.the_pool_is_consistent()
            if self.rig.results:
                self.rig.complete()
                self.the_pool_is_consistent()

    @invariant()
    def published_prefixes_are_those_announced(self):
        published = self.rig.planner.kv_cache.published
        for block_hash, depth, stored in published.take_changes():
            (self.published.add if stored else self.published.remove)((block_hash, depth))
        assert self.published == set(published.snapshot())

    @invariant()
    def only_delivered_tokens_are_cached_and_a_published_prefix_has_its_blocks(self):
        rig, size = self.rig, self.rig.spec.model.block_size
        known, states = {}, {}
        for request_id, request in rig.requests.items():
            state = RequestState(replace(request, output=rig.outputs[request_id]))
            hashes = state.hashes_with_next(size) if rig.spec.draft_head else state.hashes(size)
            known |= dict.fromkeys(hashes, hashes)
            if rig.spec.snapshot_blocks:
                start = initial_state(request.adapter)
                after = list(accumulate(state.tokens().tolist(), extend, initial=start))
                states.update(zip(hashes, after[size::size], strict=False))
        engines = getattr(rig.engine, "engines", [rig.engine])
        for each, engine in zip(rig.planner.batch.attention_ranks, engines, strict=True):
            self.check_cached(each.kv_cache, known)
            # The engine has run every plan in flight, so each must be right, restored or not.
            for name, snapshot in each.kv_cache.pool.snapshots.items():
                engine.check_snapshot([snapshot.block, *snapshot.rest], states[name])

    def check_cached(self, kv_cache, known):
        rig, size = self.rig, self.rig.spec.model.block_size
        assert all(entries.keys() <= known.keys() for entries in kv_cache.pool.entries)
        for prefix in kv_cache.published._prefixes.values():
            if not prefix.confirmed:
                continue
            # With a draft head, several names begin with the hash that is published.
            block_hash, depth = prefix.needs[-1].hash, prefix.depth
            assert block_hash[:HASH_BYTES] == prefix.hash
            if rig.spec.snapshot_blocks:
                assert kv_cache._prefixes.lookup(known[block_hash][:depth], {}).depth == depth
                seen["published with state"] += 1
            for group, spec in enumerate(rig.spec.kv_groups):
                first = rig.engine.first_read(group, depth * size) // size if spec.window else depth
                needed = known[block_hash][min(first, depth - 1) : depth]
                assert all(each in kv_cache.pool.entries[group] for each in needed)

    @invariant()
    def the_pool_is_consistent(self):
        planner, engine = self.rig.planner, self.rig.engine
        for each in planner.batch.attention_ranks:
            own = [running for running in planner.batch.running if running.row in each.rows]
            each.kv_cache.check_integrity(running.blocks for running in own)
        seen["on several ranks"] += len({e.attention_rank for e in planner.batch.running}) > 1
        seen["saved amid a plan"] += any(
            each.step < step.steps - 1 for step in planner._steps for each in step.saves
        )
        seen["masks ahead"] += bool(planner._grammars.rows_with_masks_ahead())
        for running in planner.batch.running:
            seen["aged"] += running.state.aged
            seen["output buffered"] += bool(planner.batch.table.buffered(running.row))
            # The engine has run every plan in flight, so it knows where the next one starts.
            row = engine.rows[running.row]
            for group, table in enumerate(running.blocks.tables):
                first = engine.first_read(group, row.computed) // self.rig.spec.model.block_size
                to_be_read = {block for at, block in row.tables[group].items() if at >= first}
                assert to_be_read <= set(table.ids), "a block inside a window was freed"
                seen["window moved"] += table.first > 0

    def teardown(self):
        if (rig := self.rig) is None:
            return
        rig.finish()
        assert rig.ends.keys() == rig.requests.keys()
        assert rig.planner.load().free_blocks == rig.spec.num_blocks
        assert rig.planner.load().prefill_tokens == 0
        queue = rig.planner.queue
        assert not (queue.by_slot or queue.newcomers or queue.reranked or queue.shares.rows.any())
        assert not rig.engine.rows and not rig.engine.matchers.by_id
        for request_id, end in rig.ends.items():
            self.check_request(request_id, end)

    def check_request(self, request_id, end):
        rig = self.rig
        request, output = rig.requests[request_id], rig.outputs[request_id]
        updates, expected = rig.updates[request_id], rig.expected(request_id)
        assert output == (expected if end in (End.STOP, End.LENGTH) else expected[: len(output)])
        assert end is not End.REFUSED or not rig.cached(request_id), "refused after it had started"
        if end not in ("aborted", End.REFUSED, End.NO_ADAPTER):
            assert (end is End.FAILED) == (POISON in request.prompt)
        if request.sampling.logprobs:
            assert [t for u in updates if u.logprobs for t in u.logprobs.top_ids[:, 0]] == output
        if request.sampling.prompt_logprobs and output:
            scored = [t for u in updates if u.prompt_logprobs for t in u.prompt_logprobs.top_ids]
            assert [top[0] for top in scored] == request.prompt[1:].tolist()
        seen[end] += 1
        seen["preempted"] += rig.preemptions(request_id)
        seen["cache hit"] += any(rig.cached(request_id))
        seen["hit with a draft head"] += rig.spec.draft_head and any(rig.cached(request_id))
        if any(group.window for group in rig.spec.kv_groups):
            seen["preempted with a window"] += rig.preemptions(request_id)
            seen["hit with a window"] += any(rig.cached(request_id))
            seen["draft with a window"] += any(u.drafted for u in updates)
        if rig.spec.snapshot_blocks:
            first, *later = rig.cached(request_id) or [0]
            seen["restored"] += first > 0
            seen["restored after a preemption"] += any(later)
        seen["several steps"] += any(len(u.token_ids) > 1 and not u.drafted for u in updates)
        seen["draft accepted"] += any(len(u.token_ids) > 1 and u.drafted > 0 for u in updates)
        seen["draft rejected"] += any(u.drafted >= len(u.token_ids) > 0 for u in updates)


class AttentionRanksMachine(Machine):
    attention_ranks = 3
    snapshot_sizes = (0, 0, 2)


class RecurrentMachine(Machine):
    snapshot_sizes = (2, 1, 5)

    @rule(reply=st.sampled_from([9, 5, 18]), preempt_at=st.sampled_from([6, 3, 0]))
    def hold_a_conversation(self, reply, preempt_at):
        """Each turn follows the last at once, before its snapshots can be evicted."""
        rig, prompt, before = self.rig, [7, 8, reply], 3
        while len(prompt) + reply < min(rig.spec.model.max_model_len, 40):
            request_id = rig.submit(prompt, reply, temperature=1.0, seed=len(rig.requests))
            while request_id not in rig.ends:
                state = rig.planner._requests[request_id]
                if state.running and not state.preempted and len(state.output) >= preempt_at > 0:
                    rig.planner._preempt(state.running)
                self.run(1)
            seen["restored from an output"] += sum(rig.cached(request_id)[:1]) > before
            prompt, before = [*prompt, *rig.outputs[request_id], 3], len(prompt)


class AdapterMachine(Machine):
    """The fake engine also fails if a row's slot is refilled, or a prefix is another adapter's."""

    adapters = ("x", "", "y", "x", "z", "x", "w", "missing", "y")

    @precondition(lambda self: self.rig.fetches)
    @rule()
    def fetch(self):
        self.rig.fetch()

    @rule(steps=st.sampled_from([12, 30, 3]))
    def run_and_fetch(self, steps):
        for _ in range(steps):
            self.run(1)
            self.slots_are_pinned_by_those_that_run()
            while self.rig.fetches:
                self.rig.fetch()

    @invariant()
    def slots_are_pinned_by_those_that_run(self):
        self.rig.missing = {"missing"}
        planner = self.rig.planner
        slots, states = planner.adapters._slots, planner._requests.values()
        pins = {running: slot.digest for slot in slots for running in slot.users}
        adapted = [state for state in states if state.request.adapter]
        assert pins == {each.running: each.request.adapter for each in adapted if each.running}
        assert planner.adapters.requests == Counter(each.request.adapter for each in adapted)
        assert planner.queue.num_parked == sum(each.parked for each in states)
        assert planner.load().waiting == sum(not each.running for each in states)
        seen["closed"] += any(slot.closed_for for slot in slots)
        seen["parked after a preemption"] += any(e.parked and e.preempted for e in states)
        seen["parked beside a request that runs"] += bool(planner.queue.num_parked and pins)

    def teardown(self):
        super().teardown()
        if self.rig:
            adapters = self.rig.planner.adapters
            assert adapters.free_slots == self.rig.spec.max_loras and not adapters.requests
            seen["slot refilled"] += adapters.loads > self.rig.spec.max_loras


@pytest.mark.parametrize(
    ("slots", "ranks", "examples"),
    [(1, 1, 25), *(pytest.param(*each, 150, marks=pytest.mark.slow) for each in [(2, 1), (1, 3)])],
)
def test_planner_pages_adapters_and_ends_every_request(slots, ranks, examples, monkeypatch):
    seen.clear()
    monkeypatch.setattr(AdapterMachine, "fixed", {"max_loras": slots})
    monkeypatch.setattr(AdapterMachine, "attention_ranks", ranks)
    for name in ("CLOSE_AFTER", "PREEMPT_AFTER", "LOOKAHEAD_STEPS", "_REVIEW_EVERY"):
        monkeypatch.setattr(adapter_slots, name, 1)  # since its requests are short
    runs = settings(max_examples=examples, stateful_step_count=40)
    run_state_machine_as_test(AdapterMachine, settings=runs)
    wanted = ["closed", "parked after a preemption", "parked beside a request that runs"]
    wanted += ["slot refilled", "preempted", "cache hit", "aborted", End.NO_ADAPTER]
    assert [case for case in wanted if seen[case] < 2] == [], seen


@pytest.mark.parametrize(
    ("fixed", "case"),
    [
        ({"spec_tokens": 0, "pp_size": 1}, "saved amid a plan"),
        ({"spec_tokens": 5}, "draft rejected"),
    ],
    ids=["several steps", "drafts"],
)
def test_planner_keeps_only_right_and_written_snapshots(fixed, case, monkeypatch):
    seen.clear()
    monkeypatch.setattr(RecurrentMachine, "fixed", fixed)
    runs = settings(max_examples=22, stateful_step_count=25)
    run_state_machine_as_test(RecurrentMachine, settings=runs)
    wanted = [case, "restored", "restored after a preemption", "restored from an output"]
    wanted += ["published with state", "hit with a window", "aborted with a plan in flight"]
    assert [case for case in wanted if seen[case] < 3] == [], seen


@pytest.mark.slow
def test_planner_keeps_each_attention_rank_within_its_own_rows_blocks_and_budget():
    seen.clear()
    runs = settings(max_examples=250, stateful_step_count=40)
    run_state_machine_as_test(AttentionRanksMachine, settings=runs)
    wanted = ["on several ranks", "preempted", "cache hit", "draft rejected", "several steps"]
    wanted += ["window moved", "masks ahead", "aborted with a plan in flight", End.FAILED]
    assert [case for case in wanted if seen[case] < 5] == [], seen


def test_planner_reads_only_right_slots_leaks_no_block_and_ends_every_request():
    seen.clear()
    run_state_machine_as_test(Machine, settings=settings(max_examples=300, stateful_step_count=40))
    # The run proves little unless it reached the hard cases.
    wanted = ["preempted", "cache hit", "draft accepted", "draft rejected", "aborted"]
    wanted += ["aborted with a plan in flight", End.STOP, End.LENGTH, End.FAILED, End.REFUSED]
    wanted += ["window moved", "preempted with a window", "hit with a window"]
    wanted += ["draft with a window", "displaced", "several steps", "output buffered", "aged"]
    wanted += ["masks ahead", "hit with a draft head"]
    assert [case for case in wanted if seen[case] < 20] == [], seen
