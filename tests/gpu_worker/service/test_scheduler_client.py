"""The worker's client against a real scheduler in this process."""

import asyncio
import contextlib

import numpy as np
import pytest

from gpu_worker.service.scheduler_client import SchedulerClient
from octavo_core.protocol import codec
from octavo_core.protocol.features import KNOWN_FEATURES
from octavo_core.protocol.request import End, Request, Sampling, Submission
from octavo_core.runtime import rpc
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.service import DialSettings, ServiceSettings
from scheduler_svc.scheduler import Scheduler
from scheduler_svc.servicer import Servicer
from tests.router.scripted import until
from tests.support.fake_engine import FakeEngine, fake_spec
from tests.support.fake_worker import TimerLoop


@contextlib.asynccontextmanager
async def attached(engine):
    settings, server = ServiceSettings(heartbeat_timeout=60), rpc.new_server()
    scheduler = Scheduler(settings, PlannerSettings(), None)
    Servicer(scheduler, settings).add_to(server)
    dial = DialSettings(scheduler_address=(f"127.0.0.1:{rpc.listen(server, '127.0.0.1', 0)}",))
    await server.start()
    running = asyncio.create_task(SchedulerClient(TimerLoop(engine), settings, dial).run(engine))
    try:
        await until(lambda: scheduler.replicas)
        yield scheduler, next(iter(scheduler.replicas.values()))
    finally:
        running.cancel()
        await asyncio.wait([running])
        await server.stop(None)


@pytest.mark.parametrize(("bundle", "lacking"), [(b"", {"grammar"}), (b"a tokenizer", set())])
async def test_a_replica_offers_grammars_only_if_it_has_a_tokenizer(bundle, lacking):
    async with attached(FakeEngine(fake_spec(bundle=bundle), bundle)) as (_, replica):
        assert KNOWN_FEATURES - replica.planner.spec.features == lacking


async def test_a_plan_with_a_field_of_a_later_release_is_not_run(monkeypatch, caplog):
    def encode_later_plan(plan, encode=codec.encode_plan):
        message = encode(plan)
        message.MergeFromString(b"\xa0\x06\x01")  # field 100
        return message

    monkeypatch.setattr(codec, "encode_plan", encode_later_plan)
    engine, sampling = FakeEngine(fake_spec()), Sampling(max_tokens=2)
    request = Request(
        id=1, prompt=np.int32([5]), sampling=sampling, cache_root=b"", prompt_hashes=[]
    )
    async with attached(engine) as (scheduler, replica):
        router = scheduler.connect()
        scheduler.receive(router, [Submission(replica_id=replica.id, requests=[request])])
        await until(lambda: not router.placements)
        updates = list(codec.decode_updates((await anext(router.messages())).updates))
    assert (updates[-1].end, engine.computed_tokens) == (End.LOST, 0)
    assert "fields that this worker does not know" in caplog.text
