import json
import socket
import time

import grpc
import httpx2
import psutil
import pytest

from octavo_core.pb import inference_pb2 as pb
from octavo_core.pb.inference_pb2_grpc import InferenceStub
from router.records.record import MAX_CHOICES
from tests.router.records.fleet import FAILING_TOKEN, PRIVATE, auth, explain, tokens
from tests.support.services import free_port, wait_for


def test_a_queue_is_put_down_to_the_rows_and_to_the_key_that_was_ahead(fleet):
    with fleet.holding_a_row("one-row"):
        calls = [fleet.start("waiting", "one-row", 2, "red")]
        fleet.wait_for_phase("waiting", lambda phase: phase["waits"].get("sequence_cap", 0) > 0.05)
        alone = "\n".join(fleet.find("waiting", "red")[0]["text"])
        assert "It has queued for" in alone and "another key" not in alone
        calls += [fleet.start(f"theirs-{n}", "one-row", 20, "blue") for n in range(2)]
        fleet.wait_for_phase("waiting", lambda phase: phase["waits"].get("other_key", 0) > 0.05)
    assert all(call.result() for call in calls)
    record, text = fleet.ended("waiting", "red")
    assert "for a free row (--max-num-seqs)" in text and "another key was next" in text
    assert "blue" not in text + json.dumps(record)
    assert fleet.ended("holder")[0]["failure"] == "Cancelled"


def test_a_key_sees_its_own_and_an_admin_sees_all(fleet):
    for key in ("red", "blue", "wrong"):
        fleet.complete("shared-id", key)
        fleet.ended("shared-id")

    def seen_by(key):
        return [each["record"]["key"] for each in fleet.find("shared-id", key)]

    assert (seen_by("red"), seen_by("blue")) == (["red"], ["blue"])
    assert seen_by("ops") == [None, "blue", "red"]
    assert fleet.http.get("/explain", params={"request_id": "shared-id"}).status_code == 401
    with fleet.holding_a_row("one-row", "still-open"):
        assert fleet.find("still-open", "red") and not fleet.find("still-open", "blue")


@pytest.mark.parametrize(
    ("fields", "status", "failure"),
    [
        ({"model": PRIVATE}, 404, "ModelNotFound"),
        ({"temperature": PRIVATE}, 400, "InvalidRequest"),
        ({"guided_regex": f"({PRIVATE}", "ignore_eos": False}, 400, "InvalidRequest"),
        ({"max_tokens": 10**6}, 400, "ContextTooLong"),
        ({"prompt": [FAILING_TOKEN]}, 500, "RequestFailed"),
        ({"stop": PRIVATE, "cache_salt": PRIVATE, "user": PRIVATE}, 200, ""),
    ],
)
def test_a_refusal_is_found_by_its_replys_header_and_no_record_quotes_a_request(
    fleet, fields, status, failure
):
    reply = fleet.complete("", **fields)
    assert reply.status_code == status
    record, text = fleet.ended(reply.headers["x-request-id"], "red")
    assert (record["failure"], record["route"]) == (failure, "/v1/completions")
    assert failure in text and PRIVATE not in text + json.dumps(record)


@pytest.mark.parametrize("fields", [{"temperature": "hot"}, {"max_tokens": 10**6}])
def test_a_refusal_is_found_by_the_id_in_its_body(fleet, fields):
    label = f"in the body, with bad {[*fields]}"
    assert fleet.complete("", request_id=label, **fields).status_code == 400
    assert fleet.ended(label, "red")[0]["failure"] and not fleet.find(label, "blue")


def test_a_grpc_call_is_found_by_the_id_on_its_receipt_or_in_its_trailers(fleet):
    client = fleet.grpc["red"]
    receipt = client.generate([1, 2, 3], tokens(4), model="fake").outputs[0].receipt
    record, _ = fleet.ended(receipt.request_id, "red")
    assert (record["prompt_tokens"], record["completion_tokens"]) == (3, 4)
    bad = pb.GenerateRequest(model="fake", tokens=pb.Tokens(ids=[10**6]))
    with (
        grpc.insecure_channel(fleet.router.grpc_address) as channel,
        pytest.raises(grpc.RpcError) as refusal,
    ):
        list(InferenceStub(channel).Generate(bad, metadata=[*auth("red").items()]))
    request_id = dict(refusal.value.trailing_metadata())["x-request-id"]
    assert fleet.ended(request_id, "red")[0]["failure"] == "InvalidRequest"


