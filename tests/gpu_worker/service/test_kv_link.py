"""A fake engine with the real step loop and KV connector, and real schedulers in this process."""

import asyncio
from threading import Event

import numpy as np
import pytest

from gpu_worker.kv_connector.entries import Entry, Key, Shape, pack
from gpu_worker.service import kv_link, scheduler_client
from gpu_worker.service.step_loop import StepLoop
from octavo_core.protocol import codec
from octavo_core.protocol.hashing import HASH_BYTES, hash_blocks
from octavo_core.protocol.kv_transfer import STATE, KVEntries, KVReport
from octavo_core.protocol.request import End, Request, Sampling, Submission
from octavo_core.runtime import rpc
from tests.gpu_worker.service.fleet import Fleet
from tests.router.scripted import until
from tests.support.fake_engine import FakeEngine, expected_output, fake_spec
from tests.support.fake_kv import FakeKV

POISON = 666
PROMPT, OTHER = list(range(1000, 1100)), list(range(2000, 2100))
HIT = 96


class HeldEngine(FakeEngine):
    """Its launches wait while `may_run` is clear."""

    def __init__(self, kv=None, **limits):
        spec = fake_spec(**{"num_blocks": 64} | limits)
        super().__init__(spec, kv=kv or FakeKV(), fail_on=POISON)
        self.may_run, self.is_held = Event(), False
        self.may_run.set()

    def launch(self, plan):
        self.is_held = not self.may_run.is_set()
        self.may_run.wait()
        return super().launch(plan)


class Worker:
    """One worker, and the scheduler that it has at the moment."""

    def __init__(self, fleet):
        self._fleet, self.scheduler = fleet, None

    async def start(self, engine):
        self.engine, loop = engine, StepLoop(lambda: engine)
        loop.start()
        self._fleet.callback(loop.stop, 60)
        self._fleet.callback(engine.may_run.set)
        self.scheduler = await self._fleet.scheduler()
        self.client = self._fleet.worker([self.scheduler.port], engine, loop=loop)
        await self.attached()

    async def attached(self):
        await until(lambda: self.scheduler.replicas)
        [self.replica] = self.scheduler.replicas.values()
        await until(lambda: not self.replica.kv.awaits_inventory)

    async def lose_scheduler(self):
        await self.scheduler.stop()
        await until(lambda: not self.client.attached)

    async def restart_scheduler(self):
        await self.lose_scheduler()
        self.engine.may_run.set()
        self.scheduler = await self._fleet.scheduler(self.scheduler.port)
        await self.attached()

    def submit(self, prompt, max_tokens=2):
        router, root = self.scheduler.connect(), bytes(HASH_BYTES)
        request = Request(
            id=0,
            prompt=np.int32(prompt),
            sampling=Sampling(max_tokens=max_tokens),
            cache_root=root,
            prompt_hashes=hash_blocks(root, prompt, 16),
        )
        self.scheduler.receive(router, [Submission(replica_id=self.replica.id, requests=[request])])
        return router

    async def hold_step_of(self, prompt):
        self.engine.may_run.clear()
        self.submit(prompt)
        await until(lambda: self.engine.is_held)

    async def run(self, prompt):
        router = self.submit(prompt)
        await until(lambda: not router.placements and self.replica.planner.idle)
        return list(codec.decode_updates((await anext(router.messages())).updates))

    async def cached_tokens(self, prompt):
        updates = await self.run(prompt)
        tokens = [token for update in updates for token in update.token_ids]
        assert tokens == expected_output(prompt, Sampling(max_tokens=2))
        return updates[0].cached_tokens


@pytest.fixture
async def worker(monkeypatch):
    monkeypatch.setattr(scheduler_client, "RETRY_SECONDS", 0.0)
    async with Fleet() as fleet:
        yield Worker(fleet)


# ---- Inventories ----


@pytest.mark.parametrize("limits", [{}, {"windows": (None, 40)}, {"snapshot_blocks": 3}])
async def test_the_cache_outlives_a_scheduler(worker, monkeypatch, limits):
    monkeypatch.setattr(kv_link, "PART_ENTRIES", 2)
    await worker.start(HeldEngine(**limits))
    await worker.cached_tokens(PROMPT)
    hit = await worker.cached_tokens(PROMPT)
    await worker.restart_scheduler()
    assert await worker.cached_tokens(PROMPT) == hit > 0


async def test_a_step_that_outlives_its_scheduler_is_kept_and_a_plan_that_never_ran_is_not(worker):
    await worker.start(HeldEngine(max_num_batched_tokens=32))
    await worker.hold_step_of(PROMPT)
    assert worker.replica.planner.in_flight > 1
    await worker.restart_scheduler()
    assert await worker.cached_tokens(PROMPT) == 32


