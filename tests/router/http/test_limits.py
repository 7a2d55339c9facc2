"""Every size that a client controls, at its limit and past it, on a router with little to spare.

The numbers are spelled out, as docs/limits.md has them.
"""

import json
import re
import resource
import socket
import sys
from contextlib import ExitStack
from http.client import HTTPResponse
from pathlib import Path

import httpx2
import psutil
import pytest

from octavo import Client, InvalidRequest, SamplingParams
from tests.support.openai_api import user
from tests.support.services import PATIENCE, Cluster, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")

SPARE_BYTES = 1 << 30
PROCESSOR_SECONDS = 120
CONTEXT = 2048
CONNECTIONS = 4
HEADERS = {"Content-Type": "application/json"}
ORDINARY = {"prompt": "Hi", "max_tokens": 1}


@pytest.fixture(scope="module")
def fleet():
    with Cluster() as cluster:
        scheduler = cluster.scheduler()
        cluster.fake_worker(scheduler, max_model_len=CONTEXT, num_blocks=4096)
        roomy = cluster.router(scheduler)
        narrow = cluster.router(scheduler, max_connections=CONNECTIONS)
        hasty = cluster.router(scheduler, request_read_timeout=1)
        cluster.ready()
        pid = roomy.process.pid
        most = psutil.Process(pid).memory_info().data + SPARE_BYTES
        resource.prlimit(pid, resource.RLIMIT_DATA, (most, most))
        resource.prlimit(pid, resource.RLIMIT_CPU, (PROCESSOR_SECONDS, PROCESSOR_SECONDS))
        yield roomy, narrow, hasty
        assert "Traceback" not in roomy.log + narrow.log + hasty.log


@pytest.fixture
def router(fleet):
    """Whatever a test has sent it, it must then serve an ordinary request."""
    yield fleet[0]
    assert post(fleet[0], ORDINARY).is_success


def post(router, body, path="/v1/completions"):
    content = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":"))
    url = router.http_url + path
    return httpx2.post(url, content=content, headers=HEADERS, timeout=PATIENCE, verify=False)


def send(router, fields):
    if "messages" in fields:
        return post(router, {"max_tokens": 1} | fields, "/v1/chat/completions")
    return post(router, ORDINARY | fields)


def nested(depth):
    return json.loads('{"a":' * depth + "0" + "}" * depth)


def variables(values):
    return {"chat_template_kwargs": {"a": [0] * (values - 2)}}


def tools(count):
    return [{"type": "function", "function": {"name": f"f{i}"}} for i in range(count)]


def padded_schema(chars):
    return '{"type":"null"}'.ljust(chars)


TAIL = {"truncate_prompt_tokens": 8}  # so that the context is not the tighter limit
# The field that is named, the limit, and a request of a given size.
SIZES = [
    ("max_tokens", CONTEXT, lambda n: {"prompt": [5] * (n - 2), "max_tokens": 2}),
    ("prompt", 4_000_000, lambda n: {"prompt": (" information" * n)[:n], **TAIL}),
    ("prompt", 2_000_000, lambda n: {"prompt": [5] * n, **TAIL}),
    ("prompt", 2048, lambda n: {"prompt": [[5]] * n, "stop": "ab" * 2048}),
    ("messages", 10_000, lambda n: {"messages": user("a") * n, **TAIL}),
    ("tools", 512, lambda n: {"messages": user("a"), "tools": tools(n), **TAIL}),
    ("messages[0]", 200_000, lambda n: {"messages": user("a"), **variables(n - 3)}),
    ("cache_salt", 1024, lambda n: {"cache_salt": "s" * n}),
    ("request_id", 1024 - len("cmpl-"), lambda n: {"request_id": "r" * n}),
    ("n", 128, lambda n: {"n": n}),
    ("stop", 64, lambda n: {"stop": [f"stop {i}" for i in range(n)]}),
    ("stop", 4096, lambda n: {"stop": ["a", "b" * (n - 1)]}),
    ("stop_token_ids", 256, lambda n: {"stop_token_ids": list(range(n))}),
    ("logit_bias", 1024, lambda n: {"logit_bias": dict.fromkeys(range(n), 1)}),
    ("logprobs", 20, lambda n: {"logprobs": n}),
    ("prompt_logprobs", 20, lambda n: {"prompt_logprobs": n}),
    ("top_logprobs", 20, lambda n: {"messages": user("a"), "logprobs": True, "top_logprobs": n}),
    ("guided_json", 512_000, lambda n: {"guided_json": padded_schema(n)}),
    ("guided_json", 64, lambda n: {"guided_json": json.dumps({"default": nested(n - 1)})}),
    ("guided_choice", 10_000, lambda n: {"guided_choice": [str(i) for i in range(n)]}),
    ("guided_grammar", 65_536, lambda n: {"guided_grammar": 'root ::= "a"\n#'.ljust(n, "x")}),
    ("metadata", 64, lambda n: {"metadata": nested(n - 1)}),
    ("body", 4_000_000, lambda n: {"metadata": [0] * (n - 2)}),
    ("body", 500_000, lambda n: {"metadata": [[]] * (n - 6)}),
]


