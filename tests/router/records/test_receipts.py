"""A receipt accounts for the delays that a test causes, and for no more time than passed."""

import json
import time

import pytest

from tests.router.records.fleet import auth, phases_of, tokens
from tests.support.services import wait_for

DELAY = 0.3
CHAT = [{"role": "user", "content": "Hi"}]


def assert_whole(fleet, request_id, receipt, latency):
    """The receipt is the record's phases, which follow each other from the arrival on."""
    record, text = fleet.ended(request_id)
    [choice] = record["choices"]
    assert phases_of(choice) == pytest.approx(phases_of(receipt))
    reached = sum(record["stages"].values())
    assert reached == pytest.approx(choice["prepare_seconds"])
    for phase in choice["phases"]:
        assert phase["start"] == pytest.approx(reached)
        reached += phase["seconds"]
    assert reached == pytest.approx(sum(phases_of(receipt)))
    assert reached <= min(latency, record["seconds"])
    return choice["phases"], text


def test_a_body_that_comes_slowly_is_preparation(fleet):
    body = json.dumps({"model": "fake", "prompt": "Hi", "max_tokens": 3}).encode()

    def pieces():
        yield body[:10]
        wait_for(lambda: fleet.find("slow-body"))
        time.sleep(DELAY)
        yield body[10:]

    headers = auth("red") | {"x-request-id": "slow-body", "content-type": "application/json"}
    began = time.monotonic()
    reply = fleet.http.post("/v1/completions", content=pieces(), headers=headers).json()
    receipt = reply["choices"][0]["receipt"]
    _, text = assert_whole(fleet, reply["id"], receipt, time.monotonic() - began)
    assert receipt["prepare_seconds"] >= DELAY and receipt["request_id"] == reply["id"]
    assert "to receive its body" in text


def test_a_failover_is_queueing_and_arriving_to_no_replica_is_preparation(fleet):
    options = {"name": "mortal", "step_seconds": 0.01}
    worker = fleet.cluster.fake_worker(fleet.scheduler, b"", **options)
    fleet.wait_for_models("mortal")
    moved = fleet.start("failover", "mortal", 100)
    fleet.wait_for_phase("failover", lambda phase: phase["name"] == "decode")
    worker.kill()
    fleet.wait_for_phase("failover", lambda phase: phase["name"] == "route")
    late = fleet.start("no-replica", "mortal", 2)
    wait_for(lambda: any("model" in each["record"]["stages"] for each in fleet.find("no-replica")))
    time.sleep(DELAY)
    worker.start()

    output, latency = moved.result()
    phases, text = assert_whole(fleet, "failover", output.receipt, latency)
    assert [phase["name"] for phase in phases] == ["route", "queue", "prefill", "decode"] * 2
    assert phases[3]["ended_by"] == "lost" and phases[3]["replica"] != phases[-1]["replica"]
    assert output.receipt.queue_seconds >= phases[4]["seconds"] >= DELAY
    assert "That replica was lost." in text and "in the router for a replica" in text

    output, latency = late.result()
    _, text = assert_whole(fleet, "no-replica", output.receipt, latency)
    assert output.receipt.prepare_seconds >= DELAY and "waiting for a replica of its model" in text


def test_time_after_a_preemption_is_queueing_for_blocks(fleet):
    calls = [fleet.start(f"tight-{n}", "tight", 120, prompt=[n, n]) for n in (1, 2)]
    [(output, latency)] = [c.result() for c in calls if c.result()[0].receipt.preemptions]
    phases, text = assert_whole(fleet, output.receipt.request_id, output.receipt, latency)
    after = phases[[phase["ended_by"] for phase in phases].index("preempted") + 1]
    assert after["name"] == "queue" and 0 < after["waits"]["free_blocks"] <= after["seconds"]
    assert "It was preempted" in text and "for free KV blocks" in text


@pytest.mark.slow
def test_a_move_to_a_new_replica_keeps_the_time_in_the_first_queue(fleet):
    options = {"name": "stuck", "max_num_seqs": 1, "step_seconds": 0.01}
    fleet.cluster.fake_worker(fleet.scheduler, b"", **options)
    fleet.wait_for_models("stuck")
    with fleet.holding_a_row("stuck"):
        call = fleet.start("moved", "stuck", 2)
        fleet.wait_for_phase("moved", lambda phase: phase["seconds"] >= DELAY)
        fleet.cluster.fake_worker(fleet.scheduler, b"", **options)
        output, latency = call.result()
    phases, text = assert_whole(fleet, "moved", output.receipt, latency)
    first, second = (phase for phase in phases if phase["name"] == "queue")
    assert (first["ended_by"], second["route_reason"]) == ("withdrawn", "requeue")
    assert output.receipt.queue_seconds >= DELAY and "could start it sooner" in text


def test_every_api_names_the_models_identity(fleet):
    client = fleet.grpc["red"]
    [identity] = [model.identity for model in client.models() if model.name == "fake"]
    result = client.generate([1], tokens(2), model="fake")
    assert result.outputs[0].receipt.system_fingerprint == identity

    def post(path, **body):
        body |= {"model": "fake"}
        return fleet.http.post(path, json=body, headers=auth("red")).raise_for_status()

    for path, given in (
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/chat/completions", {"messages": CHAT}),
    ):
        assert post(path, **given, max_tokens=2).json()["system_fingerprint"] == identity
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        lines = post(path, **given, **streamed, max_tokens=2).text.split("\n")
        chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        assert {chunk["system_fingerprint"] for chunk in chunks} == {identity}
    for reply in (
        post("/v1/messages", messages=CHAT, max_tokens=2).json(),
        post("/v1/responses", input="Hi", max_output_tokens=2).json(),
    ):
        assert reply["receipt"]["system_fingerprint"] == identity
        assert fleet.ended(reply["id"], "red")[0]["system_fingerprint"] == identity
