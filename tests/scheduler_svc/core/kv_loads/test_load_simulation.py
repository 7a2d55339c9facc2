"""The real planner under any order of arrivals, aborts, answers and loads, in tight pools.

Answers come late, out of order, stale or not at all, and loads fall short. The fake engine fails
if a step reads anything but its request's own KV, and the pool is checked after every event.
Then requests run one at a time over what is left, and must reuse exactly what the model of the
replica's side says that they can.
"""

import random
from collections import Counter

import pytest

from octavo_core.protocol.kv_transfer import STATE, Tier
from octavo_core.protocol.request import End
from scheduler_svc.core.kv_loads import loader, prefetches
from scheduler_svc.core.observer import PlannerObserver
from scheduler_svc.core.request_state import RequestState
from tests.support.fake_matchers import FakeMatchers
from tests.support.tiered_planning import TieredRig

KINDS = {
    "full": {},
    "windowed": {"windows": (5,)},
    "mixed": {"windows": (3, None, 8)},
    "recurrent": {"snapshot_blocks": 3},
    "recurrent and windowed": {"windows": (None, 6), "snapshot_blocks": 1},
    "draft head": {"windows": (None, 6), "spec_tokens": 2, "draft_head": True},
    "attention ranks": {"attention_ranks": 2},
    "recurrent on attention ranks": {"attention_ranks": 2, "snapshot_blocks": 2},
    "pipeline": {"pp_size": 2},
    "adapters": {"max_loras": 1},
}
WANTED = ["restored", "transferred", "split", "after a preemption", "gave way"]
WANTED += ["complete", "partial", "failed", "cancelled", "kept its place", "exact"]
WANTED += ["passed a frozen load"]


class Watcher(PlannerObserver):
    """Holds the planner to its order: a request that has nothing to wait for is not overtaken."""

    def __init__(self, simulation):
        self._simulation, self._seen = simulation, simulation.seen
        self._started = set()

    def kv_loaded(self, source, outcome, tokens, seconds):
        self._seen[outcome] += 1

    def admitted(self, state, cached_tokens):
        rig, loners = self._simulation.rig, self._simulation.loners
        self._started.add(state.request.id)
        if self._simulation.has_one_order:
            for other in loners.keys() - self._started - rig.ends.keys():
                has_asked = any(query in rig.queries for query in loners[other])
                assert other > state.request.id or has_asked or self._has_gone(other)
                self._seen["kept its place"] += 1

    def _has_gone(self, request_id):
        return request_id not in self._simulation.rig.planner._requests


def deepest(spec, names, has):
    """The deepest start for which `has` every entry that is needed, by trying each."""
    size = spec.model.block_size

    def needs(depth):
        for group, each in enumerate(spec.kv_groups):
            first = max(0, depth * size - each.window + 1) // size if each.window else 0
            yield from ((group, name) for name in names[min(first, depth - 1) : depth])
        if spec.snapshot_blocks:
            yield STATE, names[depth - 1]

    return next((d for d in range(len(names), 0, -1) if all(map(has, needs(d)))), 0)


