"""Each refusal and failure is counted once and logged, with nothing of what the request said."""

import asyncio
import gc
import logging

import grpc
import pytest

from octavo_core.api.limits import MAX_PLAIN_REQUEST_BYTES, MAX_REQUEST_BYTES
from octavo_core.errors import InvalidRequest
from octavo_core.pb import inference_pb2 as pb
from octavo_core.protocol.request import End
from router.admission import failures
from router.admission.exchange import Exchange
from router.admission.failures import LINES_A_WINDOW
from router.http.body import parse_object
from tests.router.scripted import until

WORDS = "Private words"
KEY = [("authorization", "Bearer sk-a")]


@pytest.fixture
def lines(caplog):
    """The failure log's lines, each with its request id."""
    caplog.set_level(logging.DEBUG, "router")
    yield lambda: [
        (each.getMessage(), getattr(each, "request_id", None))
        for each in caplog.records
        if each.name == "router.admission.failures"
    ]
    said = [each.getMessage() for each in caplog.get_records("call")]
    assert not [line for line in said if "Private" in line or "sk-" in line]


async def test_http_refusals(serve, lines):
    served = await serve({"a": {}}, expected_models=("lost",), replica_timeout=0)
    headers = {"authorization": "Bearer sk-a", "content-type": "application/json"}
    chat = [{"role": "user", "content": [{"type": WORDS}]}]
    cases = [
        (401, "Unauthenticated", lambda: served.post("wrong")),
        (
            400,
            "InvalidRequest",
            lambda: served.http.post("/tokenize", content=WORDS, headers=headers),
        ),
        (400, "InvalidRequest", lambda: served.post("a", "/v1/messages", messages=chat)),
        (400, "InvalidRequest", lambda: served.post("a", logit_bias={WORDS: 1})),
        (415, "InvalidRequest", lambda: served.post("a", headers={"content-type": WORDS})),
        (400, "ContextTooLong", lambda: served.post("a", prompt=[[1] * 5000] * 3)),
        (404, "ModelNotFound", lambda: served.post("a", model=WORDS)),
        (404, "RouteNotFound", lambda: served.post("a", f"/{WORDS}")),
        (503, "Unavailable", lambda: served.post("a", model="lost")),
    ]
    for number, (status, reason, send) in enumerate(cases, 1):
        before = served.failures().get(reason, 0)
        reply = await send()
        assert reply.status_code == status
        assert (served.failures()[reason], sum(served.failures().values())) == (before + 1, number)
        line, request_id = lines()[number - 1]
        assert line.startswith(reason) and request_id == reply.headers["x-request-id"]
        assert ("with no valid key" if status == 401 else "with key a") in line
    assert served.metric("request_failure_total", model_name="lost", reason="Unavailable") == 1


HEAD = b"POST /tokenize HTTP/1.1\r\nx-api-key: sk-a\r\ncontent-type: application/json\r\n"


@pytest.mark.parametrize(
    ("sent", "status", "line"),
    [
        (WORDS.encode(), 400, "InvalidRequest on a connection"),
        (HEAD + b"x: " + b"y" * 70_000, 431, "TooLarge on a connection"),
        (HEAD + b"content-length: 999999999\r\n\r\n", 413, "TooLarge on /tokenize, with key a"),
        (HEAD + b"content-length: 9\r\n\r\n{", 408, "ReadTimeout on /tokenize, with key a"),
    ],
    ids=["not HTTP", "headers", "body", "slow"],
)
async def test_request_that_never_arrives_whole(serve, lines, sent, status, line):
    served = await serve({"a": {}}, request_read_timeout=0.3)
    reader, writer = await asyncio.open_connection("127.0.0.1", served.port)
    writer.write(sent)
    assert (await reader.readline()).split()[1] == b"%d" % status
    writer.close()
    await served.http.get("/health")
    assert served.failures() == {line.split(maxsplit=1)[0]: 1}
    assert lines()[0][0].startswith(line)


async def test_connection_past_the_limit(serve, lines):
    served = await serve({"a": {}}, max_connections=1)
    reader, writer = await asyncio.open_connection("127.0.0.1", served.port)
    writer.write(b"GET /health HTTP/1.1\r\n\r\n")
    await reader.readline()
    assert (await served.post("a")).status_code == 429
    writer.close()
    assert served.metric("key_failures_total", key="a", reason="Overloaded") == 1
    assert "--max-connections" in lines()[0][0]


async def test_grpc_refusals(serve, lines):
    served = await serve({"a": {}})
    code = grpc.StatusCode
    unknown = pb.GenerateRequest(model=WORDS, prompt=WORDS, request_id="mine").SerializeToString()
    cases = [
        ("Generate", b"", [], code.UNAUTHENTICATED, "Unauthenticated"),
        ("Generate", unknown, KEY, code.NOT_FOUND, "ModelNotFound"),
        ("Tokenize", b"\xff" + WORDS.encode(), KEY, code.INVALID_ARGUMENT, "InvalidRequest"),
        ("Generate", bytes(MAX_REQUEST_BYTES + 1), KEY, code.RESOURCE_EXHAUSTED, "Unreadable"),
        ("Private", b"", KEY, code.UNIMPLEMENTED, "RouteNotFound"),
    ]
    for method, data, metadata, status, reason in cases:
        send = served.router.channel.unary_unary(f"/octavo.v1.Inference/{method}")
        assert await send(data, metadata=metadata).code() is status
        await until(lambda reason=reason: reason in served.failures())
    assert served.failures() == {case[-1]: 1 for case in cases}
    assert lines()[1] == ("ModelNotFound on Generate, with key a.", "mine")


