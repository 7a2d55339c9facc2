"""Prefill and decode apart, in real processes, with either side lost at the worst moment.

Most workers are fakes with the real connector and transport. A step that reads a wrong block fails.
"""

import contextlib
import random
import signal
from collections import Counter
from dataclasses import replace

import httpx2
import pytest
from redis import Redis

from kv_registry.prefix_keys import indexed_prefixes
from octavo import SamplingParams
from octavo_core.errors import RequestFailed
from octavo_core.protocol.hashing import cache_root, hash_blocks
from octavo_core.protocol.request import Sampling
from scheduler_svc.core.kv_loads.rates import MIN_SAMPLES
from tests.fleet.real_workers import WORKER as REAL_WORKER
from tests.fleet.real_workers import small_model
from tests.fleet.traffic import Streams, assert_undisturbed, connect, expect_replicas, until
from tests.support.fake_adapters import write_adapter
from tests.support.fake_engine import expected_output
from tests.support.held_worker import ARRIVED
from tests.support.scraping import metric
from tests.support.services import PATIENCE, Cluster

PROMPT, BLOCK = 1000, 16
WHOLE_BLOCKS = PROMPT // BLOCK * BLOCK
POISON = 7
ROLES = "prefill", "decode"
QUICK = {"bundle": b"", "max_num_batched_tokens": 100, "drain_timeout": 0}
HELD = {"module": "tests.support.held_worker"}
# Where the prefill replica and the decoder stand still.
STAGES = {
    "starting": ({"hold_steps_at": 0}, {"hold_steps_at": 0}),
    "computing": ({"hold_steps_at": PROMPT // 2}, {"hold_steps_at": 0}),
    "sending": ({}, {"hold_steps_at": 0, "hold_link": True}),
    "decoding": ({}, {"hold_steps_at": PROMPT - WHOLE_BLOCKS + 1}),
}
KEYS = "keys: [{name: team, key: sk-team, tokens_per_minute: 1500}, {name: other, key: sk-other}]"
SOUND = {"names": 2, "api_key": "sk-other", "model": "fake"}  # its adapter is listed too


def long_calls(count=1, length=PROMPT, max_tokens=20):
    params = {"temperature": 1.0, "max_tokens": max_tokens, "ignore_eos": True}
    return [
        (random.choices(range(100, 9000), k=length), SamplingParams(seed=seed, **params))
        for seed in range(count)
    ]


class Fleet:
    """Each role has a scheduler of its own, so its metrics are that role's."""

    def __init__(self, cluster, router=None, prefill=None, **flags):
        self.cluster = cluster
        self.schedulers = {
            "prefill": cluster.scheduler(**flags, **prefill or {}),
            "decode": cluster.scheduler(**flags),
        }
        self.router = cluster.router(list(self.schedulers.values()), **router or {})
        self.workers = {role: [] for role in ROLES}

    def add(self, *roles, **options):
        for role in roles:
            worker = self.cluster.fake_worker(self.schedulers[role], role=role, **QUICK | options)
            self.workers[role].append(worker)

    @contextlib.asynccontextmanager
    async def client(self, names=1, **options):
        replicas = names * sum(map(len, self.workers.values()))
        async with await connect(self.router, replicas, **options) as client:
            yield client
        self.cluster.assert_no_traceback()

    def count(self, role, name):
        return metric(self.schedulers[role], name) or 0

    def computed(self):
        return Counter({role: self.count(role, "prefill_tokens_total") for role in ROLES})

    def outcomes(self, *names):
        return [metric(self.router, "long_prompts_total", outcome=name) or 0 for name in names]

    async def until_idle(self, role):
        held = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        await until(lambda: not any(self.count(role, name) for name in held))

    def add_held(self, stage):
        for role, options in zip(ROLES, STAGES[stage], strict=True):
            self.add(role, **HELD, **options)

    async def reach(self, stage, streams):
        """Wait until the only call has come to where `add_held` stops it."""
        if stage == "starting":
            await until(lambda: self.count("prefill", "num_requests_running"))
        elif stage == "decoding":
            await streams.reach(1)
        else:
            await until(lambda: ARRIVED in self.workers["decode"][0].log)
        if stage == "sending":
            await self.until_idle("prefill")

    def release(self):
        for role in ROLES:
            self.workers[role][0].signal(signal.SIGUSR2)


@pytest.fixture(scope="module")
def sound():
    with Cluster() as cluster:
        (keys := cluster.folder / "keys.yaml").write_text(KEYS)
        redis = {"redis_url": cluster.redis().ready().url}
        fleet = Fleet(cluster, redis | {"redis_timeout": 5, "api_keys_file": keys}, **redis)
        fleet.redis_url = redis["redis_url"]
        fleet.digest = write_adapter(cluster.folder / "tune", "weights")
        lora = {"enable_lora": True, "lora_modules": f"tune={cluster.folder / 'tune'}"}
        fleet.add(*ROLES, token_seconds=0.0001, **lora)
        yield fleet
        print(cluster.logs())


@pytest.fixture(scope="module")
def services():
    with Cluster() as cluster:
        yield Fleet(cluster, heartbeat_timeout=2)
        print(cluster.logs())


@pytest.fixture
async def pair(services, stage):
    """New workers, of whose rates nothing is known."""
    services.add_held(stage)
    yield services
    for role in ROLES:
        services.workers[role].pop().kill()
    await until(lambda: not services.router.healthy())


@pytest.mark.parametrize("model", ["fake", "tune"])
async def test_long_prompt_is_computed_once_on_one_side_and_decoded_on_the_other(sound, model):
    [(prompt, params)] = long_calls()
    adapter = sound.digest if model == "tune" else ""
    async with sound.client(**SOUND) as client:
        before = sound.computed()
        result = await client.generate(prompt, replace(params, n=3), model=model)
    for choice, output in enumerate(result.outputs):
        sampling = Sampling(max_tokens=20, temperature=1.0, seed=0, choice=choice)
        assert output.token_ids == expected_output(prompt, sampling, adapter=adapter)
    assert result.num_cached_tokens == WHOLE_BLOCKS
    assert sum(each.receipt.transferred_tokens for each in result.outputs) == WHOLE_BLOCKS
    assert sound.computed() - before == {"prefill": PROMPT, "decode": 3 * (PROMPT - WHOLE_BLOCKS)}


async def test_short_prompt_stays_on_the_decoder(sound):
    asked = long_calls(length=511)
    async with sound.client(**SOUND) as client:
        before = sound.computed()
        assert_undisturbed(await Streams(client, asked).finish(), asked)
    assert sound.computed() - before == {"decode": 511}


async def test_key_pays_once_for_a_split_call_and_shares_its_kv_with_no_other(sound):
    [(prompt, params)] = long_calls()
    body = {"model": "fake", "prompt": prompt, "max_tokens": 20, "n": 2, "ignore_eos": True}

    def post(**more):
        url, headers = f"{sound.router.http_url}/v1/completions", {"x-api-key": "sk-team"}
        return httpx2.post(url, json=body | more, headers=headers, timeout=PATIENCE)

    async with sound.client(**SOUND) as client:
        await client.generate(prompt, params)
    before, reply = sound.computed(), post().json()
    assert (sound.computed() - before)["prefill"] == PROMPT
    usage = {"prompt_tokens": PROMPT, "completion_tokens": 40, "total_tokens": PROMPT + 40}
    assert usage.items() <= reply["usage"].items()
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == WHOLE_BLOCKS
    names = "requests", "prompt_tokens", "cached_tokens", "generation_tokens"
    counted = [metric(sound.router, f"key_{name}_total", key="team") for name in names]
    assert counted == [1, PROMPT, WHOLE_BLOCKS, 40]
    assert post(prompt=prompt[:300]).is_success  # which a key charged twice could not afford
    assert post().status_code == 429


@pytest.mark.slow
async def test_leg_pulls_the_earlier_turn_from_the_decoder(sound):
    [(turn, params)] = long_calls(length=500)
    async with sound.client(**SOUND) as client:
        [output] = (await client.generate(turn, params)).outputs
        root = cache_root(output.receipt.system_fingerprint, tenant="name:other")
        deepest, *_ = indexed_prefixes(hash_blocks(root, turn, BLOCK))
        with Redis.from_url(sound.redis_url) as index:
            await until(lambda: index.exists(b"octavo:p:" + deepest.hash))
        before, asked = sound.computed(), [(turn + long_calls()[0][0], params)]
        streams = await Streams(client, asked).finish()
    assert_undisturbed(streams, asked)
    assert PROMPT - BLOCK < streams.receipts[0].transferred_tokens < PROMPT + BLOCK
    assert streams.deltas[0][-1].usage.cached_tokens == (500 + PROMPT - 1) // BLOCK * BLOCK
    assert (sound.computed() - before)["prefill"] < PROMPT + BLOCK


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("how", ["SIGKILL", "SIGSTOP", "SIGTERM"])
@pytest.mark.parametrize(("lost", "other"), [ROLES, ROLES[::-1]])
async def test_other_side_does_the_whole_job_when_one_is_lost(pair, lost, other, how, stage):
    asked, later = long_calls(), long_calls(length=520, max_tokens=2)
    async with pair.client() as client:
        await pair.reach(stage, streams := Streams(client, asked))
        pair.workers[lost][0].signal(getattr(signal, how))
        pair.release()
        assert_undisturbed(await streams.finish(), asked)
        if lost == "prefill" and stage != "starting":  # what had arrived was used
            assert streams.receipts[0].transferred_tokens > 0
        await expect_replicas(client, 1)
        assert_undisturbed(await Streams(client, later).finish(), later)
        await pair.until_idle(other)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["computing"])
async def test_kv_is_pulled_while_it_is_made_and_a_cancelled_call_frees_both_legs(pair, stage):
    async with pair.client() as client:
        await pair.reach(stage, streams := Streams(client, long_calls()))
        assert pair.computed()["prefill"] < PROMPT and pair.count("decode", "kv_cache_usage_perc")
        await streams.cancel()
        for role in ROLES:
            await pair.until_idle(role)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["sending"])
