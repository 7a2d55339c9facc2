"""The public gRPC port, through stock stubs."""

import asyncio
import threading

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from octavo_core.errors import StartupError
from octavo_core.pb import inference_pb2 as pb
from octavo_core.protocol.request import End
from octavo_core.settings.router import RouterSettings
from octavo_core.settings.service import ServiceSettings
from octavo_core.text.tokenizer import Tokenizer
from router import preparer
from router.grpc_server import GrpcServer
from tests.router.scripted import ScriptedScheduler, running_router, spec, until
from tests.support.fake_engine import smollm_bundle

Code = grpc.StatusCode


def request(ids=(1, 2, 3), **sampling):
    return pb.GenerateRequest(tokens={"ids": ids}, sampling={"max_tokens": 8} | sampling)


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await (call.read() if hasattr(call, "read") else call)
    return caught.value.code(), caught.value.details()


async def health(router):
    reply = await health_pb2_grpc.HealthStub(router.channel).Check(health_pb2.HealthCheckRequest())
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)


@pytest.fixture
async def plain():
    async with ScriptedScheduler(spec("r0")) as scheduler, running_router(scheduler) as router:
        yield scheduler, router


@pytest.fixture
async def with_text():
    bundle = smollm_bundle()
    replicas = [spec(name, bundle=bundle) for name in ("r0", "r1")]
    async with ScriptedScheduler(*replicas, bundle=bundle) as s, running_router(s) as router:
        yield s, router, *router.dispatcher.routing.fleet.tokenizers.by_digest.values()


async def test_a_connection_past_the_limit_is_closed_until_a_place_is_free():
    async def answers(port):
        own_connection = [("grpc.use_local_subchannel_pool", 1)]
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", own_connection) as channel:
            try:
                await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            except grpc.aio.AioRpcError as error:
                assert error.code() == Code.UNAVAILABLE
                return False
            return True

    limit = {"max_grpc_connections": 1}
    async with ScriptedScheduler(spec("r0")) as s, running_router(s, **limit) as router:
        assert await health(router) == "SERVING"
        assert not await answers(router.port)
        assert await health(router) == "SERVING"
        await router.channel.close()
        async with asyncio.timeout(60):
            while not await answers(router.port):  # noqa: ASYNC110
                await asyncio.sleep(0.01)


async def test_health_follows_the_replicas(plain):
    scheduler, router = plain
    assert await health(router) == "SERVING"
    scheduler.announce()
    await until(lambda: not router.replicas())
    assert await health(router) == "NOT_SERVING"


async def test_tokenizer_is_fetched_once_and_serves_tokenize(with_text):
    scheduler, router, _ = with_text
    scheduler.announce(*scheduler.replicas, spec("r2", name="other", bundle=scheduler.bundle))
    await until(lambda: router.replicas() == 3)
    reply = await router.stub.Tokenize(pb.TokenizeRequest(model="other", prompt="Hello world"))
    assert (list(reply.token_ids), reply.max_model_len) == ([19556, 905], 4096)
    models = (await router.stub.ListModels(pb.ListModelsRequest())).models
    assert [(model.name, model.replicas) for model in models] == [("m", 2), ("other", 1)]
    assert scheduler.fetches == 1


async def test_tokenizer_that_does_not_match_its_digest_is_not_used(caplog):
    bundle = smollm_bundle()
    async with (
        ScriptedScheduler(spec("r0", bundle=bundle), bundle=bundle + b" ") as scheduler,
        running_router(scheduler, wait=False) as router,
    ):
        await until(lambda: "do not match their digest" in caplog.text)
        assert await health(router) == "NOT_SERVING"
        scheduler.bundle = bundle
        await until(router.replicas)


async def test_stop_string_aborts_the_request(with_text):
    scheduler, router, tokenizer = with_text
    call = router.stub.Generate(request(stop=["two"]))
    _, [running] = await scheduler.submission()
    scheduler.send(running, tokenizer.encode("one two three"))
    responses = [response async for response in call]
    assert ("".join(r.text for r in responses), responses[-1].finish_reason) == ("one ", "stop")
    await until(lambda: scheduler.aborts == [running.id])


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("cause", ["cancel", "deadline", "disconnect"])
async def test_call_that_ends_early_is_aborted(plain, cause, started, caplog):
    scheduler, router = plain
    call = router.stub.Generate(request(), timeout=1 if cause == "deadline" else None)
    _, [running] = await scheduler.submission()
    if started:
        scheduler.send(running, [5])
        await call.read()
    if cause == "cancel":
        call.cancel()
    elif cause == "disconnect":
        await router.channel.close()
    await until(lambda: scheduler.aborts == [running.id])
    assert router.dispatcher.open_requests == 0
    assert "ERROR" not in caplog.text


async def test_client_that_stops_reading_stalls_nobody_and_gets_merged_messages():
    tokens, small_window = 20_000, [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1)]
    async with (
        ScriptedScheduler(spec("r0", max_model_len=50_000)) as scheduler,
        running_router(scheduler, channel_options=small_window) as router,
    ):
        stalled = router.stub.Generate(request(max_tokens=tokens))
        _, [long] = await scheduler.submission()
        for at in range(0, tokens, 10):
            scheduler.send(long, range(at, at + 10), at=at)
        bystander = router.stub.Generate(request(max_tokens=1))
        _, [short] = await scheduler.submission()
        scheduler.send(short, [7], end=End.LENGTH)
        assert (await bystander.read()).finish_reason == "length"

        responses = [response async for response in stalled]
        assert [token for r in responses for token in r.token_ids] == list(range(tokens))
        assert len(responses) < 100


