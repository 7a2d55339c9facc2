"""API keys share a replica by weight. Tokens are counted as a client would, from the updates."""

import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from octavo_core.protocol.request import End
from scheduler_svc.core.queues.fair_queue import MAX_CANDIDATES
from scheduler_svc.core.queues.shares import LOOKAHEAD_STEPS, MAX_DEBTS
from tests.support.planning import VOCAB_SIZE, Rig


@dataclass
class Client:
    """Keeps so many requests open. Lengths are drawn from half of these to one and a half."""

    tenant: str
    prompt: int
    output: int
    concurrency: int = 32
    weight: float = 1.0
    priority: int = 0
    open: list = field(default_factory=list)


class Traffic:
    def __init__(self, settings=None, check_kv=False, **limits):
        limits = {"block_size": 16, "num_blocks": 4096, "max_num_seqs": 16} | limits
        self.rig = Rig(settings, {"check_kv": check_kv}, **limits)
        self.steps = 0
        self.waits = {}  # by request: the steps until its first token
        self._sent_at = {}
        self._random = random.Random(0)

    def run(self, steps, *clients):
        """Returns the prompt and output tokens that each key has received meanwhile."""
        rig, before = self.rig, self.tokens()
        for _ in range(steps):
            for client in clients:
                client.open = [each for each in client.open if each not in rig.ends]
                client.open += [
                    self._send(client) for _ in range(len(client.open), client.concurrency)
                ]
            while rig.plan() is not None:
                pass
            rig.complete()
            self.steps += 1
            for request in [
                each for each in self._sent_at if rig.outputs[each] or each in rig.ends
            ]:
                self.waits[request] = self.steps - self._sent_at.pop(request)
        return self.tokens() - before

    def tokens(self):
        tokens = Counter()
        for request in self.rig.requests.values():
            if output := self.rig.outputs[request.id]:
                tokens[request.tenant] += len(request.prompt) + len(output)
        return tokens

    def of(self, tenant):
        return [each.id for each in self.rig.requests.values() if each.tenant == tenant]

    def _send(self, client):
        length, output = (
            self._random.randint((mean + 1) // 2, mean * 3 // 2)
            for mean in (client.prompt, client.output)
        )
        request = self.rig.submit(
            self._random.choices(range(VOCAB_SIZE), k=length),
            output,
            tenant=client.tenant,
            weight=client.weight,
            priority=client.priority,
            temperature=1.0,
            seed=self._random.randrange(1000),
        )
        self._sent_at[request] = self.steps
        return request


SHAPES = {
    "alike": ((40, 40), (40, 40)),
    "prompts against outputs": ((200, 4), (8, 60)),
    "outputs against prompts": ((8, 60), (200, 4)),
    "long against short": ((200, 100), (16, 12)),
}
LIMITS = {
    "rows": {},
    "blocks": {"num_blocks": 64, "max_num_seqs": 32},
    "budget": {"max_num_batched_tokens": 24, "max_num_seqs": 32},
}


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("shapes", SHAPES)
def test_two_busy_keys_weighted_3_to_1_get_tokens_within_a_tenth_of_that(shapes, limit):
    traffic = Traffic(**LIMITS[limit])
    clients = Client("a", *SHAPES[shapes][0], 48, weight=3), Client("b", *SHAPES[shapes][1], 48)
    traffic.run(200, *clients)
    tokens = traffic.run(1200, *clients)
    assert tokens["a"] / tokens["b"] == pytest.approx(3, rel=0.1)
    assert traffic.rig.engine.computed_tokens < 1.05 * traffic.tokens().total()


@pytest.mark.parametrize("limits", [{"spec_tokens": 3}, {"pp_size": 2}, {"max_num_seqs": 2}])
def test_weights_hold_with_drafts_in_a_pipeline_and_with_too_few_rows_to_divide(limits):
    traffic = Traffic(**limits)
    tokens = traffic.run(1500, Client("a", 10, 20, weight=3), Client("b", 20, 10))
    assert tokens["a"] / tokens["b"] == pytest.approx(3, rel=0.1)


def test_keys_share_equally_by_default_whatever_their_backlogs_and_priorities():
    traffic = Traffic({"scheduling_policy": "priority"})
    clients = Client("a", 20, 20, 200, priority=-9), Client("b", 60, 10, 16), Client("c", 8, 30, 16)
    traffic.run(100, *clients)
    tokens = traffic.run(700, *clients)
    assert max(tokens.values()) < 1.1 * min(tokens[client.tenant] for client in clients)


@pytest.mark.parametrize("concurrency", [0, 1])
def test_a_key_banks_no_credit_while_it_is_idle_or_asks_for_little(concurrency):
    traffic, busy = Traffic(), Client("busy", 10, 10)
    traffic.run(600, busy, late := Client("late", 10, 10, concurrency))
    late.concurrency = 32
    tokens = traffic.run(200, busy, late)
    assert tokens["late"] == pytest.approx(tokens["busy"], rel=0.1)


def test_a_new_weight_takes_effect_with_the_next_request():
    traffic, a, b = Traffic(), Client("a", 10, 10), Client("b", 10, 10)
    traffic.run(100, a, b)
    b.weight = 3
    traffic.run(100, a, b)
    tokens = traffic.run(300, a, b)
    assert tokens["b"] / tokens["a"] == pytest.approx(3, rel=0.1)


def test_keys_that_send_one_request_at_a_time_do_not_crowd_out_a_busy_key():
    traffic = Traffic(max_num_seqs=8)
    clients = Client("busy", 10, 10, weight=30), *(Client(str(i), 10, 10, 1) for i in range(10))
    traffic.run(200, *clients)
    tokens = traffic.run(800, *clients)
    assert tokens["busy"] / tokens.total() == pytest.approx(0.75, rel=0.1)


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
@pytest.mark.parametrize(
    ("prompt", "output", "limits"),
    [
        (20, 300, {}),
        (100, 100, {"num_blocks": 64}),
        (1000, 2, {"max_num_batched_tokens": 64}),
        (4, 300, {"max_num_batched_tokens": 32, "max_num_seqs": 64}),
    ],
    ids=["rows", "blocks", "prefill", "decodes fill the budget"],
)
def test_beside_a_flood_of_100_times_its_load_a_key_starts_at_once(prompt, output, limits, policy):
    traffic = Traffic({"scheduling_policy": policy, "max_queued_requests": 32}, **limits)
    flood = Client("flood", prompt, output, 100, priority=-100)
    traffic.run(30, flood)
    flood.concurrency = 0
    for _ in range(12):  # the flood refills the queue now and then, and is refused
        traffic.run(
            1,
            Client("flood", prompt, output, 100, priority=-100),
            quiet := Client("quiet", 10, 6, 1),
        )
        traffic.run(10, quiet)
        while quiet.open[0] not in traffic.rig.ends:
            traffic.run(1)
    rig, requests = traffic.rig, traffic.of("quiet")
    assert {rig.ends[each] for each in requests} == {End.LENGTH}
    assert max(traffic.waits[each] for each in requests) <= 3  # one plan is ahead of it
    assert not any(map(rig.preemptions, requests))
    assert End.REFUSED in rig.ends.values()


def test_a_burst_within_a_keys_share_starts_together_and_preempts_no_more_than_it_needs():
    traffic = Traffic()
    traffic.run(10, Client("flood", 20, 300))
    traffic.run(2, Client("burst", 20, 40, 8))
    traffic.run(1)
    assert [traffic.waits[each] for each in traffic.of("burst")] == [2] * 8
    assert sum(map(traffic.rig.preemptions, traffic.rig.requests)) == 8


def test_the_key_that_is_most_over_its_share_gives_way():
    rig = Rig(max_num_seqs=9, num_blocks=256)
    heavy = [rig.submit([i], 50, tenant="heavy", weight=3) for i in range(5)]
    light = [rig.submit([i], 50, tenant="light") for i in range(4)]
    rig.step()
    rig.submit([9], tenant="new")
    rig.step()
    assert [each for each in heavy + light if rig.preemptions(each)] == light[-1:]


def test_a_key_whose_requests_share_a_long_prefix_pays_for_it_once():
    rig = Rig(block_size=16, num_blocks=128, max_num_seqs=64)
    sharing = [rig.submit([1] * 600 + [i], 30, tenant="sharing") for i in range(8)]
    others = [rig.submit([2 + i] * 100, 200, tenant="other") for i in range(12)]
    rig.finish()
    assert any(map(rig.preemptions, others)) and not any(map(rig.preemptions, sharing))


def test_a_key_does_not_pay_for_what_a_sliding_window_has_freed():
    limits = {"block_size": 16, "num_blocks": 48, "max_num_batched_tokens": 32}
    rig = Rig({"enable_prefix_caching": False}, windows=(64,), **limits)
    long = rig.submit([1] * 900, 200, tenant="long")
    while not rig.outputs[long]:
        rig.step()
    short = [rig.submit([2] * 8, 56, tenant="short") for _ in range(24)]
    rig.finish()
    assert any(map(rig.preemptions, short)) and not rig.preemptions(long)


def test_a_keys_holding_is_that_of_its_blocks_whichever_requests_have_left():
    rig, chance = Rig(num_blocks=1024, max_num_seqs=12), random.Random(0)
    queue, table = rig.planner.queue, rig.planner.batch.table
    for _ in range(150):
        tenant = chance.choice("abc")
        prompt = [token for token in chance.choices([1, 2], k=3) for _ in range(8)] + [3]
        scored = chance.choice([{}, {}, {}, {"prompt_logprobs": 1, "salt": str(chance.random())}])
        options = {"salt": tenant} | scored
        rig.submit(prompt, chance.randint(1, 20), tenant=tenant, **options)
        rig.step()
        for slot, key in queue.by_slot.items():
            if not any(each.prefill_left for each in key.running):
                blocks = {block for each in key.running for block in each.blocks.tables[0].ids}
                assert queue.holdings.by_key(table)[slot] == 4 * len(blocks)


def test_choices_of_one_prompt_preempt_only_once_they_can_start():
    rig = Rig(max_num_seqs=8, num_blocks=256, max_num_batched_tokens=32)
    flood = [rig.submit([i], 60, tenant="flood") for i in range(16)]
    rig.step()
    choices = rig.submit_choices(4, [3] * 41, 10, tenant="quiet")
    for _ in range(5):
        rig.step()
    assert all(rig.outputs[each] for each in choices)
    assert sum(map(rig.preemptions, flood)) == 4


def test_long_prefills_share_each_steps_budget_by_weight():
    rig = Rig(num_blocks=1024, max_num_batched_tokens=40)
    for i in range(3):
        rig.submit([i] * 600, 1, tenant="a")
    rig.step()
    rig.submit([9] * 600, 1, tenant="b", weight=3)
    plans = [rig.step() for _ in range(10)]
    row = plans[0].new_requests[0].row
    chunks = [int(plan.counts[plan.rows == row].sum()) for plan in plans]
    assert set(chunks) <= set(range(25, 36))
    assert all(plan.counts.sum() == 40 for plan in plans)


def test_two_requests_that_each_need_the_whole_pool_take_turns_without_thrashing():
    rig = Rig({"enable_prefix_caching": False}, block_size=16, num_blocks=80)
    first = rig.submit([1] * 700, 500, tenant="a")
    rig.step()
    second = rig.submit([2] * 700, 500, tenant="b")
    rig.finish()
    assert [rig.outputs[each] for each in (first, second)] == [*map(rig.expected, (first, second))]
    assert rig.engine.computed_tokens < 2 * 2400


def test_a_long_output_does_not_keep_the_only_row_from_another_key():
    rig = Rig(max_num_seqs=1, block_size=16, max_model_len=1000)
    long = rig.submit([1], 900, tenant="a")
    rig.step()
    short = rig.submit([2], 5, tenant="b")
    rig.finish()
    assert list(rig.ends) == [short, long]


def test_a_prompt_that_needs_the_whole_pool_is_not_overtaken_for_ever():
    traffic = Traffic(num_blocks=64, max_num_batched_tokens=128)
    clients = [Client(str(i), 20, 10, 1) for i in range(4)]
    traffic.run(5, *clients)
    whole = traffic.rig.submit([1] * 1000, 20, tenant="large")
    traffic.run(300, *clients)
    assert (traffic.rig.ends[whole], traffic.rig.preemptions(whole)) == (End.LENGTH, 0)


@pytest.mark.parametrize("caching", [False, True])
def test_newcomers_that_come_faster_than_a_prompt_is_recomputed_let_it_go_on(caching):
    settings = {"enable_prefix_caching": caching, "max_plan_steps": 1}
    traffic = Traffic(settings, num_blocks=128, max_num_batched_tokens=64)
    rig, large = traffic.rig, traffic.rig.submit([1] * 1700, 300, tenant="large")
    for i in range(4):
        traffic.run(5)
        small = rig.submit([2 + i] * 900, 4, tenant="small")
        sent_at = traffic.steps
        while small not in rig.ends:
            traffic.run(1)
        assert traffic.steps - sent_at < 1800 // 64 + LOOKAHEAD_STEPS + 900 // 64 + 10
    assert rig.preemptions(large) == 4 and len(rig.outputs[large]) > 2 * LOOKAHEAD_STEPS


def test_outputs_that_grow_faster_than_a_prompt_is_recomputed_let_it_end():
    settings = {"enable_prefix_caching": False, "max_plan_steps": 1}
    traffic = Traffic(settings, block_size=4, num_blocks=256, max_num_batched_tokens=16)
    large = traffic.rig.submit([1] * 980, 20, tenant="large")
    traffic.run(400, Client("small", 4, 100, 1))
    assert (traffic.rig.ends.get(large), traffic.rig.preemptions(large)) == (End.LENGTH, 1)


def test_preemption_between_keys_changes_no_seeded_output():
    traffic = Traffic(check_kv=True, block_size=4, num_blocks=48, max_num_seqs=6)
    flood, other = Client("flood", 12, 60), Client("other", 20, 8, 2)
    for _ in range(6):
        traffic.run(40, flood)
        traffic.run(10, flood, other)
    rig = traffic.rig
    rig.finish()
    assert sum(map(rig.preemptions, rig.requests)) > 10
    assert all(rig.outputs[each] == rig.expected(each) for each in rig.requests)


def test_state_is_bounded_however_many_keys_come_and_go():
    rig = Rig(block_size=16, num_blocks=256)
    rig.submit([1], 3000, tenant="stays")
    for i in range(2 * MAX_DEBTS):
        rig.submit([2], 1, tenant=str(i))
        rig.step()
    shares = rig.planner.queue.shares
    assert (len(shares.weights), len(shares._debts)) == (4, MAX_DEBTS)


def test_the_load_says_what_holds_requests_back_and_whose_turn_it_is():
    rig = Rig(max_num_seqs=1)
    rig.submit([1], 9, tenant="a")
    rig.step()
    assert (rig.planner.load().blocked_by, rig.planner.load().next_tenant) == ("", "")
    rig.submit([2], tenant="a"), rig.submit([3], tenant="b")
    rig.step()
    assert (rig.planner.load().blocked_by, rig.planner.load().next_tenant) == ("sequence_cap", "b")


@pytest.mark.parametrize("limits", [{"pp_size": 2}, {"max_num_batched_tokens": 1}])
def test_a_plan_that_takes_only_some_rows_never_waits_on_the_one_without_a_block(limits):
    rig = Rig(block_size=1, num_blocks=32, **limits)
    requests = [rig.submit([i] * (20 - 9 * i), 12, tenant=str(i)) for i in range(3)]
    rig.finish()
    assert [rig.outputs[each] for each in requests] == [*map(rig.expected, requests)]


def test_a_plan_looks_at_only_a_part_of_a_queue_that_cannot_start(monkeypatch):
    rig = Rig(num_blocks=1024, max_num_batched_tokens=16)
    rig.submit([1], 50, tenant="quiet")
    for _ in range(20):  # all wait for the first one's prefix
        rig.submit_choices(100, [2] * 1000, 1, tenant="flood")
    rig.step()
    asked, should_wait = set(), rig.planner.kv_cache.should_wait
    monkeypatch.setattr(
        rig.planner.kv_cache, "should_wait", lambda state: asked.add(state) or should_wait(state)
    )
    rig.submit([3], tenant="quiet")
    rig.step()
    assert 0 < len(asked) <= MAX_CANDIDATES + 1
