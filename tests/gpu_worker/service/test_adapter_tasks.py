"""A worker's adapters through a real scheduler in this process, with the fake model."""

import asyncio
from threading import Event

import pytest

from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.adapters import AdapterFault
from octavo_core.protocol.request import End, Submission
from octavo_core.settings.worker import WorkerSettings
from tests.gpu_worker.service.fleet import Fleet
from tests.router.scripted import until
from tests.support.fake_adapters import write_adapter
from tests.support.fake_engine import FakeEngine, fake_spec
from tests.support.planning import Rig


class Bench(Fleet):
    async def start(self, folder, slots=1):
        lora = WorkerSettings(enable_lora=True, allowed_lora_sources=(str(folder),))
        self.engine = FakeEngine(fake_spec(max_loras=slots), lora=lora if slots else None)
        self.service, self.replica, self.client = await self.attached(self.engine)
        self.router, self.rig = self.service.connect(), Rig(block_size=16)
        self._stub = await self.stub(self.service)
        self.digest, self._path = write_adapter(folder, "weights"), str(folder)
        return self

    async def read(self):
        call = pb.AdapterRead(replica_id=self.replica.id, name="tune", path=self._path)
        return codec.decode_adapter_reply(await self._stub.ReadAdapter(call))

    def submit(self, tokens=4, adapter=""):
        request = self.rig.request([1, 2, 3], tokens, adapter=adapter)
        submission = Submission(replica_id=self.replica.id, requests=[request])
        self.service.receive(self.router, [submission])
        return request.id

    async def end_of(self, tokens=4, adapter=""):
        self.submit(tokens, adapter)
        async for message in self.router.messages():
            for update in codec.decode_updates(message.updates):
                if update.end:
                    return update.end
        raise AssertionError("the router's stream has ended")


@pytest.fixture
async def bench():
    async with Bench() as bench:
        yield bench


async def test_steps_go_on_while_an_adapter_is_read(bench, tmp_path):
    await bench.start(tmp_path)
    began, go, read = Event(), Event(), bench.engine.host.read
    bench.engine.host.read = lambda at: (began.set(), go.wait(), read(at))[-1]
    bench.callback(go.set)
    reading = asyncio.create_task(bench.read())
    await until(began.is_set)
    assert await bench.end_of() is End.LENGTH
    assert await bench.end_of(adapter=bench.digest) is End.NO_ADAPTER
    go.set()
    assert (await reading).spec.digest == bench.digest
    assert await bench.end_of(adapter=bench.digest) is End.LENGTH


async def test_a_worker_is_told_which_adapters_requests_use(bench, tmp_path):
    await bench.start(tmp_path)
    await bench.read()
    request_id = bench.submit(4000, bench.digest)
    bench.service.tick(0.0)
    bench.service.receive(bench.router, [], aborts=[request_id])
    await until(lambda: bench.client._adapters.in_use == {bench.digest})
    bench.service.tick(0.0)
    await until(lambda: not bench.client._adapters.in_use)


async def test_a_read_ends_when_its_replica_goes_and_is_finished_for_the_next_attachment(
    bench, tmp_path
):
    await bench.start(tmp_path)
    began, go, read = Event(), Event(), bench.engine.host.read
    bench.engine.host.read = lambda at: (began.set(), go.wait(), read(at))[-1]
    bench.callback(go.set)
    reading = asyncio.create_task(bench.read())
    await until(began.is_set)
    bench.service.detach(bench.replica, End.LOST, "the test says so")
    assert (await reading).fault is (await bench.read()).fault is AdapterFault.UNAVAILABLE
    await until(lambda: bench.service.replicas)
    go.set()
    [again] = bench.service.replicas.values()
    await until(lambda: again.adapters.held == {bench.digest})


async def test_a_replica_without_slots_refuses_a_read(bench, tmp_path):
    reply = await (await bench.start(tmp_path, slots=0)).read()
    assert reply.fault is AdapterFault.NOT_ALLOWED and "--enable-lora" in reply.error
