"""Prompts with images, through real routers and schedulers to fake workers that come and go.

A fake's tokens depend on its images, and it fails a plan that reads one that it was not sent.
"""

import asyncio
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import httpx2
import pytest
from redis import Redis

from octavo import Client, SamplingParams
from octavo_core.api.limits import MAX_IMAGE_BYTES, MAX_PROMPT_IMAGE_BYTES
from octavo_core.errors import InvalidRequest, Overloaded, RequestFailed
from octavo_core.protocol.hashing import image_digest
from octavo_core.protocol.images import ImageSpan
from octavo_core.protocol.request import Sampling
from tests.fleet.traffic import Streams, connect, until
from tests.support.fake_engine import expected_output
from tests.support.fake_images import (
    BROKEN,
    BROKEN_ERROR,
    HANGS,
    KILLS,
    LENGTH,
    TOKEN_ID,
    fake_expansion,
    fake_image,
)
from tests.support.image_host import ImageHost
from tests.support.image_prompts import data_url
from tests.support.scraping import get, metric
from tests.support.services import PATIENCE, Cluster, wait_for

CALM = {"heartbeat_timeout": 30}
WORKER = {"images": True, "drain_timeout": 0, **CALM}
HELD = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "image_memory_bytes"


def new_image(more=b"", lengths=(LENGTH,)):
    return fake_image(os.urandom(8) + more, lengths)


def chat(*files, text="What is this?"):
    parts = [{"type": "image", "image": file} for file in files]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def params(tokens=4):
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)


def expected(ids, files, tokens=4):
    """The reply to a prompt with these ids, worked out from the files' own bytes."""
    runs = groupby(enumerate(ids), key=lambda each: each[1] == TOKEN_ID)
    starts, spans = [next(run)[0] for is_image, run in runs if is_image], []
    for file in files:
        count = len(lengths := fake_expansion(file).lengths)
        own, starts = tuple(starts[:count]), starts[count:]
        spans.append(ImageSpan(digest=image_digest(file), starts=own, lengths=lengths))
    return expected_output(ids, Sampling(max_tokens=tokens), images=spans)


def post(router, path, *urls, **fields):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    messages = [{"role": "user", "content": [{"type": "text", "text": "Look."}, *parts]}]
    body = {"messages": messages, "max_tokens": 4, "temperature": 0, **fields}
    return httpx2.post(router.http_url + path, json=body, timeout=PATIENCE, trust_env=False)


def assert_nothing_is_held(cluster, *schedulers):
    for scheduler in schedulers:
        wait_for(
            lambda s=scheduler: not any(metric(s, name) for name in HELD), "an empty scheduler"
        )
        assert metric(scheduler, "image_memory_bytes") == 0
    cluster.assert_no_traceback()


# ---- A fleet that stays sound ----


@pytest.fixture(scope="module")
def sound():
    """Four replicas, and no Redis. The domains are given as vLLM's users give them."""
    with Cluster() as cluster, ImageHost() as cluster.host:
        cluster.the_scheduler = scheduler = cluster.scheduler(**CALM)
        words = "--allowed-media-domains", "localhost", cluster.host.address
        words += "--scheduler-address", scheduler.grpc_address
        cluster.the_router = cluster.octavo("router", *words, **CALM)
        cluster.fake_worker(scheduler, replicas=4, **WORKER)
        cluster.ready()
        yield cluster
        assert_nothing_is_held(cluster, scheduler)
        assert "died or hung" not in cluster.the_router.log
        assert not metric(cluster.the_router, "replica_failures_total")


@pytest.fixture
def router(sound):
    return sound.the_router


@pytest.fixture
def client(router):
    with Client(router.grpc_address, timeout=PATIENCE) as opened:
        yield opened


def calls(router):
    return metric(router, "image_calls_total") or 0


def test_a_reply_follows_from_its_images_and_each_is_expanded_once(router, client):
    one, two, before = new_image(), new_image(lengths=(40, 24, 8)), calls(router)
    for files in ([one, two, one], [two, one]):
        [output] = client.chat(chat(*files), params()).outputs
        assert output.token_ids == expected(client.tokenize(chat(*files)), files)
    assert calls(router) - before == 2
    client.chat(chat(one), params(), cache_salt="another user")
    assert calls(router) - before == 3


def test_a_second_question_goes_where_the_first_went_and_other_images_spread(client):
    replicas = set()
    for _ in range(12):
        file = new_image()
        [first], [second] = (
            client.chat(chat(file, text=text * 20), params()).outputs for text in (" Who?", " Why?")
        )
        assert first.receipt.replica == second.receipt.replica
        assert first.usage.cached_tokens == 0 and second.usage.cached_tokens >= LENGTH
        replicas.add(first.receipt.replica)
    assert len(replicas) > 1


