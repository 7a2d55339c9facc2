"""Each field of each API far past its limit, on a router with a cap on its memory and time.

The fields come from the schemas and the protos, so one that is added without a limit fails here.
"""

import json
import re
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import grpc
import httpx2
import psutil
import pytest
from google.protobuf.message_factory import GetMessageClass

from octavo import Client, SamplingParams
from octavo_core.pb import inference_pb2 as pb
from octavo_core.protocol.request import Sampling
from router.http.app import TOKENIZER_SHAPES
from router.http.endpoints import ENDPOINTS, POOLING_ENDPOINTS
from router.http.model_routes import ADAPTER_SHAPES
from tests.support.fake_engine import expected_output
from tests.support.openai_api import user
from tests.support.oversized import oversized_bodies, oversized_messages
from tests.support.services import OCTAVO, PATIENCE, Cluster, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")]

SPARE_BYTES = 1 << 30
PROCESSOR_SECONDS = 900  # for all the tests together
# So that what only the collector would free stays, and counts against the cap.
UNCOLLECTED = "import gc; gc.disable(); from octavo.cli.main import main; main()"
SHORT_REPLY_BYTES = 20_000
NAMES_A_LIMIT = re.compile(r"limit|at most|must (be from|have 1 to)|more than \d|context of \d")

GENERATE = {"model": "generate", "max_tokens": 1}
# What each route needs beside the fields that its schema requires.
BASES = {
    "/v1/chat/completions": GENERATE | {"logprobs": True},
    "/v1/completions": GENERATE | {"logprobs": 1},
    "/v1/responses": GENERATE | {"input": "a"},
    "/v1/messages": GENERATE,
    "/v1/embeddings": {"model": "embed"},
    "/v1/rerank": {"model": "score"},
    "/v1/score": {"model": "score"},
    "Generate": {"model": "generate", "prompt": "a", "sampling": {"max_tokens": 1}},
    "Embed": {"model": "embed", "input": [{"text": "a"}]},
    "Rerank": {"model": "score", "query": "a", "documents": ["a"]},
    "Tokenize": {"model": "generate", "prompt": "a"},
    "LoadLoraAdapter": {"lora_name": "a", "lora_path": "a"},
}
ROUTES = [
    *((each.path, each.schema) for each in ENDPOINTS),
    *((each.paths[0], each.schema) for each in POOLING_ENDPOINTS),
    *zip(
        ["/tokenize", "/tokenize", "/detokenize", "/v1/messages/count_tokens"],
        TOKENIZER_SHAPES,
        strict=True,
    ),
    *zip(["/v1/load_lora_adapter", "/v1/unload_lora_adapter"], ADAPTER_SHAPES, strict=True),
]
# These are at most looked up, so the limits on a whole request are all that they have.
UNUSED = re.compile(
    r"""tool_choice.* | tool_name | base_model_name
    | include\[.* | input\[many.* | input\[\]<reasoning>\.\w+\[many.*
    | (top_n|top_k|priority|truncate_prompt_tokens|sampling\.(top_k|seed)|.*\.index)\#""",
    re.VERBOSE,
)
# These are refused for what they hold, whatever their size.
MALFORMED = re.compile(r".*(url|source<base64>\.data)|logit_bias\{text\}|best_of#")


@pytest.fixture(scope="module")
def router():
    with Cluster() as cluster:
        scheduler = cluster.scheduler()
        sizes = {"max_model_len": 2048, "num_blocks": 4096}
        cluster.fake_worker(scheduler, name="generate", images=True, enable_lora=True, **sizes)
        for task in ("embed", "score"):
            cluster.fake_worker(scheduler, name=task, task=task)
        router = cluster.router(scheduler)
        router.kill()
        router.command[: len(OCTAVO)] = [sys.executable, "-c", UNCOLLECTED]
        router.start()
        cluster.ready()
        with Client(router.grpc_address) as client:
            wait_for(lambda: len(client.models()) == 3, "all models")
        most = psutil.Process(pid := router.process.pid).memory_info().data + SPARE_BYTES
        resource.prlimit(pid, resource.RLIMIT_DATA, (most, most))
        resource.prlimit(pid, resource.RLIMIT_CPU, (PROCESSOR_SECONDS, PROCESSOR_SECONDS))
        yield router
        assert "Traceback" not in router.log
        assert max(map(len, router.log.splitlines())) < 2000


@pytest.fixture(autouse=True)
def _neighbour(router):
    """Another client's requests, one after another for as long as the test runs."""
    params, over = SamplingParams(max_tokens=8, temperature=0), Event()

    def ask():
        with Client(router.grpc_address, model="generate", timeout=PATIENCE) as client:
            while True:
                tokens = client.generate([5, 6, 7], params).outputs[0].token_ids
                assert tokens == expected_output([5, 6, 7], Sampling(max_tokens=8))
                if over.wait(0.1):
                    return

    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(ask)
        yield
        over.set()
        asking.result()