def test_the_parts_of_an_inventory_add_up_to_it(monkeypatch):
    monkeypatch.setattr(kv_link, "PART_ENTRIES", 6)
    entries = [
        Entry(Key(0, bytes([n])), n, [n]) if n % 3 else Entry(Key(STATE, bytes([n])), n, [n, -n])
        for n in range(7)
    ]
    by_rank, shape = [entries[:3], entries, []], Shape("", 1, 1, 2)
    parts = list(kv_link.in_parts(list(map(pack, by_rank)), fake_spec(snapshot_blocks=2)))
    assert [each.more_inventory for each in parts] == [True, True, True, False]
    for rank, wanted in enumerate(by_rank):
        assert [entry for each in parts for entry in shape.unpack(each.inventory[rank])] == wanted


@pytest.mark.parametrize("blocks", [50_000, pytest.param(2_000_000, marks=pytest.mark.slow)])
async def test_an_inventory_may_be_far_larger_than_a_message(worker, monkeypatch, blocks):
    limit = "grpc.max_receive_message_length", 100_000
    monkeypatch.setattr(rpc, "SERVER_OPTIONS", [*rpc.SERVER_OPTIONS, limit])
    ids, engine = np.arange(blocks, dtype=np.int32), HeldEngine(num_blocks=blocks)
    names = [number.to_bytes(HASH_BYTES) for number in range(blocks)]
    entries = KVEntries(groups=ids * 0, names=names, depths=ids % 256 + 1, block_ids=ids)
    engine.kv_connector.attach = lambda report: report(KVReport(inventory=[entries]))
    await worker.start(engine)
    assert worker.replica.planner.kv_cache.cached_blocks == blocks
    assert await worker.cached_tokens(PROMPT) == 0


# ---- Failures ----


async def test_a_failure_that_the_scheduler_has_dealt_with_costs_no_other_prefix(worker):
    await worker.start(HeldEngine())
    await worker.run(OTHER)
    assert (await worker.run([*PROMPT, POISON]))[-1].end is End.FAILED
    await worker.restart_scheduler()
    assert [await worker.cached_tokens(each) for each in (PROMPT, OTHER)] == [0, HIT]


async def test_kv_that_failed_unknown_to_its_scheduler_is_in_no_inventory(worker, caplog):
    await worker.start(HeldEngine())
    await worker.hold_step_of([*PROMPT, POISON])
    await worker.restart_scheduler()
    assert await worker.cached_tokens(PROMPT) == 0
    assert "may hold NaN" in caplog.text
    await worker.restart_scheduler()
    assert await worker.cached_tokens(PROMPT) == HIT


# ---- Leaving ----


@pytest.mark.parametrize(("last_token", "saved"), [(5, HIT // 16), (POISON, 0)])
async def test_a_worker_saves_what_its_last_step_wrote_unless_that_failed(
    worker, tmp_path, last_token, saved
):
    await worker.start(engine := HeldEngine(FakeKV(disk_path=str(tmp_path / "kv"))))
    await worker.hold_step_of([*PROMPT, last_token])
    await worker.lose_scheduler()
    worker.client.drain()
    await asyncio.wait([worker.client.running], timeout=0.1)
    engine.may_run.set()
    await worker.client.running
    assert engine.kv_connector.store.disk.used == saved


@pytest.mark.parametrize("has_stream", [False, True])
async def test_a_worker_waits_for_peers_only_if_its_drain_moved_a_request(worker, has_stream):
    await worker.start(engine := HeldEngine())
    await worker.run(PROMPT)
    calls = []
    engine.kv_connector.leave = lambda seconds, awaits_peers: calls.append(awaits_peers)
    if has_stream:
        worker.submit(OTHER, 800)
    worker.scheduler.drain(worker.replica, 0)
    worker.client.drain()
    await worker.client.running
    assert calls == [has_stream]


@pytest.mark.parametrize("hangs", ["step", "connector"])
async def test_nothing_that_hangs_keeps_a_worker_from_leaving(worker, monkeypatch, caplog, hangs):
    monkeypatch.setattr(scheduler_client, "LEAVE_SECONDS", 0.0)
    monkeypatch.setattr(kv_link, "_OVERRUN_SECONDS", 0.05)
    await worker.start(engine := HeldEngine())
    if hangs == "step":
        await worker.hold_step_of(PROMPT)
    engine.may_run.clear()
    engine.kv_connector.leave = lambda *_: engine.may_run.wait()
    await worker.lose_scheduler()
    worker.client.drain(within=0)
    await worker.client.running
    assert "Leaving before all KV has been handed over or saved" in caplog.text