def test_a_broken_image_is_a_400_by_its_field_wherever_it_is_sent(router, client):
    urls = data_url(new_image()), data_url(new_image(BROKEN)), data_url(new_image(BROKEN))
    for path in ("/v1/chat/completions", "/tokenize"):
        reply = post(router, path, *urls)
        assert reply.status_code == 400
        assert reply.json()["error"]["message"] == f"messages[0].content[2]: {BROKEN_ERROR}"
    with pytest.raises(InvalidRequest, match=re.escape(f"content[0]: {BROKEN_ERROR}")):
        client.chat(chat(new_image(BROKEN)), params())


def test_a_remote_image_is_the_same_as_its_data_and_comes_only_from_an_allowed_host(sound, router):
    url = sound.host.offer(file := new_image())
    replies = [post(router, "/v1/chat/completions", each).json() for each in (url, data_url(file))]
    assert replies[0]["choices"][0]["message"] == replies[1]["choices"][0]["message"]
    assert replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"] >= LENGTH
    assert metric(router, "image_fetched_bytes_total") >= len(file)
    with ImageHost("127.0.0.2") as other:
        hop = sound.host.offer(status=302, location=other.offer(file))
        refused = post(router, "/v1/chat/completions", f"{hop}?token=s3cret")
    assert refused.status_code == 400 and "--allowed-media-domains" in refused.text
    assert other.connections == 0 and "s3cret" not in refused.text + router.log


def test_explain_says_that_a_request_waits_for_its_image(sound, router):
    url = sound.host.offer(new_image(), stalls=True)

    def explained():
        return get(router, "/explain?request_id=slow-host").text

    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(post, router, "/v1/chat/completions", url, request_id="slow-host")
        wait_for(lambda: "to fetch its images" in explained())
        sound.host.released.set()
    assert reply.result().status_code == 200
    wait_for(lambda: '"images"' in explained())


def test_model_lists_say_how_many_images_a_prompt_may_hold(router, client):
    assert get(router, "/v1/models").json()["data"][0]["max_images"] == 100
    assert client.models()[0].max_images == 100


@pytest.mark.slow
def test_the_largest_prompts_pass_every_limit_on_messages_together(router, client):
    sizes = [MAX_IMAGE_BYTES] * 3 + [MAX_PROMPT_IMAGE_BYTES - 3 * MAX_IMAGE_BYTES]
    lead = new_image().ljust(sizes[0])  # so that all go to one replica
    ids = client.tokenize(chat(*[new_image()] * len(sizes)))

    def ask(_):
        files = [lead, *(new_image().ljust(size) for size in sizes[1:])]
        [output] = client.chat(chat(*files), params()).outputs
        assert output.token_ids == expected(ids, files)
        return files

    with ThreadPoolExecutor(5) as threads:
        files, *_ = threads.map(ask, range(5))
    assert post(router, "/v1/chat/completions", *map(data_url, files)).status_code == 200


# ---- Fleets that change ----


class Chats:
    """Streams, each about two images of its own."""

    async def start(self, client, count=6, tokens=200):
        files = [[new_image(), new_image(lengths=(50, 30))] for _ in range(count)]
        prompts = [await client.tokenize(chat(*each)) for each in files]
        self.wanted = [expected(*pair, tokens) for pair in zip(prompts, files, strict=True)]
        self.streams = Streams(client, [(chat(*each), params(tokens)) for each in files])
        return self

    async def finish(self):
        assert (await self.streams.finish()).tokens == self.wanted
        return self.streams.receipts


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["worker", "scheduler"])
async def test_streams_with_images_go_on_unchanged_after_a_kill(cluster, victim):
    schedulers = [cluster.scheduler(**CALM) for _ in range(2)]
    router = cluster.router(schedulers, **CALM)
    worker = cluster.fake_worker(schedulers[0], step_seconds=0.02, **WORKER)
    async with await connect(router, 1) as client:
        chats = await Chats().start(client, tokens=400)
        await chats.streams.reach(3)
        (worker if victim == "worker" else schedulers[0]).kill()
        cluster.fake_worker(schedulers[1], **WORKER)
        assert {each.migrations for each in await chats.finish()} == {1}
        fresh = await Chats().start(client, 1, 4)
        await fresh.finish()
    assert_nothing_is_held(cluster, *schedulers[victim == "scheduler" :])


@pytest.mark.slow
async def test_a_drain_moves_the_kv_of_images_and_a_requeue_their_files(cluster):
    scheduler = cluster.scheduler(**CALM)
    router = cluster.router(scheduler, **CALM)
    busy = {"kv": True, "step_seconds": 0.05, "token_seconds": 1e-3, "max_num_seqs": 2}
    first = cluster.fake_worker(scheduler, **WORKER, **busy)
    async with await connect(router, 1) as client:
        chats = await Chats().start(client, 4, 1500)
        await until(lambda: sum(map(bool, chats.streams.tokens)) == 2)
        cluster.fake_worker(scheduler, kv=True, token_seconds=1e-3, **WORKER)
        await chats.streams.reach(1)
        first.signal(signal.SIGTERM)
        receipts = await chats.finish()
    assert sorted(each.route_reason == "requeue" for each in receipts) == [False] * 2 + [True] * 2
    assert sum(each.transferred_tokens >= LENGTH + 80 for each in receipts) == 2
    assert_nothing_is_held(cluster, scheduler)


