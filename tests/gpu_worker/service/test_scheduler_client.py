"""The worker's client against real schedulers in this process."""

import asyncio
import contextlib
import hashlib
import logging
import random
import socket
from concurrent.futures import Future
from dataclasses import replace

import grpc
import numpy as np
import pytest

from gpu_worker.service import discovery, scheduler_client
from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.balance import ROUTER_HEADER
from octavo_core.protocol.features import KNOWN_FEATURES
from octavo_core.protocol.request import End, Request, Sampling, Submission
from octavo_core.runtime import rpc
from octavo_core.settings.service import ServiceSettings
from tests.gpu_worker.service.fleet import CALM, Fleet
from tests.router.scripted import until
from tests.support import fake_engine
from tests.support.fake_engine import FakeEngine, fake_spec
from tests.support.fake_worker import TimerLoop
from tests.support.services import free_port


@pytest.fixture
async def fleet():
    async with Fleet() as each:
        yield each


def submit(scheduler, replica, *prompts, max_tokens=2):
    router = scheduler.connect()
    for number, prompt in enumerate(prompts):
        request = Request(
            id=number,
            prompt=np.int32(prompt),
            sampling=Sampling(max_tokens=max_tokens),
            cache_root=b"",
            prompt_hashes=[],
            label=f"request-{number}",
        )
        scheduler.receive(router, [Submission(replica_id=replica.id, requests=[request])])
    return router


def total(clients, counter):
    name = f"octavo:worker_{counter}_total"
    return sum(client.metrics.registry.get_sample_value(name) for client in clients)


def spread(*schedulers):
    return [len(each.replicas) for each in schedulers]


async def after_surveys(monkeypatch, count):
    """Returns once the workers have looked at the schedulers so many more times."""
    done, survey = [], discovery.Discovery.lighter_than

    async def counted(*arguments):
        done.append(counts := await survey(*arguments))
        return counts

    with monkeypatch.context() as patch:
        patch.setattr(discovery.Discovery, "lighter_than", counted)
        await until(lambda: len(done) >= count)


@pytest.mark.parametrize(("bundle", "lacking"), [(b"", {"grammar"}), (b"a tokenizer", set())])
async def test_a_replica_offers_grammars_only_if_it_has_a_tokenizer(fleet, bundle, lacking):
    _, replica, _ = await fleet.attached(FakeEngine(fake_spec(bundle=bundle), bundle))
    assert KNOWN_FEATURES - replica.planner.spec.features == lacking


async def test_a_plan_with_a_field_of_a_later_release_is_not_run(fleet, monkeypatch, caplog):
    def encode_later_plan(plan, encode=codec.encode_plan):
        message = encode(plan)
        message.MergeFromString(b"\xa0\x06\x01")  # field 100
        return message

    monkeypatch.setattr(codec, "encode_plan", encode_later_plan)
    scheduler, replica, _ = await fleet.attached(engine := FakeEngine(fake_spec()))
    router = submit(scheduler, replica, [5])
    await until(lambda: not router.placements)
    updates = list(codec.decode_updates((await anext(router.messages())).updates))
    assert (updates[-1].end, engine.computed_tokens) == (End.LOST, 0)
    assert "fields that this worker does not know" in caplog.text


@pytest.mark.parametrize(
    ("error", "logged"),
    [
        ("no token can be chosen: not finite", "no token can be chosen: not finite"),
        ("the grammar failed: after 'my secret'", "the grammar failed"),
    ],
)
async def test_a_failed_request_is_counted_and_logged_once(
    fleet, monkeypatch, caplog, error, logged
):
    monkeypatch.setattr(fake_engine, "FAILURE", error)
    scheduler, replica, client = await fleet.attached(FakeEngine(fake_spec(), fail_on=666))
    router = submit(scheduler, replica, [5], [666], [6], max_tokens=20)
    await until(lambda: not router.placements and replica.planner.idle)
    lines = [(r.request_id, r.message) for r in caplog.records if r.name.endswith("failure_log")]
    assert lines == [("request-1", f"A request failed: {logged}")]
    assert total([client], "request_failures") == 1


# ---- Finding a scheduler ----


async def test_an_address_that_never_answers_delays_no_other(fleet):
    """As a scheduler's old address does, while a cached DNS answer still holds it."""
    patient, port = replace(CALM, heartbeat_timeout=3600), free_port()
    silent = fleet.enter_context(socket.create_server(("127.0.0.1", 0)))
    silent.setblocking(False)
    client = fleet.worker([silent.getsockname()[1], port], settings=patient)
    connection, _ = await asyncio.get_running_loop().sock_accept(silent)
    with connection:
        await fleet.scheduler(port)
        await until(lambda: client.attached)
        with pytest.raises(BlockingIOError):  # gRPC has not given up on the first and tried again
            silent.accept()


async def test_a_scheduler_that_has_left_the_dns_answer_is_still_tried(fleet, monkeypatch):
    # The worker must have heard from both, however busy the machine is.
    monkeypatch.setattr("gpu_worker.service.discovery._STRAGGLER_SECONDS", 30)
    first, second = await fleet.scheduler(), await fleet.scheduler()
    client = fleet.worker([first.port, second.port])
    await until(lambda: client.attached)
    monkeypatch.setattr(rpc, "resolve", lambda _: asyncio.sleep(0, set()))
    lost, left = (first, second) if first.replicas else (second, first)
    await lost.stop()
    await until(lambda: left.replicas)


