"""Takes one case's calls every way that was drawn, and shows that each way was really taken."""

import asyncio
from itertools import count
from random import Random

from octavo import SamplingParams
from tests.combinations.case import CONTEXT, PATTERN
from tests.combinations.features import DRAFTERS, F, ranks_of
from tests.combinations.fleet import PLAN_STEPS
from tests.fleet.traffic import until

MIN_REUSED = 64  # tokens of a prompt


class Journey:
    def __init__(self, fleet, comparison):
        self.fleet, self.case = fleet, fleet.case
        self._calls, self._featured = self.case.calls, len(self.case.featured)
        self._comparison = comparison
        self._rejected = 0  # drafts
        self._strangers = count(2)  # keys that have not been used

    async def run(self):
        stages = {F.HOST: self._from_host, F.DISK: self._from_disk, F.PULLS: self._pulled}
        stages[F.MOVES] = self._moved
        drawn = [stage for feature, stage in stages.items() if feature in self.case]
        for stage in (self._cold, self._cached, *drawn):
            await stage()
        await until(lambda: self.fleet.gauge("kv_cache_usage_perc") == 0)
        self._check_plans()

    async def _cold(self):
        prefiller = self.fleet.start("prefiller", "prefill") if F.SPLIT in self.case else None
        self._worker = await self.fleet.add("first", "decode" if prefiller else "both")
        answers = await self._crowd()
        if prefiller:
            for answer in answers:
                assert answer.receipt.transferred_tokens >= MIN_REUSED
            await self._stranger_finds_nothing()
            await self.fleet.remove(prefiller)
        await self._stranger_finds_nothing()

    async def _cached(self):
        for answer in await self._crowd():
            assert answer.usage.cached_tokens >= MIN_REUSED

    async def _from_host(self):
        await self._evict()
        await self._stranger_finds_nothing()
        for answer in await self._crowd():
            assert answer.receipt.restored_tokens >= MIN_REUSED

    async def _from_disk(self):
        await self.fleet.remove(self._worker)
        self._worker = await self.fleet.add("first")
        await self._stranger_finds_nothing()
        for answer in await self._crowd():
            assert answer.receipt.restored_tokens >= MIN_REUSED

    async def _pulled(self):
        """From the holder's lower tier, if it has one."""
        if self.case.features & {F.HOST, F.DISK}:
            await self._evict()
        holder, self._worker = self._worker, await self.fleet.add("puller")
        for index in range(len(self._calls)):
            await self._pass_turn_of(holder)
            answer = await self._ask(index)
            assert answer.receipt.replica == self._worker.id
            assert answer.receipt.transferred_tokens >= MIN_REUSED
        await self._pass_turn_of(holder)
        await self._stranger_finds_nothing()
        await self.fleet.remove(holder)

    async def _moved(self):
        leaving, decodes = self._worker, count()
        leaving.hold(lambda plan: 1 in plan.counts and next(decodes) == 3)
        asking = asyncio.create_task(self._ask(0, cache_salt="moved"))
        await until(lambda: leaving.is_held)
        self._worker = await self.fleet.add("next")
        await self.fleet.remove(leaving)
        receipt = (await asking).receipt
        assert receipt.migrations == 1
        assert receipt.transferred_tokens >= MIN_REUSED

    async def _crowd(self):
        """All the calls in the same steps. Returns the answers to the featured ones."""
        gauge, total = self.fleet.gauge, len(self._calls)
        self._worker.hold()
        asking = asyncio.gather(*map(self._ask, range(total)))
        await until(
            lambda: (
                asking.done()
                or gauge("num_requests_running") + gauge("num_requests_waiting") >= total
            )
        )
        self._worker.release()
        return (await asking)[: self._featured]

    async def _ask(self, index, key=None, **options):
        if key is None:
            key = index % 2 if F.KEYS in self.case and index < self._featured else 0
        call = self._calls[index]
        answer = await self.fleet.ask(call, key, **options)
        self._comparison.check(index, answer)
        receipt = answer.receipt
        assert receipt.adapter == (self.fleet.adapter if call.adapted else "")
        assert not call.params.regex or PATTERN.fullmatch(answer.text)
        if self.case.features & DRAFTERS and not index:
            assert receipt.accepted_tokens > 0
        self._rejected += receipt.drafted_tokens - receipt.accepted_tokens
        return answer

    async def _stranger_finds_nothing(self):
        """Another key asks what the first has asked, and some replica computes all of it."""
        if F.KEYS in self.case:
            known = len(self.fleet.plans)
            await self._ask(0, key=next(self._strangers))
            started = [new for plan in self.fleet.plans[known:] for new in plan.new_requests]
            assert min(new.computed for new in started) == 0

    async def _evict(self):
        """Enough other prompts to fill the pool even if each keeps only one group's blocks."""
        spec, rng = self._worker.spec, Random(len(self.fleet.plans))
        tokens = spec.num_blocks * spec.model.block_size
        prompts = [rng.choices(range(1, 256), k=CONTEXT - 1) for _ in range(2 + tokens // CONTEXT)]
        generate, one_token = self.fleet.clients[0].generate, SamplingParams(max_tokens=1)
        await asyncio.gather(*(generate(prompt, one_token) for prompt in prompts))

    async def _pass_turn_of(self, worker):
        """The router takes the two replicas in turn, so the next call goes to the other."""
        generate, one_token = self.fleet.clients[0].generate, SamplingParams(max_tokens=1)
        while (await generate([1], one_token)).outputs[0].receipt.replica != worker.id:
            pass

    def _check_plans(self):
        case, plans = self.case, self.fleet.plans
        assert bool(self._rejected) == bool(case.features & DRAFTERS)
        assert max(len(plan.rows) for plan in plans) > 1
        single = F.MULTI_STEP not in case or case.features & {*DRAFTERS, F.PIPELINE}
        assert max(plan.steps for plan in plans) == (1 if single else PLAN_STEPS)
        matchers = {}  # by row
        for plan in plans:
            matchers |= {new.row: new.matcher for new in plan.new_requests}
            assert plan.steps == 1 or not any(matchers[row] for row in plan.rows)
        spec = self._worker.spec
        assert len(spec.kv.addresses) == ranks_of(case.features)
        assert (spec.pp_size > 1) == (F.PIPELINE in case)
        assert spec.attention_ranks == 1 + (F.ATTENTION_RANKS in case)
        for attention_rank in range(spec.attention_ranks):
            assert matchers.keys() & spec.rows_of(attention_rank)