@pytest.fixture
def http(router):
    options = {"headers": {"Content-Type": "application/json"}, "trust_env": False}
    with httpx2.Client(base_url=router.http_url, timeout=PATIENCE, **options) as client:
        yield client


@pytest.fixture
def call(router):
    def call(method, message, **options):
        """The status, and the error's text or the reply."""
        start = channel.unary_stream(f"/octavo.v1.Inference/{method}")
        try:
            return "OK", b"".join(start(message, timeout=PATIENCE, **options))
        except grpc.RpcError as error:
            return error.code().name, error.details()

    with grpc.insecure_channel(router.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield call


def is_bounded(place, is_refused, text):
    if len(text) > SHORT_REPLY_BYTES:
        return False
    if UNUSED.fullmatch(place):
        return True
    return is_refused and bool(MALFORMED.fullmatch(place) or NAMES_A_LIMIT.search(text))


def with_its_siblings(path, body):
    if "json_schema" in body.get("response_format", ()):
        body["response_format"]["type"] = "json_schema"
    if path == "/v1/score":
        body |= {} if body.keys() & {"queries", "text_1", "data_1"} else {"queries": "a"}
        body |= {} if body.keys() & {"documents", "text_2", "data_2", "items"} else {"items": "a"}
    return BASES.get(path, {"model": "generate"}) | body


@pytest.mark.parametrize(("path", "shape"), ROUTES, ids=[shape.__name__ for _, shape in ROUTES])
def test_every_field_of_a_route_has_a_limit(http, path, shape):
    unbounded = {}
    for place, make in oversized_bodies(shape):
        reply = http.post(path, json=with_its_siblings(path, make()))
        is_unused = path.endswith("count_tokens") and ".schema{" in place  # no prompt holds it
        assert reply.status_code < 500, (place, reply.text)
        if not (is_unused or is_bounded(place, reply.status_code == 400, reply.text)):
            unbounded[place] = reply.text[:200]
    assert not unbounded, json.dumps(unbounded, indent=1)


@pytest.mark.parametrize("method", pb.DESCRIPTOR.services_by_name["Inference"].methods_by_name)
def test_every_field_of_a_grpc_request_has_a_limit(call, method):
    described = pb.DESCRIPTOR.services_by_name["Inference"].methods_by_name[method].input_type
    unbounded = {}
    for place, make in oversized_messages(described):
        fields = BASES.get(method, {}) | make()
        fields.get("chat", {}).setdefault("messages", user("a"))
        fields.get("sampling", {}).setdefault("max_tokens", 1)
        status, text = call(method, GetMessageClass(described)(**fields).SerializeToString())
        assert status not in ("INTERNAL", "UNAVAILABLE"), (place, text)
        if not is_bounded(place.removeprefix("chat."), status == "INVALID_ARGUMENT", text):
            unbounded[place] = str(text[:200])
    assert not unbounded, json.dumps(unbounded, indent=1)


def image(url):
    return {"messages": user([{"type": "image_url", "image_url": url}])}


LONG = 90_000_000
# Each would cost far more than its size if it were taken as it comes.
COSTLY = {
    "escapes": ("/v1/chat/completions", lambda: image("data:," + "%41" * (LONG // 3))),
    "stray escapes": ("/v1/chat/completions", lambda: image("data:," + "%" * LONG)),
    "spaces": ("/v1/chat/completions", lambda: image(" " * LONG)),
    "wide strings": ("/v1/completions", lambda: {"prompt": ["a" * 200 + "🙂"] * 440_000}),
    "instruction": (
        "/v1/embeddings",
        lambda: {"input": ["a"] * 10_000, "instruction": "a " * 10**6},
    ),
    "query": ("/v1/rerank", lambda: {"documents": ["a"] * 10_000, "query": "a " * 10**6}),
}


@pytest.mark.parametrize("name", COSTLY)
def test_a_body_that_would_multiply_is_refused(http, name):
    path, make = COSTLY[name]
    reply = http.post(path, json=BASES[path] | make() | {"truncate_prompt_tokens": 8})
    assert reply.status_code == 400 and len(reply.text) < SHORT_REPLY_BYTES


@pytest.mark.parametrize("name", ["x-request-id", "traceparent", "tracestate", "x-api-key"])
def test_a_long_header_is_not_sent_back_and_long_metadata_is_refused(http, call, name):
    body = GENERATE | {"messages": user("a")}
    reply = http.post("/v1/messages", json=body, headers={name: "a" * 60_000})
    assert (
        reply.status_code in (200, 400) and len(f"{reply.headers}{reply.text}") < SHORT_REPLY_BYTES
    )
    assert call("ListModels", b"", metadata=[(name, "a" * 16_384)])[0] == "RESOURCE_EXHAUSTED"


def test_a_compressed_grpc_request_counts_as_what_it_unpacks_to(call):
    message = pb.EmbedRequest(model="a" * (200 << 20)).SerializeToString()
    assert call("Embed", message, compression=grpc.Compression.Gzip)[0] == "RESOURCE_EXHAUSTED"