async def test_a_worker_attaches_again_only_when_its_last_step_has_ended(fleet, monkeypatch):
    scheduler, replica, client = await fleet.attached(FakeEngine(fake_spec()))
    monkeypatch.setattr(TimerLoop, "abandon", lambda _: step)
    monkeypatch.setattr(scheduler_client, "RETRY_SECONDS", 0)
    step = Future()
    scheduler.detach(replica, End.LOST, "its step has not finished")
    await until(lambda: not client.attached)
    await asyncio.sleep(0.2)
    assert not client.attached
    step.set_result(None)
    await until(lambda: client.attached)


async def test_a_lost_schedulers_grammars_are_released_though_no_request_follows(fleet):
    engine = FakeEngine(fake_spec())
    scheduler, replica, _ = await fleet.attached(engine)
    engine.matchers._ready = lambda: False
    request = Request(
        id=0,
        prompt=np.int32([1, 2]),
        sampling=Sampling(max_tokens=2, grammar="a grammar"),
        cache_root=b"",
        prompt_hashes=[],
    )
    scheduler.receive(scheduler.connect(), [Submission(replica_id=replica.id, requests=[request])])
    await until(lambda: engine.matchers.by_id)
    scheduler.detach(replica, End.LOST, "it was frozen")
    await until(lambda: not engine.matchers.by_id)


async def slow_link(fleet, port, bytes_a_second):
    """A port that leads to another through a narrow link with a long buffer."""

    async def relay(reader, writer, rate):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while data := await reader.read(16 << 10):
                await asyncio.sleep(len(data) / rate)
                writer.write(data)

    async def join(near_reader, near_writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        up = relay(near_reader, far_writer, bytes_a_second)
        await asyncio.gather(up, relay(far_reader, near_writer, float("inf")))

    server = await asyncio.start_server(join, "127.0.0.1", 0, limit=64 << 20)
    fleet.callback(server.close)
    return server.sockets[0].getsockname()[1]


@pytest.mark.slow
async def test_a_worker_on_a_slow_link_attaches_at_its_first_try(fleet, caplog):
    bundle, usual = random.Random(0).randbytes(3 << 20), ServiceSettings()
    scheduler = await fleet.scheduler(settings=usual)
    port = await slow_link(fleet, scheduler.port, 200_000)
    client = fleet.worker([port], FakeEngine(fake_spec(bundle=bundle), bundle), settings=usual)
    await until(lambda: client.attached or caplog.records)
    assert not caplog.records
    assert scheduler.tokenizers == {hashlib.sha256(bundle).hexdigest(): bundle}


# ---- Moving ----


@pytest.mark.parametrize(("workers", "others", "moves"), [(8, 1, 4), (7, 2, 4), (1, 1, 0)])
async def test_workers_that_all_see_a_gap_make_only_the_moves_that_close_it(
    fleet, monkeypatch, workers, others, moves
):
    first, ports, clients = await fleet.crowded(workers, others)
    # They open together. One that came later would rightly take from those before it.
    with monkeypatch.context() as patch:
        patch.setattr(rpc, "resolve", lambda _: asyncio.sleep(0, set()))
        await after_surveys(monkeypatch, workers)
        schedulers = [first, *[await fleet.scheduler(port) for port in ports]]
    await until(lambda: max(spread(*schedulers)) - min(spread(*schedulers)) <= 1)
    await after_surveys(monkeypatch, 4 * workers)
    assert (total(clients, "moves"), sum(spread(*schedulers))) == (moves, workers)


async def test_a_worker_told_to_stay_does(fleet):
    first, port = await fleet.scheduler(), free_port()
    stayers = [fleet.worker([first.port, port]) for _ in range(3)]
    mover = fleet.worker([first.port, port], interval=0.1)
    await until(lambda: len(first.replicas) == 4)
    second = await fleet.scheduler(port)
    await until(lambda: spread(first, second) == [3, 1])
    assert (total(stayers, "moves"), total([mover], "moves")) == (0, 1)


async def test_no_worker_moves_out_of_a_routers_sight(fleet, monkeypatch):
    first, (port,), _ = await fleet.crowded(2, 1)

    async def connect_router(scheduler):
        call = (await fleet.stub(scheduler)).Connect(metadata=[(ROUTER_HEADER, "one")])
        await call.read()
        fleet.callback(call.cancel)

    await connect_router(first)
    second = await fleet.scheduler(port)
    await after_surveys(monkeypatch, 10)
    assert spread(first, second) == [2, 0]
    await connect_router(second)
    await until(lambda: spread(first, second) == [1, 1])


async def test_a_grant_keeps_other_workers_waiting_until_its_holder_goes(fleet, caplog):
    caplog.set_level(logging.INFO)
    first, (port,), _ = await fleet.crowded(2, 1)
    grant = (await fleet.stub(first)).GrantMove(pb.Empty())
    assert (await grant.read()).replicas == 2
    second = await fleet.scheduler(port)
    await until(lambda: "another replica is moving first" in caplog.text)
    assert spread(first, second) == [2, 0]
    grant.cancel()
    await until(lambda: spread(first, second) == [1, 1])


async def test_a_scheduler_refuses_a_mover_that_another_has_beaten_to_it(fleet):
    scheduler, _, _ = await fleet.attached(FakeEngine(fake_spec()))
    call, replica = (await fleet.stub(scheduler)).Attach(), codec.encode_replica(fake_spec())
    await call.write(pb.FromWorker(replica=replica, moving_from=pb.ReplicaCount(replicas=2)))
    assert (await call.code(), spread(scheduler)) == (grpc.StatusCode.ABORTED, [1])


async def test_a_worker_that_has_just_moved_still_drains(fleet):
    first, (port,), clients = await fleet.crowded(2, 1)
    second = await fleet.scheduler(port)
    await until(lambda: second.replicas)
    for client in clients:
        client.drain()
    await until(lambda: all(client.running.done() for client in clients))
    await until(lambda: spread(first, second) == [0, 0])
    assert [client.running.result() for client in clients] == [None, None]