@pytest.mark.parametrize(("field", "limit", "sized"), SIZES, ids=lambda v: "" if callable(v) else v)
def test_size_at_its_limit_is_served_and_one_more_is_refused(router, field, limit, sized):
    served = send(router, sized(limit))
    assert served.is_success, served.text
    refused = send(router, sized(limit + 1))
    assert refused.status_code == 400
    assert refused.json()["error"]["param"] == field
    assert str(limit) in refused.json()["error"]["message"]


@pytest.mark.parametrize(
    ("field", "limit", "fields"),
    [
        ("model", 1024, {"model": "m" * 1025}),
        ("logit_bias", 1024, {"logit_bias": {f"word {i}": 1 for i in range(1025)}}),
        ("prompt_logprobs", 1_000_000, {"prompt": [5] * 400, "n": 128, "prompt_logprobs": 20}),
        ("prompt", 4_000_000, {"prompt": [[5] * 200] * 1000, "prompt_logprobs": 20}),
        ("guided_regex", 4_000_000 // 128, {"guided_regex": "a" * 40_000, "n": 128}),
        ("guided_regex", 32_000_000, {"guided_regex": "a" * 500_000, "prompt": [[5]] * 2048}),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_sizes_that_multiply_are_refused_before_any_work(router, field, limit, fields):
    error = send(router, fields).json()["error"]
    assert error["param"] == field
    assert str(limit) in error["message"]


def test_body_is_served_at_its_limit(router):
    body = json.dumps(ORDINARY | {"padding": "a" * (64 * 2**20)}).encode()
    assert post(router, body.ljust(96 * 2**20)).is_success
    assert post(router, body.ljust(96 * 2**20 + 1)).status_code == 413


def memory(router, figure):
    status = Path(f"/proc/{router.process.pid}/status").read_text()
    return int(re.search(rf"{figure}:\s*(\d+) kB", status)[1]) << 10


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_one_emoji_does_not_multiply_a_large_body(router, mark):
    body = mark + b'{"prompt": "%b", "max_tokens": 1, "padding": "%b%b"}'
    padding, emoji, before = b"a" * (40 << 20), "🙂".encode(), memory(router, "VmRSS")
    Path(f"/proc/{router.process.pid}/clear_refs").write_text("5")  # forgets its peak so far
    assert post(router, body % (emoji, padding, b"")).is_success
    assert str(32 << 20) in post(router, body % (b"Hi", padding, emoji)).text
    assert memory(router, "VmHWM") - before < 4 * len(padding)


def namespace(chars):
    inner = [{"type": "function", "name": f"f{i}", "description": "b"} for i in range(512)]
    return {"type": "namespace", "name": "n", "description": "a" * chars, "tools": inner}


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("tools[0].tools[1]", {"tools": [namespace(3_900_000)]}),
        ("tools[0].tools[1]", {"tools": [namespace(3_900_000)], "tool_choice": "none"}),
        ("metadata", {"metadata": {"a": "a" * 4_000_000}}),
    ],
)
def test_what_a_response_would_repeat_is_limited(router, field, fields):
    error = post(router, {"input": "Hi"} | fields, "/v1/responses").json()["error"]
    assert error["param"] == field and "4000000" in error["message"]


@pytest.mark.parametrize("item", [b"[[]],", b"{},", b'"ab",', b"0.1,"])
def test_body_of_millions_of_values_is_refused(router, item):
    body = b'{"prompt":[' + item * (32_000_000 // len(item)) + b"0]}"
    assert "holds more than" in post(router, body).json()["error"]["message"]


def test_grpc_has_the_same_limits(router):
    with Client(router.grpc_address) as client:
        assert len(client.generate("Hi", SamplingParams(max_tokens=1, n=128)).outputs) == 128
        with pytest.raises(InvalidRequest, match=r"n: .*128"):
            client.generate("Hi", SamplingParams(n=129))
        with pytest.raises(InvalidRequest, match=r"stop: .*64"):
            client.generate("Hi", SamplingParams(stop=["a"] * 999_000))
        with pytest.raises(InvalidRequest, match="more than 1000000 fields"):
            client.generate("Hi", SamplingParams(stop=["a"] * 1_000_000))
        with pytest.raises(InvalidRequest, match=str(96 * 2**20)):
            client.generate("Hi", SamplingParams(regex="a" * 96 * 2**20))


# ---- Connections ----


def connect(router):
    return socket.create_connection(("127.0.0.1", router.port), timeout=PATIENCE)


def raw_post(*headers):
    body = json.dumps(ORDINARY)
    lines = ["POST /v1/completions HTTP/1.1", "Host: x", "Content-Type: application/json"]
    return "\r\n".join([*lines, f"Content-Length: {len(body)}", *headers, "", body]).encode()


def answer(connection, request=b""):
    connection.sendall(request)
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read().decode()


def is_closed(connection):
    try:
        return connection.recv(1) == b""
    except ConnectionResetError:
        return True


def test_connection_past_the_limit_is_told_so_and_probes_still_pass(fleet):
    router = fleet[1]
    with ExitStack() as stack:

        def served_connection():
            connection = stack.enter_context(connect(router))
            return answer(connection, raw_post())[0] == 200 and connection

        held = [wait_for(served_connection) for _ in range(CONNECTIONS)]
        refused = post(router, json.dumps(ORDINARY).encode().ljust(4_000_000))
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert f"{CONNECTIONS} connections (--max-connections)" in refused.text
        assert refused.headers["connection"] == "close"
        assert router.healthy()
        assert httpx2.get(f"{router.http_url}/health/ready", verify=False).is_success
        assert [answer(each, raw_post())[0] for each in held] == [200] * CONNECTIONS
    wait_for(lambda: post(router, ORDINARY).is_success)


def test_router_takes_the_files_it_may_and_a_flood_cannot_use_them_up(cluster):
    router = cluster.router(cluster.scheduler())
    router.kill()
    router.command = [
        "sh",
        "-c",
        'ulimit -Sn 64 && ulimit -Hn 400 && exec "$@"',
        "-",
        *router.command,
    ]
    router.start()
    wait_for(lambda: "Listening" in router.log)
    assert resource.prlimit(router.process.pid, resource.RLIMIT_NOFILE) == (400, 400)
    with ExitStack() as stack:
        silent = [stack.enter_context(connect(router)) for _ in range(500)]
        assert answer(silent[300])[0] == 429  # it made way for a later one
        assert "300 connections (`ulimit -Hn` is 400)" in post(router, ORDINARY).text
        assert httpx2.get(f"{router.http_url}/health/live", verify=False).is_success


def test_silent_and_half_sent_connections_time_out(fleet):
    router = fleet[2]
    with ExitStack() as stack:
        silent, blank, head, body, unwanted = (
            stack.enter_context(connect(router)) for _ in range(5)
        )
        assert answer(blank, raw_post())[0] == 200
        blank.sendall(b"\r\n")  # begins no request, yet stops uvicorn's own timer
        head.sendall(raw_post()[:30])
        body.sendall(raw_post()[:-1])
        assert answer(unwanted, raw_post().replace(b"/v1/", b"/v2/")[:-1])[0] == 404
        unwanted.sendall(b"}")
        for connection in (head, body):
            status, text = answer(connection)
            assert status == 408 and "--request-read-timeout" in text
        assert all(map(is_closed, (silent, blank, head, body, unwanted)))


def test_timeout_spares_a_connection_between_requests(fleet):
    with connect(fleet[2]) as kept:
        assert answer(kept, raw_post())[0] == 200
        with connect(fleet[2]) as silent:
            assert is_closed(silent)
        assert answer(kept, raw_post())[0] == 200


def test_head_is_served_at_its_limit_and_refused_past_it(router):
    def with_head_of(size):
        return raw_post("X: " + "x" * (size - raw_post("X: ").index(b"\r\n\r\n") - 4))

    with connect(router) as connection:
        assert answer(connection, with_head_of(65_536))[0] == 200
        status, text = answer(connection, with_head_of(65_537))
        assert status == 431 and "65536" in text


def test_what_is_not_http_is_refused_in_the_usual_shape(router):
    with connect(router) as connection:
        status, text = answer(connection, b"hello\r\n\r\n")
        assert status == 400 and json.loads(text)["error"]["message"]


def test_pipelined_requests_are_not_queued(router):
    with connect(router) as connection:
        assert answer(connection, raw_post() * 100)[0] == 200
        assert is_closed(connection)


def test_offer_of_http2_as_java_makes_it_is_declined_and_the_body_read(router):
    offer = raw_post("Connection: Upgrade, HTTP2-Settings", "HTTP2-Settings: AA", "Upgrade: h2c")
    with connect(router) as connection:
        assert [answer(connection, offer)[0] for _ in range(2)] == [200, 200]