def test_a_batch_has_one_record_with_its_slowest_choices(fleet):
    reply = fleet.complete("", prompt=["a", "b c", "d e f"], n=3, request_id="in the body é").json()
    record, text = fleet.ended("in the body é", "red")
    assert (record["choice_count"], len(record["choices"])) == (9, MAX_CHOICES)
    for count in ("prompt_tokens", "completion_tokens"):
        assert record[count] == reply["usage"][count]
    assert "Of its 9 choices" in text


def test_the_command_prints_the_story_and_no_control_character(fleet):
    label = "\x1b[2Jcommand"
    fleet.grpc["red"].generate([1], tokens(2), model="fake", request_id=label)
    fleet.ended(label)
    down = f"127.0.0.1:{free_port()}"
    told = explain(label, down, fleet.router.http_url)
    assert told.returncode == 0 and down in told.stderr
    assert told.stdout.startswith("\\x1b[2Jcommand arrived on") and "\x1b" not in told.stdout
    assert "It generated 2 tokens" in told.stdout


@pytest.mark.slow
def test_the_command_says_where_else_to_look(fleet):
    fleet.ended(fleet.complete("not-blues").json()["id"])
    unseen = explain("not-blues", fleet.router.http_url, key="blue")
    assert unseen.returncode == 1 and "give the address of each" in unseen.stderr


@pytest.mark.slow
def test_any_process_explains_for_all_and_a_private_port_wants_the_key(fleet):
    with fleet.another_router(api_server_count=2, vllm_metric_names=True) as two:
        wait_for(lambda: two.router.log.count("Listening") == 2)
        labels = []

        def both_have_served():
            labels.append(f"shared-port-{len(labels)}")
            two.complete(labels[-1])
            sent = [s for s in two.samples() if s.name == "vllm:generation_tokens_total"]
            return len({s.labels["process"] for s in sent if s.value}) == 2

        wait_for(both_have_served)
        for label in labels * 3:
            assert two.ended(label, "red") and not two.find(label, "blue")
        gauges = [s.labels for s in two.samples() if s.name == "vllm:num_requests_waiting"]
        assert [each["model_name"] for each in gauges].count("fake") == 1

        told = explain(labels[0], fleet.router.http_url, two.router.http_url, "--json")
        [found] = json.loads(told.stdout)["requests"]
        assert found["record"]["request_id"] == f"cmpl-{labels[0]}"

        [port] = {
            each.laddr.port
            for each in psutil.Process(two.router.process.pid).children()[0].net_connections()
            if each.status == "LISTEN"
        } - {two.router.port, two.router.grpc_port}
        private = f"http://127.0.0.1:{port}/records?request_id={labels[0]}"
        assert httpx2.get(private).status_code == 401
        assert httpx2.get(private, headers=auth("blue")).json() == []


@pytest.mark.slow
def test_a_client_that_stops_reading_is_named(fleet):
    body = {"model": "fake", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    body |= {"max_tokens": 6000, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    small = httpx2.HTTPTransport(socket_options=[(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)])
    headers, url = auth("red") | {"x-request-id": "reader"}, fleet.router.http_url
    with (
        httpx2.Client(transport=small, base_url=url, headers=headers, timeout=120) as client,
        client.stream("POST", "/v1/chat/completions", json=body) as reply,
    ):
        wait_for(lambda: "was reading slowly" in fleet.find("reader")[0]["text"][-1])
        wait_for(lambda: fleet.find("reader")[0]["record"]["completion_tokens"] == 6000)
        time.sleep(0.3)
        reply.read()
    assert "after its last token: the client read slowly" in fleet.ended("reader")[1]


@pytest.mark.slow
def test_a_refusal_for_want_of_a_connection_is_on_record(fleet):
    with (
        fleet.another_router(max_connections=1) as full,
        httpx2.Client(base_url=full.router.http_url, headers=auth("red")) as admitted,
    ):
        wait_for(lambda: admitted.get("/v1/models").is_success)
        assert not full.complete("turned-away").is_success
        [found] = admitted.get("/explain?request_id=turned-away").json()["requests"]
    assert "--max-connections" in found["text"][1]
