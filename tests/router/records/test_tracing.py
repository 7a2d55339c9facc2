import socket
import subprocess
import sys

import grpc
import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from octavo.llm_arguments import read_settings
from octavo_core.errors import StartupError
from octavo_core.pb import inference_pb2 as pb
from octavo_core.pb.inference_pb2_grpc import InferenceStub
from octavo_core.settings.router import RouterSettings
from router.records.tracing import Tracing
from tests.router.records.fleet import PRIVATE, auth, phases_of

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
SAMPLED = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=value"}


def assert_continues_the_callers(span):
    assert (span.message.trace_id.hex(), span.message.parent_span_id.hex()) == (TRACE, PARENT)
    assert span.message.trace_state == "vendor=value"


def test_a_request_is_a_span_with_vllms_attributes_and_its_receipts_phases(fleet, collector):
    reply = fleet.complete("traced", headers=SAMPLED, temperature=0.5, top_p=0.75).json()
    root, children = collector.trace_of(reply["id"])
    assert_continues_the_callers(root)
    assert (root.message.name, root.message.kind) == ("llm_request", Span.SPAN_KIND_SERVER)
    assert root.resource["service.name"] == "octavo"
    prepare, queue, prefill, decode = phases = phases_of(reply["choices"][0]["receipt"])
    expected = {
        "gen_ai.response.model": "fake",
        "gen_ai.request.max_tokens": 3,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.top_p": 0.75,
        "gen_ai.request.n": 1,
        "gen_ai.usage.prompt_tokens": reply["usage"]["prompt_tokens"],
        "gen_ai.usage.completion_tokens": 3,
        "gen_ai.latency.e2e": sum(phases),
        "gen_ai.latency.time_in_queue": queue,
        "gen_ai.latency.time_to_first_token": prepare + queue + prefill,
        "gen_ai.latency.time_in_model_prefill": prefill,
        "gen_ai.latency.time_in_model_decode": decode,
        "gen_ai.latency.time_in_model_inference": prefill + decode,
        "octavo.key": "red",
    }
    assert {name: root.attributes[name] for name in expected} == pytest.approx(expected)
    assert [s.message.name for s in children] == ["prepare", "route", "queue", "prefill", "decode"]
    assert sum(span.seconds for span in children) == pytest.approx(sum(phases), abs=1e-6)
    assert fleet.ended("traced")[0]["trace_id"] == TRACE
    assert PRIVATE.encode() not in collector.received and b"-secret" not in collector.received


def test_grpc_metadata_carries_the_context(fleet, collector):
    request = pb.GenerateRequest(model="fake", prompt="Hi", request_id="traced-grpc")
    request.sampling.max_tokens = 2
    with grpc.insecure_channel(fleet.router.grpc_address) as channel:
        list(InferenceStub(channel).Generate(request, metadata=[*(auth("red") | SAMPLED).items()]))
    assert_continues_the_callers(collector.trace_of("traced-grpc")[0])


def test_a_refusal_is_an_error_span(fleet, collector):
    reply = fleet.complete("traced-refusal", model=PRIVATE)
    root, _ = collector.trace_of(reply.headers["x-request-id"])
    assert root.message.status.code == Status.STATUS_CODE_ERROR
    assert root.attributes["error.type"] == "ModelNotFound"
    assert PRIVATE.encode() not in collector.received


def test_an_unsampled_parent_is_obeyed_and_a_malformed_one_starts_a_new_trace(fleet, collector):
    fleet.complete("unsampled", headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
    assert fleet.ended("unsampled")[0]["trace_id"] == ""
    fleet.complete("bad-state", headers=SAMPLED | {"tracestate": f"{PRIVATE}!"})
    fleet.complete("malformed", headers={"traceparent": PRIVATE})
    assert collector.trace_of("cmpl-malformed")[0].message.parent_span_id == b""
    assert b"unsampled" not in collector.received and PRIVATE not in fleet.router.log


def test_a_caller_with_no_key_cannot_write_to_the_collector(fleet, collector):
    assert fleet.complete("stranger", "wrong", headers=SAMPLED).status_code == 401
    assert fleet.ended("stranger")[0]["trace_id"] == ""
    collector.trace_of(fleet.complete("member").json()["id"])
    assert b"stranger" not in collector.received


@pytest.mark.slow
def test_spans_go_over_http_too_and_are_sent_at_a_shutdown(fleet, collector):
    variables = {
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf",
        "OTEL_BSP_SCHEDULE_DELAY": "3600000",
        "OTEL_SERVICE_NAME": "chat-fleet",
    }
    with fleet.another_router(otlp_traces_endpoint=collector.http_endpoint, env=variables) as other:
        other.complete("over-http")
    assert collector.trace_of("cmpl-over-http")[0].resource["service.name"] == "chat-fleet"


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
@pytest.mark.parametrize("hangs", [False, True])
def test_a_dead_collector_costs_no_request_and_no_shutdown(fleet, protocol, hangs):
    variables = {
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": protocol,
        "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
        "OTEL_BSP_SCHEDULE_DELAY": "10",
        "OTEL_BSP_MAX_QUEUE_SIZE": "8",
        "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "4",
    }
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if hangs:
            dead.listen()
        endpoint = f"http://127.0.0.1:{dead.getsockname()[1]}"
        with fleet.another_router(otlp_traces_endpoint=endpoint, env=variables) as other:
            assert {other.complete("").status_code for _ in range(30)} == {200}
    assert "Queue full" in other.router.log and "Traceback" not in other.router.log


@pytest.mark.slow
def test_a_router_without_the_flag_loads_no_tracer():
    code = "import sys, router.service; sys.exit('opentelemetry.sdk.trace' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_llm_takes_vllms_argument_and_says_that_it_sends_none(caplog):
    read_settings({"otlp_traces_endpoint": "grpc://127.0.0.1:4317"})
    assert "only a router sends traces" in caplog.text


@pytest.mark.parametrize("endpoint", ["http://", "collector 4317", "ftp://host", "host:port"])
def test_an_endpoint_that_is_no_address_stops_the_start(endpoint):
    with pytest.raises(StartupError, match="--otlp-traces-endpoint must look like"):
        RouterSettings(otlp_traces_endpoint=endpoint)


@pytest.mark.parametrize(
    ("protocol", "error"),
    [("http/json", "grpc or http/protobuf"), ("http/protobuf", "http://HOST")],
)
def test_a_protocol_that_cannot_be_used_stops_the_start(monkeypatch, protocol, error):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    with pytest.raises(StartupError, match=error):
        Tracing("grpc://127.0.0.1:4317")