@pytest.mark.slow
async def test_a_split_computes_the_images_on_the_prefill_replica(cluster):
    schedulers = {role: cluster.scheduler(**CALM) for role in ("prefill", "decode")}
    router = cluster.router(list(schedulers.values()), **CALM)
    for role, scheduler in schedulers.items():
        cluster.fake_worker(scheduler, role=role, token_seconds=1e-4, **WORKER)
    async with await connect(router, 2) as client:
        files = [new_image(lengths=(400, 400)), new_image()]
        [output] = (await client.chat(chat(*files), params(20))).outputs
        assert output.token_ids == expected(await client.tokenize(chat(*files)), files, 20)
    assert output.receipt.transferred_tokens >= 800 + LENGTH - 16
    assert metric(schedulers["decode"], "prefill_tokens_total") <= 32
    assert_nothing_is_held(cluster, *schedulers.values())


@pytest.mark.slow
async def test_with_redis_a_question_finds_an_image_that_lies_deep_in_its_prompt(cluster):
    redis = {"redis_url": cluster.redis().ready().url}
    scheduler = cluster.scheduler(**redis, **CALM)
    router = cluster.router(scheduler, redis_timeout=PATIENCE, **redis, **CALM)
    cluster.fake_worker(scheduler, replicas=4, **WORKER)

    def prefixes():
        with Redis.from_url(redis["redis_url"]) as index:
            return len(index.keys("octavo:p:*"))

    async with await connect(router, 4) as client:
        for number in range(4):
            system = [{"role": "system", "content": f" {number}" * 200}]
            file, known = new_image(lengths=(500,)), prefixes()
            [first] = (await client.chat(system + chat(file, text="Who?"), params())).outputs
            await until(lambda known=known: prefixes() > known)
            [second] = (await client.chat(system + chat(file, text="Why?"), params())).outputs
            assert second.receipt.replica == first.receipt.replica
            assert second.receipt.route_reason == "prefix"
            assert second.usage.cached_tokens >= 0.9 * second.usage.prompt_tokens


@pytest.mark.slow
async def test_an_image_that_kills_workers_gets_two_however_often_it_is_sent(cluster):
    scheduler = cluster.scheduler(**CALM)
    router = cluster.router(scheduler, **CALM)
    workers = [cluster.fake_worker(scheduler, **WORKER) for _ in range(3)]
    async with await connect(router, 3) as client:
        lethal = chat(new_image(KILLS))
        for _ in range(3):
            with pytest.raises(
                RequestFailed, match=r"2 replicas died .* messages\[0\].content\[0\]"
            ):
                await client.chat(lethal, params())
        await (await Chats().start(client, 2, 4)).finish()
    assert sum(each.process.poll() is None for each in workers) == 1
    assert_nothing_is_held(cluster, scheduler)


@pytest.mark.slow
async def test_an_image_is_expanded_elsewhere_if_its_replica_is_frozen(cluster):
    scheduler = cluster.scheduler(heartbeat_timeout=PATIENCE)
    router = cluster.router(scheduler, **CALM)
    frozen = cluster.fake_worker(scheduler, **WORKER)
    async with await connect(router, 1) as client:
        frozen.signal(signal.SIGSTOP)
        counting = asyncio.create_task(client.tokenize(chat(new_image())))
        await until(lambda: metric(scheduler, "image_memory_bytes"))
        cluster.fake_worker(scheduler, **WORKER)
        assert (await counting).count(TOKEN_ID) == LENGTH
    frozen.kill()
    assert_nothing_is_held(cluster, scheduler)


@pytest.mark.slow
async def test_a_scheduler_that_is_full_of_images_refuses_more_and_still_serves_text(cluster):
    scheduler = cluster.scheduler(max_image_memory=1, **CALM)
    router = cluster.router(scheduler, **CALM)
    worker = cluster.fake_worker(scheduler, **WORKER)
    async with await connect(router, 1) as client:
        await client.tokenize(known := chat(new_image()))
        stuck = asyncio.create_task(client.tokenize(chat(new_image(HANGS).ljust(1 << 20))))
        await until(lambda: metric(scheduler, "image_memory_bytes"))
        for messages in (known, chat(new_image())):
            with pytest.raises(Overloaded, match="--max-image-memory"):
                await client.chat(messages, params())
        await client.chat(chat(), params())
        stuck.cancel()
    worker.kill()
    assert_nothing_is_held(cluster, scheduler)