async def test_slow_preparation_stalls_no_stream(with_text, monkeypatch):
    scheduler, router, _ = with_text
    entered, release, encode = threading.Event(), threading.Event(), Tokenizer.encode

    def held(*arguments):
        entered.set()
        assert release.wait(20)
        return encode(*arguments)

    monkeypatch.setattr(Tokenizer, "encode", held)
    long = router.stub.Generate(pb.GenerateRequest(prompt="word " * 1000))
    await until(entered.is_set)
    short = router.stub.Generate(request(max_tokens=1))
    _, [running] = await scheduler.submission()
    scheduler.send(running, [7], end=End.LENGTH)
    assert (await short.read()).finish_reason == "length"
    release.set()
    assert len((await scheduler.submission())[1][0].prompt) > 1000
    long.cancel()


async def test_errors_have_their_codes_and_never_quote_the_prompt(with_text):
    _, router, _ = with_text
    secret = pb.GenerateRequest(prompt="secret " * 50_000)
    code, details = await failure(router.stub.Generate(secret))
    assert code == Code.INVALID_ARGUMENT and "4096" in details and "secret" not in details
    code, details = await failure(router.stub.Generate(request(ids=[49152])))
    assert code == Code.INVALID_ARGUMENT and details.startswith("prompt")
    unknown = pb.GenerateRequest(prompt="x", model="é" * 1000)
    assert (await failure(router.stub.Generate(unknown)))[0] == Code.NOT_FOUND


async def test_request_past_grpcs_default_size_limit_is_judged_on_its_merits(plain):
    code, details = await failure(plain[1].stub.Generate(request(ids=[40_000] * 1_500_000)))
    assert code == Code.INVALID_ARGUMENT and "1500000" in details.replace(",", "")


async def test_fault_in_the_router_fails_one_call_without_quoting_it(plain, monkeypatch):
    def broken(*_):
        raise KeyError("the prompt")

    monkeypatch.setattr(preparer, "prepare", broken)
    code, details = await failure(plain[1].stub.Generate(request()))
    assert code == Code.INTERNAL and "the prompt" not in details
    assert plain[1].dispatcher.open_requests == 0


async def test_two_calls_with_one_request_id_are_both_served(plain):
    scheduler, router = plain
    message = request(max_tokens=1)
    message.request_id = "same"
    calls = [router.stub.Generate(message) for _ in range(2)]
    for token in (5, 6):
        scheduler.send((await scheduler.submission())[1][0], [token], end=End.LENGTH)
    assert {(await call.read()).token_ids[0] for call in calls} == {5, 6}


async def test_keys_guard_inference_but_not_health_or_reflection():
    async with ScriptedScheduler(spec("r0")) as s, running_router(s, api_key=("a", "b")) as router:
        for value in (None, "Bearer wrong", "Bearer ", "Bearer ab", "Basic a", "a"):
            metadata = [("authorization", value)] if value else []
            for call in (
                router.stub.Generate(request(), metadata=metadata),
                router.stub.Tokenize(pb.TokenizeRequest(prompt="x"), metadata=metadata),
                router.stub.ListModels(pb.ListModelsRequest(), metadata=metadata),
            ):
                assert (await failure(call))[0] == Code.UNAUTHENTICATED
        for value in ("Bearer a", "bearer b"):
            metadata = [("authorization", value)]
            assert (await router.stub.ListModels(pb.ListModelsRequest(), metadata=metadata)).models
        assert await health(router) == "SERVING"
        ask = [reflection_pb2.ServerReflectionRequest(list_services="")]
        stub = reflection_pb2_grpc.ServerReflectionStub(router.channel)
        [reply] = [each async for each in stub.ServerReflectionInfo(iter(ask))]
        assert "octavo.v1.Inference" in [s.name for s in reply.list_services_response.service]


async def test_quiet_call_survives_its_clients_pings():
    pings = [("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)]
    async with ScriptedScheduler(spec("r0")) as s, running_router(s, channel_options=pings) as r:
        call = r.stub.Generate(request(max_tokens=1))
        _, [running] = await s.submission()
        await asyncio.sleep(5.5)  # by default gRPC hangs up at the third unwanted ping
        s.send(running, [5], end=End.LENGTH)
        assert (await call.read()).finish_reason == "length"


async def test_second_router_cannot_share_the_port(plain):
    router = plain[1]
    second = GrpcServer(router.dispatcher, ServiceSettings(grpc_port=router.port), RouterSettings())
    with pytest.raises(StartupError, match=f"Port {router.port} is in use"):
        await second.start()


@pytest.mark.parametrize("flags", [{"api_key": ("",)}, {"ssl_certfile": "cert.pem"}])
def test_half_set_protection_is_refused(flags):
    with pytest.raises(StartupError, match=r"--api-key|--ssl-keyfile"):
        RouterSettings(**flags)
