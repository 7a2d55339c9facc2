"""gRPC requests that are still arriving."""

import asyncio
import itertools
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from octavo import Client
from octavo_core.errors import Overloaded
from octavo_core.pb import inference_pb2 as pb
from router.admission import uploads
from router.admission.uploads import KEPT_UPLOADS, MAX_GROWTH_BYTES, Uploads
from tests.router.scripted import ScriptedScheduler, running_router, spec, until
from tests.support.services import PATIENCE, Cluster

LIST_MODELS = "/octavo.v1.Inference/ListModels"


def fake_heap(monkeypatch, growth):
    """A heap that grows by so much each time it is measured. Returns the list of its sizes."""
    sizes, seen = itertools.count(1 << 40, growth), []
    monkeypatch.setattr(uploads, "heap_bytes", lambda: seen.append(next(sizes)) or seen[-1])
    monkeypatch.setattr(uploads, "SWEEP_SECONDS", 0.001)
    return seen


def start(watch, tenant):
    """An upload that ends when its event is set."""
    arrived = asyncio.Event()

    async def abort(error):
        arrived.set()
        raise error

    return asyncio.create_task(watch.receive(tenant, arrived.wait, abort)), arrived


async def finish(started):
    for _, arrived in started:
        arrived.set()
    return await asyncio.gather(*(task for task, _ in started), return_exceptions=True)


def test_the_heap_counts_a_buffer_only_while_it_is_held():
    before, buffer = uploads.heap_bytes(), bytearray(64 << 20)
    assert uploads.heap_bytes() - before > 48 << 20
    del buffer
    assert uploads.heap_bytes() - before < 16 << 20


async def test_any_number_of_slow_uploads_may_arrive_while_they_take_little_memory(monkeypatch):
    seen, watch = fake_heap(monkeypatch, growth=1000), Uploads()
    started = [start(watch, "a") for _ in range(50)]
    await until(lambda: len(seen) > 10)
    assert await finish(started) == [True] * 50


async def test_a_flood_keeps_its_oldest_uploads_and_another_keys_newer_one(monkeypatch):
    fake_heap(monkeypatch, growth=MAX_GROWTH_BYTES // 4)
    watch = Uploads()
    started = [start(watch, tenant) for tenant in ["flood"] * 6 + ["other"]]
    await until(lambda: started[5][0].done())
    refused = [isinstance(each, Overloaded) for each in await finish(started)]
    assert refused == [False, False, True, True, True, True, False]


async def test_a_refused_upload_is_told_why_and_the_kept_ones_are_answered(monkeypatch, caplog):
    fake_heap(monkeypatch, growth=MAX_GROWTH_BYTES // 4)
    async with ScriptedScheduler(spec("r0")) as scheduler, running_router(scheduler) as router:
        calls = [router.channel.stream_unary(LIST_MODELS)() for _ in range(KEPT_UPLOADS + 2)]
        await until(lambda: sum(call.done() for call in calls) == 2)
        for call in calls:
            if call.done():
                assert await call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
                assert f"over {MAX_GROWTH_BYTES} bytes" in await call.details()
            else:
                await call.write(b"")
                assert pb.ListModelsResponse.FromString(await call).models
    assert caplog.text.count("Overloaded on ListModels") == 2
    assert "ERROR" not in caplog.text


async def test_a_client_that_leaves_as_its_upload_is_refused_logs_no_error(monkeypatch, caplog):
    sizes = itertools.count(0, 2 * MAX_GROWTH_BYTES)

    def heap_bytes():
        if size := next(sizes):
            for call in calls:
                call.cancel()
            time.sleep(0.1)  # so gRPC knows that they have left, and the event loop does not
        return size

    monkeypatch.setattr(uploads, "heap_bytes", heap_bytes)
    async with ScriptedScheduler(spec("r0")) as scheduler, running_router(scheduler) as router:
        calls = [router.channel.stream_unary(LIST_MODELS)() for _ in range(KEPT_UPLOADS + 8)]
        await until(lambda: "Overloaded on ListModels" in caplog.text)
    assert "ERROR" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_a_router_with_two_gibibytes_to_spare_outlives_twice_that_at_once(compression):
    message = pb.EmbedRequest(model="a" * 90_000_000).SerializeToString()

    def send(_):
        with pytest.raises(grpc.RpcError) as caught:
            embed = channel.unary_unary("/octavo.v1.Inference/Embed")
            embed(message, timeout=5 * PATIENCE, compression=compression)
        return caught.value.code().name

    with Cluster() as cluster:
        scheduler = cluster.scheduler()
        cluster.fake_worker(scheduler, task="embed")
        router = cluster.router(scheduler)
        cluster.ready()
        most = psutil.Process(pid := router.process.pid).memory_info().data + (2 << 30)
        resource.prlimit(pid, resource.RLIMIT_DATA, (most, most))
        with grpc.insecure_channel(router.grpc_address) as channel, ThreadPoolExecutor(48) as pool:
            statuses = set(pool.map(send, range(48)))
        # Those that get through are refused for what they hold.
        assert statuses - {"RESOURCE_EXHAUSTED"} == {"INVALID_ARGUMENT"}
        with Client(router.grpc_address) as client:
            assert client.models()
        assert "Traceback" not in router.log