async def test_cancelled_call_ends_its_transfer(pair, stage):
    async with pair.client() as client:
        await pair.reach(stage, streams := Streams(client, long_calls()))
        await streams.cancel()
        await pair.until_idle("decode")


@pytest.mark.slow
async def test_decoder_goes_on_when_the_prefill_replicas_scheduler_dies(cluster):
    fleet, asked = Fleet(cluster), long_calls()
    fleet.add_held("computing")
    async with fleet.client() as client:
        await fleet.reach("computing", streams := Streams(client, asked))
        fleet.schedulers["prefill"].kill()
        fleet.release()
        assert_undisturbed(await streams.finish(), asked)


@pytest.mark.slow
async def test_next_decoder_follows_the_same_leg(cluster):
    fleet, asked = Fleet(cluster), long_calls()
    fleet.add_held("computing")
    async with fleet.client() as client:
        await fleet.reach("computing", streams := Streams(client, asked))
        fleet.add("decode", **HELD)
        await expect_replicas(client, 3)
        fleet.workers["decode"][0].kill()
        await until(lambda: ARRIVED in fleet.workers["decode"][1].log)
        fleet.release()
        assert_undisturbed(await streams.finish(), asked)
    assert streams.receipts[0].transferred_tokens >= PROMPT // 2 - 100
    assert fleet.count("prefill", "prefix_cache_queries_total") == PROMPT