async def test_only_images_and_strings_may_fill_the_largest_request(serve):
    served = await serve({"a": {}})
    long = pb.EmbedRequest(input=[{"text": "a" * MAX_PLAIN_REQUEST_BYTES}])
    assert "beside its images" in await served.router.stub.Embed(long, metadata=KEY).details()
    numbers = b'{"a": [%b 0]}' % ((b"9" * 4096 + b",") * (MAX_PLAIN_REQUEST_BYTES // 4096))
    with pytest.raises(InvalidRequest, match="outside its ASCII strings"):
        parse_object(numbers)
    assert parse_object(b'{"a": "%b"}' % numbers[6:])


@pytest.mark.parametrize("api", ["http", "grpc"])
@pytest.mark.parametrize("reason", ["RequestFailed", "Cancelled"])
async def test_stream_that_is_cut_short(serve, lines, api, reason):
    served = await serve({"a": {}})
    if api == "http":
        reading = served.post("a", stream=True, max_tokens=9, request_id="mine")
    else:
        call = pb.GenerateRequest(tokens={"ids": [1]}, request_id="mine")
        reading = served.router.stub.Generate(call, metadata=KEY)
        if reason == "RequestFailed":
            reading = asyncio.create_task(read_to_the_end(reading))
    _, [request] = await served.scheduler.submission()
    served.scheduler.send(request, [7])
    await until(lambda: served.metric("generation_tokens_total", model_name="m"))
    if reason == "Cancelled":
        reading.cancel()
    else:
        served.scheduler.send(request, at=1, end=End.FAILED, error="logits are not finite")
        await reading
    await until(served.failures)
    assert served.metric("request_failure_total", model_name="m", reason=reason) == 1
    [(line, request_id)] = lines()
    assert line.startswith(reason) and "with key a" in line and request_id.endswith("mine")


async def read_to_the_end(call):
    with pytest.raises(grpc.aio.AioRpcError):
        async for _ in call:
            pass


async def test_crash_in_the_router(serve, lines, monkeypatch, caplog):
    def crash(*_):
        raise ValueError(WORDS)

    served = await serve({"a": {}})
    monkeypatch.setattr("router.preparer.prepare", crash)
    assert (await served.post("a")).status_code == 500
    call = served.router.stub.Generate(pb.GenerateRequest(prompt="x"), metadata=KEY)
    assert await call.code() is grpc.StatusCode.INTERNAL
    assert served.failures() == {"RequestFailed": 2} and len(lines()) == 2
    # Only that log, which is bounded, has the traceback.
    assert [each.name for each in caplog.records if each.exc_info] == [failures.__name__] * 2


async def test_successes_and_probes_are_not_failures(serve, lines):
    served = await serve({"a": {}})
    for stream in (False, True):
        await served.complete("a", stream=stream)
    call = served.router.stub.Generate(pb.GenerateRequest(tokens={"ids": [1]}), metadata=KEY)
    await served.answer()
    assert [message async for message in call]
    served.scheduler.announce()
    await until(lambda: not served.router.replicas())
    assert (await served.http.get("/health")).status_code == 503
    assert not served.failures() and not lines()


async def test_flood_of_refusals_is_summed_up_and_hides_nobody_elses(serve, lines, monkeypatch):
    monkeypatch.setattr("router.admission.failures.WINDOW_SECONDS", 3600)
    served = await serve({"a": {}, "b": {}})
    for name in "a" * (LINES_A_WINDOW + 15) + "b":
        await served.post(name, model="x")
    assert served.failures() == {"ModelNotFound": LINES_A_WINDOW + 16}
    assert len(lines()) == LINES_A_WINDOW + 1 and "key b" in lines()[-1][0]
    served.router.dispatcher.admission.failures.end_window()
    assert lines()[-1][0] == "ModelNotFound 15 more times in the last 3600 s, with key a."
    await served.post("a", model="x")
    assert len(lines()) == LINES_A_WINDOW + 3


async def test_a_refused_request_is_let_go_without_the_collector(serve):
    served, long = await serve({"a": {}}), [1] * 50_000
    gc.collect()
    before = sum(type(each) is Exchange for each in gc.get_objects())
    gc.disable()
    try:
        for body in ({"prompt": long}, {"prompt": [[1], long]}, {"n": long}, {"model": "other"}):
            assert (await served.post("a", **body)).is_client_error
        call = served.router.stub.Generate(pb.GenerateRequest(tokens={"ids": long}), metadata=KEY)
        assert await call.code() is grpc.StatusCode.INVALID_ARGUMENT
        await served.http.aclose()  # a connection keeps its latest request's state
        await until(lambda: sum(type(each) is Exchange for each in gc.get_objects()) <= before)
    finally:
        gc.enable()