class Simulation:
    def __init__(self, seed, kind, seen):
        self.chance = chance = random.Random(seed)
        self.seen, self.is_gapped = seen, "windows" in kind or "snapshot_blocks" in kind
        model = {"block_size": chance.choice([1, 2, 4]), **kind}
        groups, pool_tokens = len(kind.get("windows", [None])), chance.choice([32, 48, 96])
        settings = {
            "plan_window": chance.choice([1, 2, 3]),
            "scheduling_policy": chance.choice(["fcfs", "priority"]),
            "priority_aging_seconds": 0.05,
        }
        self.peer = TieredRig(num_blocks=400, max_num_batched_tokens=6, **model)
        self.rig = rig = TieredRig(
            settings,
            {"matchers": FakeMatchers(ready=lambda: chance.random() < 0.5)},
            peer=self.peer,
            tiers=chance.random() < 0.85,
            num_blocks=round(pool_tokens // model["block_size"] * (1 + groups) / 2),
            max_num_seqs=chance.choice([1, 3, 8]),
            max_num_batched_tokens=chance.choice([4, 16, 64]),
            **model,
        )
        rig.token_seconds = {Tier.DEVICE: 1e-3, Tier.DISK: chance.choice([1e-4, 1e-2])}
        rig.planner.observer = Watcher(self)
        if chance.random() < 0.7:
            rig.report_tiers()
        self.adapters = ["", "x", "y"] if "max_loras" in kind else [""]
        self.tenants = chance.choice(["a", "abc"])
        self.prompts = [[chance.randrange(9) for _ in range(n)] for n in (9, 17, 24)]
        self.splits = {}  # by the id of the request that the peer prefills
        self.published = set()
        self.loners = {}  # requests with salts of their own, and their queries
        self.has_one_order = self.tenants == "a" and settings["scheduling_policy"] == "fcfs"

    def run(self, events):
        actions = [self.arrive] * 3 + [self.answer, self.end_load, self.step] * 5
        actions += [self.leave, self.lose_entries, self.step_peer, self.step_peer, self.rig.plan]
        actions += [self.arrive_alone]
        for _ in range(events):
            self.chance.choice(actions)()
            self.check()
        self.freeze_peer()
        while not self.peer.planner.idle:
            self.step_peer()
        self.step_peer()
        if self.chance.random() < 0.1:
            self.rig.planner.evict_all(end_running=None)
        self.rig.finish()
        self.check()
        self.check_end()
        self.check_reuse()

    def arrive(self):
        chance, rig = self.chance, self.rig
        if len(rig.planner.queue) > 12:
            return
        most = min(rig.spec.model.max_model_len, 48)
        prompt = (chance.choice(self.prompts) + [chance.randrange(3)] * chance.randrange(6))[
            : most - 1
        ]
        tokens = min(chance.choice([1, 4, 20]), most - len(prompt))
        options = {"adapter": chance.choice(self.adapters), "temperature": 1.0}
        options["salt"] = chance.choice(["", "", "", "s"])
        handover = chance.choice([None, None, None, "prefix", "split", "move"])
        leg = handover and self.peer.submit(prompt, tokens if handover == "move" else 1, **options)
        if handover in ("prefix", "move"):
            self.peer.finish()
        if handover == "move":
            options["output"] = tuple(self.peer.outputs[leg][: tokens // 2])
        ids = rig.submit_choices(
            1 if handover == "move" else chance.choice([1, 1, 3]),
            prompt,
            tokens,
            handover=handover,
            priority=chance.randrange(3),
            tenant=chance.choice(self.tenants),
            prompt_logprobs=0 if chance.random() < 0.08 else None,
            grammar=chance.choice(["", "", "", "g"]) if handover != "move" else "",
            **options,
        )
        if handover == "split":
            self.splits[leg] = ids
        if chance.random() < 0.3:  # a later turn of the chat
            self.prompts.append(prompt + rig.expected(ids[0]))

    def arrive_alone(self):
        """The fake model ignores salts, so only the count of cached tokens can show a leak."""
        rig, asked = self.rig, len(self.rig.all_queries)
        if len(rig.planner.queue) <= 12:
            prompt, salt = self.chance.choice(self.prompts[:3]), f"own {len(self.loners)}"
            request_id = rig.submit(
                prompt[: rig.planner.kv_cache.max_tokens - 3], 3, salt=salt, tenant="a"
            )
            self.loners[request_id] = rig.all_queries[asked:]

    def freeze_peer(self):
        """A request that has nothing to do with it ends, unless the blocks are all taken."""
        rig = self.rig
        self.arrive_alone()
        for _ in range(200):
            rig.run()
            queries = [each for each in rig.queries if not each.peer]
            loads = [each for each in rig.loads if each.cancelled or not each.load.peer]
            if not queries and not loads:
                break
            for query in queries:
                rig.answer(query)
            for pending in loads:
                rig.end_load(pending)
        assert not queries and not loads
        if left := self.loners.keys() - rig.ends.keys():
            assert rig.loads or any(self.splits.values()), "nothing is staged, so nothing is taken"
            # Whatever still runs lacks a block.
            running = {each.state.request.id for each in rig.planner.batch.running}
            reason = rig.planner.load().blocked_by
            assert left <= running or reason in ("free_blocks", "sequence_cap")
        else:
            self.seen["passed a frozen load"] += bool(rig.loads)

    def answer(self):
        if self.rig.queries:
            query = self.chance.choice(self.rig.queries)
            self.rig.answer(query, "gone" if query.peer and self.chance.random() < 0.05 else "")

    def end_load(self):
        if self.rig.loads:
            chance = self.chance
            pending, cut = chance.choice(self.rig.loads), chance.randrange(6)
            ways = [lambda _: True] * 4 + [lambda at: at < cut, lambda at: at != cut]
            error = "gone" if chance.random() < 0.05 else ""
            self.rig.end_load(pending, chance.choice(ways), error)

    def step(self):
        for _ in range(self.chance.choice([1, 1, 4])):
            while self.rig.plan() is not None:
                self.check()
            if self.rig.results:
                self.rig.complete()
        while self.rig.fetches and self.chance.random() < 0.5:
            self.rig.fetch()

    def step_peer(self):
        peer = self.peer
        peer.answer_all()
        while peer.loads:
            peer.end_load()
        while peer.fetches:
            peer.fetch()
        peer.plan()
        if peer.results:
            peer.complete()
        for leg in self.splits.keys() & peer.ends.keys():
            for request_id in self.splits.pop(leg):
                self.rig.prefill_ended(request_id)

    def leave(self):
        rig = self.rig
        if here := sorted(rig.requests.keys() - rig.ends):
            self.chance.choice([rig.abort, rig.planner.withdraw])(self.chance.choice(here))
            rig.plan()

    def lose_entries(self):
        self.rig.evicts_to = self.chance.choice([Tier.HOST, Tier.HOST, Tier.DISK])
        for tier in self.rig.tiers:
            if tier and self.chance.random() < 0.3:
                del tier[self.chance.choice(list(tier))]
        if self.rig.spec.kv.host_blocks and self.chance.random() < 0.2:
            self.rig.report_tiers()

    def check(self):
        rig, planner = self.rig, self.rig.planner
        rig.check_integrity()
        for pending in rig.loads:
            pool = planner.batch.attention_ranks[pending.attention_rank].kv_cache.pool
            assert all(pool.ref_counts[block] == 1 for block in pending.load.entries.block_ids)
        for block_hash, depth, stored in planner.kv_cache.published.take_changes():
            (self.published.add if stored else self.published.remove)((block_hash, depth))
        load = planner.load()
        assert load.loading <= load.waiting
        self.seen["gave way"] += planner.loader.released

    def check_end(self):
        rig, seen = self.rig, self.seen
        assert rig.ends.keys() == rig.requests.keys()
        assert not rig.engine.rows and not rig.loads
        assert not (rig.planner.loader._staged or rig.planner.loader._by_state)
        for request_id, end in rig.ends.items():
            output, expected = rig.outputs[request_id], rig.expected(request_id)
            assert end in (End.LENGTH, End.WITHDRAWN, End.MOVED, "aborted")
            assert output == (expected if end is End.LENGTH else expected[: len(output)])
            request = rig.requests[request_id]
            source, is_scored = request.kv_source, request.sampling.prompt_logprobs is not None
            if request_id in self.loners or (is_scored and not request.output):
                assert rig.loaded(request_id)[:1] in ([], [(0, 0, 0)])
            for turn, (cached, restored, transferred) in enumerate(rig.loaded(request_id)):
                assert restored + transferred <= cached
                assert source or not transferred
                seen["restored"] += restored > 0
                seen["transferred"] += transferred > 0
                seen["split"] += transferred > 0 and source.handover == "split"
                seen["after a preemption"] += turn > 0 and restored > 0
        if not self.is_gapped:  # each token that is counted has come, and is counted once
            size, counts = rig.spec.model.block_size, [c for r in rig.ends for c in rig.loaded(r)]
            own = rig.arrived[Tier.HOST] + rig.arrived[Tier.DISK]
            assert sum(restored for _, restored, _ in counts) <= size * own
            assert sum(pulled for _, _, pulled in counts) <= size * rig.arrived[Tier.PEER]

    def check_reuse(self):
        rig, chance = self.rig, self.chance
        rig.planner.loader.rates.saving = lambda spared, *_: spared  # every load is worth its while
        for prompt in chance.sample(self.prompts, 3):
            request = rig.request(prompt[:20], 1, handover=chance.choice([None, "prefix"]))
            state = RequestState(request)
            if not rig.planner.batch.attention_ranks[0].kv_cache.can_stage(state):
                continue
            peer_ranks = range(len(self.peer.pools)) if request.kv_source else [None]
            names = rig.planner.kv_cache.reusable_hashes(state)
            ways = [self.reuse(names, r, p) for r in range(len(rig.pools)) for p in peer_ranks]
            rig.planner.submit([request])
            rig.plan()
            rig.finish()
            ((cached, restored, pulled),) = rig.loaded(request.id)
            assert cached == max(ways)[0]
            assert (cached, restored + pulled, None if self.is_gapped else pulled) in ways
            self.seen["exact"] += restored + pulled > 0

    def reuse(self, names, rank, peer_rank):
        """The tokens that could be cached, those of them loaded, and those from the peer."""
        rig, size = self.rig, self.rig.spec.model.block_size

        def is_own(key):
            return rig.tier_of(rank, key)

        def is_anywhere(key):
            return is_own(key) or (peer_rank is not None and self.peer.tier_of(peer_rank, key))

        depth = deepest(rig.spec, names, is_anywhere)
        if self.is_gapped:
            hit = deepest(rig.spec, names, rig.directories[rank].__contains__)
            return depth * size, (depth - hit) * size, None
        tiers = [is_own((0, name)) for name in names[:depth]]
        return (
            depth * size,
            (depth - tiers.count(Tier.DEVICE)) * size,
            tiers.count(Tier.NONE) * size,
        )


@pytest.mark.parametrize(
    "seeds", [range(4), pytest.param(range(4, 80), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize("kind", KINDS)
def test_loads_change_no_output_leak_no_block_and_strand_no_request(kind, seeds, monkeypatch):
    monkeypatch.setattr(loader, "LOOKAHEAD", 2)  # since its queues are short
    monkeypatch.setattr(prefetches, "STALE_SECONDS", 0.02)
    seen = Counter()
    for seed in seeds:
        Simulation(seed, KINDS[kind], seen).run(250)
    # The run proves little unless it reached the hard cases.
    wanted = WANTED if len(seeds) > 10 else ["restored", "transferred", "partial"]
    assert [case for case in wanted if not seen[case]] == [], seen