@pytest.mark.slow
async def test_broken_prefill_replica_fails_no_request_and_is_taken_out(cluster):
    fleet, asked = Fleet(cluster), long_calls(2)
    fleet.add("prefill", fail_all=True)
    fleet.add("decode")
    async with fleet.client() as client:
        assert_undisturbed(await Streams(client, asked).finish(), asked)
        await expect_replicas(client, 1)
        assert metric(fleet.router, "replicas_ejected") == 1


@pytest.mark.slow
async def test_full_prefill_replica_leaves_its_prompts_to_the_decoder(cluster):
    fleet, asked = Fleet(cluster, prefill={"max_queued_requests": 1}), long_calls(4)
    fleet.add("prefill", max_num_seqs=1, token_seconds=0.001)
    fleet.add("decode")
    async with fleet.client() as client:
        streams = await Streams(client, asked).finish()
    assert_undisturbed(streams, asked)
    assert {each.transferred_tokens for each in streams.receipts} == {0, WHOLE_BLOCKS}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheduler", "worker"), [({"enable_prefix_caching": False}, {}), ({}, {"layout": "other"})]
)
async def test_prompt_is_not_split_if_its_kv_could_not_be_used(cluster, scheduler, worker):
    fleet, asked = Fleet(cluster, **scheduler), long_calls()
    fleet.add("prefill", **worker)
    fleet.add("decode")
    async with fleet.client() as client:
        assert_undisturbed(await Streams(client, asked).finish(), asked)
    assert fleet.outcomes("split", "no_replica") == [0, 1]
    assert +fleet.computed() == {"decode": PROMPT}


@pytest.mark.slow
async def test_prompt_that_kills_replicas_takes_no_more_than_it_would_unsplit(cluster):
    fleet = Fleet(cluster)
    fleet.add(*ROLES, *ROLES, "decode", crash_on=POISON)
    async with fleet.client() as client:
        with pytest.raises(RequestFailed, match="3 replicas were lost"):
            await client.generate([POISON] * PROMPT, SamplingParams(max_tokens=4))
        await expect_replicas(client, 2)
    alive = {role: sum(w.process.poll() is None for w in ws) for role, ws in fleet.workers.items()}
    assert alive == {"prefill": 1, "decode": 1}


@pytest.mark.slow
async def test_router_stops_splitting_once_it_has_measured_a_slow_link(cluster):
    fleet = Fleet(cluster)
    # A prompt takes 0.1 s to compute, and 2 s to send.
    fleet.add(*ROLES, token_seconds=0.0001, token_bytes=1000, link_rate=500_000)
    async with fleet.client() as client:
        for _ in range(MIN_SAMPLES + 2):
            asked = long_calls()
            assert_undisturbed(streams := await Streams(client, asked).finish(), asked)
    assert all(fleet.outcomes("split", "slow_link")) and not streams.receipts[0].transferred_tokens


@pytest.mark.slow
async def test_served_model_keeps_its_grammar_penalties_seed_and_logprobs_when_split(cluster):
    flags = {"data_parallel_size": 2, "prefill_replicas": 1, "split_min_tokens": 64}
    server = cluster.serve(small_model(cluster), **flags, **REAL_WORKER)
    [(prompt, _)] = long_calls(length=100)
    params = SamplingParams(
        n=2, seed=5, temperature=1.0, regex="[a-f]{12}", repetition_penalty=1.5, logprobs=2
    )
    async with await connect(server, 2) as client:
        split = await client.generate(prompt, params)
        # With the prompt's logprobs it reads no cache, so the decoder computes all of it.
        whole = await client.generate(prompt, replace(params, prompt_logprobs=0))
    assert [sum(o.receipt.transferred_tokens for o in r.outputs) for r in (split, whole)] == [96, 0]
    for ours, theirs in zip(split.outputs, whole.outputs, strict=True):
        assert ours.token_ids == theirs.token_ids and len(ours.text) == 12
        assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=1e-4)
        assert list(map(set, ours.logprobs)) == list(map(set, theirs.logprobs))
